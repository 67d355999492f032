use super::*;
use crate::{policy::lend::Supply, profile::forecast::Forecast};

fn offer(online: f64, expected: f64, method: Method) -> Offer {
    let forecast = Forecast { bound: expected, expected, method };
    let supply = Supply { capacity: 100.0, online, batch: 0.0, forecast };
    Offer { supply, reserve: 0.0, allowance: 100.0 - expected, lendable: 0.0 }
}

fn minutes(minutes: u64) -> Duration {
    Duration::from_secs(minutes * 60)
}

#[test]
fn it_throttles_from_the_warning_until_the_peak_is_over() {
    let mut ahead = Ahead::of_cpu();
    let mut at = |minute, online, expected| {
        ahead.observe(minutes(minute), &offer(online, expected, Method::Trees))
    };
    assert!(!at(0, 5.0, 20.0) && !at(30, 20.0, 20.0), "services that are loading are no peak");
    assert!(!at(60, 20.0, 25.0) && at(65, 20.0, 70.0));
    assert!(at(125, 70.0, 70.0) && at(200, 70.0, 70.0) && !at(205, 20.0, 22.0));
    assert!(!at(230, 20.0, 70.0) && !at(260, 20.0, 70.0), "the last hour's peak is no news");
    assert!(!at(290, 20.0, 20.0) && at(295, 20.0, 70.0));
    assert!(at(900, 70.0, 70.0) && !at(1020, 70.0, 70.0), "it ends even if the peak does not");
    let mut cold = Ahead::of_cpu();
    assert!(![0, 90].iter().any(|it| cold.observe(minutes(*it), &offer(20.0, 70.0, Method::Cold))));
}

#[test]
fn the_lowest_level_gives_way_and_batch_within_its_allowance_is_left_alone() {
    let limits = |used: [f64; 2]| {
        let (mut ahead, offer) = (Ahead::of_cpu(), offer(20.0, 70.0, Method::Simple));
        assert!(!ahead.observe(minutes(0), &offer) && ahead.observe(minutes(60), &offer));
        let claim =
            |path, level, used| Claim { path, level: Level::new(level).unwrap(), used, least: 1.0 };
        ahead.review(&offer, vec![claim("first", 1, used[0]), claim("last", 5, used[1])]);
        ahead.limits().values().copied().collect::<Vec<_>>()
    };
    assert_eq!(limits([40.0, 20.0]), [10.0, 25.0]);
    assert_eq!(limits([40.0, 40.0]), [1.0, 30.0]);
    assert_eq!(limits([10.0, 10.0]), [0.0; 0]);
}
