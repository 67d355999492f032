//! Follows the scheduler's Lease, so that of several replicas only the leader's acts on groups.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cache::Cache;

const EVERY: Duration = Duration::from_secs(1);
/// The scheduler gives up its lead after this long without the API server.
const UNSURE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct LeaseName {
    namespace: String,
    name: String,
}

pub fn parse(text: &str) -> Result<LeaseName, &'static str> {
    let is_name = |it: &str| {
        !it.is_empty() && it.bytes().all(|c| c.is_ascii_alphanumeric() || b"-.".contains(&c))
    };
    match text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name)) {
        Some((namespace, name)) => Ok(LeaseName { namespace: namespace.into(), name: name.into() }),
        None => Err("write it like kube-system/colo-scheduler"),
    }
}

/// Never returns. The scheduler names itself `HOSTNAME_UUID`, and shares the pod's host name.
pub async fn follow(client: &Client, lease: &LeaseName, host: &str, cache: &Cache) {
    let leases = Api::<Lease>::namespaced(client.clone(), &lease.namespace);
    let (mut leads, mut read) = (false, Instant::now());
    loop {
        cache.lock().groups.stand_by(!leads, Instant::now());
        let before = leads;
        match timeout(UNSURE / 2, leases.get_opt(&lease.name)).await {
            Ok(Ok(found)) => {
                let holder = found.and_then(|it| it.spec?.holder_identity).unwrap_or_default();
                leads = holder.rsplit_once('_').is_some_and(|it| it.0 == host);
                read = Instant::now();
            }
            failure if read.elapsed() > UNSURE => {
                let cause = failure.map(|it| it.err()).ok().flatten();
                let cause = cause.map_or("no answer".into(), |it| it.to_string());
                warn!("cannot read the Lease {}, so pod groups wait: {cause}", lease.name);
                (leads, read) = (false, Instant::now());
            }
            _ => {}
        }
        if leads == before {
            sleep(EVERY).await;
        } else {
            info!("the scheduler beside it {}", if leads { "leads" } else { "no longer leads" });
        }
    }
}
