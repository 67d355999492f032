use proptest::prelude::*;

use super::*;
use crate::profile::usage::{Resource, sample};

const START: i64 = 6_000_000 * STEP;
const MINUTE: Duration = Duration::from_secs(60);

fn run(history: &mut History, name: &str, amount: f64) {
    history.add(name, &sample([Some(amount), Some(amount), None, None]), MINUTE, |_| false);
}

fn cores(history: &History, name: &str, points: usize) -> Vec<Option<f64>> {
    let peaks = history.applications[name].series.peaks(Resource::Cpu, history.step(), points, 1);
    peaks.into_iter().map(|peak| peak.map(f64::round)).collect()
}

#[test]
fn a_step_holds_the_mean_of_cpu_and_the_peak_of_memory_and_the_unknown_stays_so() {
    let mut series = Series::default();
    series.add(&sample([Some(1.0), Some(9e9), None, Some(0.0)]), 3 * MINUTE);
    series.add(&sample([Some(5.0), Some(1e9), None, Some(f64::NAN)]), MINUTE);
    series.finish(7, 10);
    let mean = series.mean();
    assert!((mean.cpu.unwrap() - 2.0).abs() < 0.005, "{mean:?}");
    assert!((mean.memory.unwrap() / 9e9 - 1.0).abs() < 0.002, "{mean:?}");
    assert_eq!((mean.disk, mean.network), (None, Some(0.0)));
}

#[test]
fn a_gap_shows_and_a_clock_that_goes_back_hides_nothing() {
    let mut history = History::default();
    for (step, amount) in [(0, 1.0), (1, 2.0), (3, 3.0), (-500, 4.0), (-499, 5.0)] {
        history.advance(START + step * STEP);
        run(&mut history, "a", amount);
    }
    let expected = [None, Some(1.0), Some(2.0), None, Some(3.0), Some(4.0), Some(5.0)];
    assert_eq!(cores(&history, "a", 7), expected);
    let series = &history.applications["a"].series;
    let new: Vec<_> = series.after(2).map(|step| (step.time() - START) / STEP).collect();
    assert_eq!(new, [3, -500]);
}

#[test]
fn steps_are_bounded_and_an_application_is_forgotten_five_weeks_after_it_ran() {
    let mut history = History::default();
    run(&mut history, "once", 1.0);
    for step in 0..=FORGET_AFTER {
        assert!(history.applications.contains_key("once"));
        history.advance(START + step.cast_signed() * STEP);
        history.add_node(&Classes::split(sample([Some(2.0); 4]), sample([Some(1.0); 4])), MINUTE);
        run(&mut history, "always", 1.0);
    }
    assert_eq!(history.applications.keys().collect::<Vec<_>>(), ["always"]);
    assert_eq!(history.applications["always"].series.after(0).count(), APPLICATION_STEPS);
    assert_eq!(history.node.online.len(), NODE_STEPS);
}

#[test]
fn a_crowd_pushes_out_neither_the_regular_nor_the_running() {
    let mut history = History::default();
    for step in 0..20 {
        run(&mut history, "nightly", 1.0);
        history.advance(START + step * STEP);
    }
    (0..2 * MAX_APPLICATIONS).for_each(|index| run(&mut history, &index.to_string(), 1.0));
    assert_eq!(history.applications.len(), MAX_APPLICATIONS);
    assert!(history.applications.contains_key("nightly"));

    let full = history.clone();
    history.add("late", &sample([Some(1.0); 4]), MINUTE, |_| true);
    assert_eq!(history, full);
}

#[test]
fn a_noisy_week_is_stored_in_under_20_kib() {
    let (mut history, mut random) = (History::default(), fastrand::Rng::with_seed(1));
    for step in (0..).take(APPLICATION_STEPS + 1) {
        history.advance(START + step * STEP);
        let usage = [2.0, 1e9, 1e7, 1e8].map(|mean| Some(mean * (0.5 + random.f64())));
        history.add("a", &sample(usage), MINUTE, |_| false);
    }
    let bytes = serde_json::to_string(&history).unwrap().len();
    assert!(bytes < 20 << 10, "{bytes} bytes");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_jump_of_the_clock_and_no_restart_loses_a_step(
        times in prop::collection::vec(prop_oneof![any::<i64>(), START..START + 9 * STEP], 1..30),
    ) {
        let (mut history, mut steps) = (History::default(), 0);
        run(&mut history, "a", 1.0);
        for time in times {
            steps += usize::from(history.advance(time) > 0);
            run(&mut history, "a", 1.0);
            history = serde_json::from_str(&serde_json::to_string(&history).unwrap()).unwrap();
        }
        let series = &history.applications["a"].series;
        prop_assert_eq!(series.len(), steps);
        prop_assert!((series.mean().cpu.unwrap() - 1.0).abs() < 0.005);
        prop_assert_eq!(cores(&history, "a", 1), [Some(1.0)]);
    }
}

#[test]
fn the_past_of_a_job_that_becomes_batch_leaves_onlines_series_once() {
    let mut history = History::default();
    for (step, job) in (0..).zip([0.0, 3.0, 3.0, 0.0]) {
        history.advance(START + step * STEP);
        let [whole, batch] = [1.0 + job, 0.0].map(|it| sample([Some(it), None, None, None]));
        history.add_node(&Classes::split(whole, batch), MINUTE);
        if job > 0.0 {
            run(&mut history, "backup", job);
            assert!(!history.set_class("backup", false));
        }
    }
    let cores = |series: &Series| {
        Vec::from_iter(series.after(0).map(|step| step.amount(Resource::Cpu).unwrap().round()))
    };
    assert_eq!(cores(&history.node.online), [1.0, 4.0, 4.0]);
    assert!(history.set_class("backup", true) && !history.set_class("backup", true));
    assert_eq!(cores(&history.node.online), [1.0; 3]);
    assert_eq!(cores(&history.node.batch), [0.0, 3.0, 3.0]);
}
