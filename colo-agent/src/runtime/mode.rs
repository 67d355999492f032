//! Enters and leaves a dry run while the agent runs, as a Kubernetes node's labels ask.

use std::sync::Arc;

use anyhow::Result;
use colo_core::model::Event;

use super::{control::Control, engine::Engine, kubernetes::Kubernetes, memory::Memory};
use crate::actuator::Enforcer;

impl Engine {
    /// Returns whether the mode has changed.
    pub(super) fn follow_mode(&mut self) -> bool {
        let wanted = self.kubernetes.as_ref().map(Kubernetes::wants_dry_run);
        let is_due = wanted.is_some_and(|wanted| wanted != self.options.dry_run);
        let outcome = if is_due { self.switch_mode() } else { Ok(()) };
        let failure = outcome.as_ref().err().map(|it| format!("cannot switch modes: {it:#}"));
        self.mode_problems = Vec::from_iter(failure);
        if let Some(enforcer) = &mut self.retiring {
            self.mode_problems.extend(enforcer.undo_all());
        }
        self.retiring.take_if(|_| self.mode_problems.is_empty());
        is_due && outcome.is_ok()
    }

    /// Whether this is a dry run, and all from before it has been put back.
    pub(super) fn is_undone(&self) -> bool {
        self.options.dry_run && self.retiring.is_none()
    }

    fn switch_mode(&mut self) -> Result<()> {
        let dry_run = !self.options.dry_run;
        if !dry_run && self.retiring.is_none() {
            self.retiring =
                Some(Enforcer::open(&self.lock, &self.options.state_dir, self.log.clone())?);
        }
        let api = self.kubernetes.as_ref().map(Kubernetes::api);
        let control = Control::start(dry_run, &self.log, Arc::clone(&self.baselines), api)?;
        for problem in std::mem::replace(&mut self.control, control).stop() {
            self.log.record(Event::warning(problem));
        }
        std::mem::swap(&mut self.enforcer, &mut self.retiring);
        self.options.dry_run = dry_run;
        (self.cpu, self.cache, self.io) = <_>::default();
        self.memory = Memory::new();
        self.log.record(Event::state(if dry_run {
            "began a dry run"
        } else {
            "ended the dry run"
        }));
        Ok(())
    }
}
