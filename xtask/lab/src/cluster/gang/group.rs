//! One pod group of a case: its members, its status, and what the extender logs of it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::case::{Case, node_of, text};
use crate::cluster::extender::Pod;

pub const LABEL: &str = "scheduling.x-k8s.io/pod-group";

/// The node of each member that is bound.
pub type Placement = BTreeMap<String, String>;

#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub case: Case<'a>,
    pub name: &'a str,
}

impl<'a> Group<'a> {
    pub fn create(case: Case<'a>, name: &'a str, min_member: usize) -> Result<Self> {
        let group = Self { case, name };
        group.define(json!({"minMember": min_member}))?;
        Ok(group)
    }

    /// Creates its `PodGroup`.
    pub fn define(self, spec: Value) -> Result<()> {
        let object = json!({
            "apiVersion": "scheduling.x-k8s.io/v1alpha1",
            "kind": "PodGroup",
            "metadata": {"name": self.name},
            "spec": spec,
        });
        self.case.rig.create(&self.case.groups(), &object).map(drop)
    }

    pub fn get(self) -> Result<Value> {
        self.case.rig.get(&format!("{}/{}", self.case.groups(), self.name))
    }

    pub fn patch(self, merge: &Value) -> Result<()> {
        self.case.rig.patch(&format!("{}/{}", self.case.groups(), self.name), merge).map(drop)
    }

    pub fn member(self, name: &str, millicores: u32) -> Pod {
        self.case.pod(name, millicores).label(LABEL, self.name)
    }

    pub fn members(self) -> Result<Vec<Value>> {
        let query = format!("pods?labelSelector={LABEL}={}", self.name);
        let mut pods = self.case.rig.list(&self.case.path(&query))?;
        pods.retain(|it| !text(&it["metadata"]["name"]).starts_with("colo-bell-"));
        Ok(pods)
    }

    pub fn placement(self) -> Result<Placement> {
        let members = self.members()?;
        let bound = members.iter().filter_map(|pod| {
            Some((text(&pod["metadata"]["name"]).to_owned(), node_of(pod)?.to_owned()))
        });
        Ok(bound.collect())
    }

    /// Like [`Case::wait`], and a failure shows the group's state.
    pub fn wait(self, what: &str, condition: impl FnMut() -> Result<bool>) -> Result<()> {
        self.case.wait(&format!("{} {what}", self.name), condition).with_context(|| {
            let (object, bound) =
                (self.get().unwrap_or_default(), self.placement().unwrap_or_default());
            format!("{} has the status {}, and has bound {bound:?}", self.name, object["status"])
        })
    }

    /// Waits until so many members are bound, and the status says so.
    pub fn whole(self, members: usize) -> Result<Placement> {
        self.wait(&format!("has {members} members bound"), || {
            Ok(self.placement()?.len() == members)
        })?;
        self.says(&["Scheduled"])?;
        self.placement()
    }

    /// Waits for the status to give one of these reasons, and gives the status.
    pub fn says(self, reasons: &[&str]) -> Result<Value> {
        let mut status = Value::Null;
        self.wait(&format!("says one of {reasons:?}"), || {
            status = self.get()?["status"].take();
            Ok(reasons.contains(&text(&status["reason"])))
        })?;
        Ok(status)
    }

    pub fn has_none_bound(self) -> Result<()> {
        let bound = self.placement()?;
        ensure!(bound.is_empty(), "{}/{} has bound {bound:?}", self.case.name, self.name);
        Ok(())
    }

    /// The words of the extender's log, such as for `has the turn`.
    pub fn line(self, what: &str) -> String {
        format!("the pod group {}/{} {what}", self.case.name, self.name)
    }

    /// For the only group of its case.
    pub fn has_reserved(self) -> Result<bool> {
        let log = self.case.log()?;
        Ok(log.contains(&self.line("has the turn")) || log.contains(&self.case.parked()))
    }

    pub fn never_reserved(self) -> Result<()> {
        ensure!(!self.has_reserved()?, "{}/{} has reserved room", self.case.name, self.name);
        self.has_none_bound()
    }

    /// It is rejected for one of `reasons` before any reservation, and the user is told of a culprit.
    pub fn is_rejected(self, reasons: &[&str], culprits: &[&str]) -> Result<()> {
        let status = self.says(reasons)?;
        let reason = text(&status["reason"]);
        let of_pod = self.case.warning(culprits, reason)?;
        let of_group = self.case.warning(&[self.name], reason)?;
        for message in [text(&status["message"]), of_pod.as_str(), of_group.as_str()] {
            let names_one = culprits.iter().any(|pod| message.contains(*pod));
            ensure!(names_one, "{}: `{message}` names none of {culprits:?}", self.case.name);
        }
        self.never_reserved()
    }

    /// Whether a commit is on record.
    pub fn is_committing(self) -> Result<bool> {
        Ok(self.get()?["metadata"]["annotations"]["colo.dev/commit"].is_string())
    }
}
