//! The control plane fixture's own test.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Api, ControlPlane, wait_for};

const PODS: &str = "/api/v1/namespaces/default/pods";

fn the_control_plane_schedules_authorises_and_restarts() -> Result<()> {
    let plane = ControlPlane::start()?;
    let _servers = (plane.start_controllers()?, plane.start_scheduler(None)?);
    plane.fake_node("a", "4", "8Gi", &[])?;
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]});
    let job = json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "a"},
        "spec": {"template": {"spec": pod}},
    });
    plane.apply(&job.to_string())?;
    wait_for("the Job's pod is bound", 30, || {
        Ok(plane.list(PODS)?.iter().any(|pod| pod["spec"]["nodeName"] == "a"))
    })?;

    let account = Api::new(&plane.kubeconfig_for("default", "default")?)?;
    let (code, _) = account.send("GET", PODS, None)?;
    ensure!(code == 403, "an account without a role got {code}");

    plane.stop_api_server();
    ensure!(plane.list(PODS).is_err(), "the API server still answers");
    plane.start_api_server()?;
    ensure!(plane.list(PODS)?.len() == 1, "the pod was lost");
    Ok(())
}
crate::cluster_test!(the_control_plane_schedules_authorises_and_restarts);
