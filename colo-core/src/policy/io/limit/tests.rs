use proptest::prelude::*;

use super::*;
use crate::snapshot::io::Flow;

const TICK: Duration = Duration::from_millis(100);
const MB: u64 = 1_000_000;

/// A disk whose reads slow down tenfold when batch writes more than `knee` bytes a second.
struct Model {
    limiter: Limiter,
    now: Duration,
    knee: u64,
    /// In a tick.
    reads: u64,
    micros: u64,
    wants: u64,
}

impl Model {
    fn new(knee: u64) -> Self {
        let (limiter, now) = <_>::default();
        Self { limiter, now, knee, reads: 100, micros: 500, wants: 4 * knee }
    }

    fn limit(&self) -> Option<u64> {
        self.limiter.limit(&<_>::default()).map(|(rate, _)| rate)
    }

    /// Returns batch's rate.
    fn tick(&mut self) -> u64 {
        let rate = self.wants.min(self.limit().unwrap_or(u64::MAX));
        let micros = if rate > self.knee { self.micros * 10 } else { self.micros };
        let (ios, none) = (self.reads, Flow::default());
        let reads = Flow { ios, bytes: ios * 4096, millis: ios * micros / 1000 };
        let writes = Flow { ios: (rate / 10).div_ceil(MB), bytes: rate / 10, millis: 0 };
        let sample = Sample {
            length: TICK,
            disk: [reads, writes],
            online: [reads, none],
            batch: [none, writes],
            demand: writes.bytes,
            blocked: 0,
        };
        self.now += TICK;
        self.limiter.observe(self.now, &sample, &<_>::default());
        rate
    }

    /// Returns batch's mean rate, and the share of the ticks in which it did harm.
    fn run(&mut self, seconds: u64) -> (u64, f64) {
        let (mut sent, mut harmed) = (0, 0.0);
        for _ in 0..seconds * 10 {
            let rate = self.tick();
            sent += rate / 10;
            harmed += f64::from(rate > self.knee);
        }
        (sent / seconds, harmed / (seconds * 10) as f64)
    }
}

#[test]
fn a_disk_that_online_is_not_using_is_all_batchs() {
    let mut disk = Model { reads: 0, ..Model::new(50 * MB) };
    assert_eq!(disk.run(10).0, disk.wants);
    disk.reads = 100;
    disk.run(1);
    assert!(disk.limit().is_some_and(|rate| rate <= 2 * MB));
    disk.reads = 0;
    disk.run(3);
    assert_eq!(disk.limit(), None);
}

#[test]
fn batch_that_does_no_harm_is_left_alone_and_harm_is_answered_with_figures() {
    let mut disk = Model { wants: 0, ..Model::new(50 * MB) };
    disk.run(3);
    disk.wants = 40 * MB;
    assert_eq!(disk.run(60).0, 40 * MB);
    disk.wants = 60 * MB;
    assert!(disk.run(1).1 <= 0.1);
    let (_, evidence) = disk.limiter.limit(&<_>::default()).unwrap();
    assert!(evidence.contains("reads took 5.00 ms, against 0.50"), "{evidence}");
}

#[test]
fn latency_that_is_not_batchs_doing_becomes_the_new_normal() {
    let mut disk = Model::new(50 * MB);
    disk.run(20);
    disk.micros *= 3;
    disk.run(30);
    assert!(disk.run(20).0 > 20 * MB);
}

#[test]
fn a_high_rate_comes_down_to_the_floor_in_steps() {
    let mut disk = Model::new(1000 * MB);
    disk.run(100);
    let mut rates = Vec::new();
    for _ in 0..300 {
        disk.tick();
        rates.push(disk.limit().unwrap());
    }
    assert!(rates[0] > 400 * MB && rates.iter().any(|rate| *rate <= 2 * MB), "{rates:?}");
    assert!(rates.is_sorted_by(|before, after| *before <= 16 * after), "{rates:?}");
}

#[test]
fn a_rate_that_batch_does_not_use_is_not_raised() {
    let mut disk = Model::new(50 * MB);
    disk.run(1);
    disk.wants = 3 * MB;
    disk.run(100);
    assert!(disk.limit().is_some_and(|rate| (3 * MB..10 * MB).contains(&rate)));
}

/// Batch's rate after a minute of these samples, given what it sends in each tick.
fn settled(mut sample: impl FnMut(Flow) -> Sample) -> u64 {
    let (mut limiter, config) = (Limiter::default(), config::Io::default());
    let rate = |limiter: &Limiter| limiter.limit(&config).map_or(u64::MAX, |it| it.0).min(500 * MB);
    for tick in 1..600 {
        let bytes = rate(&limiter) / 10;
        let sample = sample(Flow { ios: bytes.div_ceil(MB), bytes, millis: bytes / MB });
        limiter.observe(TICK * tick, &Sample { length: TICK, demand: bytes, ..sample }, &config);
    }
    rate(&limiter)
}

fn sample(online: Flows, batch: Flows) -> Sample {
    let disk = crate::snapshot::io::merge(online, batch, u64::saturating_add);
    Sample { disk, online, batch, ..Sample::default() }
}

#[test]
fn logs_large_requests_and_slow_moments_are_not_harm() {
    let small = |ios, millis| Flow { ios, bytes: ios * 4096, millis };
    let none = Flow::default();
    let slow = |bulk: Flow| Flow { millis: bulk.millis * 50, ..bulk };
    assert_eq!(settled(|bulk| sample([none, small(1, 0)], [none, slow(bulk)])), 500 * MB);
    assert_eq!(settled(|bulk| sample([small(100, 10), none], [bulk, none])), 500 * MB);
    let mut millis = [50, 51, 49, 50, 52, 48, 50, 50, 51, 90].into_iter().cycle();
    let noisy = |bulk| sample([small(100, millis.next().unwrap()), none], [none, bulk]);
    assert_eq!(settled(noisy), 500 * MB);
}

#[test]
fn a_standby_path_or_an_unread_mirror_does_not_hold_batch() {
    let (reads, none) = (Flow { ios: 100, bytes: 409_600, millis: 0 }, Flow::default());
    let sent = |bulk| Sample { blocked: 10, ..sample([reads, none], [none, bulk]) };
    assert_eq!(settled(|bulk| Sample { disk: [none, none], ..sent(bulk) }), 500 * MB);
    assert_eq!(settled(|bulk| Sample { disk: [none, bulk], ..sent(bulk) }), 500 * MB);
}

#[test]
fn harm_that_the_disks_mean_hides_shows_in_onlines_waits() {
    let rate = settled(|bulk| {
        let (blocked, none) = (if bulk.bytes > 5 * MB { 30 } else { 10 }, Flow::default());
        let reads = Flow { ios: 100, bytes: 409_600, millis: 10 };
        Sample { blocked, ..sample([reads, none], [bulk, none]) }
    });
    assert!((20 * MB..60 * MB).contains(&rate), "{rate}");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn batch_settles_below_the_knee(knee in 5 * MB..2000 * MB, micros in 100..5000_u64) {
        let mut disk = Model { micros, ..Model::new(knee) };
        disk.run(20);
        let (rate, harmed) = disk.run(200);
        prop_assert!(rate > knee / 2 && harmed < 0.02, "{rate} {harmed}");
    }

    #[test]
    fn no_counters_take_batch_below_its_floor(
        samples in proptest::collection::vec((any::<[u64; 4]>(), 0..64_u32, 0..3000_u64), 0..100),
    ) {
        let (mut limiter, mut now) = (Limiter::default(), Duration::ZERO);
        for (figures, shift, length) in samples {
            let [ios, bytes, millis, demand] = figures.map(|it| it >> shift);
            let (disk, length) = ([Flow { ios, bytes, millis }; 2], Duration::from_millis(length));
            now += length;
            let sample = Sample { length, disk, online: disk, batch: disk, blocked: millis, demand };
            limiter.observe(now, &sample, &<_>::default());
            prop_assert!(limiter.limit(&<_>::default()).is_none_or(|(rate, _)| rate >= MB));
        }
    }
}
