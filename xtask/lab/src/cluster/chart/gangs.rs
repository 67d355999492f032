//! Gangs as people declare them, and batch quotas, through the chart's webhook and rights.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{CPU, admit, pod, pods, refused};
use crate::cluster::{ControlPlane, wait_for};

const LABEL: &str = "scheduling.x-k8s.io/pod-group";

pub fn of_a_job(plane: &ControlPlane) -> Result<()> {
    plane.namespace("gangs")?;
    let mut template = pod("", None);
    (template["metadata"], template["spec"]["restartPolicy"]) = (json!({}), "Never".into());
    let metadata = |name| json!({"name": name, "annotations": {"colo.dev/gang": "true"}});
    let job = |name, pods: u32| json!({"metadata": metadata(name), "spec": {"parallelism": pods, "template": template}});
    let (batch, groups) = (
        "/apis/batch/v1/namespaces/gangs",
        "/apis/scheduling.x-k8s.io/v1alpha1/namespaces/gangs/podgroups",
    );
    plane.create(&format!("{batch}/jobs"), &job("large", 40))?;
    plane.create(&format!("{batch}/jobs"), &job("pair", 2))?;
    wait_for("the small gang is whole, and the large one has no room", 30, || {
        Ok(plane
            .list(groups)?
            .iter()
            .map(|group| &group["status"]["reason"])
            .eq(["NoRoom", "Scheduled"]))
    })?;
    let bound = plane.list(&format!(
        "{}?fieldSelector=spec.nodeName!=,spec.nodeName!=bell.colo.invalid",
        pods("gangs")
    ))?;
    ensure!(bound.len() == 2, "{} pods are bound", bound.len());
    plane.delete(&format!("{batch}/jobs?propagationPolicy=Background"))?;

    let spec = json!({"schedule": "@daily", "jobTemplate": {"spec": job("", 2)["spec"]}});
    let cron = plane.create(
        &format!("{batch}/cronjobs?dryRun=All"),
        &json!({"metadata": metadata("nightly"), "spec": spec}),
    )?;
    ensure!(
        cron["spec"]["jobTemplate"]["metadata"]["annotations"]["colo.dev/gang"] == "true",
        "{cron}"
    );
    wait_for("the gangs' pods are gone", 30, || Ok(plane.list(&pods("gangs"))?.is_empty()))
}

pub fn of_other_schedulers(plane: &ControlPlane) -> Result<()> {
    let marked = |class, scheduler: &str, annotations: Value| {
        let mut pod = pod("marked", class);
        (pod["metadata"]["annotations"], pod["spec"]["schedulerName"]) =
            (annotations, scheduler.into());
        admit(plane, "default", &pod)
    };
    let koordinator = || json!({"gang.scheduling.koordinator.sh/name": "four", "gang.scheduling.koordinator.sh/min-available": "4"});
    ensure!(marked(None, "colo", koordinator())?["metadata"]["labels"][LABEL] == "four");
    ensure!(marked(None, "koord-scheduler", koordinator())?["metadata"]["labels"].is_null());

    let volcano =
        || marked(Some("batch"), "volcano", json!({"scheduling.k8s.io/group-name": "theirs"}));
    refused(volcano(), "does not exist")?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {
            "group": "scheduling.volcano.sh",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
        },
    });
    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    plane.create(definitions, &definition)?;
    let group = json!({"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "theirs"}, "spec": {"minMember": 4}});
    wait_for("Volcano's PodGroup is made", 30, || {
        Ok(plane
            .create("/apis/scheduling.volcano.sh/v1beta1/namespaces/default/podgroups", &group)
            .is_ok())
    })?;
    let member = volcano()?;
    ensure!(
        member["metadata"]["annotations"]["colo.dev/min-member"] == "4"
            && member["spec"]["schedulerName"] == "colo",
        "{member}"
    );
    plane.delete(&format!("{definitions}/podgroups.scheduling.volcano.sh"))?;

    for (class, least) in [(Some("batch"), json!("3")), (None, Value::Null)] {
        let mut template = pod("", class);
        template["metadata"]["labels"]["app"] = "a".into();
        let deployment = json!({
            "metadata": {"name": "a", "annotations": {"scheduling.volcano.sh/group-min-member": "3"}},
            "spec": {"selector": {"matchLabels": {"app": "a"}}, "template": template},
        });
        let stored =
            plane.create("/apis/apps/v1/namespaces/default/deployments?dryRun=All", &deployment)?;
        ensure!(
            stored["spec"]["template"]["metadata"]["annotations"]["colo.dev/min-member"] == least,
            "{stored}"
        );
    }
    Ok(())
}

pub fn under_a_quota(plane: &ControlPlane) -> Result<()> {
    plane.namespace("bounded")?;
    let (quotas, name) = ("/api/v1/namespaces/bounded/resourcequotas", format!("requests.{CPU}"));
    plane.create(
        quotas,
        &json!({"metadata": {"name": "batch"}, "spec": {"hard": {&name: "400"}}}),
    )?;
    wait_for("the quota has its status", 30, || {
        Ok(plane.get(&format!("{quotas}/batch"))?["status"]["used"][&name] == "0")
    })?;
    let mut unlabelled = pod("unlabelled", None);
    unlabelled["spec"]["containers"][0]["resources"] = json!({"limits": {CPU: "500"}});
    ensure!(admit(plane, "bounded", &unlabelled)?["spec"]["schedulerName"] == "colo");
    unlabelled["spec"]["nodeName"] = "a".into();
    refused(admit(plane, "bounded", &unlabelled), "may not set nodeName")?;
    let mut free = pod("free", Some("batch"));
    free["spec"]["containers"][0]["resources"] = json!({});
    refused(admit(plane, "bounded", &free), "must request some CPU")
}
