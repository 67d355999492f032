//! `kubectl colo`: reads the cluster with the user's own rights, and shows what is lent and who waits.

mod tables;
mod why;

use std::{fmt::Debug, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use colo_common::cluster::{Node, NodeReport, Pod, names};
use jiff::Timestamp;
use kube::{Api, Client, Resource, api::ListParams};
use serde::de::DeserializeOwned;

use self::tables::Borrowers;
use crate::BadInput;

/// Run by this name, `colo-extender` is the plugin.
pub const NAME: &str = "kubectl-colo";
const PAGE: u32 = 500;

/// Show lent capacity, and the pods that wait for it
#[derive(Parser)]
#[command(name = "kubectl colo", version)]
pub struct Args {
    /// [default: nodes, and then namespaces]
    #[command(subcommand)]
    subject: Option<Subject>,
    /// Only this namespace's pods [default: all, but for `why` the context's]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// [default: $KUBECONFIG or ~/.kube/config]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<String>,
}

#[derive(Subcommand)]
enum Subject {
    /// What each node lends, and how much of that is booked and used
    Nodes,
    /// What each namespace has booked and uses, beside its quota and weight
    Namespaces,
    /// The pods and pod groups that wait for the scheduler colo
    Queue,
    /// Why a pod waits
    Why { pod: String },
}

pub async fn run(args: Args) -> Result<String> {
    let client =
        Client::try_from(crate::find_cluster(args.kubeconfig.as_deref(), args.context).await?)?;
    let (reader, now) = (Reader { client, namespace: args.namespace }, Timestamp::now());
    if reader.namespace.as_deref().is_some_and(|name| !crate::is_object_name(name)) {
        return Err(anyhow::Error::msg(BadInput("--namespace is not a namespace's name".into())));
    }
    if let Some(Subject::Why { pod }) = &args.subject {
        return why::run(&reader, pod, now).await;
    }
    if let Some(Subject::Queue) = args.subject {
        let waiting = format!("spec.nodeName=,spec.schedulerName={}", names::SCHEDULER);
        let pods: Vec<Pod> = list(reader.scoped(), &waiting).await?;
        return Ok(tables::queue(&pods, &list(reader.scoped(), "").await?, now));
    }
    let nodes: Vec<Node> = list(Api::all(reader.client.clone()), "").await?;
    let reports: Vec<NodeReport> = list(Api::all(reader.client.clone()), "").await?;
    let is_lone = matches!(args.subject, Some(Subject::Namespaces));
    // A node's bookings are of every namespace.
    let pods = if is_lone { reader.scoped() } else { Api::all(reader.client.clone()) };
    let pods: Vec<Pod> = list(pods, "status.phase!=Succeeded,status.phase!=Failed").await?;
    let mut shown = Vec::from_iter((!is_lone).then(|| tables::nodes(&nodes, &reports, &pods, now)));
    if !matches!(args.subject, Some(Subject::Nodes)) {
        let (quotas, namespaces) =
            (list(reader.scoped(), "").await?, list(Api::all(reader.client.clone()), "").await?);
        let borrowers =
            Borrowers { pods: &pods, reports: &reports, quotas: &quotas, namespaces: &namespaces };
        shown.push(borrowers.table(&nodes, reader.namespace.as_deref(), now));
    }
    Ok(shown.join("\n"))
}

struct Reader {
    client: Client,
    namespace: Option<String>,
}

impl Reader {
    fn scoped<K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        let client = self.client.clone();
        match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }
}

/// A kind that the cluster does not define has no objects.
async fn list<K>(api: Api<K>, fields: &str) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let (mut all, mut params) = (Vec::new(), ListParams::default().fields(fields).limit(PAGE));
    loop {
        let page = match api.list(&params).await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(all),
            Err(kube::Error::Api(status)) => anyhow::bail!("{}", status.message),
            page => page.with_context(|| format!("cannot list the {}", K::plural(&())))?,
        };
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}
