//! `cargo xtask manifests`: the chart's generated files, and the plain manifests.

use anyhow::Result;
use colo_lab::cluster::chart::generated;

use crate::{cluster::Cluster, guest::Profile, host};

pub fn run(check: bool) -> Result<()> {
    let cluster = Cluster::prepare(Profile::Dev)?;
    let program = |name: &str| cluster.program(name);
    if check {
        generated::check(host::root(), program)
    } else {
        generated::write(host::root(), program)
    }
}
