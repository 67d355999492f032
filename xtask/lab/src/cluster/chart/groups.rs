//! The chart's part in pod groups: their webhook entry, the extender's rights, and their CRD.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{CHART, CPU, NAMESPACE, POD_GROUPS, admit, pod, pods, refused};
use crate::cluster::{Api, ControlPlane, wait_for};

const LABEL: &str = "scheduling.x-k8s.io/pod-group";
const GROUPS: &str = "/apis/scheduling.x-k8s.io/v1alpha1/namespaces/default/podgroups";

fn member(name: &str, class: Option<&str>) -> Value {
    let mut member = pod(name, class);
    member["metadata"]["labels"][LABEL] = "pair".into();
    member["spec"]["schedulerName"] = "colo".into();
    member
}

/// With the labels of both webhook entries.
fn trigger() -> Value {
    let mut trigger = member("trigger", Some("batch"));
    trigger["spec"]["nodeName"] = "bell.colo.invalid".into();
    trigger
}

pub fn while_down(plane: &ControlPlane) -> Result<()> {
    let mut member = member("member", None);
    refused(admit(plane, "default", &member), "groups.colo.dev")?;
    for scheduler in ["theirs", "default-scheduler"] {
        let mut theirs = member.clone();
        theirs["spec"]["schedulerName"] = scheduler.into();
        ensure!(admit(plane, "default", &theirs)?["spec"]["schedulerName"] == scheduler);
    }
    let mut unlabelled = member.clone();
    unlabelled["spec"]["schedulerName"] = Value::Null;
    unlabelled["spec"]["containers"][0]["resources"] = json!({"limits": {CPU: "500"}});
    unlabelled["metadata"]["labels"] = Value::Null;
    refused(admit(plane, "default", &unlabelled), "requests.colo.dev")?;
    member["metadata"]["labels"][LABEL] = "".into();
    admit(plane, "default", &member)?;
    admit(plane, "default", &trigger()).map(drop)
}

pub fn only_triggers(plane: &ControlPlane) -> Result<()> {
    let extender = Api::new(&plane.kubeconfig_for(NAMESPACE, "colo-scheduler")?)?;
    let all = pods("default");
    let is_refused = |pod: &Value| {
        refused(extender.create(&format!("{all}?dryRun=All"), pod), "only on the node")
    };
    let mut ordinary = pod("ordinary", None);
    wait_for("the policy is in force", 30, || Ok(is_refused(&ordinary).is_ok()))?;
    ordinary["spec"]["nodeName"] = "a".into();
    is_refused(&ordinary)?;
    admit(plane, "default", &ordinary)?;

    extender.create(&all, &trigger())?;
    // The agents' policies would refuse this.
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "trigger"}});
    extender.create(&format!("{all}/trigger/eviction?dryRun=All"), &eviction)?;
    extender.delete(&format!("{all}/trigger")).map(drop)
}

fn group() -> Value {
    json!({
        "apiVersion": "scheduling.x-k8s.io/v1alpha1",
        "kind": "PodGroup",
        "metadata": {"name": "pair"},
        "spec": {"minMember": 2},
    })
}

pub fn follow_the_usual_roles(plane: &ControlPlane) -> Result<()> {
    let as_role = |role: &str| {
        let binding = [format!("--clusterrole={role}"), format!("--serviceaccount=default:{role}")];
        plane.kubectl(&["create", "serviceaccount", role])?.success()?;
        plane.kubectl(&["create", "rolebinding", role, &binding[0], &binding[1]])?.success()?;
        Api::new(&plane.kubeconfig_for("default", role)?)
    };
    let (viewer, admin) = (as_role("view")?, as_role("admin")?);
    let create = |who: &Api| who.create(&format!("{GROUPS}?dryRun=All"), &group());
    wait_for("an admin creates and lists groups, and a viewer lists them", 30, || {
        Ok(create(&admin).is_ok() && admin.list(GROUPS).is_ok() && viewer.list(GROUPS).is_ok())
    })?;
    refused(create(&viewer), "403")
}

pub fn binds_whole(plane: &ControlPlane) -> Result<()> {
    plane.create(GROUPS, &group())?;
    let says = |reason: &str| {
        wait_for(&format!("the group says {reason}"), 30, || {
            Ok(plane.get(&format!("{GROUPS}/pair"))?["status"]["reason"] == reason)
        })
    };
    let path = |name: &str| format!("{}/{name}", pods("default"));
    let node = |name: &str| plane.get(&path(name)).map(|pod| pod["spec"]["nodeName"].clone());

    let (mut leader, mut follower) = (member("leader", None), member("follower", None));
    leader["metadata"]["labels"]["role"] = "leader".into();
    let term = json!({
        "labelSelector": {"matchLabels": {"role": "leader"}},
        "topologyKey": "kubernetes.io/hostname",
    });
    follower["spec"]["affinity"] =
        json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});

    let spec = plane.create(&pods("default"), &leader)?["spec"].take();
    ensure!(spec["schedulerName"] == "colo", "{spec}");
    says("TooFewMembers")?;
    ensure!(node("leader")?.is_null(), "a member was bound alone");

    let spec = plane.create(&pods("default"), &follower)?["spec"].take();
    ensure!(spec["schedulerName"] == "colo", "{spec}");
    ensure!(spec["schedulingGates"] == json!([{"name": "colo.dev/group"}]), "{spec}");
    says("Scheduled")?;
    wait_for("both are on one node", 10, || {
        let first = node("leader")?;
        Ok(first.is_string() && first == node("follower")?)
    })?;
    ["leader", "follower"].into_iter().try_for_each(|name| plane.delete(&path(name)).map(drop))
}

/// The parts of the CRD that only a client changes.
fn definition(plane: &ControlPlane) -> Result<Value> {
    let found = plane
        .get(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{POD_GROUPS}"))?;
    let kept = ["uid", "labels", "annotations", "deletionTimestamp"];
    Ok(json!({"metadata": kept.map(|key| &found["metadata"][key]), "spec": found["spec"]}))
}

/// Installs a CRD whose schema is not Colo's, as another scheduler would.
pub fn define_as_another(plane: &ControlPlane) -> Result<Value> {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let theirs = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": POD_GROUPS},
        "spec": {
            "group": "scheduling.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{
                "name": "v1alpha1",
                "served": true,
                "storage": true,
                "schema": {"openAPIV3Schema": schema},
                "subresources": {"status": {}},
            }],
        },
    });
    plane.apply(&theirs.to_string())?;
    definition(plane)
}

pub fn is_untouched(plane: &ControlPlane, before: &Value) -> Result<()> {
    let now = definition(plane)?;
    ensure!(now == *before, "it was {before}, and is {now}");
    Ok(())
}

/// Needs a cluster without Colo.
pub fn own_definition_is_kept(plane: &ControlPlane) -> Result<()> {
    plane.kubectl(&["delete", "crd", POD_GROUPS])?.success()?;
    plane
        .kubectl(&["create", "--dry-run=server", "--filename=deploy/podgroup-crd.yaml"])?
        .success()?;
    // The usual namespace is still being deleted.
    plane.namespace("again")?;
    plane.helm(&["install", "colo", CHART, "--namespace=again"])?.success()?;
    let own = definition(plane)?;
    ensure!(own["spec"].to_string().contains("minMember"), "{own}");
    plane.helm(&["uninstall", "colo", "--namespace=again", "--no-hooks"])?.success()?;
    is_untouched(plane, &own)
}
