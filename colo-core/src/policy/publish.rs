//! What a node offers to the scheduler, and when that is worth a write to the API server.
//!
//! The offer is the forecast's allowance, but no more than would fit under the eviction mark if
//! batch used all of it. For CPU, which online takes back at once, that is beside online's likely
//! peak. Memory, which only an eviction gives back, must fit beside the forecast's bound, and also
//! leaves the hysteresis free.
//!
//! What is published is never less than is bound: a kubelet that restarts fails the pods that no
//! longer fit. So a node that holds more than it offers is shut, or a waiting pod would take the room
//! of each that ends, and the offer would never come down.

use std::time::Duration;

use colo_common::cluster::{Amounts, HEARTBEAT, Load, Report, Watermark};

use super::{
    lend::{Offer, Outlook},
    watermark::Marks,
    whole,
};
use crate::{config::Kubernetes, profile::forecast::Forecast};

/// The published amount follows a fall of this share of the capacity, and this much of a rise.
const FALL: f64 = 0.02;
const RISE: f64 = 0.05;
/// News that is not urgent waits until this long after the last write.
const SOON: Duration = Duration::from_secs(30);

fn fall(capacity: u64) -> u64 {
    whole(capacity as f64 * FALL)
}

/// For CPU and for memory: the load, and what to offer if the node lends.
///
/// The forecast is for the whole node. `pinned` is the share of online's CPU use that falls on the
/// CPUs which batch may not use, and which the load leaves out.
pub fn offers(
    config: &Kubernetes,
    [cpu, memory]: [Load; 2],
    outlook: Option<Outlook>,
    pinned: f64,
) -> [(Load, Wish); 2] {
    // `most` is what online's peak and the offer may come to together.
    let settle = |load: Load,
                  (most, peak_of): (u64, fn(Forecast) -> f64),
                  fixed: Option<u64>,
                  offer: Option<Offer>,
                  [unit, share]: [f64; 2]| {
        let peak = |it: Offer, peak: f64| whole(peak.max(it.supply.online) * unit * share);
        let forecast = offer.map_or(0, |it| peak(it, it.supply.forecast.bound));
        let amount = offer.map(|it| {
            whole(it.allowance * unit)
                .min(most.saturating_sub(peak(it, peak_of(it.supply.forecast))))
        });
        let wish = match (fixed, amount) {
            (Some(fixed), _) => Wish::Exactly(fixed),
            (None, Some(amount)) => Wish::About { amount, capacity: load.capacity },
            (None, None) => Wish::Unchanged,
        };
        (Load { forecast, lendable: fixed.or(amount).unwrap_or(0), ..load }, wish)
    };
    // What is published may be above the offer by a fall that is not yet worth a write.
    let marks = Marks::of_cpu(config, cpu.capacity);
    let most_cpu = marks.eviction.saturating_sub(fall(cpu.capacity)).max(marks.relief());
    let fixed_cpu = config.batch_cpu.map(|it| it.of(cpu.capacity));
    let fixed_memory = config.batch_memory.map(|it| it.of(memory.capacity));
    // The kubelet's unused reserve is owed, and the forecast does not count it.
    let online = outlook.map_or(u64::MAX, |it| whole(it.memory.supply.online));
    let reserve = memory.online.saturating_sub(online);
    let most_memory = Marks::of_memory(config, memory.capacity).relief().saturating_sub(reserve);
    [
        settle(
            cpu,
            (most_cpu, |it| it.expected),
            fixed_cpu,
            outlook.map(|it| it.cpu),
            [1e3, 1.0 - pinned],
        ),
        settle(
            memory,
            (most_memory, |it| it.bound),
            fixed_memory,
            outlook.map(|it| it.memory),
            [1.0, 1.0],
        ),
    ]
}

/// Of one resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wish {
    Exactly(u64),
    /// Small changes are not followed.
    About {
        amount: u64,
        capacity: u64,
    },
    /// There is no forecast yet.
    Unchanged,
}

impl Wish {
    fn settle(self, published: Option<u64>, bound: u64) -> u64 {
        let amount = match (self, published) {
            (Self::About { amount, capacity }, Some(published @ 1..)) => {
                let [fall, rise] = [FALL, RISE].map(|share| whole(capacity as f64 * share));
                let near = published.saturating_sub(fall)..=published.saturating_add(rise);
                if near.contains(&amount.max(bound)) { published } else { amount }
            }
            // A kubelet that registers zeroes it, and so does a peak: a crumb is not worth a write.
            (Self::About { amount, capacity }, _) => {
                if amount > fall(capacity) {
                    amount
                } else {
                    0
                }
            }
            (Self::Exactly(amount), _) => amount,
            (Self::Unchanged, published) => published.unwrap_or(0),
        };
        amount.max(bound)
    }
}

/// The batch resources for a node that lends, or that still holds batch pods.
pub fn resources([cpu, memory]: [Wish; 2], published: Option<Amounts>, bound: Amounts) -> Amounts {
    Amounts {
        cpu: cpu.settle(published.map(|it| it.cpu), bound.cpu),
        memory: memory.settle(published.map(|it| it.memory), bound.memory),
    }
}

/// Until when CPU and memory are shut, for having more bound than is offered.
#[derive(Clone, Copy, Default)]
pub struct Overbooking([Duration; 2]);

impl Overbooking {
    /// Raises the scheduling mark of a resource that is over by as much as a published amount would
    /// follow. Each change is a write, so it stays up until all has fitted for a heartbeat.
    pub fn shut(&mut self, now: Duration, report: &mut Report, bound: Amounts) {
        let loads = [(&mut report.cpu, bound.cpu), (&mut report.memory, bound.memory)];
        for ((load, bound), until) in loads.into_iter().zip(&mut self.0) {
            let slack = if now < *until { 0 } else { fall(load.capacity) };
            if bound > load.lendable.saturating_add(slack) {
                *until = now + HEARTBEAT;
            }
            if now < *until {
                load.watermark = load.watermark.max(Watermark::Scheduling);
            }
        }
    }
}

/// Whether `now` is to be written, `age` after `last` was. Load alone waits for the heartbeat.
pub fn is_due(last: &Report, now: &Report, age: Duration) -> bool {
    let urgent = |it: &Report| {
        (
            it.state,
            it.reason.clone(),
            it.cpu.watermark,
            it.memory.watermark,
            it.interference.is_some(),
        )
    };
    let news = |it: &Report| {
        let kinds = it.profiles.iter().map(|it| (it.name.clone(), it.intensity.dominant()));
        (it.batch_pods, kinds.collect::<Vec<_>>())
    };
    // The rest of its group holds room for nothing until the extender hears of it.
    let has_evicted = now.evicted.iter().any(|uid| !last.evicted.contains(uid));
    age >= HEARTBEAT
        || has_evicted
        || urgent(last) != urgent(now)
        || (age >= SOON && news(last) != news(now))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{policy::lend::Supply, profile::forecast::Method};

    #[test]
    fn a_fully_used_offer_stays_under_the_eviction_mark() {
        let lendable = |allowance: f64, expected: f64, bound: f64| {
            let offer = |unit: f64| {
                let forecast = Forecast {
                    bound: bound / unit,
                    expected: expected / unit,
                    method: Method::Trees,
                };
                let supply = Supply { capacity: 1e3 / unit, online: 0.0, batch: 0.0, forecast };
                Offer { supply, reserve: 0.0, allowance: allowance / unit, lendable: 0.0 }
            };
            let outlook = Outlook { cpu: offer(1e3), memory: offer(1.0) };
            let loads = [Load { capacity: 1000, ..Load::default() }; 2];
            offers(&<_>::default(), loads, Some(outlook), 0.0).map(|(load, _)| load.lendable)
        };
        assert_eq!(lendable(750.0, 250.0, 250.0), [530, 600]);
        assert_eq!(lendable(750.0, 125.0, 250.0), [655, 600]);
        assert_eq!(lendable(250.0, 125.0, 250.0), [250, 250]);
        assert_eq!(lendable(125.0, 875.0, 875.0), [0, 0]);
    }

    #[test]
    fn only_the_cpus_that_batch_may_use_are_offered() {
        // Of 64 cores 56 are pinned. Online peaks at 10, and nine tenths of that is on those.
        let forecast = Forecast { bound: 10.0, expected: 10.0, method: Method::Trees };
        let supply = Supply { capacity: 64.0, online: 0.0, batch: 0.0, forecast };
        let offer = Offer { supply, reserve: 0.0, allowance: 54.0, lendable: 0.0 };
        let loads = [Load { capacity: 8000, ..Load::default() }; 2];
        let outlook = Outlook { cpu: offer, memory: offer };
        let [(cpu, _), _] = offers(&<_>::default(), loads, Some(outlook), 0.9);
        assert!((5230..5250).contains(&cpu.lendable), "{cpu:?}");
    }

    #[test]
    fn only_a_real_change_is_published() {
        let after = |amount, published| Wish::About { amount, capacity: 1000 }.settle(published, 0);
        assert_eq!([479, 480, 550, 551].map(|it| after(it, Some(500))), [479, 500, 500, 551]);
        assert_eq!([after(30, None), after(30, Some(0)), after(9, Some(0))], [30, 30, 0]);
        assert_eq!(Wish::Unchanged.settle(Some(500), 100), 500);
    }

    #[test]
    fn a_node_that_holds_more_than_it_offers_is_shut_until_it_fits() {
        use Watermark::{Below, Eviction, Scheduling};
        let (mut overbooking, mut now) = (Overbooking::default(), Duration::ZERO);
        let mut after = |cpu, watermark| {
            let load = Load { capacity: 1000, lendable: 400, ..Load::default() };
            let mut report =
                Report { cpu: Load { watermark, ..load }, memory: load, ..<_>::default() };
            now += HEARTBEAT / 2;
            overbooking.shut(now, &mut report, Amounts { cpu, memory: 400 });
            assert_eq!(report.memory.watermark, Below);
            report.cpu.watermark
        };
        let marks = [420, 421, 401, 400, 400, 420].map(|bound| after(bound, Below));
        assert_eq!(marks, [Below, Scheduling, Scheduling, Scheduling, Below, Below]);
        assert_eq!(after(500, Eviction), Eviction);
    }

    #[test]
    fn a_report_is_written_for_news_and_not_for_load() {
        let due_after = |change: fn(&mut Report)| {
            let mut now = Report::default();
            change(&mut now);
            (0..).find(|age| is_due(&Report::default(), &now, Duration::from_secs(*age)))
        };
        assert_eq!(due_after(|it| it.cpu.owed = 500), Some(60));
        assert_eq!(due_after(|it| it.batch_pods = 1), Some(30));
        assert_eq!(due_after(|it| it.memory.watermark = Watermark::Scheduling), Some(0));
        assert_eq!(due_after(|it| it.interference = Some("harm".into())), Some(0));
    }

    #[test]
    fn an_evicted_member_is_urgent_and_its_expiry_is_not() {
        let report = |uids: &[&str]| Report {
            evicted: uids.iter().map(|uid| (*uid).into()).collect(),
            ..Report::default()
        };
        let due_after = |last: &[&str], now: &[&str]| {
            (0..).find(|age| is_due(&report(last), &report(now), Duration::from_secs(*age)))
        };
        assert_eq!(due_after(&[], &["a"]), Some(0));
        assert_eq!(due_after(&["a"], &["b"]), Some(0));
        assert_eq!(due_after(&["a", "b"], &["b", "a"]), Some(60));
        assert_eq!(due_after(&["a", "b"], &["b"]), Some(60));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_is_never_less_than_is_bound_and_settles_at_once(
            [amount, published, bound] in prop::array::uniform3(0..1000_u64),
        ) {
            for wish in [Wish::Exactly(amount), Wish::About { amount, capacity: 1000 }, Wish::Unchanged] {
                let first = wish.settle(Some(published), bound);
                prop_assert!(first >= bound);
                prop_assert_eq!(wish.settle(Some(first), bound), first);
            }
        }
    }
}
