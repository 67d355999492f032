//! Takes the snapshot of use by class. Nothing here runs, or holds memory, until somebody asks.

mod ledger;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use colo_common::kernel::delay::BUCKETS;
use colo_core::{
    model::{ByClass, Delay, Member, Members, Waits},
    policy::whole,
};
use nix::time::{ClockId, clock_gettime};

use self::ledger::Ledger;
use super::engine::Engine;
use crate::{
    api::usage::{Snapshot, Stalls},
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        delay::Delays,
        io::Counters,
        memory, occupancy,
        pressure::{Pressure, Resource},
        usage::{CpuTime, Devices, Place},
    },
};

/// A snapshot is handed out again for this many times the CPU time that it took, so that no number
/// of callers can keep the engine busy.
const REST: u32 = 20;
const MIN_REST: Duration = Duration::from_millis(200);
/// For each of three causes, a total and a histogram; and the migrations.
const DELAY_COUNTERS: usize = 3 * (1 + BUCKETS) + 1;

#[derive(Default)]
pub(super) struct Census {
    last: Snapshot,
    /// When `last` was taken, and for how long it serves.
    taken: Option<(Instant, Duration)>,
    /// The highest id of any workload then.
    newest: Option<u64>,
    devices: Option<(Instant, Devices)>,
    idle: Option<CpuTime>,
    of_disks: Counters,
    cpu: Ledger<1>,
    io: Ledger<2>,
    stalls: ByClass<Ledger<3>>,
    delay: Ledger<DELAY_COUNTERS>,
}

impl Engine {
    pub(super) fn usage(&mut self) -> Snapshot {
        let now = Instant::now();
        if self.census.taken.is_some_and(|(at, rest)| now < at + rest) {
            return self.census.last.clone();
        }
        let began = read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID);
        let (own, root, links) =
            (self.own_workload(), self.hierarchies.root(), self.link_reports());
        let batch = self.inventory.batch().count();
        let census = &mut self.census;
        let span = census.taken.map_or(Duration::ZERO, |(at, _)| now - at);
        census.last = Snapshot {
            pid: std::process::id(),
            seconds: read_clock(ClockId::CLOCK_MONOTONIC).as_secs_f64(),
            workloads: ByClass { online: self.inventory.workloads.len() - batch, batch },
            links,
            cache_bytes: occupancy::read(Path::new(occupancy::ROOT)),
            outlook: self.profiler.outlook(),
            ..std::mem::take(&mut census.last)
        };
        let members = &self.members;
        census.count_cpu(members, span);
        census.count_disk(members, now);
        census.weigh_memory(members, &self.hierarchies);
        if root.is_some_and(|root| Pressure::read(&root, Resource::Memory).is_some()) {
            census.count_stalls(members, span);
        }
        let protected = members.online().filter(|it| Some(&it.path) != own.as_ref());
        census.count_delay(protected, self.report.delays.as_ref());
        census.newest = members.iter().map(|it| it.cgroup.id).chain(census.newest).max();
        let cost = read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID).saturating_sub(began);
        census.taken = Some((now, MIN_REST.max(cost * REST)));
        census.last.clone()
    }
}

fn read_clock(clock: ClockId) -> Duration {
    clock_gettime(clock).map_or(Duration::ZERO, Into::into)
}

impl Census {
    fn newest(&self) -> u64 {
        self.newest.unwrap_or(u64::MAX)
    }

    fn count_cpu(&mut self, members: &Members, span: Duration) {
        let read = |it: &Member| Some((it.cgroup.id, [it.cgroup.stat("cpu.stat", "usage_usec")?]));
        let readings = members.outermost_batch().filter_map(read);
        let [micros] = self.cpu.advance(readings, self.newest(), u64::saturating_add);
        let Some(now) = CpuTime::read() else { return };
        self.last.cpus = now.cpus;
        let Some(cores) = self.idle.replace(now).and_then(|it| now.used_since(&it, span)) else {
            return;
        };
        let batch = (micros as f64 / 1e6).min(now.cpus as f64 * span.as_secs_f64());
        self.last.cpu_seconds.batch += batch;
        self.last.cpu_seconds.online += (cores * span.as_secs_f64() - batch).max(0.0);
    }

    fn count_disk(&mut self, members: &Members, now: Instant) {
        let newest = self.newest();
        self.devices.take_if(|(at, _)| now >= *at + Devices::RESCAN);
        let disks = &self.devices.get_or_insert_with(|| (now, Devices::find())).1.disks;
        let bytes = |counters: &Counters| {
            [0, 1].map(|way| disks.iter().map(|it| counters.get(*it)[way].bytes).sum::<u64>())
        };
        let read = |it: &Member| Some((it.cgroup.id, bytes(&Counters::of_cgroup(&it.cgroup)?)));
        let readings = members.outermost_batch().filter_map(read);
        let batch = self.io.advance(readings, newest, u64::saturating_add);
        let Some(counters) = Counters::of_disks() else { return };
        let all = self.taken.map_or([0; 2], |_| bytes(&counters.since(&self.of_disks)));
        self.of_disks = counters;
        let totals = [&mut self.last.disk_read_bytes, &mut self.last.disk_written_bytes];
        for (way, total) in totals.into_iter().enumerate() {
            total.batch += batch[way];
            total.online += all[way].saturating_sub(batch[way]);
        }
    }

    /// `memory.stat` is the dearest file of all, so the profiler's reading serves where there is one.
    fn weigh_memory(&mut self, members: &Members, hierarchies: &Hierarchies) {
        let Some(memory::Node { total, available, active_cache, .. }) = memory::node() else {
            return;
        };
        self.last.memory_capacity_bytes = total;
        let [online, batch] = match self.last.outlook.map(|it| it.memory.supply) {
            Some(supply) => [supply.online, supply.batch].map(whole),
            None => {
                let used = (total.saturating_sub(available) + active_cache).min(total);
                let held = |it: &Member| Some(Place::find(hierarchies, &it.path)?.memory()?.value);
                let batch = whole(members.outermost_batch().filter_map(held).sum()).min(used);
                [used - batch, batch]
            }
        };
        self.last.memory_bytes = ByClass { online, batch };
    }

    fn count_stalls(&mut self, members: &Members, span: Duration) {
        let newest = self.newest();
        let add = |ledger: &mut Ledger<3>, class: Vec<&Member>, total: &mut Stalls| {
            let worst = ledger.advance(class.into_iter().filter_map(stalls_of), newest, u64::max);
            let totals =
                [&mut total.cpu_seconds, &mut total.memory_seconds, &mut total.disk_seconds];
            for (total, micros) in totals.into_iter().zip(worst) {
                *total += Duration::from_micros(micros).min(span).as_secs_f64();
            }
        };
        let totals = self.last.pressure.get_or_insert_default();
        // The figures of one that holds others would include batch's.
        let online = members.online().filter(|it| !it.holds_others);
        add(&mut self.stalls.online, online.collect(), &mut totals.online);
        add(&mut self.stalls.batch, members.outermost_batch().collect(), &mut totals.batch);
    }

    fn count_delay<'a>(&mut self, online: impl Iterator<Item = &'a Member>, of: Option<&Delays>) {
        let Some(delays) = of else {
            (self.last.delay, self.delay) = <_>::default();
            return;
        };
        let read = |it: &Member| {
            let (mut delay, mut flat) = (delays.of(it.cgroup.id)?, [0; DELAY_COUNTERS]);
            flat.iter_mut().zip(counters(&mut delay)).for_each(|(it, count)| *it = *count);
            Some((it.cgroup.id, flat))
        };
        let grown = self.delay.advance(online.filter_map(read), self.newest(), u64::saturating_add);
        let totals = counters(self.last.delay.get_or_insert_default());
        totals.zip(grown).for_each(|(total, grown)| *total = total.saturating_add(grown));
    }
}

fn stalls_of(member: &Member) -> Option<(u64, [u64; 3])> {
    let of = |it| u64::try_from(Pressure::read(&member.cgroup, it)?.some.as_micros()).ok();
    Some((member.cgroup.id, [of(Resource::Cpu)?, of(Resource::Memory)?, of(Resource::Io)?]))
}

fn counters(
    Delay { batch, online, quota, migrations }: &mut Delay,
) -> impl Iterator<Item = &mut u64> {
    let causes = [batch, online, quota].into_iter();
    let each =
        causes.flat_map(|Waits { total_ns, histogram }| histogram.iter_mut().chain([total_ns]));
    each.chain([migrations])
}
