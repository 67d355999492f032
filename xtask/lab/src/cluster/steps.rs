//! A story in named steps, so that many checks share one start-up.

use std::time::Instant;

use anyhow::{Result, ensure};

#[derive(Default)]
#[must_use = "a failed step fails the test only through `finish`"]
pub struct Steps {
    failed: Vec<String>,
}

impl Steps {
    /// Reports the step by name, and returns whether it passed. The story goes on either way.
    pub fn run(&mut self, name: &str, step: impl FnOnce() -> Result<()>) -> bool {
        let started = Instant::now();
        let result = step();
        let seconds = started.elapsed().as_secs_f64();
        match &result {
            Ok(()) => println!("     {name} ({seconds:.1} s) ... ok"),
            Err(error) => {
                println!("     {name} ({seconds:.1} s) ... FAILED\n{error:#}");
                self.failed.push(name.into());
            }
        }
        result.is_ok()
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failed.is_empty(), "these steps failed: {}", self.failed.join("; "));
        Ok(())
    }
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
}
