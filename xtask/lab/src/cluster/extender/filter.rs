//! Each cause keeps a batch pod off a node, says so, and lets it on once it clears.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    Lender, PROMPTLY, Pod, Rig,
    rig::{NODES, status_patch},
};
use crate::cluster::Steps;

const NODE: &str = "filter";

/// A path, and a patch of it.
type Change = (String, Value);

pub fn story(rig: &Rig, steps: &mut Steps) {
    let control = steps.run("a healthy node takes a batch pod", || {
        rig.lend(&[Lender::new(NODE, NODE, 8)])?;
        rig.submit([Pod::batch("welcome", 100).in_pool(NODE)])?;
        rig.bound("welcome", 30).map(drop)
    });
    if !control {
        return;
    }
    let label = |key: &str, value: Option<&str>| {
        (format!("{NODES}/{NODE}"), json!({"metadata": {"labels": {key: value}}}))
    };
    let report = |status| status_patch(NODE, status);
    let mark = |resource: &str, mark: &str| {
        [mark, "Below"].map(|mark| report(json!({resource: {"watermark": mark}})))
    };
    let causes = [
        (
            "not labelled colo.dev/colocation=true",
            [None, Some("true")].map(|it| label("colo.dev/colocation", it)),
        ),
        ("labelled colo.dev/mode=off", [Some("off"), None].map(|it| label("colo.dev/mode", it))),
        ("draining", ["Draining", "Lending"].map(|it| report(json!({"state": it})))),
        ("above its CPU scheduling watermark", mark("cpu", "Scheduling")),
        ("above its CPU eviction watermark", mark("cpu", "Eviction")),
        ("above its memory scheduling watermark", mark("memory", "Scheduling")),
        ("above its memory eviction watermark", mark("memory", "Eviction")),
        (
            "suffering interference",
            [Some("web waits"), None].map(|it| report(json!({"interference": it}))),
        ),
    ];
    for (at, (reason, changes)) in causes.into_iter().enumerate() {
        let name = format!("a pod waits while its node is {reason}");
        steps.run(&name, || holds_back(rig, &format!("held-{at}"), reason, changes));
    }
}

fn holds_back(rig: &Rig, name: &str, reason: &str, [cause, cure]: [Change; 2]) -> Result<()> {
    let online = format!("{name}-online");
    rig.patch(&cause.0, &cause.1)?;
    let held = (|| {
        rig.closed(NODE, reason)?;
        rig.submit([Pod::online(&online, 100).in_pool(NODE).with("schedulerName", "colo")])?;
        rig.bound(&online, PROMPTLY)?;
        rig.submit([Pod::batch(name, 100).in_pool(NODE)])?;
        let pod = rig.rejected(name, reason)?;
        ensure!(pod["metadata"]["annotations"].is_null(), "it was woken for nothing");
        rig.event(name, reason)
    })();
    // Even after a failure, since the next step uses the node.
    rig.patch(&cure.0, &cure.1)?;
    held?;
    rig.bound(name, PROMPTLY).map(drop)
}
