//! The density suite.

use anyhow::{Result, bail};

use super::Bench;

pub fn run(_: &mut Bench) -> Result<()> {
    bail!("the density suite is not built")
}
