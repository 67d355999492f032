use std::time::Duration;

use colo_core::{
    model::{Member, Members},
    profile::{baseline::Line, signal::Signal},
};

use super::world::World;

/// Worlds that have learnt their baseline, and have not yet counted a pause.
fn settled() -> impl Iterator<Item = World> {
    (0..20).map(|seed| {
        let mut world = World::new(seed);
        world.run(900);
        assert!(world.blamed().is_empty() && world.said("owes nothing to batch") == 1);
        world.machine.jobs.values_mut().for_each(|job| job.pauses = 0);
        world
    })
}

impl World {
    fn said(&self, phrase: &str) -> usize {
        self.events.iter().filter(|event| event.message.contains(phrase)).count()
    }

    fn line(&mut self) -> Line {
        let baseline = self.policy.baselines.of(&self.source);
        baseline.line(self.source.signal, self.settings.learn).unwrap()
    }
}

#[test]
fn the_guilty_alone_is_throttled_and_gets_its_cpu_back_gradually() {
    for (mut world, guilty) in settled().zip(["a", "b", "c", "d"].into_iter().cycle()) {
        let healthy = world.line();
        world.job(guilty).harm = 0.5;
        world.run(60);
        assert!(world.job(guilty).quota.is_some_and(|quota| quota < 500));
        world.run(3600);
        assert_eq!((world.blamed(), world.evictions), (vec![guilty], 0));
        assert_eq!(world.line(), healthy, "the incident taught the baseline");
        assert!(world.longest_pause <= Duration::from_millis(200));
        assert!(world.events.iter().all(|event| event.evidence.is_some()));

        world.job(guilty).harm = 0.0;
        for _ in 0..300 {
            let before = world.job(guilty).quota.unwrap_or(u64::MAX);
            world.run(1);
            assert!(world.job(guilty).quota.unwrap_or(2000) <= before.saturating_add(before / 3));
        }
        assert_eq!((world.job(guilty).quota, world.said("is over")), (None, 1));
    }
}

#[test]
fn a_slowdown_of_its_own_costs_a_few_pauses_and_becomes_normal() {
    for mut world in settled() {
        world.machine.own = 1.6;
        world.run(30);
        assert_eq!(world.said("batch is not the cause"), 1);
        assert!(world.line().mean < 1.1);
        world.run(3600);
        assert_eq!((world.said("new normal"), world.blamed()), (1, vec![]));
        assert!((1.55..1.7).contains(&world.line().mean) && world.pauses() <= 20);

        // The higher line must not outlast its reason, and hide real harm.
        world.machine.own = 1.0;
        world.run(120);
        world.job("b").harm = 0.3;
        world.run(60);
        assert_eq!(world.blamed(), ["b"]);
    }
}

#[test]
fn harm_on_top_of_an_excused_slowdown_is_caught_without_eviction() {
    for mut world in settled() {
        world.machine.own = 1.4;
        world.run(20);
        world.job("c").harm = 0.6;
        world.run(600);
        assert_eq!((world.blamed(), world.evictions), (vec!["c"], 0));
    }
}

#[test]
fn eviction_is_asked_for_only_while_the_floor_is_not_enough() {
    for mut world in settled() {
        (world.job("b").harm, world.settings.floor) = (1.0, 800);
        world.run(90);
        assert_eq!((world.job("b").quota, world.blamed()), (Some(800), vec!["b"]));
        assert!(world.wants_eviction && world.said("even at the floor") > 0);
        assert_eq!(world.machine.jobs.values().filter(|job| job.was_condemned).count(), 1);
        while world.policy.on_experiment().is_some() {
            world.run(1);
        }
        world.job("b").harm = 0.0;
        world.run(2);
        assert!(!world.wants_eviction);
    }
}

#[test]
fn a_throttled_job_is_not_evicted_for_a_later_slowdown_that_is_not_its_doing() {
    for mut world in settled() {
        world.job("a").harm = 0.3;
        world.run(60);
        (world.job("a").harm, world.machine.own) = (0.0, 2.0);
        world.run(40);
        assert_eq!((world.job("a").quota, world.evictions), (None, 0));
    }
}

#[test]
fn jobs_that_refuse_pauses_are_tried_by_throttle() {
    for mut world in settled() {
        world.job("a").refuses_pauses = true;
        (world.job("d").refuses_pauses, world.job("d").harm) = (true, 0.5);
        world.run(60);
        assert_eq!((world.job("a").pauses, world.job("d").pauses), (0, 0));
        assert_eq!(world.blamed(), ["d"]);
    }
}

#[test]
fn two_culprits_are_both_found() {
    for mut world in settled() {
        (world.job("a").harm, world.job("d").harm) = (0.6, 0.3);
        world.run(180);
        assert_eq!((world.blamed(), world.evictions), (vec!["a", "d"], 0));
    }
}

#[test]
fn harm_that_was_there_from_the_start_or_crept_in_is_not_taken_for_health() {
    let mut world = World::new(1);
    world.job("c").harm = 0.6;
    world.run(590);
    assert_eq!(world.pauses(), 0, "it had not learnt enough");
    world.run(60);
    assert!(world.blamed() == ["c"] && world.line().mean < 1.1);

    for mut world in settled().take(5) {
        for _ in 0..400 {
            world.job("b").harm += 0.001;
            world.run(300);
        }
        assert_eq!(world.blamed(), ["b"]);
        assert!(world.line().mean < 1.1);
    }
}

#[test]
fn spikes_idle_batch_and_dry_runs_cost_no_pause() {
    let mut world = settled().next().unwrap();
    for _ in 0..50 {
        world.machine.own = 3.0;
        world.run(3);
        world.machine.own = 1.0;
        world.run(10);
    }
    assert_eq!(world.said("stays high"), 0);

    (world.settings.dry_run, world.job("a").harm) = (true, 1.0);
    world.run(600);
    assert!(world.said("would have tried a, b, c, d") > 0 && world.line().mean < 1.1);

    world.machine.jobs.values_mut().for_each(|job| job.demand = 0);
    (world.settings.dry_run, world.machine.own) = (false, 2.0);
    world.run(1500);
    assert_eq!((world.said("new normal"), world.pauses()), (1, 0));
}

#[test]
fn a_experiment_ends_when_the_victim_falls_idle_or_goes() {
    for goes in [false, true] {
        let mut world = settled().next().unwrap();
        world.job("a").harm = 1.0;
        while world.pauses() == 0 {
            world.run(1);
        }
        world.machine.is_victim_idle = true;
        world.policy.retain(&Members::from_iter([Member::sample("a", 3)]), |_| !goes);
        world.run(60);
        assert!(world.policy.on_experiment().is_none() && world.pauses() <= 2);
        assert_eq!(world.said("cannot be read"), usize::from(!goes));
    }
}

#[test]
fn a_stall_needs_no_learning_and_a_trivial_one_raises_nothing() {
    let mut world = World::new(1);
    (world.source.signal, world.machine.own) = (Signal::IoStall, 0.001);
    world.machine.jobs.values_mut().for_each(|job| job.harm = 0.0);
    world.run(20);
    world.job("a").harm = 0.03;
    world.run(20);
    assert_eq!(world.pauses(), 0);
    world.job("b").harm = 0.3;
    world.run(40);
    assert_eq!(world.blamed(), ["b"]);
}
