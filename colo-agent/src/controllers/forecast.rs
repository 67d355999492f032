//! Feeds the policy that acts ahead of a forecast peak, and passes on its limits.

use std::{collections::BTreeMap, time::Duration};

use colo_common::units::format_bytes;
use colo_core::{
    model::{Event, Feature, FeatureName, Knob},
    policy::{
        ahead::{Ahead, Claim, REVIEW},
        lend::Offer,
        whole,
    },
};

use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    kernel::cgroup::ReadCgroup,
};

const MIB: u64 = 1 << 20;
/// What a held workload has beyond what it cannot give up: room for its programs.
const ROOM: u64 = 32 * MIB;

struct Resource {
    policy: Ahead,
    /// Why it throttles for a peak, if it does.
    evidence: Option<String>,
}

impl Resource {
    fn observe(
        &mut self,
        tick: &Tick,
        offer: &Offer,
        (name, show): (&str, fn(f64) -> String),
    ) -> bool {
        let expects_peak = self.policy.observe(tick.now, offer);
        if expects_peak && self.evidence.is_none() {
            let [now, peak] = [offer.supply.online, offer.supply.forecast.expected].map(show);
            let evidence = format!("online is forecast to go from {now} to {peak} within the hour");
            let message =
                format!("a {name} peak is coming, and batch may have {}", show(offer.allowance));
            tick.log.record(Event::state(message).because(&evidence));
            self.evidence = Some(evidence);
        } else if !expects_peak && self.evidence.take().is_some() {
            tick.log.record(Event::state(format!("the {name} peak is over")));
        }
        expects_peak
    }
}

pub(super) struct PeakThrottle {
    cpu: Resource,
    memory: Resource,
    reviewed: Option<Duration>,
    /// By cgroup id: the CPU time that it had used at the last review.
    cpu_times: BTreeMap<u64, Duration>,
}

impl Default for PeakThrottle {
    fn default() -> Self {
        let [cpu, memory] =
            [Ahead::of_cpu(), Ahead::of_memory()].map(|policy| Resource { policy, evidence: None });
        Self { cpu, memory, reviewed: None, cpu_times: BTreeMap::new() }
    }
}

impl Controller<Fast> for PeakThrottle {
    const FEATURES: &[&str] = &[];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Forecast);

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let input = tick.input;
        let is_on = |feature| !input.is_off(feature);
        let Some(outlook) = tick.news.outlook.filter(|_| input.config.forecast.act_ahead) else {
            return *self = Self::default();
        };
        if self.reviewed.is_none_or(|at| tick.now >= at + REVIEW) {
            let span = tick.now - self.reviewed.replace(tick.now).unwrap_or_default();
            self.review_cpu(tick, &outlook.cpu, span);
            self.review_memory(tick, &outlook.memory);
        }
        if let Some(evidence) = self.cpu.evidence.as_ref().filter(|_| is_on(FeatureName::Cpu)) {
            for (path, cores) in self.cpu.policy.limits() {
                plan.throttle(path, whole(cores * 1e3), evidence);
            }
        }
        if let Some(evidence) = self.memory.evidence.as_ref().filter(|_| is_on(FeatureName::Memory))
        {
            for (path, bytes) in self.memory.policy.limits() {
                plan.cap(path, whole(*bytes).next_multiple_of(MIB), evidence);
            }
        }
    }

    fn report(&mut self, _: &FastOutcome, report: &mut FastReport) -> Status {
        report.expects_peak = self.cpu.evidence.is_some();
        Status::default()
    }
}

impl PeakThrottle {
    fn review_cpu(&mut self, tick: &Tick, offer: &Offer, span: Duration) {
        let earlier = std::mem::take(&mut self.cpu_times);
        if !self.cpu.observe(tick, offer, ("CPU", |cores| format!("{cores:.1} CPUs"))) {
            return;
        }
        let least = tick.input.config.interference.floor.fraction();
        let jobs = tick.input.members.batch().filter(|(it, _)| !it.holds_others);
        let claims = jobs.filter_map(|(member, level)| {
            tick.node.cgroup(&member.cgroup).knob(Knob::Quota)?;
            let time = Duration::from_micros(tick.node.cpu_usage(&member.cgroup)?);
            self.cpu_times.insert(member.cgroup.id, time);
            let used = time.saturating_sub(*earlier.get(&member.cgroup.id)?).div_duration_f64(span);
            Some(Claim { path: &member.path, level, used, least })
        });
        self.cpu.policy.review(offer, claims.collect());
    }

    fn review_memory(&mut self, tick: &Tick, offer: &Offer) {
        if !self.memory.observe(tick, offer, ("memory", |bytes| format_bytes(whole(bytes)))) {
            return;
        }
        let node = tick.node.memory().unwrap_or_default();
        let mut swap_free = node.swap_free;
        let jobs = tick.input.members.batch().filter(|(it, _)| !it.holds_others);
        let claims = jobs.filter_map(|(member, level)| {
            let usage = tick.node.memory_usage(&member.cgroup)?;
            // Under what it can give up a cap only stalls it, and a long reclaim holds up its cgroup.
            let swapped = usage.swappable.min(swap_free).min(node.total / 100);
            swap_free -= swapped;
            let given = (usage.cache + swapped).min(node.total / 50);
            let pinned = usage.charged.saturating_sub(usage.cache + swapped);
            let least = usage.charged.saturating_sub(given).max(pinned + ROOM.min(given));
            let used = usage.charged.saturating_sub(usage.inactive);
            Some(Claim {
                path: &member.path,
                level,
                used: used as f64,
                least: least.max(ROOM) as f64,
            })
        });
        self.memory.policy.review(offer, claims.collect());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use colo_core::{
        model::{Cgroup, Member},
        policy::lend::Supply,
        profile::forecast::{Forecast, Method},
    };

    use super::*;
    use crate::{
        actuator::{FastActuator, TransientPlan},
        api::events::Log,
        controllers::{FastNews, FastReport, Tick},
        input::Input,
        kernel::{NodeView, cgroup::ReadCgroup},
    };

    fn offer(capacity: f64, expected: f64) -> Offer {
        let forecast = Forecast { bound: expected, expected, method: Method::Trees };
        let supply = Supply { capacity, online: 0.0, batch: 0.0, forecast };
        Offer { supply, reserve: 0.0, allowance: capacity - expected, lendable: 0.0 }
    }

    #[test]
    fn a_forecast_peak_shrinks_cpu_memory_and_cache_until_the_outlook_is_withdrawn() {
        let directory = tempfile::tempdir().unwrap();
        let write =
            |file: &str, text: String| fs::write(directory.path().join(file), text).unwrap();
        write("cpu.max", "max 100000".into());
        write("memory.high", "max".into());
        write("memory.current", (900 * MIB).to_string());
        write("memory.stat", String::new());
        let job = Member {
            cgroup: Cgroup::at(directory.path().into()).unwrap(),
            ..Member::sample("job", 1)
        };
        let (input, log) =
            (Input { members: [job].into_iter().collect(), ..Input::default() }, Log::default());
        let (mut controller, actuator) =
            (PeakThrottle::default(), FastActuator::open(true, &log, None).unwrap());
        let mut turn = |seconds: u64, outlook| {
            write("cpu.stat", format!("usage_usec {}", seconds * 8_000_000));
            let (node, news) = (NodeView::default(), FastNews { outlook, ..<_>::default() });
            let mut tick =
                Tick::new(Duration::from_secs(seconds), &input, &node, &actuator, &log, &news);
            let (mut plan, mut report) = <(TransientPlan, FastReport)>::default();
            controller.plan(&mut tick, &mut plan);
            controller.report(actuator.outcome(), &mut report);
            let knobs = plan.knobs(&input.members, |cgroup, knob| cgroup.knob(knob));
            (report.expects_peak, knobs.into_values().map(|it| it.value).collect::<Vec<_>>())
        };
        let outlook = |share: f64| {
            Some(colo_core::policy::lend::Outlook {
                cpu: offer(8.0, 8.0 * share),
                memory: offer(1e9, 1e9 * share),
            })
        };
        assert_eq!(turn(0, outlook(0.0)), (false, vec![]));
        turn(3620, outlook(0.75));
        assert_eq!(
            turn(3640, outlook(0.75)),
            (true, vec!["200000 100000".into(), (900 * MIB).to_string()])
        );
        assert_eq!(turn(3641, None), (false, vec![]));
    }
}
