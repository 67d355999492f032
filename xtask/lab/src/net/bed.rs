//! The setting of most scenarios.

use anyhow::Result;

use super::{Attach, Network, Node, Path, Port};
use crate::fixture::Cgroup;

/// A network with one routed pod, and a cgroup of each class.
pub(super) struct Bed {
    pub online: Cgroup,
    pub batch: Cgroup,
    pub pod: Node,
    pub network: Network,
}

impl Bed {
    pub fn new() -> Result<Self> {
        Self::on(Network::new(Port::default())?, Attach::Routed { nat: false })
    }

    pub fn on(network: Network, attach: Attach) -> Result<Self> {
        let pod = network.pod(attach)?;
        Ok(Self { online: Cgroup::new("online")?, batch: Cgroup::new("batch")?, pod, network })
    }

    /// From the pod to the receiver. Both classes share it, so only the cgroup tells them apart.
    pub fn out(&self) -> Path<'_> {
        Path::new(&self.pod, &self.network.receiver)
    }
}
