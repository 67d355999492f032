//! The cluster tests, one at a time: each keeps two CPUs busy.

use std::time::Instant;

use anyhow::Result;

use super::{Args, Tally};
use crate::{cluster::Cluster, guest::Profile};

pub(super) fn run(args: &Args, tally: &mut Tally) -> Result<()> {
    let mut tests = Vec::new();
    for test in colo_lab::cluster::tests() {
        let name = test.job().name;
        if args.selects(&name) {
            if test.is_long && !args.long { tally.leave_out(name) } else { tests.push(test) }
        }
    }
    if tests.is_empty() {
        return Ok(());
    }
    let cluster = if tests.iter().any(|test| test.boots_node) {
        Cluster::with_node(Profile::Dev)?
    } else {
        Cluster::prepare(Profile::Dev)?
    };
    for job in tests.iter().flat_map(|test| args.repeats(test.job())) {
        println!("\nrunning {} on a cluster", job.name);
        let started = Instant::now();
        let verdict = tally.add(&job.name, cluster.run(&job)?);
        println!("test {} ({:.1} s) ... {verdict}", job.name, started.elapsed().as_secs_f64());
    }
    Ok(())
}
