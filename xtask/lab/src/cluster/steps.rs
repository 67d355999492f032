//! A story in named steps, so that many checks share one start-up.

use std::{thread, time::Instant};

use anyhow::{Result, ensure};

#[derive(Default)]
#[must_use = "a failed step fails the test only through `finish`"]
pub struct Steps {
    failed: Vec<String>,
}

impl Steps {
    /// Reports the step by name, and returns whether it passed. The story goes on either way.
    pub fn run(&mut self, name: &str, step: impl FnOnce() -> Result<()>) -> bool {
        let passed = report(name, step);
        if !passed {
            self.failed.push(name.into());
        }
        passed
    }

    /// Runs each on a thread of its own, and returns when all have ended.
    pub fn side_by_side<'a, F>(&mut self, steps: impl IntoIterator<Item = (&'a str, F)>)
    where
        F: FnOnce() -> Result<()> + Send,
    {
        thread::scope(|scope| {
            let mut running = Vec::new();
            for (name, step) in steps {
                running.push((name, scope.spawn(move || report(name, step))));
            }
            for (name, step) in running {
                if !step.join().unwrap_or(false) {
                    self.failed.push(name.into());
                }
            }
        });
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failed.is_empty(), "these steps failed: {}", self.failed.join("; "));
        Ok(())
    }
}

fn report(name: &str, step: impl FnOnce() -> Result<()>) -> bool {
    let started = Instant::now();
    let result = step();
    let seconds = started.elapsed().as_secs_f64();
    match &result {
        Ok(()) => println!("     {name} ({seconds:.1} s) ... ok"),
        Err(error) => println!("     {name} ({seconds:.1} s) ... FAILED\n{error:#}"),
    }
    result.is_ok()
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn a_failed_step_fails_the_story_but_does_not_hide_the_next() {
        let mut steps = Steps::default();
        assert!(!steps.run("first", || bail!("no")));
        assert!(steps.run("second", || Ok(())));
        assert_eq!(steps.finish().unwrap_err().to_string(), "these steps failed: first");
    }

    #[test]
    fn a_step_that_fails_beside_others_is_named() {
        let mut steps = Steps::default();
        let step = |passes: bool| move || if passes { Ok(()) } else { bail!("no") };
        steps.side_by_side([("first", step(true)), ("second", step(false))]);
        assert_eq!(steps.finish().unwrap_err().to_string(), "these steps failed: second");
    }
}
