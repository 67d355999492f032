//! The scheduler's state. Many CPUs read and write it at once, so it is reached through pointers.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_TASK_STORAGE, bpf_timer},
    btf_maps::{Array, HashMap},
    helpers::generated::bpf_task_storage_get,
    macros::btf_map,
};
use colo_common::kernel::{
    MAX_WORKLOADS,
    sched_ext::{Class, Cpu, Domain, Exit, Global, Group, MAX_DOMAINS, MAX_GROUPS, Scale},
};

use crate::kernel::{Dsq, Task};

const NO_PREALLOC: usize = BPF_F_NO_PREALLOC as usize;

/// The agent sizes this for the machine.
#[btf_map]
static CPUS: Array<Cpu, 1> = Array::new();

#[btf_map]
static DOMAINS: Array<Domain, MAX_DOMAINS> = Array::new();

/// By domain. Timers run only while user space holds their map, so the agent pins it.
#[btf_map]
pub static TIMERS: Array<Timer, MAX_DOMAINS> = Array::new();

#[btf_map]
pub static GLOBAL: Array<Global, 1> = Array::new();

/// When batch is next owed time for its floor.
#[btf_map]
pub static FLOOR_DUE: Array<u64, 1> = Array::new();

#[btf_map]
pub static EXIT: Array<Exit, 1> = Array::new();

#[btf_map]
pub static CLASSES: HashMap<u64, Class, { MAX_WORKLOADS as usize }, NO_PREALLOC> = HashMap::new();

#[btf_map]
pub static GROUPS: HashMap<u64, Group, MAX_GROUPS, NO_PREALLOC> = HashMap::new();

/// aya has no type for task storage. The loader reads the map's definition from these types.
#[repr(C)]
struct TaskStorage {
    r#type: *const [i32; BPF_MAP_TYPE_TASK_STORAGE as usize],
    key: *const i32,
    value: *const TaskState,
    map_flags: *const [i32; NO_PREALLOC],
}

// SAFETY: the pointers are never read.
unsafe impl Sync for TaskStorage {}

#[btf_map]
// SAFETY: they are all pointers.
static TASKS: TaskStorage = unsafe { core::mem::zeroed() };

#[repr(C)]
pub struct Timer {
    pub timer: bpf_timer,
}

/// Only the callbacks for a task write this, and the kernel runs those one at a time.
#[repr(C)]
pub struct TaskState {
    /// Its cgroup and the agent's generation, as of when its class was found.
    pub cgroup: u64,
    pub generation: u64,
    pub class: Class,
    /// Its workload's cgroup id, and how deep that is.
    pub workload: u64,
    pub workload_level: u32,
    /// Not 0 if some cgroup above it had a quota at the last look.
    pub has_quota: u32,
    /// 0 until `has_quota` and `scale` have been found for its present class.
    pub is_weighed: u64,
    /// Not 0 while it is on a CPU only to be taken off again. That switch is not charged to it.
    pub is_refused: u64,
    pub scale: Scale,
    pub vtime: u64,
    /// When it woke or was last accounted for, and its runtime then.
    pub since: u64,
    pub runtime: u64,
    /// How long it has run since it woke.
    pub burst: u64,
    /// The time runnable and running that its groups have yet to hear of.
    pub pending_runnable: u64,
    pub pending_running: u64,
    /// What loops carry from one round to the next. The verifier does not follow values in a map, and
    /// so finds each round like the last, where on the stack it would try them all.
    pub ascent: Ascent,
    pub untried: u64,
    pub throttled_until: u64,
}

/// How far a walk up the hierarchy has come.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ascent {
    pub scale: Scale,
    /// The weight of the task or group below, and for how long that was runnable.
    pub child: u64,
    pub runnable: u64,
}

impl TaskState {
    #[inline(always)]
    pub fn is_batch(&self) -> bool {
        self.class.batch_weight != 0
    }
}

#[inline(always)]
pub fn task_state(task: Task, flags: u64) -> Option<&'static mut TaskState> {
    let map = (&raw const TASKS).cast_mut().cast();
    // SAFETY: the value lasts as long as the task.
    unsafe {
        bpf_task_storage_get(map, task.0.cast_mut().cast(), core::ptr::null_mut(), flags)
            .cast::<TaskState>()
            .as_mut()
    }
}

/// Reads a field that other CPUs write, or that the verifier is to know nothing of.
#[macro_export]
macro_rules! load {
    ($place:expr) => {{
        let place = &raw const $place;
        // SAFETY: it is an integer in a map.
        unsafe { place.read_volatile() }
    }};
}

/// Writes a field that the compiler must not keep in a register.
#[macro_export]
macro_rules! store {
    ($place:expr, $value:expr) => {{
        let (value, place) = ($value, &raw mut $place);
        // SAFETY: it is made of integers, in a map.
        unsafe { place.write_volatile(value) }
    }};
}

/// One CPU, with its domain.
pub struct Place {
    pub cpu: &'static mut Cpu,
    pub domain: &'static mut Domain,
}

impl Place {
    #[inline(always)]
    pub fn of(cpu: u32) -> Option<Self> {
        // SAFETY: it is in a map.
        let cpu = unsafe { &mut *CPUS.get_ptr_mut(cpu)? };
        Some(Self { domain: domain(cpu.domain)?, cpu })
    }

    #[inline(always)]
    pub fn bit(&self) -> u64 {
        1 << (self.cpu.slot % 64)
    }

    #[inline(always)]
    pub fn queue(&self, queue: Queue) -> Dsq {
        queue.of(self.cpu.domain)
    }

    /// The domain that is `rank`th nearest.
    #[inline(always)]
    pub fn nearest(&self, rank: u32) -> u32 {
        self.domain.nearest[core::hint::black_box(rank) as usize % MAX_DOMAINS].into()
    }
}

#[inline(always)]
pub fn domain(index: u32) -> Option<&'static mut Domain> {
    // SAFETY: it is in a map.
    DOMAINS.get_ptr_mut(index).map(|domain| unsafe { &mut *domain })
}

/// Each domain has one of each.
#[derive(Clone, Copy, PartialEq)]
pub enum Queue {
    /// These two are in order of virtual time.
    Online,
    Batch,
    /// In order of when each may run again.
    Throttled,
}

impl Queue {
    pub const COUNT: u32 = 3;

    #[inline(always)]
    pub fn of(self, domain: u32) -> Dsq {
        Dsq(u64::from(domain * Self::COUNT + self as u32))
    }

    #[inline(always)]
    pub fn for_task(state: &TaskState) -> Self {
        if state.is_batch() { Self::Batch } else { Self::Online }
    }

    /// A slice ends at the first tick after this.
    #[inline(always)]
    pub fn slice(self) -> u64 {
        if self == Self::Online { 2_000_000 } else { 10_000_000 }
    }

    /// This class's one of a pair.
    #[inline(always)]
    pub fn pick<T>(self, [online, batch]: &mut [T; 2]) -> &mut T {
        if self == Self::Online { online } else { batch }
    }
}
