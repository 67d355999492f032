use colo_common::units::Share;
use proptest::prelude::*;

use super::*;
use crate::snapshot::quota::Use;

const STEP: Duration = Duration::from_millis(200);
const OWN: Own = Own { quota: 50_000, period: 100_000, burst: 0 };

/// One limit on a node of four CPUs.
struct Node {
    config: Cpu,
    limit: Limit,
    turbo: Turbo,
    counters: Throttling,
    now: Duration,
}

impl Node {
    fn new(burst: u8, turbo: f64) -> Self {
        Self {
            config: Cpu { burst: Share::percent(burst), turbo, ..Cpu::default() },
            limit: Limit::new(OWN),
            turbo: Turbo::default(),
            counters: Throttling::default(),
            now: Duration::ZERO,
        }
    }

    /// Batch takes whatever `online` leaves of the CPUs.
    fn step(&mut self, online: f64, throttled: bool) {
        self.now += STEP;
        let batch = STEP.mul_f64(4.0 - online);
        self.turbo.observe(self.now, Use { span: STEP, all: STEP * 4, batch, cpus: 4 });
        if self.limit.is_raised() && self.turbo.overload(self.now, &self.config).is_some() {
            self.limit.take_back();
        }
        self.counters.periods += u64::from(throttled);
        if let Some(evidence) = self.limit.observe(self.now, self.counters) {
            self.limit.help(self.now, &self.config, &mut self.turbo, &evidence);
        }
    }

    /// Returns the values held at the end.
    fn run(&mut self, seconds: u32, online: f64, throttled: bool) -> String {
        (0..seconds * 5).for_each(|_| self.step(online, throttled));
        self.limit.boosts().map(|(_, value, _)| value).collect::<Vec<_>>().join(", ")
    }
}

#[test]
fn only_throttling_earns_a_boost_and_what_is_unused_lapses() {
    let mut node = Node::new(50, 2.0);
    assert_eq!(node.run(10, 0.5, false), "");
    assert_eq!(node.run(1, 0.5, true), "99999 100000, 24999");
    node.run(50, 0.5, false);
    node.counters.bursts += 1;
    assert_eq!(node.run(50, 0.5, false), "99999 100000, 24999");
    assert_eq!(node.run(20, 0.5, false), "99999 100000");
    assert_eq!(node.run(200, 0.5, false), "");
}

#[test]
fn each_works_without_the_other() {
    assert_eq!(Node::new(100, 1.0).run(5, 0.5, true), "49999");
    assert_eq!(Node::new(0, 1.5).run(5, 0.5, true), "74999 100000");
}

#[test]
fn load_takes_the_quota_back_and_turbo_rests_for_longer_each_time() {
    let mut node = Node::new(0, 2.0);
    for rest in [5, 10, 20] {
        assert_eq!(node.run(3, 0.5, true), "99999 100000");
        assert_eq!(node.run(1, 4.0, true), "");
        assert_eq!(node.run(rest - 1, 0.5, true), "");
    }
    assert_eq!(Node::new(0, 2.0).run(60, 2.3, true), "", "just short of safe, there is no room");
}

#[test]
fn a_greedy_workload_settles_below_the_safe_load() {
    let mut node = Node::new(0, 10.0);
    let mut quotas = Vec::new();
    for _ in 0..1000 {
        quotas.push(node.limit.raise.as_ref().map_or(OWN.quota, |raise| raise.micros));
        node.step(1.0 + OWN.cpus(quotas[quotas.len() - 1]), true);
    }
    quotas.dedup();
    assert!(matches!(quotas[..], [50_000, 110_000..=120_000]), "{quotas:?}");
}

#[test]
fn the_owners_change_stands_and_is_the_new_base() {
    let mut node = Node::new(50, 2.0);
    node.run(2, 0.5, true);
    node.limit.follow(node.now, Own { burst: 24, ..OWN });
    assert!(node.limit.is_boosted(), "the kernel's doing was taken for the owner's");

    node.limit.follow(node.now, Own { quota: 30_000, ..OWN });
    assert_eq!(node.run(29, 0.5, true), "");
    assert_eq!(node.run(2, 0.5, true), "59999 100000, 14999");
    node.limit.follow(node.now, Own { quota: 30_000, burst: 5000, ..OWN });
    assert_eq!(node.run(31, 0.5, true), "59999 100000");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn values_stay_within_what_the_owner_the_config_and_the_kernel_allow(
        (quota, period) in (1000..2_000_000u64, 1000..=1_000_000u64),
        (burst, turbo) in (0..=100u8, 1.0..10.0f64),
        steps in proptest::collection::vec((0.0..3.0f64, any::<bool>()), 50),
    ) {
        let mut node = Node::new(burst, turbo);
        node.limit = Limit::new(Own { quota, period, burst: 0 });
        for (online, throttled) in steps {
            node.step(online, throttled);
            prop_assert!(node.limit.burst.iter().all(|burst| burst.micros <= quota));
            let allowed = quota + 1..=scale(quota, turbo);
            prop_assert!(node.limit.raise.iter().all(|raise| allowed.contains(&raise.micros)));
        }
    }
}
