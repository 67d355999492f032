use std::{collections::BTreeMap, time::Duration};

use proptest::prelude::*;

use super::{
    MIB,
    escalation::{Escalation, View},
    protection::{MemoryProtection, is_full, of_mixed},
};
use crate::{
    config::Memory,
    model::{Knob, Member, Members},
    policy::measures::ControlPlan,
    snapshot::memory::{Node, Usage},
};

const TICK: Duration = Duration::from_millis(100);
const TOTAL: u64 = 1470;
const SYSTEM: u64 = 140;

/// Sizes are in MiB, and rates in MiB a tick.
#[derive(Clone, Copy, Default)]
struct Job {
    level: u8,
    anon: u64,
    cache: u64,
    swapped: u64,
    grows: u64,
    stalled: Duration,
    swap_ins: u64,
}

/// A node whose kernel does at once what it is asked.
#[derive(Default)]
struct Model {
    escalation: Escalation,
    config: Memory,
    now: Duration,
    online: u64,
    online_cache: u64,
    swap: u64,
    /// Online's, in pages.
    refaults: u64,
    /// Free, on the CPUs' own lists.
    uncounted: u64,
    stalled_for: Option<Duration>,
    jobs: BTreeMap<String, Job>,
    /// The measures in force.
    held: BTreeMap<(String, Knob), u64>,
    /// Each victim, with what was available when it was chosen.
    evicted: Vec<(String, u64)>,
    reclaimed: Vec<(String, bool)>,
}

impl Model {
    fn of<const N: usize>(jobs: [Job; N]) -> Self {
        Self { jobs: jobs.map(|job| (format!("l{}", job.level), job)).into(), ..Self::default() }
    }

    fn available(&self) -> u64 {
        let batch: u64 = self.jobs.values().map(|job| job.anon + job.swapped / 3).sum();
        let used = self.online + batch + self.uncounted;
        (TOTAL - SYSTEM).checked_sub(used).expect("the node is out of memory")
    }

    fn tick(&mut self) {
        self.now += TICK;
        for (path, job) in &mut self.jobs {
            let cap = self.held.get(&(path.clone(), Knob::High)).map_or(u64::MAX, |cap| cap / MIB);
            if self.held.contains_key(&(path.clone(), Knob::Freeze)) {
            } else if job.anon + job.cache > cap {
                job.stalled += TICK;
            } else {
                job.anon = (job.anon + job.grows).min(cap.saturating_add(1));
            }
        }
        let members: Members =
            self.jobs.iter().map(|(it, job)| Member::sample(it, job.level)).collect();
        let cache: u64 = self.jobs.values().map(|job| job.cache).sum();
        let [total, free, available, swap_free] =
            [TOTAL, self.available().saturating_sub(cache), self.available(), self.swap]
                .map(|it| it * MIB);
        let usage = |member: &Member| {
            let Job { anon, cache, swapped, stalled, swap_ins, .. } = self.jobs[&member.path];
            let [charged, cache, swappable, swapped] =
                [anon + cache, cache, anon, swapped].map(|it| it * MIB);
            Some(Usage {
                charged,
                cache,
                inactive: cache,
                swappable,
                swapped,
                stalled,
                swap_ins,
                ..Usage::default()
            })
        };
        let view = View {
            now: self.now,
            config: &self.config,
            members: &members,
            node: Node {
                total,
                free,
                available,
                swap_free,
                active_cache: self.online_cache * MIB,
                committed: total - available,
                agent: 0,
            },
            stalled_for: self.stalled_for,
            usage: &usage,
            resident: &|_| 0,
            refaults: &|| self.refaults,
            uncounted: &|| self.uncounted * MIB,
        };
        let mut measures = ControlPlan::default();
        for reclaim in self.escalation.tick(&view, &mut measures) {
            let job = self.jobs.get_mut(&reclaim.path).unwrap();
            let dropped = job.cache.min(reclaim.bytes / MIB);
            let swapped = job.anon.min(reclaim.bytes / MIB - dropped).min(self.swap);
            (job.cache, job.anon) = (job.cache - dropped, job.anon - swapped);
            (job.swapped, self.swap) = (job.swapped + swapped, self.swap - swapped);
            self.reclaimed.push((reclaim.path, reclaim.is_trim));
        }
        let knobs = measures.knobs(&members, |_, _| Some("max".into())).into_iter();
        self.held =
            knobs.map(|((_, knob), it)| ((it.workload, knob), it.value.parse().unwrap())).collect();
        if let Some((path, _)) = measures.needs.first().and_then(|need| need.candidates.first()) {
            self.evicted.push((path.clone(), available / MIB));
            self.jobs.remove(path);
        }
    }

    fn run(&mut self, seconds: u64) {
        (0..seconds * 10).for_each(|_| self.tick());
    }

    fn grow_online(&mut self, size: u64, rate: u64) {
        self.run(1);
        while self.online < size {
            self.online = (self.online + rate).min(size);
            self.tick();
        }
    }

    fn holds(&self, path: &str, knob: Knob) -> bool {
        self.held.contains_key(&(path.into(), knob))
    }
}

fn anon(level: u8, anon: u64) -> Job {
    Job { level, anon, ..Job::default() }
}

fn cache(level: u8, cache: u64) -> Job {
    Job { level, cache, ..Job::default() }
}

#[test]
fn pages_on_the_cpus_lists_spare_batch_until_next_to_nothing_else_is_left() {
    // The line is at 117 MiB, and the kernel's reserve at 44.
    for (available, uncounted, evictions) in
        [(100, 0, 1), (100, 10, 1), (100, 140, 0), (40, 140, 1)]
    {
        let mut node = Model::of([Job { level: 1, anon: 300, ..Job::default() }]);
        (node.online, node.uncounted) = (TOTAL - SYSTEM - 300 - available - uncounted, uncounted);
        node.stalled_for = Some(TICK);
        node.run(5);
        assert_eq!(node.evicted.len(), evictions, "{available} and {uncounted} MiB");
    }
}

#[test]
fn a_full_node_is_no_reason_to_kill_while_nothing_keeps_growing() {
    let mut model = Model { online: 1270, ..Model::of([anon(1, 20)]) };
    model.run(60);
    model.jobs.insert("new".into(), anon(2, 20));
    model.run(60);
    model.online += 10;
    model.run(60);
    assert_eq!(model.evicted, []);
}

#[test]
fn a_slow_leak_in_online_work_is_a_reason() {
    let mut model = Model { online: 880, ..Model::of([anon(1, 300)]) };
    for _ in 0..100 {
        model.online += 1;
        model.run(1);
    }
    assert!(matches!(model.evicted[..], [(_, 90..=117)]), "{:?}", model.evicted);
}

#[test]
fn one_victim_is_enough_and_it_lives_until_the_line_is_crossed() {
    let mut model = Model::of([anon(1, 350), anon(5, 150)]);
    model.grow_online(950, 20);
    model.run(5);
    assert_eq!(model.evicted, [("l1".into(), 110)]);
    assert!(model.held.is_empty());
}

#[test]
fn a_fall_too_steep_for_the_line_is_met_earlier() {
    let mut model = Model::of([anon(1, 350), anon(5, 150)]);
    model.grow_online(950, 80);
    assert!(
        matches!(&model.evicted[..], [(path, 150..=300), ..] if path == "l1"),
        "{:?}",
        model.evicted
    );
}

#[test]
fn cache_and_swap_spare_everybody_and_the_lowest_level_pays_first() {
    let with_swap = Model { swap: 1000, ..Model::of([anon(1, 350), anon(5, 150)]) };
    for mut model in [Model::of([cache(1, 350), cache(5, 150)]), with_swap] {
        model.grow_online(950, 20);
        assert_eq!(model.evicted, []);
        assert_eq!(model.reclaimed[0], ("l1".into(), false));
        let [first, last] = ["l1", "l5"].map(|path| model.jobs[path]);
        assert!(first.anon + first.cache <= last.anon + last.cache);
    }
}

#[test]
fn swap_that_leaves_online_stalled_is_given_up_on() {
    let mut model = Model { swap: 1000, online: 900, ..Model::of([anon(1, 350)]) };
    let mut victims = |stalled_for| {
        (model.stalled_for, model.evicted) = (Some(Duration::from_secs(stalled_for)), Vec::new());
        model.jobs.insert("l1".into(), anon(1, 350));
        model.tick();
        model.evicted.len()
    };
    assert_eq!([victims(1), victims(3)], [0, 1]);
}

#[test]
fn a_growing_job_is_held_back_and_every_hold_ends() {
    let hungry = Job { grows: 30, ..anon(3, 0) };
    let mut model = Model { online: 400, ..Model::of([anon(1, 100), hungry]) };
    model.run(8);
    assert!(model.holds("l3", Knob::High) && !model.holds("l1", Knob::High));
    assert!(model.evicted.is_empty() && model.available() * 100 > TOTAL * 8);

    // It is let on by steps, and then goes itself, before any lower level.
    while model.evicted.is_empty() && model.now < Duration::from_secs(300) {
        model.tick();
    }
    model.run(5);
    assert!(matches!(&model.evicted[..], [(path, _)] if path == "l3"), "{:?}", model.evicted);
    assert!(model.held.is_empty(), "{:?}", model.held);
}

#[test]
fn a_job_that_grows_fast_but_fits_is_left_alone() {
    let mut model = Model { online: 400, ..Model::of([Job { grows: 30, ..anon(3, 0) }]) };
    for _ in 0..100 {
        model.tick();
        assert!(model.held.is_empty(), "with {} MiB available", model.available());
        model.jobs.get_mut("l3").unwrap().anon %= 480;
    }
}

#[test]
fn a_stream_reclaims_for_itself_until_there_is_lasting_room() {
    let mut model = Model { online: 200, ..Model::of([cache(1, 850)]) };
    let is_capped_after_a_tick = |model: &mut Model| {
        let cap = model.held.get(&("l1".into(), Knob::High)).map_or(u64::MAX, |cap| cap / MIB);
        let job = model.jobs.get_mut("l1").unwrap();
        (job.cache, job.stalled) = ((job.cache + 5).min(cap), job.stalled + TICK / 100);
        model.tick();
        model.holds("l1", Knob::High)
    };
    (0..100).for_each(|_| _ = is_capped_after_a_tick(&mut model));
    model.reclaimed.clear();
    assert!((0..100).all(|_| is_capped_after_a_tick(&mut model)));
    assert_eq!(model.reclaimed, []);

    model.online = 100;
    let lifted = (0..100).position(|_| !is_capped_after_a_tick(&mut model));
    assert!(matches!(lifted, Some(10..=30)), "{lifted:?}");
}

#[test]
fn batch_that_churns_while_online_stalls_is_frozen_for_a_bounded_time() {
    let mut model = Model { online: 400, ..Model::of([Job { grows: 1, ..anon(2, 0) }]) };
    model.stalled_for = Some(Duration::from_secs(2));
    let frozen = (0..500).map(|_| (model.tick(), model.holds("l2", Knob::Freeze)).1);
    let frozen = frozen.filter(|is_frozen| *is_frozen).count();
    assert!((250..=301).contains(&frozen), "{frozen} ticks");
    model.stalled_for = None;
    model.run(5);
    assert!(model.held.is_empty() && model.evicted.is_empty());
}

#[test]
fn cold_cache_is_trimmed_unless_its_owner_waits_for_memory() {
    let left = |trim, stall| {
        let mut model = Model::of([cache(1, 500)]);
        model.config.trim = trim;
        for _ in 0..600 {
            model.jobs.get_mut("l1").unwrap().stalled += stall;
            model.tick();
        }
        assert!(model.reclaimed.iter().all(|(_, is_trim)| *is_trim));
        model.jobs["l1"].cache
    };
    let (cold, warm) = (left(true, Duration::ZERO), left(true, TICK / 400));
    assert!(cold < warm && warm < 500, "{cold} and {warm} MiB");
    assert_eq!([left(true, TICK / 100), left(false, Duration::ZERO)], [500; 2]);
}

#[test]
fn reclaim_backs_off_while_online_misses_what_was_taken_from_batch() {
    // With 1,150 MiB of cache, less than the headroom is free.
    for size in [500, 1150] {
        let taken = |refaults| {
            let mut model = Model::of([cache(1, size)]);
            for _ in 0..300 {
                model.jobs.get_mut("l1").unwrap().cache = size;
                model.refaults += refaults;
                model.tick();
            }
            model.reclaimed.len()
        };
        assert!(taken(0) > 4 && taken(100) <= 1, "{size} MiB: {} and {}", taken(0), taken(100));
    }
}

#[test]
fn without_psi_trimming_stops_at_refaults() {
    let swapped = |swap_ins| {
        let mut model = Model { swap: 1000, ..Model::of([anon(1, 500)]) };
        for _ in 0..600 {
            model.jobs.get_mut("l1").unwrap().swap_ins += swap_ins;
            model.tick();
        }
        model.jobs["l1"].swapped
    };
    assert!(swapped(0) > 50 && swapped(10) == 0);
}

#[test]
fn the_cache_that_online_uses_is_no_room_for_batch() {
    let size = |online_cache| {
        let mut model = Model { online_cache, ..Model::of([Job { grows: 10, ..anon(3, 0) }]) };
        model.run(9);
        model.jobs["l3"].anon
    };
    assert!(size(0) > 800 && size(800) < 330, "{} and {} MiB", size(0), size(800));
}

#[test]
fn many_small_jobs_go_before_a_large_one_of_a_higher_level() {
    let mut model = Model::of([anon(1, 1), anon(5, 900)]);
    model.jobs.extend((0..20).map(|index| (format!("l2-{index}"), anon(2, 2))));
    model.grow_online(285, 1);
    assert!(
        !model.evicted.is_empty() && model.evicted.iter().all(|(path, _)| path.starts_with("l2"))
    );
}

#[test]
fn a_full_node_takes_a_protected_cold_cache_by_slices_until_it_is_missed() {
    let node = Node { total: 1000 * MIB, free: 20 * MIB, ..Node::default() };
    let (mut protected, paths) = (MemoryProtection::default(), ["web".to_owned()]);
    let mut low = |seconds, batch_cache, size, refaults| {
        let web = Usage { charged: size * MIB, inactive: 500 * MIB, refaults, ..Usage::default() };
        let (now, node) =
            (Duration::from_secs(seconds), (node.total, is_full(node, || batch_cache * MIB)));
        protected.review(now, node, paths.iter(), |_| Some(web));
        protected.low("web").map(|low| low / MIB)
    };
    assert_eq!(low(0, 200, 800, 0), None);
    assert_eq!(
        [low(5, 1, 800, 0), low(10, 1, 800, 0), low(15, 1, 790, 0)],
        [790, 790, 780].map(Some)
    );
    assert_eq!(
        [low(20, 1, 780, 500), low(600, 1, 780, 500), low(620, 1, 780, 500)],
        [780, 780, 770].map(Some)
    );
    assert_eq!([low(700, 200, 900, 500), low(1300, 200, 900, 500)], [Some(890), None]);
}

#[test]
fn work_that_may_never_be_evicted_is_not_offered_to_the_oom_killer() {
    let mut never = Member::sample("slice/never", 1);
    never.options.evict = Some(crate::config::Evict::Never);
    let others = ["slice", "slice/job", "jobs", "jobs/a"].map(|path| Member::sample(path, 1));
    let members: Members = others.into_iter().chain([never, Member::sample("web", 0)]).collect();
    let victims = |runs| super::oom_victims(&members, move |_| runs);
    assert!(victims(true).iter().map(|it| &it.path).eq(["jobs", "slice/job"]));
    assert_eq!(victims(false).len(), 3, "with no other batch running, it is the next choice");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn nobody_is_evicted_above_the_line_and_the_node_never_runs_out(
        sizes in prop::array::uniform2(20..300_u64), size in 0..1200_u64, rate in 1..=20_u64,
    ) {
        let mut model = Model::of([anon(2, sizes[0]), anon(4, sizes[1])]);
        model.grow_online(size, rate);
        prop_assert!(model.evicted.iter().all(|(_, available)| available * 100 < TOTAL * 8));
        prop_assert!(model.available() * 100 >= TOTAL * 8 || !model.evicted.is_empty());
    }

    #[test]
    fn a_mixed_parent_covers_its_claims_and_then_stays(claimed in 0..1_u64 << 42, old: Option<u64>) {
        let low = of_mixed(claimed, old, 1 << 42);
        prop_assert!(low >= claimed);
        prop_assert_eq!(of_mixed(claimed, Some(low), 1 << 42), low);
    }
}
