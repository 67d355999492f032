//! Publishes what each CPU runs, and claims one for a task.

use core::{
    hint::black_box,
    intrinsics::{AtomicOrdering::SeqCst, atomic_and, atomic_or},
};

use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use colo_common::kernel::sched_ext::{Free, SLOTS};

use crate::{
    kernel::{self, Task, repeat},
    load,
    maps::{self, Place, TaskState},
    store,
};

pub const NONE: u32 = u32::MAX;

/// Leaves the cache line alone if the bit is as it should be.
#[inline(always)]
pub fn publish(mask: &mut u64, bit: u64, is_set: bool) {
    if (load!(*mask) & bit != 0) != is_set {
        // SAFETY: it is in a map.
        unsafe {
            if is_set {
                atomic_or::<_, u64, { SeqCst }>(mask, bit)
            } else {
                atomic_and::<_, u64, { SeqCst }>(mask, !bit)
            };
        }
    }
}

#[inline(always)]
fn take(mask: &mut u64, bit: u64) -> bool {
    // SAFETY: it is in a map.
    unsafe { atomic_and::<_, u64, { SeqCst }>(mask, !bit) & bit != 0 }
}

/// The CPU in the slot that has this one bit.
#[inline(always)]
pub fn cpu_at(cpus: &[u16; SLOTS], bit: u64) -> u32 {
    cpus[black_box(black_box(bit.wrapping_sub(1)).count_ones()) as usize % SLOTS].into()
}

/// Takes the best CPU that the task may use, or gives [`NONE`]. It looks no further than the first
/// domain that has one, so a wake-up seldom reads another cache's lines.
#[inline(never)]
pub fn claim(task: Task, state: &mut TaskState, last_cpu: u32) -> u32 {
    let Some(home) = Place::of(last_cpu) else { return NONE };
    let (domains, slots) = if task.is_pinned() { (1, home.bit()) } else { (kernel::domains(), !0) };
    let mut found = NONE;
    repeat(domains, |rank| {
        let Some(domain) = maps::domain(home.nearest(rank)) else { return false };
        store!(state.untried, slots);
        repeat(u64::BITS, |_| {
            let free = Free {
                online: load!(domain.online),
                idle: load!(domain.idle),
                batch: load!(domain.batch),
                whole: load!(domain.whole),
            };
            let untried = load!(state.untried);
            let bit = free.best(untried, home.bit(), state.is_batch());
            if bit == 0 {
                return false;
            }
            store!(state.untried, untried & !bit);
            let cpu = cpu_at(&domain.cpus, bit);
            let is_taken = task.may_use(cpu)
                && if free.idle & bit != 0 {
                    take(&mut domain.idle, bit)
                } else {
                    take(&mut domain.batch, bit)
                };
            if is_taken {
                found = cpu;
            }
            !is_taken
        });
        found == NONE
    });
    found
}

/// A kick is an `irq_work` of the CPU that sends it. One that is queued as that CPU goes offline is
/// never run, and the kernel then waits for it for ever when it unloads the scheduler.
#[inline(always)]
pub fn can_kick() -> bool {
    // SAFETY: the helper takes no argument.
    let here = Place::of(unsafe { bpf_get_smp_processor_id() });
    here.is_some_and(|here| load!(here.domain.online) & here.bit() != 0)
}

#[inline(always)]
pub fn kick(cpu: u32) {
    if can_kick() {
        kernel::kick_cpu(cpu);
    }
}

/// Has some CPU come for a task that is being queued.
#[inline(always)]
pub fn kick_for(task: Task, state: &mut TaskState) {
    let cpu = claim(task, state, task.cpu());
    if cpu != NONE {
        kick(cpu);
    }
}
