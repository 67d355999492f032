//! A node's record, and how its Node and its report are folded in.

use std::time::{Duration, Instant};

use colo_common::cluster::{
    Amounts, Lending, Mode, NamespaceUse, Node, NodeReport, Report, STALE_AFTER, Watermark,
    lean_metadata,
};
use jiff::Timestamp;
use kube::{Resource, ResourceExt, api::ObjectMeta, runtime::watcher::Event};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{
    Cluster,
    apps::{Apps, Part},
    pods::Resident,
};
use crate::schedule::objection;

/// Of one report. The rest are ignored.
const MAX_PROFILES: usize = 256;

#[derive(Default)]
pub struct NodeRecord {
    pub object: Option<NodeFacts>,
    pub report: Option<ReportFacts>,
    pub residents: Vec<Resident>,
}

pub struct NodeFacts {
    pub mode: Mode,
    /// The batch resources that it has published.
    pub offered: Amounts,
    /// Whether it has a `PreferNoSchedule` taint.
    pub is_shunned: bool,
    round: u32,
}

pub struct ReportFacts {
    /// `None` if the status cannot be read.
    pub health: Option<Health>,
    /// By this process's clock.
    pub fresh_until: Instant,
    heartbeat: Timestamp,
    parts: Vec<Part>,
    round: u32,
}

pub struct Health {
    pub state: Lending,
    pub cpu: Watermark,
    pub memory: Watermark,
    pub interference: bool,
    /// What batch uses there, in all and by namespace.
    pub used: Amounts,
    pub namespaces: Vec<NamespaceUse>,
}

/// A `NodeReport` that always decodes, so that one bad report cannot fail the list of all.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = NodeReport)]
pub struct AnyReport {
    #[serde(deserialize_with = "lean_metadata")]
    metadata: ObjectMeta,
    #[serde(default)]
    status: Option<Readable>,
}

#[derive(Clone, Debug)]
struct Readable(Option<Report>);

impl<'de> Deserialize<'de> for Readable {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self(serde_json::from_value(Value::deserialize(from)?).ok()))
    }
}

impl NodeRecord {
    pub(super) fn is_empty(&self) -> bool {
        self.object.is_none() && self.report.is_none() && self.residents.is_empty()
    }

    fn set_report(&mut self, report: Option<ReportFacts>, apps: &mut Apps) {
        let old = std::mem::replace(&mut self.report, report);
        old.into_iter().flat_map(|old| old.parts).for_each(|part| apps.remove(part));
    }
}

impl Cluster {
    pub(super) fn on_node(&mut self, event: Event<Node>, now: Instant) {
        let round = self.node_list.note(&event);
        self.groups.on_node(&event, round, now);
        match event {
            Event::Init => {}
            Event::Apply(node) | Event::InitApply(node) => {
                let offered = node.status.allocatable.batch();
                let is_shunned = node.spec.taints.iter().any(|it| it.effect == "PreferNoSchedule");
                let facts = NodeFacts { mode: node.mode(), offered, is_shunned, round };
                self.reassess(&node.name_any(), now, |node, _| node.object = Some(facts));
            }
            Event::Delete(node) => self.reassess(&node.name_any(), now, |it, _| it.object = None),
            Event::InitDone => self.nodes.retain(|_, node| {
                node.object.take_if(|it| it.round != round);
                !node.is_empty()
            }),
        }
    }

    /// `wall` is `now` by the calendar.
    pub(super) fn on_report(&mut self, event: Event<AnyReport>, now: Instant, wall: Timestamp) {
        let round = self.report_list.note(&event);
        match event {
            Event::Init => {}
            Event::Apply(report) | Event::InitApply(report) => self.note_report(report, now, wall),
            Event::Delete(report) => {
                self.groups.set_evicted(&report.name_any(), &[]);
                self.reassess(&report.name_any(), now, |node, apps| node.set_report(None, apps));
            }
            Event::InitDone => {
                self.nodes.retain(|name, node| {
                    if node.report.as_ref().is_some_and(|it| it.round != round) {
                        self.groups.set_evicted(name, &[]);
                        node.set_report(None, &mut self.apps);
                    }
                    !node.is_empty()
                });
            }
        }
    }

    /// A report ages from when its heartbeat was seen to change, so a node's clock may be wrong.
    /// Only in the first list is there nothing to go by but the heartbeat's own time.
    fn note_report(&mut self, object: AnyReport, now: Instant, wall: Timestamp) {
        let (round, starting) = (self.report_list.round, !self.report_list.ever_finished);
        let report = object.status.as_ref().and_then(|it| it.0.as_ref());
        self.groups.set_evicted(&object.name_any(), report.map_or(&[], |it| &it.evicted));
        self.reassess(&object.name_any(), now, |node, apps| {
            let facts = object.status.map(|Readable(report)| {
                let heartbeat = report.as_ref().map(|it| it.heartbeat).unwrap_or_default();
                let age = Duration::try_from(wall.duration_since(heartbeat)).unwrap_or_default();
                let fresh_until = match &node.report {
                    Some(old) if old.heartbeat == heartbeat => old.fresh_until,
                    None if starting => now + STALE_AFTER.saturating_sub(age),
                    _ => now + STALE_AFTER,
                };
                let profiles = report.iter().flat_map(|it| &it.profiles).take(MAX_PROFILES);
                let parts = profiles.map(|profile| apps.add(profile)).collect();
                let health = report.map(|report| Health {
                    state: report.state,
                    cpu: report.cpu.watermark,
                    memory: report.memory.watermark,
                    interference: report.interference.is_some(),
                    used: Amounts { cpu: report.cpu.batch, memory: report.memory.batch },
                    namespaces: report.namespaces.into_iter().take(MAX_PROFILES).collect(),
                });
                ReportFacts { health, fresh_until, heartbeat, parts, round }
            });
            node.set_report(facts, apps);
        });
    }

    /// Changes a node's record. If that opens it to batch pods, those that wait are told.
    fn reassess(
        &mut self,
        name: &str,
        now: Instant,
        change: impl FnOnce(&mut NodeRecord, &mut Apps),
    ) {
        let was_closed = objection(self.nodes.get(name), now).is_some();
        self.edit(name, change);
        if was_closed && objection(self.nodes.get(name), now).is_none() {
            self.waiting.node_opened();
            self.groups.node_opened();
        }
    }
}
