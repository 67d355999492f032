//! The host-wide settings: the kernel's search for an idle CPU, and where its own threads run.

use std::time::Duration;

use colo_core::{
    model::{FeatureName, Health, HostKnob},
    policy::{idle_search::IdleSearch, measures::ControlPlan},
};

use super::{affinity::Affinity, probe::Occupancy};
use crate::{
    controllers::Tick,
    kernel::{
        cgroup::ReadCgroup,
        host::{self, NO_SIS_UTIL},
    },
};

/// How often to look whether batch that does not run is still there, and whether debugfs is.
const RECHECK: Duration = Duration::from_secs(1);
/// Under lockdown the kernel logs each refusal.
const RETRY: Duration = Duration::from_secs(3600);
/// Each change patches the kernel's code, so the settings outlast the gap between short jobs.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Host {
    search: IdleSearch,
    checked_at: Option<Duration>,
    /// When some batch workload last had a process.
    batch_seen_at: Option<Duration>,
    /// Why the scheduler's features cannot be read.
    refusal: Option<String>,
    /// When they were last read, if debugfs is mounted.
    read_at: Option<Duration>,
    has_khugepaged: bool,
    health: Option<Health>,
}

impl Host {
    pub(super) fn tick(
        &mut self,
        tick: &Tick,
        occupancy: Option<&Occupancy>,
        affinity: &Affinity,
        plan: &mut ControlPlan,
    ) {
        let (input, config) = (tick.input, &tick.input.config.interference);
        let cpus: usize = affinity.cores.iter().map(|core| core.cpus.len()).sum();
        if cpus < 2 || input.is_off(FeatureName::Cpu) {
            return *self = Self::default();
        }
        let period = input.members.stretch(RECHECK);
        if tick.news.is_new_input || self.checked_at.is_none_or(|at| tick.now >= at + period) {
            self.checked_at = Some(tick.now);
            if input.members.outermost_batch().any(|it| it.cgroup.is_populated()) {
                self.batch_seen_at = Some(tick.now);
            }
            let is_mounted = host::has_debugfs();
            if config.idle_search
                && !(is_mounted && self.read_at.is_some_and(|at| tick.now < at + RETRY))
            {
                self.refusal =
                    host::read(HostKnob::SisUtil).err().map(|error| format!("{error:#}"));
                self.read_at = is_mounted.then_some(tick.now);
            }
            self.has_khugepaged =
                config.confine_kernel_threads && matches!(host::khugepaged(), Ok(Some(_)));
        }
        if let Some(occupancy) = occupancy {
            self.batch_seen_at = occupancy.has_batch.then_some(tick.now).or(self.batch_seen_at);
            let shared = affinity.cores.iter().flat_map(|core| core.cpus.iter());
            let used: f64 =
                shared.filter_map(|&cpu| occupancy.all_but_batch.get(cpu as usize)).sum();
            self.search.observe(used / cpus as f64, tick.now);
        }

        let has_batch = self.batch_seen_at.is_some_and(|at| tick.now < at + LINGER);
        self.health = match &self.refusal {
            _ if !config.idle_search => None,
            Some(cause) => Some(host::without_idle_search(cause)),
            None if !has_batch => None,
            None if self.search.is_machine_full() => {
                Some(Health::enforced("SIS_UTIL is left alone while online work fills the machine"))
            }
            None => {
                let evidence = "batch would make the kernel stop searching for an idle CPU";
                plan.host.insert(HostKnob::SisUtil, (NO_SIS_UTIL.into(), evidence.into()));
                Some(Health::enforced(format!("with {NO_SIS_UTIL} for the whole host")))
            }
        };

        if config.confine_kernel_threads && has_batch {
            let (free, left) = (affinity.kept_free(), affinity.left_to_batch());
            // Writeback serves online too, and must not queue on one CPU of a busy machine.
            if !free.is_empty() && left.len() * 4 >= cpus {
                let setting =
                    (left.to_string(), format!("CPUs {free} are kept free for online work"));
                let khugepaged = self.has_khugepaged.then_some(HostKnob::KhugepagedCpus);
                for knob in khugepaged.into_iter().chain([HostKnob::WritebackCpus]) {
                    plan.host.insert(knob, setting.clone());
                }
            }
        }
    }

    pub(super) fn health(&self) -> Option<Health> {
        self.health.clone()
    }
}
