//! What the fast policies want done to batch, merged.
//!
//! In every tick each policy states all that it wants, and whatever nobody asks for any more is
//! lifted. Of two requests for one workload, the tighter holds.

use std::collections::{BTreeMap, BTreeSet};

use colo_common::units::format_bytes;

use super::eviction::{Cause, Need};
use crate::model::{Cgroup, CpuSet, HostKnob, Knob, Knobs, Members, Quota, Setting, cgroup};

/// How far the memory cap of a victim, or of a lock's holder, is raised.
const ROOM_TO_EXIT: u64 = 16 << 20;

/// A throttled CPU can overrun its quota by a tick, which is 10 ms at most, and the kernel pays
/// those debts one CPU after another. With this much quota a CPU, that takes two periods of 100 ms.
const MIN_MILLICORES_PER_CPU: u64 = 50;

/// The evidence for a step back from CPU suppression.
pub const EASING: &str = "online work no longer waits behind it";

/// Each host-wide value, with its evidence.
pub type HostPlan = BTreeMap<HostKnob, (String, String)>;

/// By workload path: millicores, and the evidence.
pub type Quotas = BTreeMap<String, (u64, String)>;

/// By the path of a batch workload: those of the online workloads that it has harmed.
pub type Victims = BTreeMap<String, BTreeSet<String>>;

/// Each request is kept by workload path, with its evidence.
#[derive(Debug, Default)]
pub struct ControlPlan {
    pub cpus: BTreeMap<String, (CpuSet, String)>,
    pub quotas: Quotas,
    /// On memory, in bytes.
    caps: BTreeMap<String, (u64, String)>,
    pub pauses: BTreeMap<String, String>,
    /// On each disk, in bytes a second. The disk's own controller applies them.
    pub disk_limits: BTreeMap<String, (u64, String)>,
    /// The online workloads for whose sake each is held back.
    pub victims: Victims,
    /// Victims that somebody else froze.
    pub thaws: BTreeSet<String>,
    /// Those that hold a lock which online work wants.
    pub released: BTreeSet<String>,
    /// The same, with those that have had all the help that they may.
    pub lock_holders: BTreeSet<String>,
    /// Whether an experiment is in progress, which a second one would spoil.
    pub has_experiment: bool,
    /// Those that are proven to raise some workload's CPI, and so lose cache too.
    pub culprits: BTreeSet<String>,
    /// The evidence for some suppression in force, whether it takes cores or sets a quota.
    pub harm: Option<String>,
    pub needs: Vec<Need>,
    pub host: HostPlan,
    /// The quotas that answer interference, and no others.
    pub interference_quotas: Quotas,
    /// Throttled workloads that got more quota than was asked for, since they cannot be confined.
    pub unconfined: Vec<String>,
    /// Values that are written as they are. Each of these files has one controller.
    pub settings: Knobs,
}

impl ControlPlan {
    pub fn throttle(&mut self, path: &str, millicores: u64, evidence: &str) {
        if self.quotas.get(path).is_none_or(|(other, _)| millicores < *other) {
            self.quotas.insert(path.into(), (millicores, evidence.into()));
        }
    }

    /// Leaves each throttled workload no more CPUs than its quota can serve. One that cannot be
    /// confined gets more quota instead, and is returned.
    pub fn confine_throttled(
        &mut self,
        members: &Members,
        allowed: impl Fn(&str) -> CpuSet,
        can_confine: impl Fn(&str) -> bool,
    ) -> Vec<String> {
        let mut raised = Vec::new();
        // Parents come first, so that a workload's CPUs are among those of the one that it is in.
        for (path, (millicores, evidence)) in &mut self.quotas {
            let mut around = [path.as_str()].into_iter().chain(cgroup::ancestors(path));
            let own = allowed(path);
            let confined = around.find_map(|it| self.cpus.get(it)).map(|(cpus, _)| cpus);
            let cpus: Vec<_> = own.intersection(confined.unwrap_or(&own)).copied().collect();
            let most = usize::try_from(*millicores / MIN_MILLICORES_PER_CPU).unwrap_or(usize::MAX);
            if cpus.len() <= most.max(1) {
                continue;
            }
            if can_confine(path) {
                // The id spreads several workloads over the CPUs, the same way in every tick.
                let first = members.get(path).map_or(0, |it| it.cgroup.id % cpus.len() as u64);
                let turned = cpus.into_iter().cycle().skip(first.try_into().unwrap_or(0));
                self.cpus
                    .insert(path.clone(), (turned.take(most.max(1)).collect(), evidence.clone()));
            } else {
                *millicores = MIN_MILLICORES_PER_CPU * cpus.len() as u64;
                raised.push(path.clone());
            }
        }
        raised
    }

    /// `bytes` is a whole number of pages.
    pub fn cap(&mut self, path: &str, bytes: u64, evidence: &str) {
        if self.caps.get(path).is_none_or(|(other, _)| bytes < *other) {
            self.caps.insert(path.into(), (bytes, evidence.into()));
        }
    }

    pub fn limit_disk(&mut self, path: &str, rate: u64, evidence: &str) {
        if self.disk_limits.get(path).is_none_or(|(other, _)| rate < *other) {
            self.disk_limits.insert(path.into(), (rate, evidence.into()));
        }
    }

    pub fn blame(&mut self, culprit: &str, victim: &str) {
        self.victims.entry(culprit.into()).or_default().insert(victim.into());
    }

    pub fn pause(&mut self, path: &str, evidence: &str) {
        self.pauses.insert(path.into(), evidence.into());
    }

    /// Nobody is evicted for what a throttle that never took hold did not cure.
    pub fn excuse(&mut self, is_unrestrained: impl Fn(&str) -> bool) {
        self.needs.retain_mut(|need| {
            if need.cause == Cause::Interference {
                need.candidates.retain(|(path, _)| !is_unrestrained(path));
            }
            !need.candidates.is_empty()
        });
    }

    /// Lets a workload that is being evicted run, so that it can act on SIGTERM.
    pub fn thaw(&mut self, path: &str) {
        self.pauses.retain(|paused, _| !cgroup::is_within(path, paused));
        self.quotas.remove(path);
        self.caps.entry(path.into()).and_modify(|(bytes, _)| *bytes += ROOM_TO_EXIT);
    }

    /// Lifts what would keep a workload from finishing with a lock that online work wants.
    pub fn release(&mut self, path: &str) {
        let is_elsewhere = |held: &String| !cgroup::is_within(path, held);
        self.pauses.retain(|held, _| is_elsewhere(held));
        self.quotas.retain(|held, _| is_elsewhere(held));
        // With no cap at all, a job that holds a lock could take the node's last memory.
        let caps = self.caps.iter_mut().filter(|(held, _)| !is_elsewhere(held));
        caps.for_each(|(_, (bytes, _))| *bytes += ROOM_TO_EXIT);
        self.released.insert(path.into());
    }

    /// `original` gives the value that a knob would have without Colo. A measure against a workload that is
    /// not batch comes to nothing, whichever policy made it.
    pub fn knobs(
        &self,
        members: &Members,
        original: impl Fn(&Cgroup, Knob) -> Option<String>,
    ) -> Knobs {
        let batch = |path: &str| members.get_batch(path);
        let mut knobs = Knobs::new();
        let mut set = |path: &str, knob, value: String, action: String, evidence: &str| {
            if let Some(member) = batch(path) {
                let setting =
                    Setting { workload: path.into(), value, action, evidence: evidence.into() };
                knobs.insert((member.cgroup.clone(), knob), setting);
            }
        };
        for (path, (cpus, evidence)) in &self.cpus {
            set(
                path,
                Knob::Cpus,
                cpus.to_string(),
                format!(
                    "{} CPUs {cpus}",
                    if evidence == EASING { "let it back onto" } else { "confined it to" }
                ),
                evidence,
            );
        }
        for (path, (millicores, evidence)) in &self.quotas {
            let own = batch(path).and_then(|member| original(&member.cgroup, Knob::Quota));
            let own = own.and_then(|text| text.parse().ok());
            let quota = own.unwrap_or(Quota::NONE).at_most(*millicores);
            let verb = if evidence == EASING { "eased its throttle" } else { "throttled it" };
            let action = format!("{verb} to {:.2} CPUs", *millicores as f64 / 1e3);
            set(path, Knob::Quota, quota.to_string(), action, evidence);
            // The kernel refuses a quota below the burst.
            let burst = batch(path).and_then(|member| original(&member.cgroup, Knob::Burst));
            if burst.and_then(|text| text.parse().ok()) > quota.micros {
                set(path, Knob::Burst, "0".into(), "took away its burst".into(), evidence);
            }
        }
        for (path, (bytes, evidence)) in &self.caps {
            let own = batch(path).and_then(|member| original(&member.cgroup, Knob::High));
            if own.is_some_and(|own| *bytes < own.parse().unwrap_or(u64::MAX)) {
                let action = format!("capped its memory at {}", format_bytes(*bytes));
                set(path, Knob::High, bytes.to_string(), action, evidence);
            }
        }
        for (path, evidence) in &self.pauses {
            if batch(path).is_some_and(|member| member.may_pause) {
                set(path, Knob::Freeze, "1".into(), "paused it".into(), evidence);
            }
        }
        for path in &self.thaws {
            set(path, Knob::Freeze, "0".into(), "thawed it".into(), "it is being evicted");
        }
        let allowed = self.settings.iter().filter(|((_, knob), setting)| {
            !matches!(knob, Knob::IoMax(..)) || members.is_batch(&setting.workload)
        });
        knobs.extend(allowed.map(|(key, setting)| (key.clone(), setting.clone())));
        knobs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Member;

    #[test]
    fn a_burst_that_would_block_a_throttle_goes_with_it() {
        let members = Members::from_iter([Member::sample("job", 1)]);
        let mut measures = ControlPlan::default();
        measures.throttle("job", 100, "harm");
        let values = |burst: &str| {
            let original = |_: &Cgroup, knob| {
                Some(if knob == Knob::Burst { burst } else { "50000 100000" }.into())
            };
            measures.knobs(&members, original).into_values().map(|it| it.value).collect::<Vec<_>>()
        };
        assert_eq!(values("10000"), ["10000 100000"]);
        assert_eq!(values("10001"), ["10000 100000", "0"]);
    }

    #[test]
    fn a_throttled_workload_keeps_only_the_cpus_that_its_quota_can_serve() {
        let members = Members::from_iter([Member::sample("job", 1)]);
        let outcome = |millicores, cpus: u32, can_confine| {
            let mut measures = ControlPlan::default();
            measures.throttle("job", millicores, "harm");
            let raised =
                measures.confine_throttled(&members, |_| (0..cpus).collect(), |_| can_confine);
            assert_eq!(raised.is_empty(), measures.quotas["job"].0 == millicores);
            (measures.cpus.get("job").map(|(cpus, _)| cpus.len()), measures.quotas["job"].0)
        };
        assert_eq!(outcome(100, 192, true), (Some(2), 100));
        assert_eq!(outcome(10, 192, true), (Some(1), 10));
        assert_eq!(outcome(100, 2, true), (None, 100));
        assert_eq!(outcome(100, 192, false), (None, 9600));
    }

    #[test]
    fn the_tighter_request_holds_and_only_willing_batch_is_touched() {
        let service = Member { may_pause: false, ..Member::sample("service", 2) };
        let members =
            Members::from_iter([Member::sample("web", 0), Member::sample("job", 1), service]);
        let mut measures = ControlPlan::default();
        for path in ["web", "job", "service", "gone"] {
            measures.throttle(path, 200, "first");
            measures.throttle(path, 900, "second");
            measures.pause(path, "an experiment");
        }
        let knobs = measures.knobs(&members, |_, _| Some("max 50000".into()));
        let knobs: Vec<_> = knobs.values().map(|it| (&*it.workload, &*it.value)).collect();
        assert_eq!(knobs, [("job", "1"), ("job", "10000 50000"), ("service", "10000 50000")]);
    }
}
