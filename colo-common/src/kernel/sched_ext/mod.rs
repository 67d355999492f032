//! The sched_ext scheduler's maps, and its arithmetic.
//!
//! CPUs are grouped in *domains*: up to 32 cores that share a cache. Each domain has its own queues,
//! and its own masks of the CPUs that a waking task may take.

mod bandwidth;
mod placement;
mod weight;

pub use self::{
    bandwidth::{Bandwidth, Runtime},
    placement::{Free, siblings},
    weight::{Load, NICE_0, Scale, is_before, nice_weight},
};
use super::bpf_spin_lock;

/// As `/sys/kernel/sched_ext/root/ops` shows it.
pub const NAME: &str = "colo";
/// Slots `2n` and `2n + 1` of a domain are the threads of one core.
pub const SLOTS: usize = 64;
pub const MAX_DOMAINS: usize = 64;
/// The cgroups with the cpu controller, and the batch workloads, that can have run.
pub const MAX_GROUPS: usize = 1 << 16;
/// Set in a group's key if that is a batch workload's cgroup id, and not a `task_group`'s.
pub const BATCH_GROUP: u64 = 1 << 63;

/// A call to helper `KFUNC_BASE + n` stands for the kernel function `KFUNCS[n]`. The loader rewrites
/// it, so the object needs no relocation that Rust's BPF target lacks.
pub const KFUNC_BASE: u32 = 0x1_0000;

macro_rules! kfuncs {
    ($($name:ident),* $(,)?) => {
        #[expect(non_camel_case_types, reason = "they are the kernel's names")]
        pub enum Kfunc { $($name),* }
        pub const KFUNCS: &[&str] = &[$(stringify!($name)),*];
    };
}
kfuncs!(
    bpf_cpumask_test_cpu,
    bpf_iter_num_destroy,
    bpf_iter_num_new,
    bpf_iter_num_next,
    bpf_iter_scx_dsq_destroy,
    bpf_iter_scx_dsq_new,
    bpf_iter_scx_dsq_next,
    scx_bpf_create_dsq,
    scx_bpf_dsq_insert,
    scx_bpf_dsq_insert_vtime,
    scx_bpf_dsq_move,
    scx_bpf_dsq_move_set_slice,
    scx_bpf_dsq_move_set_vtime,
    scx_bpf_dsq_move_to_local,
    scx_bpf_dsq_move_vtime,
    scx_bpf_dsq_nr_queued,
    scx_bpf_kick_cpu,
    scx_bpf_now,
    scx_bpf_reenqueue_local,
    scx_bpf_task_cpu,
);

macro_rules! enums {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: u64 = $value;)*
        /// The loader checks that the running kernel has these values.
        pub const ENUMS: &[(&str, u64)] = &[$((stringify!($name), $name)),*];
    };
}
enums!(
    SCX_DSQ_GLOBAL = 1 << 63 | 1,
    SCX_DSQ_LOCAL = 1 << 63 | 2,
    SCX_DSQ_LOCAL_ON = 3 << 62,
    SCX_ENQ_PREEMPT = 1 << 32,
    SCX_ENQ_WAKEUP = 1,
    SCX_EXIT_UNREG = 64,
    SCX_KICK_PREEMPT = 2,
    SCX_OPS_ENQ_EXITING = 4,
    SCX_OPS_ENQ_LAST = 2,
    SCX_SLICE_DFL = 20_000_000,
    SCX_TASK_QUEUED = 1,
);

macro_rules! constants {
    ($($field:ident = $path:literal),* $(,)?) => {
        /// Read-only data: where each kernel field is, and the size of the machine.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Constants {
            $(pub $field: u32,)*
            pub domains: u32,
        }

        impl Constants {
            /// `offset` finds a path such as `task_struct.scx.slice`.
            pub fn new<E>(domains: u32, offset: impl Fn(&'static str) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($field: offset($path)?,)* domains })
            }
        }
    };
}
constants!(
    task_flags = "task_struct.flags",
    task_policy = "task_struct.policy",
    task_static_prio = "task_struct.static_prio",
    task_cpus_ptr = "task_struct.cpus_ptr",
    task_nr_cpus_allowed = "task_struct.nr_cpus_allowed",
    task_runtime = "task_struct.se.sum_exec_runtime",
    task_scx_flags = "task_struct.scx.flags",
    task_slice = "task_struct.scx.slice",
    task_dsq_vtime = "task_struct.scx.dsq_vtime",
    task_cgroups = "task_struct.cgroups",
    task_group = "task_struct.sched_task_group",
    css_set_cgroup = "css_set.dfl_cgrp",
    css_cgroup = "cgroup_subsys_state.cgroup",
    cgroup_node = "cgroup.kn",
    cgroup_level = "cgroup.level",
    cgroup_parent = "cgroup.self.parent",
    node_id = "kernfs_node.id",
    group_cgroup = "task_group.css.cgroup",
    group_parent = "task_group.parent",
    group_shares = "task_group.shares",
    group_quota = "task_group.cfs_bandwidth.quota",
    group_period = "task_group.cfs_bandwidth.period",
    group_burst = "task_group.cfs_bandwidth.burst",
    exit_kind = "scx_exit_info.kind",
    exit_reason = "scx_exit_info.reason",
    exit_message = "scx_exit_info.msg",
);

/// What the agent says of a workload, by its cgroup id.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Class {
    /// A batch workload's weight among batch. 0 is online.
    pub batch_weight: u32,
    /// Not 0 if batch is to leave the core on which it runs.
    pub wants_whole_cores: u32,
}

/// Each part has cache lines to itself, so that reading one is not slowed by writes to another.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Domain {
    /// By slot.
    pub cpus: [u16; SLOTS],
    /// Every domain, the nearest first. That is this one.
    pub nearest: [u8; MAX_DOMAINS],
    /// The slots whose CPUs are online.
    pub online: u64,
    /// When a throttled task is next due.
    pub release_at: u64,
    _gap: [u64; 8],
    /// The slots that are idle, that run batch which may be preempted, and that run a workload with
    /// whole cores. Whoever clears a bit of the first two has claimed that CPU.
    pub idle: u64,
    pub batch: u64,
    pub whole: u64,
    _second_gap: [u64; 8],
    /// For online and for batch: the latest virtual time of any of its CPUs.
    pub vtime: [u64; 2],
    _last_gap: [u64; 8],
}

impl Default for Domain {
    fn default() -> Self {
        // SAFETY: it is all integers.
        Self { release_at: u64::MAX, ..unsafe { core::mem::zeroed() } }
    }
}

/// By CPU number. Written only while that CPU's run queue is locked.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Cpu {
    pub domain: u32,
    pub slot: u32,
    /// For online and for batch: the virtual time of the last task that it chose.
    pub vtime: [u64; 2],
    /// Since when it has run only online work, or 0 while it does not.
    pub online_since: u64,
    /// From when the online task that it runs may be preempted by one that wakes.
    pub preemptible_at: u64,
    /// When it began to run batch ahead of online work, for the floor. 0 while it does not.
    pub floor_since: u64,
    /// How many online and batch tasks it last had to leave in its domain's queues.
    pub passed_over: [u32; 2],
    pub next_balance: u64,
    pub next_stall_check: u64,
    pub next_sibling_kick: u64,
    _gap: [u64; 8],
}

impl Cpu {
    pub fn at(domain: u32, slot: u32) -> Self {
        Self { domain, slot, ..Self::default() }
    }
}

/// Read on every CPU, and seldom written.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Global {
    /// The agent adds one after each change to the classes.
    pub generation: u64,
    /// Batch's floor for the whole machine.
    pub floor_millicores: u64,
}

/// Why the kernel unloaded the scheduler.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Exit {
    /// An `scx_exit_kind`. It is 0 while the scheduler runs.
    pub kind: u64,
    pub reason: [u8; 128],
    pub message: [u8; 256],
}

/// A cgroup with the cpu controller, by its id.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Group {
    pub lock: bpf_spin_lock,
    pub padding: u32,
    pub load: Load,
    pub runtime: Runtime,
    /// The cgroup id of the workload that last used its quota.
    pub workload: u64,
}
