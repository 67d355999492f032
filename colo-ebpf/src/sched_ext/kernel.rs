//! The kernel's functions, and its structures at the offsets that the agent took from its BTF.

use core::mem::MaybeUninit;

use colo_common::kernel::sched_ext::{
    Bandwidth, Constants, KFUNC_BASE, Kfunc, SCX_KICK_PREEMPT, SCX_TASK_QUEUED, nice_weight,
};

#[unsafe(no_mangle)]
// SAFETY: it is all integers.
static CONSTANTS: Constants = unsafe { core::mem::zeroed() };

macro_rules! constant {
    ($field:ident) => {
        // SAFETY: it is a static. The compiler must not assume the zeroes that it was built with.
        unsafe { (&raw const CONSTANTS.$field).read_volatile() }
    };
}

macro_rules! kfunc {
    ($name:ident($($argument:expr),*) -> $result:ty) => {{
        let number = KFUNC_BASE as usize + Kfunc::$name as usize;
        // SAFETY: the loader makes this a call to that function, and the verifier checks its types.
        let function: extern "C" fn($(kfunc!(@type $argument)),*) -> $result = unsafe { core::mem::transmute(number) };
        function($($argument),*)
    }};
    (@type $argument:expr) => { _ };
}

pub type Pointer = *const u8;

const PF_EXITING: u32 = 4;
const PF_KTHREAD: u32 = 0x0020_0000;
const SCHED_IDLE: u32 = 5;
const IDLE_WEIGHT: u64 = 3;

#[inline(always)]
fn read<T>(base: Pointer, offset: u32) -> T {
    // SAFETY: the verifier refuses the program unless a field of this size is there.
    unsafe { base.add(offset as usize).cast::<T>().read_volatile() }
}

#[inline(always)]
pub fn domains() -> u32 {
    constant!(domains)
}

#[inline(always)]
pub fn now() -> u64 {
    kfunc!(scx_bpf_now() -> u64)
}

/// Makes a CPU choose again, once the present callback's task is in its queue.
#[inline(always)]
pub fn kick_cpu(cpu: u32) {
    kfunc!(scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT) -> ());
}

#[inline(always)]
pub fn reenqueue_local() {
    kfunc!(scx_bpf_reenqueue_local() -> u32);
}

/// Calls `step` for each index until it gives `false`. The verifier checks it once, and not for each.
#[inline(always)]
pub fn repeat(times: u32, mut step: impl FnMut(u32) -> bool) {
    let mut iterator = MaybeUninit::<u64>::uninit();
    let iterator = iterator.as_mut_ptr();
    kfunc!(bpf_iter_num_new(iterator, 0u32, times) -> i32);
    loop {
        let index = kfunc!(bpf_iter_num_next(iterator) -> *const u32);
        // SAFETY: it points into the iterator.
        if index.is_null() || !step(unsafe { index.read_volatile() }) {
            break;
        }
    }
    kfunc!(bpf_iter_num_destroy(iterator) -> ());
}

/// A dispatch queue, by its id.
#[derive(Clone, Copy)]
pub struct Dsq(pub u64);

impl Dsq {
    #[inline(always)]
    pub fn create(self) -> i32 {
        kfunc!(scx_bpf_create_dsq(self.0, -1i32) -> i32)
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        kfunc!(scx_bpf_dsq_nr_queued(self.0) -> u32)
    }

    #[inline(always)]
    pub fn insert(self, task: Task, slice: u64, flags: u64) {
        kfunc!(scx_bpf_dsq_insert(task.0, self.0, slice, flags) -> ());
    }

    #[inline(always)]
    pub fn insert_by(self, task: Task, slice: u64, key: u64, flags: u64) {
        kfunc!(scx_bpf_dsq_insert_vtime(task.0, self.0, slice, key, flags) -> ());
    }

    /// Gives this CPU the first task that may run on it, if there is one.
    #[inline(always)]
    pub fn move_to_local(self) -> bool {
        kfunc!(scx_bpf_dsq_move_to_local(self.0) -> u64) & 0xff != 0
    }

    /// Calls `visit` for each task in order, until it gives `false`.
    #[inline(always)]
    pub fn each(self, mut visit: impl FnMut(Queued) -> bool) {
        let mut iterator = MaybeUninit::<[u64; 6]>::uninit();
        let iterator = iterator.as_mut_ptr();
        kfunc!(bpf_iter_scx_dsq_new(iterator, self.0, 0u64) -> i32);
        loop {
            let task = kfunc!(bpf_iter_scx_dsq_next(iterator) -> Pointer);
            if task.is_null() || !visit(Queued { task: Task(task), iterator }) {
                break;
            }
        }
        kfunc!(bpf_iter_scx_dsq_destroy(iterator) -> ());
    }
}

/// A task that [`Dsq::each`] has come to. A move fails if another CPU has taken it meanwhile.
#[derive(Clone, Copy)]
pub struct Queued {
    pub task: Task,
    iterator: *mut [u64; 6],
}

impl Queued {
    #[inline(always)]
    pub fn move_to(self, queue: Dsq, slice: u64) -> bool {
        kfunc!(scx_bpf_dsq_move_set_slice(self.iterator, slice) -> ());
        kfunc!(scx_bpf_dsq_move(self.iterator, self.task.0, queue.0, 0u64) -> u64) & 0xff != 0
    }

    #[inline(always)]
    pub fn move_by(self, queue: Dsq, key: u64) -> bool {
        kfunc!(scx_bpf_dsq_move_set_vtime(self.iterator, key) -> ());
        kfunc!(scx_bpf_dsq_move_vtime(self.iterator, self.task.0, queue.0, 0u64) -> u64) & 0xff != 0
    }
}

#[derive(Clone, Copy)]
pub struct Task(pub Pointer);

impl Task {
    #[inline(always)]
    pub fn cpu(self) -> u32 {
        kfunc!(scx_bpf_task_cpu(self.0) -> u32)
    }

    #[inline(always)]
    pub fn may_use(self, cpu: u32) -> bool {
        kfunc!(bpf_cpumask_test_cpu(cpu, read::<Pointer>(self.0, constant!(task_cpus_ptr))) -> u64)
            & 0xff
            != 0
    }

    #[inline(always)]
    pub fn is_pinned(self) -> bool {
        read::<u32>(self.0, constant!(task_nr_cpus_allowed)) == 1
    }

    #[inline(always)]
    pub fn is_kernel_thread(self) -> bool {
        read::<u32>(self.0, constant!(task_flags)) & PF_KTHREAD != 0
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        read::<u32>(self.0, constant!(task_flags)) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn is_runnable(self) -> bool {
        u64::from(read::<u32>(self.0, constant!(task_scx_flags))) & SCX_TASK_QUEUED != 0
    }

    /// By its nice value and its policy.
    #[inline(always)]
    pub fn weight(self) -> u64 {
        match read(self.0, constant!(task_policy)) {
            SCHED_IDLE => IDLE_WEIGHT,
            _ => nice_weight(read(self.0, constant!(task_static_prio))),
        }
    }

    /// All the CPU time that it has used.
    #[inline(always)]
    pub fn runtime(self) -> u64 {
        read(self.0, constant!(task_runtime))
    }

    /// What it was queued by.
    #[inline(always)]
    pub fn key(self) -> u64 {
        read(self.0, constant!(task_dsq_vtime))
    }

    #[inline(always)]
    pub fn slice(self) -> u64 {
        read(self.0, constant!(task_slice))
    }

    /// With 0, it gives up its CPU at this tick.
    #[inline(always)]
    pub fn set_slice(self, ns: u64) {
        let offset = constant!(task_slice);
        // SAFETY: the kernel lets a scheduler write this field.
        unsafe { self.0.add(offset as usize).cast::<u64>().cast_mut().write_volatile(ns) }
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(read(read(self.0, constant!(task_cgroups)), constant!(css_set_cgroup)))
    }

    #[inline(always)]
    pub fn group(self) -> TaskGroup {
        TaskGroup(read(self.0, constant!(task_group)))
    }
}

/// A load that faults gives 0. So above the root, everything is 0.
#[derive(Clone, Copy)]
pub struct Cgroup(pub Pointer);

impl Cgroup {
    #[inline(always)]
    pub fn id(self) -> u64 {
        read(read(self.0, constant!(cgroup_node)), constant!(node_id))
    }

    /// The root's is 0.
    #[inline(always)]
    pub fn level(self) -> u32 {
        read(self.0, constant!(cgroup_level))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(read(self.0, constant!(cgroup_parent)), constant!(css_cgroup)))
    }
}

/// The cpu controller's part of a cgroup. The kernel keeps its settings up to date whichever
/// scheduler runs, and on cgroup v1 too, so they need none of the callbacks that differ by version.
#[derive(Clone, Copy)]
pub struct TaskGroup(Pointer);

impl TaskGroup {
    /// An autogroup has none, and so passes for the root.
    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(read(self.0, constant!(group_cgroup)))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0, constant!(group_parent)))
    }

    /// With `cpu.idle`, this is the least that there is.
    #[inline(always)]
    pub fn weight(self) -> u64 {
        read::<u64>(self.0, constant!(group_shares)) >> 10
    }

    #[inline(always)]
    pub fn bandwidth(self) -> Option<Bandwidth> {
        let quota = read(self.0, constant!(group_quota));
        (quota != u64::MAX).then(|| Bandwidth {
            quota,
            period: read(self.0, constant!(group_period)),
            burst: read(self.0, constant!(group_burst)),
        })
    }
}

/// The kind, the reason and the message of an `scx_exit_info`.
#[inline(always)]
pub fn exit_info(info: Pointer) -> (u32, Pointer, Pointer) {
    (
        read(info, constant!(exit_kind)),
        read(info, constant!(exit_reason)),
        read(info, constant!(exit_message)),
    )
}
