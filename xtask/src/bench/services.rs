//! The services suite.

use anyhow::{Result, bail};

use super::Bench;

pub fn run(_: &mut Bench) -> Result<()> {
    bail!("the services suite is not built")
}
