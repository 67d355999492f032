//! `cargo xtask soak`.

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> Result<bool> {
    bail!("the soak is not built")
}
