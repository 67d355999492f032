//! The manifests that the extender prints.

use std::{
    io::{self, Write},
    path::Path,
};

use anyhow::Result;
use colo_common::cluster::{NodeReport, names};
use hyper::Uri;
use kube::CustomResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use crate::gang::PodGroup;

/// The scheduler multiplies a score by ten times this. One point so outweighs its three tastes of
/// its own (least allocated, balanced, image present), each worth 100 at most.
const WEIGHT: u32 = 31;
/// What a pod itself prefers is worth 100 times this, which outweighs all ten points.
const PREFERENCE: u32 = 40;

pub fn yaml(documents: &[impl Serialize]) -> Result<()> {
    let texts = documents.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
    text(&texts.join("---\n"))
}

pub fn text(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn crds() -> [impl Serialize; 2] {
    [NodeReport::crd(), PodGroup::crd()]
}

pub fn parse_url(text: &str) -> Result<String, &'static str> {
    let usable = |url: Uri| {
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|host| !host.is_empty())
            && url.query().is_none()
    };
    match text.parse().is_ok_and(usable) {
        true => Ok(text.trim_end_matches('/').into()),
        false => Err("write it like http://127.0.0.1:8888"),
    }
}

pub fn scheduler_config(url: &str, kubeconfig: Option<&Path>) -> Value {
    // The stock 50 calls a second would be 50 pods a second.
    let mut connection = json!({"qps": 1000, "burst": 2000});
    if let Some(path) = kubeconfig {
        connection["kubeconfig"] = path.to_string_lossy().into();
    }
    json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": connection,
        // Under the stock name it would contend with the cluster's own scheduler.
        "leaderElection": {
            "leaderElect": true,
            "resourceName": "colo-scheduler",
            // A standby sees a renewal up to 2.2 periods late, and takes over as late: 17.5 s in all.
            "leaseDuration": "12s",
            "renewDeadline": "10s",
            "retryPeriod": "1250ms",
        },
        // Groups back off by their own rule, and the turn is held while a woken member waits.
        "podMaxBackoffSeconds": 1,
        "profiles": [{
            "schedulerName": names::SCHEDULER,
            "plugins": {"score": {"enabled": [
                {"name": "TaintToleration", "weight": PREFERENCE * 3 / 2},
                {"name": "NodeAffinity", "weight": PREFERENCE},
                {"name": "InterPodAffinity", "weight": PREFERENCE},
                {"name": "PodTopologySpread", "weight": PREFERENCE},
            ]}},
            // Only the pod's own wishes count.
            "pluginConfig": [
                {"name": "PodTopologySpread", "args": {"defaultingType": "List"}},
                {"name": "InterPodAffinity", "args": {"ignorePreferredTermsOfExistingPods": true}},
            ],
        }],
        // No `managedResources`: it refuses names under kubernetes.io.
        "extenders": [{
            "urlPrefix": url,
            "filterVerb": "filter",
            "prioritizeVerb": "prioritize",
            "preemptVerb": "preempt",
            "weight": WEIGHT,
            "nodeCacheCapable": true,
            "ignorable": false,
            "httpTimeout": "5s",
        }, {
            // Apart, since a group's bind is answered only when its attempt ends.
            "urlPrefix": url,
            "bindVerb": "bind",
            "nodeCacheCapable": true,
            "ignorable": false,
            "httpTimeout": "90s",
        }],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_url_that_the_scheduler_can_call_is_taken() {
        assert_eq!(parse_url("http://[::1]:8888/").as_deref(), Ok("http://[::1]:8888"));
        for text in ["", "127.0.0.1:8888", "ftp://host", "http://", "http://a b", "http://a/?b"] {
            assert!(parse_url(text).is_err(), "{text}");
        }
    }
}
