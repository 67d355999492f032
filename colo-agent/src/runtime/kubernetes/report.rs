//! Writes the node's batch resources and its `NodeReport`, whenever they are worth a write.

use std::time::{Duration, Instant};

use colo_common::cluster::{Amounts, Lending, NodeReport, NodeReportSpec, Report};
use colo_core::policy::publish;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, Resource,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    actuator::{ApiServer, Refusal, in_time},
    discovery::cluster::{Cluster, Node},
};

/// The least time between two rounds of writes, and that after one has failed.
const REST: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

/// What the engine wants the cluster to hold. It says so in each pass, so a stuck engine goes stale.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wanted {
    pub node_uid: String,
    /// `Some` if the node's batch resources must change, to these or to none.
    pub resources: Option<Option<Amounts>>,
    pub report: Option<Report>,
}

/// Runs while `wishes` is open. `on_outcome` is told of each round, and why it failed if it did.
pub(crate) async fn keep_published(
    api: ApiServer,
    cluster: Cluster,
    mut wishes: watch::Receiver<Wanted>,
    on_outcome: impl Fn(Option<String>),
) {
    let mut written: Option<(Instant, Report)> = None;
    while wishes.changed().await.is_ok() {
        let Wanted { node_uid, resources, report } = wishes.borrow().clone();
        let report = report.filter(|now| match &written {
            // The uninstall deletes it next, and it must not come back.
            Some((_, last)) if [last.state, now.state] == [Lending::Restored; 2] => false,
            Some((at, last)) => publish::is_due(last, now, at.elapsed()),
            None => true,
        });
        if resources.is_none() && report.is_none() {
            continue;
        }
        let mut failure = None;
        if let Some(amounts) = resources {
            match api.publish(amounts).await {
                // The watch may lag, and the same change would then be made twice.
                Ok(node) => {
                    let published = Node::of(&node).published;
                    cluster.seen().node.iter_mut().for_each(|it| it.published = published);
                }
                Err(error) => {
                    failure = Some(format!("cannot publish the batch resources: {error}"))
                }
            }
        }
        if let Some(report) = report {
            match write(&api, &node_uid, &report).await {
                Ok(()) => written = Some((Instant::now(), report)),
                Err(error) => failure = Some(format!("cannot write the NodeReport: {error}")),
            }
        }
        let rest = if failure.is_some() { RETRY } else { REST };
        on_outcome(failure);
        tokio::time::sleep(rest).await;
        // That wish may be from before the writes.
        wishes.mark_unchanged();
    }
}

pub async fn write(api: &ApiServer, node_uid: &str, report: &Report) -> Result<(), Refusal> {
    let reports = Api::<NodeReport>::all(api.client.clone());
    let status = Patch::Apply(json!({
        "apiVersion": NodeReport::api_version(&()),
        "kind": NodeReport::kind(&()),
        "status": Report { heartbeat: Timestamp::now(), ..report.clone() },
    }));
    let params = PatchParams::apply("colo-agent").force();
    match in_time(reports.patch_status(&api.node, &params, &status)).await {
        Err(Refusal { code: Some(404), .. }) => {}
        outcome => return outcome.map(drop),
    }
    let mut empty = NodeReport::new(&api.node, NodeReportSpec {});
    empty.metadata.owner_references = Some(vec![OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: api.node.clone(),
        uid: node_uid.into(),
        ..<_>::default()
    }]);
    in_time(reports.create(&PostParams::default(), &empty)).await?;
    in_time(reports.patch_status(&api.node, &params, &status)).await.map(drop)
}
