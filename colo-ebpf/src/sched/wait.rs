//! Books a wait for a CPU to its causes.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, PerCpuHashMap},
    macros::btf_map,
};
use colo_common::kernel::{
    MAX_WORKLOADS,
    delay::{BLAME_NS, Blame, Delay, History, THROTTLES_PER_CPU, Who},
    spread,
};

use crate::kernel::{RunQueue, Task};

const TASK_ENTRIES: u32 = 1 << 15;

/// By the workload's cgroup id. The agent makes the entries.
#[btf_map]
pub static DELAYS: PerCpuHashMap<
    u64,
    Delay,
    { MAX_WORKLOADS as usize },
    { BPF_F_NO_PREALLOC as usize },
> = PerCpuHashMap::new();

/// Nanoseconds. The agent empties it every tick, and it stays empty while nobody is harmed.
#[btf_map]
static BLAME: HashMap<Blame, u64, 4096> = HashMap::new();

/// Not 0 if the last may hold something. Finding it empty takes a walk over all its buckets.
#[btf_map]
static BLAMED: Array<u32, 1> = Array::new();

#[btf_map]
static TASKS: Array<Booked, { TASK_ENTRIES as usize }> = Array::new();

/// The agent sizes it for the machine's CPUs.
#[btf_map]
static THROTTLES: Array<Throttle, 1> = Array::new();

/// How much of a task's waiting is accounted for.
#[repr(C)]
struct Booked {
    pid: u64,
    waited: u64,
}

/// When a cgroup's quota was last seen to let go of it on a CPU.
#[repr(C)]
struct Throttle {
    cgroup: u64,
    throttled_time: u64,
    ended: u64,
}

/// What a task has waited since this was last asked. `ongoing` is not yet in the kernel's count.
#[inline(always)]
pub fn unbooked(task: Task, ongoing: u64) -> u64 {
    let (pid, waited) = (u64::from(task.pid()), task.waited() + ongoing);
    let Some(booked) = TASKS.get_ptr_mut(spread(pid, TASK_ENTRIES)) else { return ongoing };
    // SAFETY: it is in a map. Two tasks that share an entry can only spoil each other's count.
    let booked = unsafe { &mut *booked };
    let new = if booked.pid == pid { waited.saturating_sub(booked.waited) } else { 0 };
    *booked = Booked { pid, waited };
    new.max(ongoing)
}

/// Books a wait that ends now, on `queue`, whose lock is held.
#[inline(always)]
pub fn book(task: Task, who: Who, wait: u64, queue: RunQueue, history: &History) {
    let (now, cpu) = (queue.clock(), queue.cpu());
    let since = now.saturating_sub(wait);
    // What a quota kept from running would not have run in batch's place.
    let free = throttle_ended(task, cpu, now).clamp(since, now);
    let batch = history.batch_time(free, now, |_, _| {});
    if batch >= BLAME_NS && who.is_protected() {
        history.batch_time(free, now, |culprit, time| {
            blame(
                &Blame { victim: who.cgroup(), culprit: culprit.cgroup(), cpu: cpu.into() },
                time,
            );
        });
    }
    if let Some(delay) = DELAYS.get_ptr_mut(who.cgroup()) {
        // SAFETY: it is this CPU's own, and interrupts are off.
        unsafe { (*delay).add(wait, batch, free - since) };
    }
}

/// A throttle is seen when its first task runs again, so all of that task's wait is put down to it.
#[inline(always)]
fn throttle_ended(task: Task, cpu: u32, now: u64) -> u64 {
    let throttled_time = task.throttled_time();
    if throttled_time == 0 {
        return 0;
    }
    let cgroup = task.cgroup().id();
    let index = cpu * THROTTLES_PER_CPU + spread(cgroup, THROTTLES_PER_CPU);
    let Some(last) = THROTTLES.get_ptr_mut(index) else { return now };
    // SAFETY: it is in a map, and that CPU's run queue is locked.
    let last = unsafe { &mut *last };
    if last.cgroup != cgroup || last.throttled_time != throttled_time {
        *last = Throttle { cgroup, throttled_time, ended: now };
    }
    last.ended
}

#[inline(always)]
fn blame(key: &Blame, time: u64) {
    match BLAME.get_ptr_mut(key) {
        // SAFETY: the key holds the CPU, whose run queue is locked.
        Some(total) => unsafe { *total += time },
        // A full map already holds evidence enough for this tick.
        None => _ = BLAME.insert(key, time, 0),
    }
    if let Some(blamed) = BLAMED.get_ptr_mut(0) {
        // SAFETY: it is in a map, and every CPU writes the same.
        unsafe { *blamed = 1 };
    }
}
