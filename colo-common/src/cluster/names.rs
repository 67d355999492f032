//! Labels, annotations and resource names. Other programs are written against them.

/// In millicores.
pub const BATCH_CPU: &str = "kubernetes.io/batch-cpu";
/// In bytes.
pub const BATCH_MEMORY: &str = "kubernetes.io/batch-memory";

/// The scheduler that consults the extender.
pub const SCHEDULER: &str = "colo";

/// The PriorityClass of a batch pod that names none. The chart defines it, with this value.
pub const BATCH_PRIORITY_CLASS: &str = "colo-batch";
/// Under -10, so that cluster-autoscaler buys no node for such a pod.
pub const BATCH_PRIORITY: i32 = -100;

/// On a node: `true` makes it lend.
pub const COLOCATION: &str = "colo.dev/colocation";
/// On a node: `observe` or `off`.
pub const MODE: &str = "colo.dev/mode";

/// On a pod: `batch` or `online`.
pub const CLASS: &str = "colo.dev/class";
/// On a pod: 1 to 5.
pub const LEVEL: &str = "colo.dev/level";
/// On a pod: the application whose profile it shares.
pub const APP: &str = "colo.dev/app";

/// Annotations of an online pod: its objectives for p99.
pub const SLOWDOWN: &str = "colo.dev/slowdown";
pub const LATENCY: &str = "colo.dev/latency";

/// On a pod: its `PodGroup`.
pub const GROUP: &str = "scheduling.x-k8s.io/pod-group";
/// The scheduling gate of a member, until its group has the turn and what it needs has a node.
pub const GATE: &str = "colo.dev/group";
/// An annotation, `true` on a member that its group can do without.
pub const SPARE: &str = "colo.dev/spare";

/// The key of the agents' config in their ConfigMap.
pub const CONFIG_KEY: &str = "colo.toml";
/// An annotation of that ConfigMap, by which an uninstall directs the agents.
pub const UNINSTALL: &str = "colo.dev/uninstall";
/// A value of [`UNINSTALL`]: lend no more, and go on protecting.
pub const DRAIN: &str = "drain";
/// A value of [`UNINSTALL`]: put the node back as it was.
pub const RESTORE: &str = "restore";

/// An annotation of a Job: `true` makes its pods one group.
pub const GANG: &str = "colo.dev/gang";
/// An annotation of a member whose `PodGroup` the extender is to make: its `minMember`.
pub const MIN_MEMBER: &str = "colo.dev/min-member";
/// An annotation of a `PodGroup`, or of such a member, as in `master=1,worker=2`.
pub const MIN_ROLES: &str = "colo.dev/min-roles";
/// The labels that give a member's role. The first that it has counts.
pub const ROLES: [&str; 5] = [
    "colo.dev/role",
    "training.kubeflow.org/replica-type",
    "volcano.sh/task-spec",
    "spark-role",
    "ray.io/node-type",
];
/// An annotation of a Namespace: its weight in fair shares.
pub const WEIGHT: &str = "colo.dev/weight";
/// What a ResourceQuota calls the batch resources.
pub const QUOTA_CPU: &str = "requests.kubernetes.io/batch-cpu";
pub const QUOTA_MEMORY: &str = "requests.kubernetes.io/batch-memory";
/// An annotation of a member whose `PodGroup` the extender is to make: its `minResources`, as JSON.
pub const MIN_RESOURCES: &str = "colo.dev/min-resources";
