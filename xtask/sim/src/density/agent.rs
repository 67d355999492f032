//! A node's policies, called as the profiler, the control loop and the engine call them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::cluster::{Amounts, Lending, Report, Watermark};
use colo_core::{
    config::Config,
    model::{Member, Members},
    policy::{
        ahead::{Ahead, Claim, REVIEW},
        eviction::{Evictor, Fate, Need, View},
        lend::{CPU_MEAN, Lender, Offer, Outlook, Supply},
        publish::{self, Overbooking},
        watermark::{Loads, Sample},
    },
    profile::forecast::{Forecast, Forecaster, STEP},
};

use super::{
    TICK,
    machine::{Machine, Running},
    plane::Plane,
};

pub(super) struct Agent {
    node: usize,
    lends: bool,
    capacity: [f64; 2],
    config: Config,
    forecasters: [Forecaster; 2],
    /// The time of the last step that they have seen, and what they made of it.
    learnt: (i64, Option<[Forecast; 2]>),
    online_cpu: Option<f64>,
    lender: Lender,
    ahead: Ahead,
    loads: Loads,
    evictor: Evictor,
    overbooking: Overbooking,
    published: Option<Amounts>,
    /// The latest, whether it was written or not.
    report: Report,
    /// When, by the real clock: that is the one by which the extender finds a report stale.
    written: Option<(Instant, Report)>,
    pub evicted: usize,
}

/// As the profiler counts.
fn cores_and_bytes(amounts: Amounts) -> [f64; 2] {
    [amounts.cpu as f64 / 1e3, amounts.memory as f64]
}

impl Agent {
    pub(super) fn new(node: usize, lends: bool, capacity: Amounts) -> Self {
        let config = Config::default();
        Self {
            node,
            lends,
            capacity: cores_and_bytes(capacity),
            forecasters: [(); 2].map(|()| Forecaster::new(config.forecast.miss_rate.fraction())),
            config,
            learnt: (0, None),
            online_cpu: None,
            lender: Lender::default(),
            ahead: Ahead::of_cpu(),
            loads: Loads::default(),
            evictor: Evictor::default(),
            published: None,
            overbooking: Overbooking::default(),
            report: Report::default(),
            written: None,
            evicted: 0,
        }
    }

    /// Takes online's use in a step that is over.
    pub(super) fn learn(&mut self, used: Amounts) {
        let (time, used) = (self.learnt.0 + STEP, cores_and_bytes(used));
        let observe = |at: usize| self.forecasters[at].observe(time, used[at], self.capacity[at]);
        let forecasts = [0, 1].map(observe);
        self.learnt = (time, Some(forecasts));
    }

    /// In cores, by path.
    pub(super) fn quotas(&self) -> &BTreeMap<String, f64> {
        self.ahead.limits()
    }

    pub(super) fn lendable(&self) -> u64 {
        self.report.cpu.lendable
    }

    pub(super) fn is_shut(&self) -> bool {
        !self.lends
            || self.report.cpu.watermark.max(self.report.memory.watermark) > Watermark::Below
    }

    /// Whether the cluster has been told that this much batch may be bound here.
    pub(super) fn takes(&self, all: Amounts) -> bool {
        !self.is_shut() && self.published.is_some_and(|it| it.zip(all, u64::max) == it)
    }

    /// Returns whether it has told the cluster anything.
    pub(super) fn tick(
        &mut self,
        now: Duration,
        machine: &mut Machine,
        plane: &mut dyn Plane,
    ) -> Result<bool> {
        if std::mem::take(&mut machine.has_changed) {
            self.loads.take_cpu(&sample(now - TICK, machine, |it| it.cpu));
            self.loads.take_memory(&sample(now, machine, |it| it.memory));
        }
        let needs = self.loads.needs(now, &self.config.kubernetes);
        let outlook = self.outlook(now, machine);
        if now.as_secs().is_multiple_of(REVIEW.as_secs()) {
            self.act_ahead(now, machine, &outlook.cpu);
        }
        let has_written = self.tell(now, outlook, machine.booked(), plane)?;
        if !needs.is_empty() || self.evictor.victims().next().is_some() {
            self.evict(now, &needs, machine, plane)?;
        }
        Ok(has_written)
    }

    fn outlook(&mut self, now: Duration, machine: &Machine) -> Outlook {
        let forecasts = self.learnt.1.expect("there is a warm-up");
        let [[cpu, memory], batch] = [machine.online, machine.batch()].map(cores_and_bytes);
        let mean = self.online_cpu.get_or_insert(cpu);
        *mean += (cpu - *mean) * TICK.div_duration_f64(CPU_MEAN);
        let online = [*mean, memory];
        let supply = |at: usize| Supply {
            capacity: self.capacity[at],
            online: online[at],
            batch: batch[at],
            forecast: forecasts[at],
        };
        let [cpu, memory] = [0, 1].map(supply);
        self.lender.update(now, &self.config.forecast, cpu, memory)
    }

    fn act_ahead(&mut self, now: Duration, machine: &Machine, offer: &Offer) {
        if self.ahead.observe(now, offer) {
            let least = self.config.interference.floor.fraction();
            let claims = machine.pods.iter().filter_map(|Running { member, used, .. }| {
                let used = used.cpu as f64 / 1e3;
                Some(Claim { path: &member.path, level: member.level?, used, least })
            });
            self.ahead.review(offer, claims.collect());
        }
    }

    fn tell(
        &mut self,
        now: Duration,
        outlook: Outlook,
        bound: Amounts,
        plane: &mut dyn Plane,
    ) -> Result<bool> {
        let loads = self.loads.latest().expect("both have been sampled");
        let [(cpu, cpu_wish), (memory, memory_wish)] =
            publish::offers(&self.config.kubernetes, loads, Some(outlook), 0.0);
        let (mut report, mut has_written) = (Report { cpu, memory, ..Report::default() }, false);
        if self.lends {
            report.state = Lending::Lending;
            self.overbooking.shut(now, &mut report, bound);
            let amounts = publish::resources([cpu_wish, memory_wish], self.published, bound);
            if self.published.replace(amounts) != Some(amounts) {
                plane.publish(self.node, amounts)?;
                has_written = true;
            }
        }
        if self.written.as_ref().is_none_or(|(at, it)| publish::is_due(it, &report, at.elapsed())) {
            plane.report(self.node, &report)?;
            (self.written, has_written) = (Some((Instant::now(), report.clone())), true);
        }
        self.report = report;
        Ok(has_written)
    }

    /// A victim takes all of its grace period.
    fn evict(
        &mut self,
        now: Duration,
        needs: &[Need],
        machine: &mut Machine,
        plane: &mut dyn Plane,
    ) -> Result<()> {
        let members: &Members = &machine.pods.iter().map(|it| it.member.clone()).collect();
        let is_populated = &|member: &Member| members.get(&member.path).is_some();
        let view =
            View { now, config: &self.config.eviction, members, needs, off: false, is_populated };
        self.evictor.review(&view);
        for victim in self.evictor.choose(&view).0 {
            let pod = victim.member.pod.as_deref().expect("all are pods");
            plane.evict(self.node, pod, victim.grace)?;
            machine.kill_at(&victim.member.path, now + victim.grace);
            self.evicted += 1;
            self.evictor.begin(now, victim);
        }
        for member in self.evictor.victims().map(|it| it.member.clone()).collect::<Vec<_>>() {
            let fate = if is_populated(&member) { Fate::Alive } else { Fate::Gone };
            self.evictor.advance(&view, &member.path, fate);
        }
        Ok(())
    }
}

fn sample(since: Duration, machine: &Machine, of: fn(Amounts) -> u64) -> Sample<'_> {
    Sample {
        since,
        capacity: of(machine.capacity),
        used: of(machine.online + machine.batch()),
        batch: machine.pods.iter().map(|it| (&it.member, of(it.used))).collect(),
    }
}
