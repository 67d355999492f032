//! What makes a group: its `PodGroup`, enough members, and one priority.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Case, Group, HIGH, HIGH_NEVER, SMALL};

fn start(case: Case<'_>, members: usize) -> Result<Group<'_>> {
    case.add_nodes(0..1)?;
    Group::create(case, "job", members)
}

pub fn group_missing(case: Case) -> Result<()> {
    case.add_nodes(0..1)?;
    let group = Group { case, name: "job" };
    case.submit([group.member("early", SMALL)])?;
    let message = case.warning(&["early"], "GroupMissing")?;
    ensure!(message.contains("PodGroup"), "{}: the Event says `{message}`", case.name);
    case.turned_down("early", "the pod group job ")?;
    group.never_reserved()?;
    group.define(json!({"minMember": 1}))?;
    group.whole(1).map(drop)
}

pub fn bad_min_member(case: Case) -> Result<()> {
    case.add_nodes(0..1)?;
    let specs = [
        ("absent", json!({})),
        ("zero", json!({"minMember": 0})),
        ("negative", json!({"minMember": -1})),
        ("huge", json!({"minMember": 4097})),
    ];
    for (name, spec) in &specs {
        let group = Group { case, name };
        group.define(spec.clone())?;
        case.submit([group.member(&format!("{name}-member"), SMALL)])?;
    }
    for (name, _) in &specs {
        let group = Group { case, name };
        group.says(&["BadMinMember"])?;
        let message = case.warning(&[format!("{name}-member").as_str()], "BadMinMember")?;
        ensure!(message.contains("minMember"), "{}: {name}'s Event says `{message}`", case.name);
        group.never_reserved()?;
    }
    let mended = Group { case, name: "zero" };
    mended.patch(&json!({"spec": {"minMember": 1}}))?;
    mended.whole(1).map(drop)
}

pub fn late(case: Case) -> Result<()> {
    let group = start(case, 3)?;
    for name in ["first", "second"] {
        case.submit([group.member(name, SMALL)])?;
        case.turned_down(name, "the pod group job ")?;
    }
    group.says(&["TooFewMembers"])?;
    group.never_reserved()?;
    case.submit([group.member("third", SMALL)])?;
    group.whole(3)?;
    case.place(group.member("beyond-the-minimum", SMALL))
}

pub fn foreign_gate(case: Case) -> Result<()> {
    let group = start(case, 2)?;
    let held = group.member("held", SMALL).with("schedulingGates", json!([{"name": "a.test/b"}]));
    case.submit([held, group.member("free", SMALL)])?;
    case.turned_down("free", "the pod group job ")?;
    group.says(&["TooFewMembers"])?;
    group.never_reserved()?;
    case.rig.patch(&case.path("pods/held"), &json!({"spec": {"schedulingGates": null}}))?;
    group.whole(2).map(drop)
}

/// The replacement is the only pod that waits, so it binds only if the others count.
pub fn replaced(case: Case) -> Result<()> {
    let group = start(case, 3)?;
    case.submit(["a", "b", "c"].map(|name| group.member(name, SMALL)))?;
    group.whole(3)?;
    case.delete("c")?;
    case.place(group.member("replacement", SMALL))?;
    group.whole(3).map(drop)
}

pub fn mixed_priority(case: Case) -> Result<()> {
    let group = start(case, 2)?;
    let urgent = group.member("urgent", SMALL).with("priorityClassName", HIGH);
    case.submit([group.member("humble", SMALL), urgent])?;
    group.is_rejected(&["MixedPriority"], &["humble", "urgent"])
}

pub fn never_preempts(case: Case) -> Result<()> {
    let group = start(case, 2)?;
    let polite = group.member("polite", SMALL).with("priorityClassName", HIGH_NEVER);
    case.submit([group.member("humble", SMALL), polite])?;
    group.whole(2).map(drop)
}
