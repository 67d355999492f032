//! Finds each task's class, and charges its time to the cgroups above it.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    helpers::generated::{bpf_spin_lock, bpf_spin_unlock},
};
use colo_common::kernel::sched_ext::{BATCH_GROUP, Bandwidth, Class, Group, Scale};

use crate::{
    kernel::{Task, repeat},
    load,
    maps::{Ascent, CLASSES, GLOBAL, GROUPS, TaskState, task_state},
    store,
};

/// Deeper than any real tree of cgroups.
const MAX_DEPTH: u32 = 64;
/// A task tells its groups only after it has been runnable for this long, so most switches touch
/// nothing that is shared.
const BATCHED_NS: u64 = 1_000_000;

static NEW_GROUP: [u64; size_of::<Group>() / 8] = [0; _];

/// A task's state, with its class up to date.
#[inline(always)]
pub fn classified(task: Task, now: u64) -> Option<&'static mut TaskState> {
    let state = task_state(task, 0)?;
    let (cgroup, generation) = (task.cgroup().id(), GLOBAL.get(0)?.generation);
    if (state.cgroup, state.generation) != (cgroup, generation) {
        if state.cgroup == 0 {
            (state.since, state.runtime) = (now, task.runtime());
        }
        (state.cgroup, state.generation) = (cgroup, generation);
        classify(task, state);
        state.is_weighed = 0;
    }
    Some(state)
}

/// The same for a task that is about to be queued, and so needs its weight and quotas at once.
#[inline(always)]
pub fn weighed(task: Task, now: u64) -> Option<&'static mut TaskState> {
    let state = classified(task, now)?;
    if state.is_weighed == 0 {
        tell_groups(task, state, now);
    }
    Some(state)
}

#[inline(never)]
fn classify(task: Task, state: &mut TaskState) {
    store!(state.class, Class::default());
    store!(state.workload, 0);
    store!(state.workload_level, 0);
    let mut cgroup = task.cgroup();
    repeat(MAX_DEPTH, |_| {
        let (id, level) = (cgroup.id(), cgroup.level());
        if let Some(class) = CLASSES.get_ptr(id) {
            // SAFETY: a map value stays readable until the program ends.
            (state.class, state.workload, state.workload_level) = (unsafe { *class }, id, level);
            return false;
        }
        cgroup = cgroup.parent();
        level > 1
    });
}

/// Accounts for the time since the task was last looked at, in which it was runnable.
#[inline(always)]
pub fn charge(task: Task, state: &mut TaskState, now: u64) {
    let runtime = task.runtime();
    let ran = runtime.wrapping_sub(core::mem::replace(&mut state.runtime, runtime));
    let ran = if load!(state.is_refused) == 0 { ran } else { 0 };
    state.vtime = state.vtime.wrapping_add(state.scale.vtime(ran));
    state.burst += ran;
    state.pending_running += ran;
    state.pending_runnable +=
        now.saturating_sub(core::mem::replace(&mut state.since, now)).max(ran);
    if state.pending_runnable >= BATCHED_NS || state.is_weighed == 0 || task.is_exiting() {
        tell_groups(task, state, now);
    }
}

/// One step up the hierarchy, through a group of this weight.
#[inline(always)]
fn weigh(ascent: &mut Ascent, group: &mut Group, weight: u64, now: u64) {
    let (child, runnable) = (load!(ascent.child), load!(ascent.runnable));
    store!(ascent.scale, load!(ascent.scale).within(child, group.load.weight(now), weight));
    store!(ascent.child, weight);
    if runnable > 0 {
        locked(group, |group| store!(ascent.runnable, group.load.add(now, child, runnable)));
    }
}

/// Adds what is pending to each group's load and quota, and weighs the task afresh.
///
/// Batch is weighed only up to its workload, which then has its level's weight. So it adds no load
/// to the cgroups above it, and their whole weight is online's.
#[inline(never)]
fn tell_groups(task: Task, state: &mut TaskState, now: u64) {
    let child = task.weight();
    state.ascent = Ascent { scale: Scale::of(child), child, runnable: state.pending_runnable };
    let mut above = task.group();
    state.has_quota = 0;
    repeat(MAX_DEPTH, |_| {
        let (cgroup, bandwidth) = (above.cgroup(), above.bandwidth());
        if cgroup.level() == 0 {
            return false;
        }
        let is_weighed =
            load!(state.class.batch_weight) == 0 || cgroup.level() > load!(state.workload_level);
        if (is_weighed || bandwidth.is_some())
            && let Some(group) = group(task, cgroup.id())
        {
            if is_weighed {
                weigh(&mut state.ascent, group, above.weight(), now);
            }
            if let Some(bandwidth) = bandwidth {
                let ran = load!(state.pending_running);
                store!(state.has_quota, 1);
                group.workload = load!(state.workload);
                locked(group, |group| group.runtime.charge(now, bandwidth, ran));
            }
        }
        above = above.parent();
        true
    });
    if state.is_batch()
        && let Some(group) = group(task, state.workload | BATCH_GROUP)
    {
        weigh(&mut state.ascent, group, state.class.batch_weight.into(), now);
    }
    (state.scale, state.is_weighed) = (load!(state.ascent.scale), 1);
    store!(state.pending_runnable, 0);
    store!(state.pending_running, 0);
}

/// When the task's quotas let it run again, or 0 if they do now.
#[inline(always)]
pub fn throttled_until(task: Task, state: &mut TaskState, now: u64) -> u64 {
    if state.has_quota == 0 { 0 } else { latest_refill(task, state, now) }
}

#[inline(never)]
fn latest_refill(task: Task, state: &mut TaskState, now: u64) -> u64 {
    let mut above = task.group();
    store!(state.throttled_until, 0);
    repeat(MAX_DEPTH, |_| {
        let (cgroup, bandwidth): (_, Option<Bandwidth>) = (above.cgroup(), above.bandwidth());
        if let Some(bandwidth) = bandwidth
            && let Some(group) = GROUPS.get_ptr(cgroup.id())
        {
            // SAFETY: a map value stays readable until the program ends.
            let until = unsafe { &*group }.runtime.throttled_until(now, bandwidth);
            store!(state.throttled_until, until.max(load!(state.throttled_until)));
        }
        above = above.parent();
        cgroup.level() > 1
    });
    load!(state.throttled_until)
}

#[inline(always)]
fn group(task: Task, key: u64) -> Option<&'static mut Group> {
    let mut group = GROUPS.get_ptr_mut(key);
    // The cgroup of a task that is exiting may be gone, and nothing would then remove its entry.
    if group.is_none() && !task.is_exiting() {
        // SAFETY: a group is all integers, and these zeroes are as large and as aligned.
        let new = unsafe { &*(&raw const NEW_GROUP).cast::<Group>() };
        let _ = GROUPS.insert(key, new, BPF_NOEXIST.into());
        group = GROUPS.get_ptr_mut(key);
    }
    // SAFETY: it is in a map.
    group.map(|group| unsafe { &mut *group })
}

#[inline(always)]
fn locked<T>(group: &mut Group, change: impl FnOnce(&mut Group) -> T) -> T {
    // SAFETY: the lock is in a map, and `change` calls nothing.
    unsafe { bpf_spin_lock((&raw mut group.lock).cast()) };
    let outcome = change(group);
    // SAFETY: it was locked just above.
    unsafe { bpf_spin_unlock((&raw mut group.lock).cast()) };
    outcome
}
