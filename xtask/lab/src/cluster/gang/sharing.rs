//! Quotas, fair shares and saved room, under the real scheduler.

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Case, Group, HIGH, case::HOST, fairness, team::Team};
use crate::{
    cluster::{
        Steps,
        extender::{Lender, Rig},
    },
    fixture::Output,
};

type Entry = (&'static str, fn(Team) -> Result<()>);

const CASES: &[Entry] = &[
    ("quota", quota),
    ("quota-and-gangs", gangs_count_whole),
    ("shares", shares),
    ("stream", |team| {
        let waited = fairness::gang_beside_a_stream(team, 1)?;
        ensure!(waited.is_some(), "the gang starved");
        Ok(())
    }),
    ("lost-member", |team| {
        ensure!(fairness::lose_members(team, 3)? == 3, "the filler took the room");
        Ok(())
    }),
    ("min-resources", min_resources),
    ("roles", roles),
    ("declared", declared),
    ("spread", spread_preempts_and_the_victim_is_released),
];

fn teams_share_lent_capacity() -> Result<()> {
    let rig = &mut Rig::start()?;
    rig.create(
        "/apis/scheduling.k8s.io/v1/priorityclasses",
        &json!({"metadata": {"name": HIGH}, "value": 1000}),
    )?;
    let (mut steps, shared) = (Steps::default(), &*rig);
    steps.side_by_side(
        CASES.iter().map(|&(name, run)| (name, move || run(Team::of(Case::open(shared, name)?)))),
    );
    rig.start_extender_with(&["--reclaim-after=1s"])?;
    steps.run("reclaim", || reclaim(Team::of(Case::open(rig, "reclaim")?)));
    steps.finish()
}
crate::cluster_test!(teams_share_lent_capacity, timeout(240));

fn lend(team: Team, cores: u32) -> Result<()> {
    team.case.rig.lend(&[Lender::new(&team.case.node(0), team.pool, cores)])
}

/// Fails unless `kubectl colo` prints all of `phrases`, spacing aside.
fn shows(team: Team, words: &str, phrases: &[&str]) -> Result<()> {
    let mut plugin = Command::new("colo-extender");
    plugin.arg0("kubectl-colo").args(words.split_whitespace()).args([
        "-n",
        team.case.name,
        "--kubeconfig",
    ]);
    let shown = Output::of(plugin.arg(team.case.rig.kubeconfig()))?.success()?;
    println!("$ kubectl colo {words}\n{shown}");
    let shown = Vec::from_iter(shown.split_whitespace()).join(" ");
    ensure!(
        phrases.iter().all(|phrase| shown.contains(phrase)),
        "`kubectl colo {words}` lacks one of {phrases:?}"
    );
    Ok(())
}

fn quota(team: Team) -> Result<()> {
    let case = team.case;
    lend(team, 8)?;
    team.set_quota(4)?;
    case.submit(team.pods(0..6))?;
    ["pod-4", "pod-5"]
        .into_iter()
        .try_for_each(|pod| case.turned_down(pod, "ResourceQuota batch").map(drop))?;
    team.holds(4)?;
    case.wait("the quota shows its use", || Ok(team.quota_used()? == "4k"))?;
    let namespaces = json!([{"name": "quota", "cpu": 2500, "memory": 1 << 20}]);
    case.rig.report(&case.node(0), json!({"cpu": {"batch": 2500}, "namespaces": namespaces}))?;
    shows(team, "", &["quota-0 Lending 8 4 2.5", "% 2 4 4 2.5 -"])?;
    shows(team, "queue", &["pod/pod-4 1 1", "OverQuota"])?;
    shows(team, "why pod-5", &["OverQuota", "4 of 4 CPUs"])?;

    case.delete("pod-0")?;
    team.holds(4)?;
    case.rig.delete(&case.path("resourcequotas/batch"))?;
    team.holds(5)
}

fn gangs_count_whole(team: Team) -> Result<()> {
    lend(team, 8)?;
    team.set_quota(4)?;
    let (first, second) = (team.gang("first", 3)?, team.gang("second", 3)?);
    first.whole(3)?;
    second.says(&["OverQuota"])?;
    second.has_none_bound()?;
    ["first-0", "first-1", "first-2"].into_iter().try_for_each(|pod| team.case.delete(pod))?;
    second.whole(3).map(drop)
}

/// The first team's waiting pods are older, so the scheduler alone would give them the room.
fn shares(first: Team) -> Result<()> {
    lend(first, 8)?;
    first.case.submit(first.pods(0..12))?;
    first.holds(8)?;
    let second = first.neighbour("shares-second")?;
    second.case.submit(second.pods(0..2))?;
    second.case.turned_down("pod-1", "Insufficient")?;
    std::thread::sleep(std::time::Duration::from_secs(1));
    let running = first.bound()?;
    for (pod, theirs) in running.iter().zip([1, 2]) {
        first.case.delete(pod)?;
        second.holds(theirs)?;
    }
    // What it leaves, the first uses.
    first.case.delete(&running[2])?;
    first.holds(6)
}

/// As spark-operator writes it.
fn min_resources(team: Team) -> Result<()> {
    lend(team, 6)?;
    let [first, second] = ["first", "second"].map(|name| Group { case: team.case, name });
    for group in [first, second] {
        group.define(json!({"minMember": 1, "minResources": {"cpu": "4", "memory": "256Mi"}}))?;
        team.case.submit([team.member(group.name, "driver").with("priorityClassName", HIGH)])?;
        first.whole(1)?;
    }
    second.says(&["NoRoom"])?;
    team.case.submit(team.pods(0..3))?;
    team.case.turned_down("pod-2", "room is saved")?;
    team.case.submit(["a", "b", "c"].map(|name| team.member("first", name)))?;
    first.whole(4)?;
    second.has_none_bound()
}

fn roles(team: Team) -> Result<()> {
    lend(team, 3)?;
    let group = Group::create(team.case, "train", 3)?;
    group.patch(&json!({"metadata": {"annotations": {"colo.dev/min-roles": "master=1"}}}))?;
    team.case.submit(["a", "b", "c"].map(|name| team.member("train", name)))?;
    group.wait("lacks its master", || {
        Ok(group.get()?["status"]["message"].to_string().contains("role master"))
    })?;
    group.has_none_bound()?;
    team.case.submit([team
        .member("train", "master")
        .label("training.kubeflow.org/replica-type", "Master")])?;
    ensure!(group.whole(3)?.contains_key("train-master"), "it is whole without its master");
    Ok(())
}

/// Its pods are as the webhook leaves those of another scheduler's gang.
fn declared(team: Team) -> Result<()> {
    lend(team, 3)?;
    let member = |name| {
        let mut pod = team.member("four", name);
        pod.0["metadata"]["annotations"] = json!({"colo.dev/min-member": "4"});
        pod
    };
    team.case.submit(["a", "b", "c", "d"].map(member))?;
    let group = Group { case: team.case, name: "four" };
    team.case.wait("it has a PodGroup", || Ok(group.get().is_ok()))?;
    group.says(&["NoRoom"])?;
    group.has_none_bound()?;
    team.case.rig.lend(&[Lender::new(&team.case.node(1), team.pool, 1)])?;
    group.whole(4).map(drop)
}

fn spread_preempts_and_the_victim_is_released(team: Team) -> Result<()> {
    team.case.rig.lend(&[0, 1].map(|at| Lender::new(&team.case.node(at), team.pool, 2)))?;
    team.gang("low", 4)?.whole(4)?;
    let selector = json!({"matchLabels": {super::group::LABEL: "high"}});
    let spread = json!([{"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}]);
    let member = |name| {
        team.member("high", name)
            .with("priorityClassName", HIGH)
            .with("topologySpreadConstraints", spread.clone())
    };
    let high = Group::create(team.case, "high", 2)?;
    team.case.submit(["a", "b"].map(member))?;
    let placed = high.whole(2)?;
    ensure!(placed["high-a"] != placed["high-b"], "{placed:?}");
    team.case.warning(&["low"], "GroupReleased")?;
    team.holds(2)
}

fn reclaim(first: Team) -> Result<()> {
    lend(first, 6)?;
    first.case.place(first.pod("urgent").with("priorityClassName", HIGH))?;
    first.gang("gang", 2)?.whole(2)?;
    first.case.submit(first.pods(0..3))?;
    first.holds(6)?;
    let second = first.neighbour("reclaim-second")?;
    second.case.submit(second.pods(0..6))?;
    second.holds(3)?;
    first.case.warning(&["pod-0", "pod-1", "pod-2"], "Reclaimed")?;
    std::thread::sleep(std::time::Duration::from_secs(2));
    let kept = first.bound()?;
    ensure!(kept == ["gang-0", "gang-1", "urgent"], "the first team has kept {kept:?}");
    Ok(())
}
