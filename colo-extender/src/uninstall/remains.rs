//! Which pods stand in the way of an uninstall. Pure.
//!
//! A batch pod is Colo's if Colo's scheduler placed it, or if its node has lent. On a node that
//! only observed, the same resource names may be Koordinator's or Volcano's.

use std::collections::BTreeMap;

use colo_common::cluster::{Lending, Pod, Report, STALE_AFTER, names};
use jiff::Timestamp;
use kube::ResourceExt;

/// A kubelet that has not removed a pod this long after its grace ended is taken to be down.
const OVERDUE_SECONDS: i64 = 30;
const LISTED: usize = 20;

/// By node.
pub type Reports = BTreeMap<String, Report>;

#[derive(Default)]
pub struct Remains {
    pub running: Vec<Pod>,
    /// Deleted, and within their grace.
    leaving: Vec<Pod>,
    /// By node, how many more its agent counts. Only the agents know peers' labels.
    unnamed: BTreeMap<String, u32>,
    /// Not placed, so no obstacle, but stranded without the scheduler.
    pub pending: Vec<Pod>,
}

impl Remains {
    /// `pods` are those that [`concerns_us`] accepts.
    pub fn of(pods: Vec<Pod>, reports: &Reports, now: Timestamp) -> Self {
        let is_current = |report: &Report| {
            report.state == Lending::Draining
                && now.duration_since(report.heartbeat).unsigned_abs() < STALE_AFTER
        };
        let current = reports.iter().filter(|(_, report)| is_current(report));
        let unnamed = current.map(|(node, report)| (node.clone(), report.batch_pods)).collect();
        let mut remains = Self { unnamed, ..Self::default() };

        for pod in pods {
            let Some(node) = &pod.spec.node_name else {
                remains.pending.extend(is_stranded(&pod).then_some(pod));
                continue;
            };
            if let Some(count) = remains.unnamed.get_mut(node) {
                *count = count.saturating_sub(1);
            }
            if !is_ours(&pod) && !reports.get(node).is_some_and(has_lent) {
                continue;
            }
            let deadline = pod.metadata.deletion_timestamp.as_ref().map(|it| it.0.as_second());
            match deadline.map(|it| now.as_second() - it) {
                None => remains.running.push(pod),
                Some(late) if late < OVERDUE_SECONDS => remains.leaving.push(pod),
                Some(_) => {}
            }
        }
        remains.unnamed.retain(|_, count| *count > 0);
        remains
    }

    pub fn is_clear(&self) -> bool {
        self.running.is_empty() && self.leaving.is_empty() && self.unnamed.is_empty()
    }

    /// `refusals` says, by name, why a pod was not evicted.
    pub fn describe(&self, refusals: &BTreeMap<String, String>) -> String {
        let place = |pod: &Pod| {
            format!("{} on {}", name(pod), pod.spec.node_name.as_deref().unwrap_or_default())
        };
        let running = self.running.iter().map(|pod| match refusals.get(&name(pod)) {
            Some(why) => format!("{}: {why}", place(pod)),
            None => place(pod),
        });
        let leaving = self.leaving.iter().map(|pod| format!("{}: still ending", place(pod)));
        let unnamed = self.unnamed.iter().map(|(node, count)| {
            format!(
                "{count} more on {node}, by its agent's count: `colo status` there names them. \
                 Pods that are batch by a peer's label are never evicted here: empty `peers` in \
                 the config"
            )
        });
        list(running.chain(leaving).chain(unnamed))
    }
}

/// A group's ordinary member that has its node needs Colo no longer.
pub fn concerns_us(pod: &Pod) -> bool {
    !pod.has_ended() && (pod.is_batch() || is_stranded(pod))
}

fn is_ours(pod: &Pod) -> bool {
    pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER)
}

fn is_stranded(pod: &Pod) -> bool {
    let is_gated = pod.spec.scheduling_gates.iter().any(|it| it.name == names::GATE);
    pod.spec.node_name.is_none() && (is_ours(pod) || is_gated)
}

pub fn has_lent(report: &Report) -> bool {
    matches!(report.state, Lending::Lending | Lending::Draining)
}

pub fn name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// The first few, a line each, and how many more there are.
pub fn list(mut items: impl Iterator<Item = String>) -> String {
    let mut lines: Vec<_> = items.by_ref().take(LISTED).map(|item| format!("  {item}")).collect();
    match items.count() {
        0 => {}
        more => lines.push(format!("  and {more} more")),
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use serde_json::json;

    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_000_000, 0);

    fn ago(seconds: i64) -> Timestamp {
        NOW - SignedDuration::from_secs(seconds)
    }

    fn pod(scheduler: &str, node: Option<&str>, deleted: Option<Timestamp>) -> Pod {
        serde_json::from_value(json!({
            "metadata": {"namespace": "ns", "name": "job", "deletionTimestamp": deleted},
            "spec": {"schedulerName": scheduler, "nodeName": node},
        }))
        .unwrap()
    }

    fn remains(pods: Vec<Pod>, state: Lending, batch_pods: u32, heartbeat: Timestamp) -> Remains {
        let report = Report { state, batch_pods, heartbeat, ..Report::default() };
        Remains::of(pods, &[("node".into(), report)].into(), NOW)
    }

    #[test]
    fn on_a_node_that_only_observed_a_pod_is_ours_only_if_we_placed_it() {
        let blocks = |scheduler, state| {
            !remains(vec![pod(scheduler, Some("node"), None)], state, 1, NOW).is_clear()
        };
        assert!(!blocks("koord-scheduler", Lending::Observing));
        assert!(blocks("colo", Lending::Observing));
        assert!(blocks("default-scheduler", Lending::Lending));
        assert!(blocks("default-scheduler", Lending::Draining));
    }

    #[test]
    fn a_deleted_pod_is_awaited_until_its_kubelet_must_be_down() {
        let deleted =
            |at| remains(vec![pod("colo", Some("node"), Some(at))], Lending::Draining, 1, NOW);
        assert_eq!(deleted(ago(-10)).describe(&BTreeMap::new()), "  ns/job on node: still ending");
        assert!(!deleted(ago(29)).is_clear());
        assert!(deleted(ago(30)).is_clear());
    }

    #[test]
    fn only_a_live_agent_is_believed_about_pods_that_cannot_be_named() {
        let pods = vec![pod("colo", Some("node"), None)];
        assert_eq!(remains(pods, Lending::Draining, 3, NOW).unnamed["node"], 2);
        for (state, age) in
            [(Lending::Draining, 180), (Lending::Draining, -180), (Lending::Lending, 0)]
        {
            assert!(remains(vec![], state, 3, ago(age)).is_clear());
        }
    }

    #[test]
    fn pending_pods_are_no_obstacle() {
        let pods = vec![pod("colo", None, None), pod("volcano", None, None)];
        let remains = remains(pods, Lending::Draining, 0, NOW);
        assert!(remains.is_clear());
        assert_eq!(remains.pending.len(), 1);
    }

    #[test]
    fn an_ordinary_member_is_named_only_while_it_waits_for_colo() {
        let mut gated = pod("volcano", None, None);
        gated.spec.scheduling_gates =
            serde_json::from_value(json!([{"name": names::GATE}])).unwrap();
        let mut pods = vec![gated, pod("colo", None, None)];
        pods.extend([pod("colo", Some("node"), None), pod("volcano", None, None)]);
        assert_eq!(pods.iter().map(concerns_us).collect::<Vec<_>>(), [true, true, false, false]);
        pods.retain(concerns_us);
        let remains = remains(pods, Lending::Draining, 0, NOW);
        assert!(remains.is_clear());
        assert_eq!(remains.pending.len(), 2);
    }

    #[test]
    fn a_long_list_is_cut_short() {
        assert!(list((1..=20).map(|it| it.to_string())).ends_with("\n  20"));
        assert!(list((1..=25).map(|it| it.to_string())).ends_with("\n  20\n  and 5 more"));
    }
}
