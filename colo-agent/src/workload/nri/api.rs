//! The bodies of messages: ttrpc's envelopes, and the few fields of `nri.pkg.api.v1alpha1` that
//! the plugin uses. Decoding skips all others.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use prost::Message;

const RUN_POD_SANDBOX: i32 = 1;
const CREATE_CONTAINER: i32 = 4;

/// A pod, as the runtime knows it.
#[derive(Clone, PartialEq, Eq, Message)]
pub(crate) struct Sandbox {
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
}

/// What the runtime asks of the plugin.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Call {
    Configure,
    /// Lists the pods that exist. A long list comes in several calls.
    Synchronize {
        more: bool,
    },
    /// The pod's sandbox or one of its containers is starting. The runtime waits for `limit`.
    Start {
        pod: Sandbox,
        limit: Option<Duration>,
    },
    Shutdown,
    /// Also whatever cannot be read, since answering with an error would fail a container.
    Other,
}

impl Call {
    pub(super) fn parse(body: &[u8]) -> Self {
        Self::try_parse(body).unwrap_or(Self::Other)
    }

    fn try_parse(body: &[u8]) -> Option<Self> {
        let request = Request::decode(body).ok()?;
        let payload = request.payload.as_slice();
        let limit = u64::try_from(request.timeout_nanos).ok().filter(|&nanos| nanos > 0);
        let start = |pod| Self::Start { pod, limit: limit.map(Duration::from_nanos) };
        match request.method.as_str() {
            "Configure" => Some(Self::Configure),
            "Synchronize" => Some(Self::Synchronize { more: Listing::decode(payload).ok()?.more }),
            "RunPodSandbox" | "CreateContainer" => AboutPod::decode(payload).ok()?.pod.map(start),
            // How older runtimes tell of a sandbox.
            "StateChange" => {
                let change = StateChange::decode(payload).ok()?;
                change.pod.filter(|_| change.event == RUN_POD_SANDBOX).map(start)
            }
            "Shutdown" => Some(Self::Shutdown),
            _ => None,
        }
    }
}

pub(super) fn registration() -> Vec<u8> {
    // Plugins are called in the order of their two-digit index. This one depends on no other.
    let plugin = Registration { name: "colo".into(), index: "50".into() };
    let request = Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: plugin.encode_to_vec(),
        timeout_nanos: 0,
    };
    request.encode_to_vec()
}

pub(super) fn check_response(body: &[u8]) -> Result<()> {
    let Status { code, message } = Response::decode(body)?.status.unwrap_or_default();
    ensure!(code == 0, "{message:.200} (code {code})");
    Ok(())
}

pub(super) fn subscription() -> Vec<u8> {
    success(&Subscription { events: 1 << (RUN_POD_SANDBOX - 1) | 1 << (CREATE_CONTAINER - 1) })
}

/// The runtime sends the rest of its list only to a plugin that echoes `more`.
pub(super) fn synchronized(more: bool) -> Vec<u8> {
    success(&Listed { more })
}

/// To every call, an empty answer means no objection and no change.
pub(super) fn proceed() -> Vec<u8> {
    success(&())
}

fn success(payload: &impl Message) -> Vec<u8> {
    Response { status: Some(Status::default()), payload: payload.encode_to_vec() }.encode_to_vec()
}

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes = "vec", tag = "3")]
    payload: Vec<u8>,
    #[prost(int64, tag = "4")]
    timeout_nanos: i64,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
    #[prost(bytes = "vec", tag = "2")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

/// `RegisterPluginRequest`.
#[derive(Message)]
struct Registration {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    index: String,
}

/// `ConfigureResponse`.
#[derive(Message)]
struct Subscription {
    /// Bit 0 stands for event 1.
    #[prost(int32, tag = "2")]
    events: i32,
}

/// `SynchronizeRequest`.
#[derive(Message)]
struct Listing {
    #[prost(bool, tag = "3")]
    more: bool,
}

/// `SynchronizeResponse`.
#[derive(Message)]
struct Listed {
    #[prost(bool, tag = "2")]
    more: bool,
}

/// `RunPodSandboxRequest` and `CreateContainerRequest`.
#[derive(Message)]
struct AboutPod {
    #[prost(message, optional, tag = "1")]
    pod: Option<Sandbox>,
}

/// `StateChangeEvent`.
#[derive(Message)]
struct StateChange {
    #[prost(int32, tag = "1")]
    event: i32,
    #[prost(message, optional, tag = "2")]
    pod: Option<Sandbox>,
}
