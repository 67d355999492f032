//! `cargo xtask test`: the unit tests, then the kernel tests in guests.

use std::{
    collections::BTreeMap,
    env, fmt,
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result};
use colo_lab::harness::{self, Event, Job, Kernel, Outcome, Spec};

use crate::{
    guest::{Lab, Profile},
    host,
};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these
    filter: Vec<String>,
    /// Run the kernel tests on this kernel only
    #[arg(long, default_values_t = Kernel::ALL)]
    kernel: Vec<Kernel>,
    /// Leave out the unit tests
    #[arg(long)]
    kernel_only: bool,
}

/// Returns whether the run passed.
pub fn run(args: &Args) -> Result<bool> {
    let mut tally = Tally::default();
    if !args.kernel_only {
        unit_tests(&args.filter, &mut tally)?;
    }
    kernel_tests(args, &mut tally)?;

    let objection = tally.objection(env::var("CI").is_ok_and(|value| value == "true"));
    if let Some(objection) = objection {
        eprintln!("{objection}");
    }
    println!("{tally}");
    Ok(objection.is_none())
}

fn unit_tests(filters: &[String], tally: &mut Tally) -> Result<()> {
    let mut cargo = host::cargo()
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .args(filters)
        .stdout(Stdio::piped())
        .spawn()?;
    for line in BufReader::new(cargo.stdout.take().context("no pipe from cargo")?).lines() {
        let line = line?;
        println!("{line}");
        tally.add_libtest_summary(&line);
    }
    // A build error, or a test binary that crashed, prints no summary.
    if !cargo.wait()?.success() {
        tally.failed = tally.failed.max(1);
    }
    Ok(())
}

fn kernel_tests(args: &Args, tally: &mut Tally) -> Result<()> {
    let mut boots = BTreeMap::<Spec, Vec<Job>>::new();
    for test in harness::tests() {
        let job = test.job();
        if args.filter.is_empty() || args.filter.iter().any(|filter| job.name.contains(filter)) {
            for spec in test.specs().filter(|spec| args.kernel.contains(&spec.kernel)) {
                boots.entry(spec).or_default().push(job.clone());
            }
        }
    }
    if boots.is_empty() {
        return Ok(());
    }

    let lab =
        Lab::prepare(if args.kernel_only { Profile::Dev } else { Profile::Tested }, &args.kernel)?;
    let mut failures = Vec::new();
    for (spec, jobs) in &boots {
        println!("\nrunning {} in a guest: {spec}", jobs.len());
        let mut started = Instant::now();
        lab.watch(spec, jobs, |job, event| {
            let name = format!("[{}] {}", spec.kernel, job.name);
            match event {
                Event::Progress(text) => println!("     {name}: {text}"),
                Event::Retired => println!("     that test left something behind; booting again"),
                Event::Finished(outcome) => {
                    if matches!(outcome, Outcome::Failed(_)) {
                        failures.push(name.clone());
                    }
                    let seconds = started.elapsed().as_secs_f64();
                    println!("test {name} ({seconds:.1} s) ... {}", tally.add(outcome));
                    started = Instant::now();
                }
            }
            Ok(())
        })?;
    }
    println!();
    for name in failures {
        println!("failed: {name}");
    }
    Ok(())
}

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: u32,
    skipped: u32,
}

impl Tally {
    /// Counts an outcome, and returns its verdict.
    fn add(&mut self, outcome: Outcome) -> String {
        let (count, verdict) = match outcome {
            Outcome::Passed(_) => (&mut self.passed, "ok".into()),
            Outcome::Skipped(reason) => (&mut self.skipped, format!("skipped: {reason}")),
            Outcome::Failed(report) => (&mut self.failed, format!("FAILED\n{report}\n")),
        };
        *count += 1;
        verdict
    }

    /// Counts a line such as `test result: ok. 3 passed; 0 failed; 1 ignored; ...`.
    fn add_libtest_summary(&mut self, line: &str) {
        let Some(summary) = line.strip_prefix("test result: ") else { return };
        let words: Vec<_> = summary.split([' ', ';']).collect();
        for pair in words.windows(2) {
            match (pair[0].parse::<u32>(), pair[1]) {
                (Ok(count), "passed") => self.passed += count,
                (Ok(count), "failed") => self.failed += count,
                (Ok(count), "ignored") => self.skipped += count,
                _ => {}
            }
        }
    }

    /// Why the run does not pass, if it does not.
    fn objection(&self, in_ci: bool) -> Option<&'static str> {
        match self {
            Self { failed: 1.., .. } => Some("Some tests failed."),
            Self { skipped: 1.., .. } if in_ci => {
                Some("With CI=true, a skipped test fails the run.")
            }
            Self { passed: 0, skipped: 0, .. } => Some("No test matches the filter."),
            _ => None,
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summaries_add_up_and_other_lines_do_not_count() {
        let mut tally = Tally::default();
        tally.add_libtest_summary("test result: ok. 3 passed; 0 failed; 1 ignored; 9 filtered out");
        tally.add_libtest_summary("test result: FAILED. 4 passed; 2 failed; 0 ignored; 0 measured");
        tally.add_libtest_summary("a test printed: 5 passed");
        assert_eq!(tally.to_string(), "7 passed, 2 failed, 1 skipped");
    }

    #[test]
    fn a_run_fails_for_a_failure_for_no_tests_and_for_a_skip_in_ci() {
        let passes = |passed, failed, skipped, in_ci| {
            Tally { passed, failed, skipped }.objection(in_ci).is_none()
        };
        assert!(passes(1, 0, 0, true));
        assert!(passes(1, 0, 1, false));
        assert!(!passes(1, 0, 1, true));
        assert!(!passes(1, 1, 0, false));
        assert!(!passes(0, 0, 0, false));
    }
}
