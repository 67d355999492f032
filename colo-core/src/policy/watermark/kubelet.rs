//! Evicts batch before the kubelet would evict for memory, since its victim may be a service.
//!
//! The kubelet counts active page cache as used, and acts at a threshold of its own. So it can find
//! a node short of memory while memory escalation does not.

use std::time::Duration;

use colo_common::units::format_bytes;

use crate::policy::eviction::{Cause, Need};

/// The need begins this many seconds of growth before the threshold, beyond 1% of memory.
const LEAD_SECONDS: f64 = 3.0;
/// The kubelet looks every ten seconds, and may be about to.
const WITHIN: Duration = Duration::from_secs(4);

/// In bytes, as the kubelet counts.
pub struct WorkingSets {
    pub total: u64,
    /// Of the whole node, and of all pods.
    pub node: u64,
    pub pods: u64,
    /// `memory.max` of `kubepods`, and the node's allocatable. The threshold is their difference.
    pub pod_limit: u64,
    pub allocatable: u64,
}

impl WorkingSets {
    /// How much more may be used before the kubelet acts. Negative beyond that point.
    fn room(&self) -> Option<i128> {
        let threshold = self.pod_limit.checked_sub(self.allocatable).filter(|it| *it > 0)?;
        let of_node = i128::from(self.total) - i128::from(threshold) - i128::from(self.node);
        Some(of_node.min(i128::from(self.allocatable) - i128::from(self.pods)))
    }
}

#[derive(Default)]
pub struct KubeletThreshold {
    /// When the last sample was taken, its room, and whether that was too little.
    last: Option<(Duration, i128, bool)>,
}

impl KubeletThreshold {
    /// `batch` has each batch pod's working set, by path. One reading alone is no need.
    pub fn sample(
        &mut self,
        now: Duration,
        sets: &WorkingSets,
        batch: Vec<(String, u64)>,
    ) -> Option<Need> {
        let (last, room) = (self.last.take(), sets.room()?);
        let fall =
            last.map_or(0.0, |(at, then, _)| (then - room) as f64 / (now - at).as_secs_f64());
        let margin = i128::from(sets.total / 100);
        let wanted = margin + i128::from(crate::policy::whole(fall * LEAD_SECONDS));
        self.last = Some((now, room, room < wanted));
        // A burst that ends far from the threshold must not be taken for a trend.
        let is_short = room < wanted.min(5 * margin) && last.is_some_and(|it| it.2);
        (is_short && !batch.is_empty()).then(|| Need {
            cause: Cause::Memory,
            amount: u64::try_from(2 * margin - room.min(margin)).unwrap_or(u64::MAX),
            candidates: batch,
            within: Some(if room > 0 { WITHIN } else { Duration::ZERO }),
            evidence: format!(
                "{} is left before the kubelet evicts pods for memory",
                format_bytes(u64::try_from(room).unwrap_or(0))
            ),
        })
    }
}

#[test]
fn batch_goes_just_before_either_of_the_kubelets_signals_and_not_for_one_reading() {
    // The threshold is 100, so the node may use 900 and the pods 700.
    let needs = |allocatable, samples: &[(u64, u64)]| {
        let mut threshold = KubeletThreshold::default();
        let needs = samples.iter().zip(0..).map(|(&(node, pods), second)| {
            let sets = WorkingSets { total: 1000, node, pods, pod_limit: 800, allocatable };
            let need =
                threshold.sample(Duration::from_secs(second), &sets, vec![("job".into(), 50)]);
            need.map_or(0, |need| need.amount)
        });
        needs.collect::<Vec<_>>()
    };
    assert_eq!(needs(700, &[(885, 600), (885, 600), (885, 600)]), [0, 0, 0]);
    assert_eq!(needs(700, &[(895, 600), (895, 600), (500, 400)]), [0, 15, 0]);
    assert_eq!(needs(700, &[(750, 720), (750, 720)]), [0, 40]);
    assert_eq!(needs(700, &[(400, 300), (600, 500), (800, 600), (860, 600)]), [0, 0, 0, 10]);
    assert_eq!(needs(800, &[(999, 799), (999, 799)]), [0, 0], "the kubelet has no threshold");
}
