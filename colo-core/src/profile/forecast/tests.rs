use proptest::prelude::*;

use super::*;

const CEILING: f64 = 100.0;

/// A daily wave with noise, and a job that runs for half an hour each night.
fn habit(seed: u64, days: usize) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let at = |step: usize| {
        let wave = (step as f64 / DAY as f64 * std::f64::consts::TAU).sin();
        25.0 + 10.0 * wave + 4.0 * random.f64() + if step % DAY / 6 == 36 { 40.0 } else { 0.0 }
    };
    (0..days * DAY).map(at).collect()
}

fn run(mut forecaster: Forecaster, series: &[f64]) -> Vec<Forecast> {
    series
        .iter()
        .zip(0..)
        .map(|(used, step)| forecaster.observe(step * STEP, *used, CEILING))
        .collect()
}

/// The share missed and the mean bound, from the fourth day on.
fn score(series: &[f64], forecasts: &[Forecast]) -> (f64, f64) {
    let steps = 3 * DAY..series.len() - HORIZON;
    let is_missed =
        |at: &usize| series[at + 1..=at + HORIZON].iter().any(|it| *it > forecasts[*at].bound);
    let bounds: f64 = forecasts[steps.clone()].iter().map(|it| it.bound).sum();
    (
        steps.clone().filter(is_missed).count() as f64 / steps.len() as f64,
        bounds / steps.len() as f64,
    )
}

#[test]
fn it_keeps_the_rate_that_was_asked_and_the_trees_win_capacity_back() {
    let series = habit(1, 14);
    let scored = |forecaster| score(&series, &run(forecaster, &series));
    let [trees, simple, loose] =
        [Forecaster::new(0.01), Forecaster::without_trees(0.01), Forecaster::new(0.1)].map(scored);
    assert!(trees.0 <= 0.01 && simple.0 <= 0.01, "{trees:?} {simple:?}");
    assert!((0.05..=0.1).contains(&loose.0), "{loose:?}");
    assert!(loose.1 < trees.1 && trees.1 < simple.1, "{loose:?} {trees:?} {simple:?}");
}

#[test]
fn a_brief_forecast_keeps_the_rate_too_and_sees_the_nightly_job_coming() {
    let series = habit(6, 7);
    let upto = |end: usize| brief((0..).map(|step| step * STEP).zip(series[..end].to_vec()), 0.01);
    assert_eq!(upto(0), None);
    let forecasts: Vec<_> = (1..=series.len()).filter_map(upto).collect();
    assert!(forecasts[0].method == Method::Cold && forecasts[0].bound > 1.9 * series[0]);
    assert!(score(&series, &forecasts).0 <= 0.01, "{:?}", score(&series, &forecasts));
    let [evening, before] = [190, 210].map(|step| forecasts[6 * DAY + step]);
    assert!(before.bound > 59.0 && before.bound > evening.bound + 25.0, "{evening:?} {before:?}");
}

#[test]
fn it_is_causal_and_repeatable() {
    let (series, cut) = (habit(2, 8), 6 * DAY + 17);
    let whole = run(Forecaster::new(0.01), &series);
    assert_ne!(
        run(Forecaster::without_trees(0.01), &series[..cut]),
        whole[..cut],
        "no trees spoke"
    );
    assert_eq!(run(Forecaster::new(0.01), &series[..cut]), whole[..cut]);
}

#[test]
fn it_starts_cautious_and_then_sees_the_nightly_job_coming() {
    let forecasts = run(Forecaster::new(0.01), &habit(3, 6));
    assert!(forecasts[..DAY - 1].iter().all(|it| it.method == Method::Cold));
    assert!(forecasts[..HORIZON].iter().all(|it| it.bound > 60.0));
    let [evening, before] = [190, 210].map(|step| forecasts[5 * DAY + step]);
    assert!(before.bound > 59.0 && before.bound > evening.bound + 25.0, "{evening:?} {before:?}");
    assert!(before.expected > 50.0, "{before:?}");
}

#[test]
fn a_level_shift_is_covered_within_hours_and_the_trees_give_way() {
    let (mut series, shift) = (habit(4, 9), 6 * DAY + 20);
    let mut random = fastrand::Rng::with_seed(4);
    series[shift..].fill_with(|| 80.0 + random.f64());
    let forecasts = run(Forecaster::new(0.01), &series);
    let late = forecasts[shift + 2 * HORIZON..].iter();
    assert!(late.filter(|it| it.bound < 81.0).count() <= HORIZON);
    assert!(forecasts[shift..].iter().any(|it| it.method == Method::Simple));
}

#[test]
fn gaps_and_clock_jumps_keep_the_habits() {
    let (series, week) = (habit(5, 6), 7 * 86_400);
    let cases = [(100, 0, 0), (0, -400 * week, 9999), (0, 400 * week, 9999), (0, -28_800, 1310)];
    for (lost, jump, mended_at) in cases {
        let (mut forecaster, mut last) = (Forecaster::new(0.01), Vec::new());
        for (at, step) in
            (0..5 * DAY + 211).zip(0..).filter(|(at, _)| !(1200..1200 + lost).contains(at))
        {
            let time = step * STEP + if (1300..mended_at).contains(&at) { jump } else { 0 };
            last.push(forecaster.observe(time, series[at], CEILING).bound);
        }
        let [evening, before] = [21, 1].map(|back| last[last.len() - back]);
        assert!(
            before > 59.0 && before > evening + 25.0,
            "{lost} lost, {jump} s: {evening} {before}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..crate::seeded() })]

    #[test]
    fn any_input_gives_a_finite_bound_under_the_ceiling(
        odd in prop::collection::vec((any::<i64>(), prop::num::f64::ANY), 0..6),
        flat in prop::sample::select(vec![0.0, 0.1, 3e10]),
        ceiling in prop::sample::select(vec![0.0, 1.0, 1e12]),
    ) {
        let mut forecaster = Forecaster::new(0.01);
        for step in 0..400_i64 {
            let odd = odd.get(usize::try_from(step / 60).unwrap()).filter(|_| step % 60 == 59);
            let (time, used) = odd.copied().unwrap_or((step * STEP, flat));
            let Forecast { bound, expected, .. } = forecaster.observe(time, used, ceiling);
            prop_assert!(bound.is_finite() && (0.0..=bound).contains(&expected));
            prop_assert!(ceiling == 0.0 || bound <= ceiling);
 prop_assert!(ceiling > 0.0 || odd.is_some() || bound >= flat);
        }
    }
}
