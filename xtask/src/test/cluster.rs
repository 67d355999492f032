//! The cluster tests, one at a time: each keeps two CPUs busy.

use std::time::Instant;

use anyhow::Result;
use colo_lab::harness::Outcome;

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
    for job in tests.iter().map(|test| test.job()) {
        for _ in 0..args.repeat {
            println!("\nrunning {} on a cluster", job.name);
            let started = Instant::now();
            let outcome = cluster.run(&job)?;
            let has_failed = matches!(outcome, Outcome::Failed(_));
            let verdict = tally.add(&job.name, outcome);
            println!("test {} ({:.1} s) ... {verdict}", job.name, started.elapsed().as_secs_f64());
            // Another run would replace the logs that the report points to.
            if has_failed {
                break;
            }
        }
    }
    Ok(())
}
