//! What a node offers to the scheduler, and when that is worth a write to the API server.
//!
//! The offer is the forecast's allowance, but no more than would fit under the eviction mark if
//! batch used all of it. What is published is never less than is bound: a kubelet that restarts
//! fails the pods that no longer fit.

use std::time::Duration;

use colo_common::cluster::{Amounts, HEARTBEAT, Report};

use super::{watermark::Marks, whole};

/// The published amount follows a fall of this share of the capacity, and this much of a rise.
const FALL: f64 = 0.02;
const RISE: f64 = 0.05;
/// News that is not urgent waits until this long after the last write.
const SOON: Duration = Duration::from_secs(30);

/// `allowance` and `peak`, which is online's, are in the unit of `marks`.
pub(crate) fn offer(allowance: u64, peak: u64, marks: &Marks) -> u64 {
    allowance.min(marks.relief().saturating_sub(peak))
}

/// Of one resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wish {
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
                if amount > whole(capacity as f64 * FALL) {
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
pub(crate) fn resources(
    [cpu, memory]: [Wish; 2],
    published: Option<Amounts>,
    bound: Amounts,
) -> Amounts {
    Amounts {
        cpu: cpu.settle(published.map(|it| it.cpu), bound.cpu),
        memory: memory.settle(published.map(|it| it.memory), bound.memory),
    }
}

/// Whether `now` is to be written, `age` after `last` was. Load alone waits for the heartbeat.
pub(crate) fn is_due(last: &Report, now: &Report, age: Duration) -> bool {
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
    use colo_common::cluster::Watermark;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_fully_used_offer_stays_under_the_eviction_mark() {
        let marks = Marks::of_cpu(&<_>::default(), 1000);
        assert_eq!(
            [offer(750, 200, &marks), offer(300, 200, &marks), offer(90, 860, &marks)],
            [550, 300, 0]
        );
    }

    #[test]
    fn only_a_real_change_is_published() {
        let after = |amount, published| Wish::About { amount, capacity: 1000 }.settle(published, 0);
        assert_eq!([479, 480, 550, 551].map(|it| after(it, Some(500))), [479, 500, 500, 551]);
        assert_eq!([after(30, None), after(30, Some(0)), after(9, Some(0))], [30, 30, 0]);
        assert_eq!(Wish::Unchanged.settle(Some(500), 100), 500);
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
