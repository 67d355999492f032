//! Holds the tasks that are over a quota, and lets them go on time even if every CPU is idle.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_timer_init, bpf_timer_set_callback, bpf_timer_start};

use crate::{
    claim::{cpu_at, kick, kick_for},
    kernel::Task,
    load,
    maps::{self, Place, Queue, TIMERS, Timer, task_state},
};

/// A task is looked at again at least this often. So a quota that is raised takes effect soon, and
/// a long debt does not look like a stall to the kernel's watchdog.
const MAX_HOLD_NS: u64 = 200_000_000;
/// The timer also runs by itself, in case two CPUs set it at once: while tasks are held, and else.
const BACKSTOP_NS: [u64; 2] = [25_000_000, 250_000_000];
const CLOCK_MONOTONIC: u64 = 1;

#[inline(always)]
pub fn set_up(domain: u32) -> i32 {
    let Some(timer) = TIMERS.get_ptr_mut(domain) else { return -1 };
    let (timer, map) = (timer.cast(), (&raw const TIMERS).cast_mut().cast());
    // SAFETY: the timer is in that map, and the callback has the kernel's signature.
    let failed = unsafe {
        bpf_timer_init(timer, map, CLOCK_MONOTONIC) != 0
            || bpf_timer_set_callback(timer, on_timer as *mut c_void) != 0
    };
    if failed { -1 } else { 0 }
}

#[inline(always)]
fn start(timer: *mut Timer, after: u64) {
    // SAFETY: the timer is in a map.
    unsafe { bpf_timer_start(timer.cast(), after, 0) };
}

#[inline(always)]
fn release_by(place: &mut Place, at: u64, now: u64) {
    if at < load!(place.domain.release_at)
        && let Some(timer) = TIMERS.get_ptr_mut(place.cpu.domain)
    {
        place.domain.release_at = at;
        start(timer, at.saturating_sub(now));
    }
}

#[inline(always)]
pub fn hold(task: Task, place: &mut Place, class: Queue, until: u64, now: u64) {
    let until = until.min(now + MAX_HOLD_NS);
    place.queue(Queue::Throttled).insert_by(task, class.slice(), until, 0);
    release_by(place, until, now);
}

extern "C" fn on_timer(_map: *const u8, key: *const u32, timer: *mut Timer) -> i32 {
    // SAFETY: the kernel passes the timer's key.
    let index = unsafe { *key };
    let Some(domain) = maps::domain(index) else { return 0 };
    let is_holding = Queue::Throttled.of(index).len() > 0;
    start(timer, if is_holding { BACKSTOP_NS[0] } else { BACKSTOP_NS[1] });
    domain.release_at = if is_holding { 0 } else { u64::MAX };
    let (free, online) = (load!(domain.idle) | load!(domain.batch), load!(domain.online));
    let slots = if free & online != 0 { free & online } else { online };
    if is_holding && slots != 0 {
        kick(cpu_at(&domain.cpus, slots & slots.wrapping_neg()));
    }
    0
}

/// Moves the tasks that are due to their own queues.
#[inline(never)]
pub fn release(cpu: u32, now: u64) {
    let Some(mut place) = Place::of(cpu) else { return };
    place.domain.release_at = u64::MAX;
    place.queue(Queue::Throttled).each(|queued| {
        let due = queued.task.key();
        if due > now {
            release_by(&mut place, due, now);
            return false;
        }
        if let Some(state) = task_state(queued.task, 0) {
            state.since = now;
            if queued.move_by(place.queue(Queue::for_task(state)), state.vtime) {
                kick_for(queued.task, state);
            }
        }
        true
    });
}
