use super::*;

fn seconds(from: u64, to: u64) -> std::ops::Range<Duration> {
    Duration::from_secs(from)..Duration::from_secs(to)
}

fn says(outcome: &Outcome, phrase: &str) -> bool {
    outcome.events.iter().any(|event| event.message.contains(phrase))
}

#[test]
fn an_interval_holds_the_truth_19_times_in_20_and_is_not_idly_wide() {
    let (mut held, mut width) = ([0; 2], 0.0);
    for seed in 0..100 {
        let by_cpu = [0.0, 0.1, 0.5][seed % 3];
        let model = Model { seed: seed as u64, by_cpu, ..Model::default() };
        let service = verify(model, Duration::from_secs(20)).unwrap();
        let intervals = [service.p50, service.p99].map(|percentile| percentile.unwrap().slowdown);
        for (held, interval) in held.iter_mut().zip(intervals) {
            *held += u32::from((interval.low..=interval.high).contains(&by_cpu));
        }
        width += (intervals[1].high.ln_1p() - intervals[1].low.ln_1p()) / 100.0;
    }
    assert!(held.iter().all(|held| *held >= 92) && width < 0.12, "{held:?}, {width}");
}

#[test]
fn only_the_culprit_is_limited_and_only_on_the_resource_that_does_the_harm() {
    for seed in 0..4 {
        for (by_cpu, by_disk) in [(0.5, 0.0), (0.0, 0.5)] {
            let model = Model { seed, by_cpu, by_disk, ..Model::default() };
            let outcome = keep(model, objective("10%", ""), seconds(90, 240));
            eprintln!("{outcome:?}");
            assert!(outcome.slowdown < 0.115 && !outcome.is_overstepped, "{outcome:?}");
            // A fifth of its appetite is the most that keeps it.
            assert!(outcome.shares[0] > 0.12 && outcome.shares[1] > 0.85, "{outcome:?}");
            assert!(says(&outcome, "because of culprit") && !says(&outcome, "innocent"));
        }
    }
}

#[test]
fn a_latency_is_kept_too_and_costs_nothing_while_it_is_met() {
    let harmful = Model { by_cpu: 2.0, ..Model::default() };
    let outcome = keep(harmful, objective("", "4ms"), seconds(120, 240));
    assert!((0.2..0.7).contains(&outcome.slowdown), "{outcome:?}");
    let outcome = keep(harmful, objective("", "20ms"), seconds(0, 60));
    assert!(outcome.shares.iter().all(|share| *share > 0.9999), "{outcome:?}");
    assert_eq!(outcome.standing, Standing::Kept);
}

#[test]
fn a_service_that_misses_without_batch_costs_it_next_to_nothing() {
    let outcome =
        keep(Model { by_cpu: 0.5, ..Model::default() }, objective("", "1ms"), seconds(0, 600));
    assert!(outcome.shares.iter().all(|share| *share > 0.985), "{outcome:?}");
    assert_eq!((outcome.standing, outcome.events.len()), (Standing::NotBatch, 1));
    assert!(says(&outcome, "batch is not the cause"));

    let model = Model { slows_itself: true, ..Model::default() };
    let outcome = keep(model, objective("5%", ""), seconds(0, 600));
    assert!(outcome.shares.iter().all(|share| *share > 0.97), "{outcome:?}");
}

#[test]
fn harm_that_lasts_at_the_floor_is_said_and_nothing_is_evicted() {
    let outcome =
        keep(Model { by_cpu: 20.0, ..Model::default() }, objective("5%", ""), seconds(60, 600));
    assert!(
        !outcome.is_overstepped && says(&outcome, "even with batch at its floor"),
        "{outcome:?}"
    );
    assert_eq!(outcome.standing, Standing::AtFloor);
    assert!(outcome.shares[1] > 0.975, "{outcome:?}");
}

#[test]
fn a_limit_is_lifted_once_the_harm_has_ended() {
    for by_cpu in [0.5, 20.0] {
        let model = Model { by_cpu, harm_ends: Some(Duration::from_secs(80)), ..Model::default() };
        let outcome = keep(model, objective("10%", ""), seconds(400, 500));
        assert!(outcome.shares[0] > 0.95 && says(&outcome, "no longer needs"), "{outcome:?}");
    }
}
