//! Runs the slow controllers, and enters or leaves a dry run as a Kubernetes node's labels ask.

use std::sync::Arc;

use anyhow::Result;
use colo_common::kernel::Congestion;
use colo_core::model::Event;

use super::{
    engine::{Engine, Stale},
    fast_loop::FastLoop,
    kubernetes::Kubernetes,
};
use crate::{
    actuator::LastingPlan,
    controllers::{SlowNews, Tick},
    input::Input,
    kernel::{NodeView, traffic::Totals},
};

impl Engine {
    pub(super) fn run_controllers(
        &mut self,
        input: &Input,
        stale: Stale,
        is_due: bool,
        traffic: Option<&(Totals, Congestion)>,
    ) {
        let news = SlowNews {
            is_due,
            is_afresh: stale == Stale::ALL,
            reloads: self.reloads,
            network: stale.network,
            inventory: &self.inventory,
            overrides: &self.overrides,
            tenants: &self.tenants,
            are_tenants_new: std::mem::take(&mut self.are_tenants_new),
            has_run_jobs: self.last_job.is_some(),
            traffic,
            fast: &self.report,
        };
        let now = self.started.elapsed();
        for (index, controller) in self.controllers.iter_mut().enumerate() {
            // A second try sees the files of a cgroup controller that the first has enabled.
            for news in [news, SlowNews { traffic: None, ..news }] {
                let (node, mut plan) = (NodeView::default(), LastingPlan::new());
                if !controller.plan(
                    &mut Tick::new(now, input, &node, &self.actuator, &self.log, news),
                    &mut plan,
                ) {
                    break;
                }
                let outcome = self.actuator.apply(index, plan);
                controller.report(&outcome, &mut self.slow);
                if !outcome.is_stale {
                    break;
                }
            }
            // A starting pod needs its limits and its class, and need not wait for the rest.
            if is_due && controller.status().0 == ["scheduler"] {
                self.kubernetes
                    .iter()
                    .for_each(|kubernetes| kubernetes.release_pods(&input.members));
            }
        }
        self.slow.has_run = true;
        self.actuator.finish_pass();
    }

    /// Returns whether the mode has changed.
    pub(super) fn follow_mode(&mut self) -> bool {
        let wanted = self.kubernetes.as_ref().map(Kubernetes::wants_dry_run);
        let is_due = wanted.is_some_and(|wanted| wanted != self.options.dry_run);
        let outcome = if is_due { self.switch_mode() } else { Ok(()) };
        self.mode_problem = outcome.err().map(|error| format!("cannot switch modes: {error:#}"));
        is_due && self.mode_problem.is_none()
    }

    fn switch_mode(&mut self) -> Result<()> {
        let (dry_run, api) = (!self.options.dry_run, self.kubernetes.as_ref().map(Kubernetes::api));
        let (baselines, latency) = (Arc::clone(&self.baselines), self.latency.clone());
        let start = || FastLoop::start(dry_run, &self.log, baselines, latency, api);
        let fast_loop = self.actuator.switch_mode(start)?;
        for problem in std::mem::replace(&mut self.fast_loop, fast_loop).stop() {
            self.log.record(Event::warning(problem));
        }
        self.options.dry_run = dry_run;
        self.log.record(Event::state(if dry_run {
            "began a dry run"
        } else {
            "ended the dry run"
        }));
        Ok(())
    }
}
