//! Lending nodes and their pods, as an agent and the webhook would leave them.

use serde_json::{Value, json};

use crate::cluster::node_object;

const CPU: &str = "kubernetes.io/batch-cpu";
const MEMORY: &str = "kubernetes.io/batch-memory";
pub const GPU: &str = "example.com/gpu";
/// A label that confines a step's pods to its own nodes.
pub const POOL: &str = "pool";

/// A node with 8 cores of ordinary capacity, whose switch is on and whose report is healthy.
pub struct Lender {
    pub name: String,
    pub(super) node: Value,
    pub(super) status: Value,
}

impl Lender {
    /// It lends 4 GiB with each core.
    pub fn new(name: &str, pool: &str, cores: u32) -> Self {
        let mut node =
            node_object(name, "8", "32Gi", &[("colo.dev/colocation", "true"), (POOL, pool)]);
        for list in ["capacity", "allocatable"] {
            node["status"][list][CPU] = (cores * 1000).to_string().into();
            node["status"][list][MEMORY] = format!("{}Gi", cores * 4).into();
        }
        Self { name: name.into(), node, status: json!({"state": "Lending"}) }
    }

    /// With one GPU, and cordoned.
    pub fn with_cordoned_gpu(mut self) -> Self {
        self.node["spec"]["unschedulable"] = true.into();
        for list in ["capacity", "allocatable"] {
            self.node["status"][list][GPU] = "1".into();
        }
        self
    }

    /// Sets a field of its report's status.
    pub fn reporting(mut self, field: &str, value: Value) -> Self {
        self.status[field] = value;
        self
    }
}

/// One of a report's `profiles`: an application in `default` that uses only `resource`.
pub fn profile(app: &str, resource: &str, seconds: u64) -> Value {
    json!({"name": format!("default/{app}"), "intensity": {resource: 1.0}, "seconds": seconds})
}

/// With no kubelet to end it, it goes at once when deleted.
#[derive(Clone)]
pub struct Pod(pub Value);

impl Pod {
    /// For the stock scheduler.
    pub fn online(name: &str, millicores: u32) -> Self {
        let resources = json!({"requests": {"cpu": format!("{millicores}m"), "memory": "64Mi"}});
        Self(json!({
            "metadata": {"name": name},
            "spec": {
                "terminationGracePeriodSeconds": 0,
                "containers": [{"name": "work", "image": "work", "resources": resources}],
            },
        }))
    }

    /// For the scheduler `colo`.
    pub fn batch(name: &str, millicores: u32) -> Self {
        let mut pod = Self::online(name, 0).label("colo.dev/class", "batch");
        pod.container()["resources"]["requests"] =
            json!({"cpu": "0", "memory": "0", CPU: millicores.to_string(), MEMORY: "64Mi"});
        pod.with("schedulerName", "colo")
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn app(self, name: &str) -> Self {
        self.label("colo.dev/app", name)
    }

    /// Sets a field of its spec.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0["spec"][field] = value.into();
        self
    }

    pub fn in_pool(self, pool: &str) -> Self {
        self.with("nodeSelector", json!({POOL: pool}))
    }

    /// As the webhook leaves a member of a pod group.
    pub fn gated(self) -> Self {
        self.with("schedulingGates", json!([{"name": "colo.dev/group"}]))
    }

    /// Bound from the start.
    pub fn on(self, node: &str) -> Self {
        self.with("nodeName", node)
    }

    pub fn for_stock_scheduler(self) -> Self {
        self.with("schedulerName", "default-scheduler")
    }

    /// Gives it a controller, which need not exist.
    pub fn of_job(mut self, name: &str, uid: &str) -> Self {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid, "controller": true});
        self.0["metadata"]["ownerReferences"] = json!([owner]);
        self
    }

    pub fn with_gpu(mut self) -> Self {
        self.container()["resources"]["limits"] = json!({GPU: "1"});
        self
    }

    pub fn container(&mut self) -> &mut Value {
        &mut self.0["spec"]["containers"][0]
    }
}
