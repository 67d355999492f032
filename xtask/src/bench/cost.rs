//! The cost suite.

use anyhow::{Result, bail};

use super::Bench;

pub fn run(_: &mut Bench) -> Result<()> {
    bail!("the cost suite is not built")
}
