//! Tests on a real Kubernetes. They run natively, in a sandbox that xtask makes: network, process
//! and mount namespaces of their own, so that all they start ends with them.

mod api;
pub mod chart;
mod control_plane;
mod credentials;
mod daemon;
pub mod density;
pub mod extender;
pub mod gang;
pub mod kubelet;
mod monitoring;
pub mod node;
mod registry;
mod sandbox;
mod steps;
mod tests;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
pub use api::Api;
pub use control_plane::{ControlPlane, node_object};
pub use daemon::Daemon;
pub use registry::{ClusterTest, tests};
pub use sandbox::{ADDRESS, Sandbox, root, scratch, write};
pub use steps::Steps;

/// Polls until `condition` holds; fails, naming `what`, if it does not within `seconds`.
pub fn wait_for(
    what: &str,
    seconds: u64,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    while !condition().with_context(|| format!("while waiting until {what}"))? {
        ensure!(Instant::now() < deadline, "gave up after {seconds} s waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// Whether an object's status has this condition, and it is true.
pub fn holds(object: &serde_json::Value, condition: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == condition && it["status"] == "True")
}
