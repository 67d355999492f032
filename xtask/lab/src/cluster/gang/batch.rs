//! Groups of batch pods: the lending filters, spare members, and release after an eviction.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    Case, Group, SMALL,
    case::{HOST, text},
    group::LABEL,
};
use crate::cluster::extender::{Lender, Pod};

/// It asks for one lent core.
fn member(group: Group, at: usize) -> Pod {
    let name = format!("{}-{at}", group.name);
    Pod::batch(&name, 1000).in_pool(group.case.name).label(LABEL, group.name)
}

pub fn closed_nodes(case: Case) -> Result<()> {
    let (open, closed) = (case.node(0), case.node(1));
    let busy = json!({"watermark": "Scheduling"});
    case.rig.lend(&[
        Lender::new(&open, case.name, 3),
        Lender::new(&closed, case.name, 8).reporting("cpu", busy),
    ])?;
    case.rig.closed(&closed, "watermark")?;

    let first = Group::create(case, "first", 2)?;
    case.submit([0, 1].map(|at| member(first, at)))?;
    let placed = first.whole(2)?;
    ensure!(placed.values().all(|it| *it == open), "{}: {placed:?}", case.name);

    // One of these would fit on the open node.
    let second = Group::create(case, "second", 2)?;
    case.submit([0, 1].map(|at| member(second, at)))?;
    second.says(&["NoRoom"])?;

    let ordinary = Group::create(case, "ordinary", 2)?;
    let pinned = |name| ordinary.member(name, SMALL).with("nodeSelector", json!({HOST: closed}));
    case.submit(["a", "b"].map(pinned))?;
    ordinary.whole(2)?;

    second.has_none_bound()?;
    case.rig.report(&closed, json!({"cpu": {"watermark": "Below"}}))?;
    second.whole(2).map(drop)
}

pub fn spare(case: Case) -> Result<()> {
    case.rig.lend(&[Lender::new(&case.node(0), case.name, 8)])?;
    let group = Group::create(case, "job", 2)?;
    case.submit([0, 1, 2].map(|at| member(group, at)))?;
    group.whole(3)?;
    let is_spare = |pod: &Value| pod["metadata"]["annotations"]["colo.dev/spare"] == "true";
    group.wait("has a spare member", || Ok(group.members()?.iter().any(is_spare)))?;

    // A marked member stays, so its mark must go.
    let mut members = group.members()?;
    members.sort_by_key(is_spare);
    case.delete(text(&members[0]["metadata"]["name"]))?;
    group.wait("has no spare member", || Ok(!group.members()?.iter().any(is_spare)))
}

pub fn release(case: Case) -> Result<()> {
    let node = case.node(0);
    case.rig.lend(&[Lender::new(&node, case.name, 16)])?;
    let opted_out = Group::create(case, "opted-out", 3)?;
    opted_out.patch(&json!({"metadata": {"annotations": {"colo.dev/release": "false"}}}))?;
    // Its member is evicted by someone other than Colo.
    let drained = Group::create(case, "drained", 3)?;
    let broken = Group::create(case, "broken", 3)?;
    let groups = [opted_out, drained, broken];
    for group in groups {
        // With no kubelet to end it, this one stays while it terminates.
        let lingering = member(group, 0).with("terminationGracePeriodSeconds", 30);
        case.submit([lingering, member(group, 1), member(group, 2)])?;
    }
    groups.iter().try_for_each(|group| group.whole(3).map(drop))?;

    evict_first(drained)?;
    let evicted = [evict_first(opted_out)?, evict_first(broken)?];
    case.rig.report(&node, json!({"evicted": evicted}))?;
    broken.wait("is released", || Ok(!case.lives("broken-1")? && !case.lives("broken-2")?))?;
    case.notice(&["broken", "broken-1", "broken-2"], "GroupReleased")?;

    for group in [opted_out, drained] {
        group.says(&["TooFewMembers"])?;
        for pod in [1, 2].map(|at| format!("{}-{at}", group.name)) {
            ensure!(case.lives(&pod)?, "{}: {pod} was released", case.name);
        }
    }
    Ok(())
}

/// Gives the pod's UID.
fn evict_first(group: Group) -> Result<Value> {
    let (case, name) = (group.case, format!("{}-0", group.name));
    let uid = case.get(&name)?["metadata"]["uid"].take();
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    case.rig.create(&case.path(&format!("pods/{name}/eviction")), &eviction)?;
    Ok(uid)
}
