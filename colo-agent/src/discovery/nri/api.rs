//! The bodies of messages: ttrpc's envelopes, and the few fields of `nri.pkg.api.v1alpha1` that
//! the plugin uses. Decoding skips all others.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use colo_common::cluster::Amounts;
use colo_core::model::Quota;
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
    /// The pod's sandbox or one of its containers is starting.
    Start {
        pod: Sandbox,
        /// Its name, or `None` for the sandbox.
        container: Option<String>,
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
        let start = |pod| Self::Start { pod, container: None };
        match request.method.as_str() {
            "Configure" => Some(Self::Configure),
            "Synchronize" => Some(Self::Synchronize { more: Listing::decode(payload).ok()?.more }),
            "RunPodSandbox" | "CreateContainer" => {
                let AboutPod { pod, container } = AboutPod::decode(payload).ok()?;
                Some(Self::Start { pod: pod?, container: container.map(|it| it.name) })
            }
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

/// Has the runtime create the container with these limits. 0 is none.
pub(super) fn limit(Amounts { cpu, memory }: Amounts) -> Vec<u8> {
    let number = |value: u64| Some(Number { value });
    let memory = (memory > 0).then(|| Memory { limit: number(memory) });
    let quota = (cpu > 0).then(|| Quota::NONE.at_most(cpu));
    let cpu = quota.map(|it| Cpu { quota: it.micros.and_then(number), period: number(it.period) });
    if memory.is_none() && cpu.is_none() {
        return proceed();
    }
    let linux = LinuxAdjustment { resources: Some(Resources { memory, cpu }) };
    success(&Created { adjust: Some(Adjustment { linux: Some(linux) }) })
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
    #[prost(message, optional, tag = "2")]
    container: Option<Container>,
}

#[derive(Message)]
struct Container {
    #[prost(string, tag = "3")]
    name: String,
}

/// `CreateContainerResponse`.
#[derive(Message)]
struct Created {
    #[prost(message, optional, tag = "1")]
    adjust: Option<Adjustment>,
}

/// `ContainerAdjustment`.
#[derive(Message)]
struct Adjustment {
    #[prost(message, optional, tag = "6")]
    linux: Option<LinuxAdjustment>,
}

/// `LinuxContainerAdjustment`.
#[derive(Message)]
struct LinuxAdjustment {
    #[prost(message, optional, tag = "2")]
    resources: Option<Resources>,
}

/// `LinuxResources`.
#[derive(Message)]
struct Resources {
    #[prost(message, optional, tag = "1")]
    memory: Option<Memory>,
    #[prost(message, optional, tag = "2")]
    cpu: Option<Cpu>,
}

/// `LinuxMemory`.
#[derive(Message)]
struct Memory {
    #[prost(message, optional, tag = "1")]
    limit: Option<Number>,
}

/// `LinuxCPU`.
#[derive(Message)]
struct Cpu {
    #[prost(message, optional, tag = "2")]
    quota: Option<Number>,
    #[prost(message, optional, tag = "3")]
    period: Option<Number>,
}

/// `OptionalInt64` and `OptionalUInt64`, which encode a positive number alike.
#[derive(Message)]
struct Number {
    #[prost(uint64, tag = "1")]
    value: u64,
}

/// `StateChangeEvent`.
#[derive(Message)]
struct StateChange {
    #[prost(int32, tag = "1")]
    event: i32,
    #[prost(message, optional, tag = "2")]
    pod: Option<Sandbox>,
}
