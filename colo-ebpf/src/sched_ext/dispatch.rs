//! Chooses what a CPU runs next: online work from anywhere, and only then batch.

use colo_common::kernel::sched_ext::{SCX_DSQ_LOCAL, is_before, siblings};

use crate::{
    account,
    claim::{cpu_at, kick, publish},
    floor,
    kernel::{self, Dsq, Task, repeat},
    load,
    maps::{self, Place, Queue, TaskState, task_state},
    throttle,
};

/// How far a task's virtual time may be behind its CPU's and ahead of it, in its own nanoseconds.
/// The first is what a sleeper saves up. The second covers a slice that ends at a slow tick.
pub const LAG_NS: [u64; 2] = [4_000_000, 30_000_000];
const BALANCE_NS: u64 = 16_000_000;
/// The kernel unloads a scheduler that leaves a task runnable for 30 seconds.
const STALL_NS: u64 = 10_000_000_000;
const STALL_CHECK_NS: u64 = 250_000_000;
const MAX_STALLED: u32 = 64;
/// A task with this slice is run only to show the kernel's watchdog that it is not forgotten.
pub const TOKEN_SLICE: u64 = 1;

/// `previous` may be null.
#[inline(always)]
pub fn dispatch(cpu: u32, previous: Task) -> Option<()> {
    let (mut place, now) = (Place::of(cpu)?, kernel::now());
    floor::settle(&mut place, now);
    if now >= load!(place.domain.release_at) {
        throttle::release(cpu, now);
    }
    if now >= place.cpu.next_stall_check {
        place.cpu.next_stall_check = now + STALL_CHECK_NS;
        if run_stalled(cpu, now) {
            return None;
        }
    }
    let is_reserved = siblings(load!(place.domain.whole)) & place.bit() != 0;
    if floor::may_be_owed(&place, is_reserved, now) && floor::grant(cpu, is_reserved, now) {
        return None;
    }
    let mut running = None;
    if !previous.0.is_null() && previous.is_runnable() {
        let state = account::classified(previous, now)?;
        account::charge(previous, state, now);
        running = (account::throttled_until(previous, state, now) == 0).then_some(state);
    }
    for class in [Queue::Online, Queue::Batch] {
        if class == Queue::Batch && is_reserved {
            place.cpu.passed_over[1] = u32::MAX;
            break;
        }
        if let Some(state) = running.as_mut().filter(|state| Queue::for_task(state) == class) {
            if !replace(cpu, class, state, now) {
                previous.set_slice(class.slice());
                begin(&mut place, cpu, state, now);
            }
            return None;
        }
        if pull(cpu, class, now) {
            return None;
        }
    }
    // A CPU that was claimed, and stays idle after all, is not announced again by the kernel.
    go_idle(&mut place, cpu);
    None
}

/// Takes a queued task of this class from the nearest domain that has one.
#[inline(never)]
fn pull(cpu: u32, class: Queue, now: u64) -> bool {
    let Some(place) = Place::of(cpu) else { return false };
    let queued = place.queue(class).len();
    let mut found = queued > 0 && (balance(cpu, class, now) || place.queue(class).move_to_local());
    if !found {
        *class.pick(&mut place.cpu.passed_over) = queued;
        repeat(kernel::domains() - 1, |rank| {
            found = class.of(place.nearest(rank + 1)).move_to_local();
            !found
        });
    }
    found
}

/// Takes a queued task in place of the running one, if that has had its share.
#[inline(never)]
fn replace(cpu: u32, class: Queue, running: &mut TaskState, now: u64) -> bool {
    let Some(place) = Place::of(cpu) else { return false };
    if balance(cpu, class, now) {
        return true;
    }
    let (queue, mut rival) = (place.queue(class), None);
    let queued = queue.len();
    if queued > 0 {
        queue.each(|queued| {
            if queued.task.may_use(cpu) {
                rival = task_state(queued.task, 0).map(|state| (state.vtime, state.scale));
            }
            rival.is_none()
        });
    }
    *class.pick(&mut place.cpu.passed_over) = queued;
    // It saves up nothing for the time in which nobody waits, or in which it can use no more.
    let least = match rival {
        Some((vtime, _)) if !is_before(running.vtime, vtime) => return queue.move_to_local(),
        Some((vtime, scale)) => {
            vtime.wrapping_sub(scale.vtime(LAG_NS[1]) + running.scale.vtime(LAG_NS[1]))
        }
        None => load!(*class.pick(&mut place.domain.vtime)),
    };
    if is_before(running.vtime, least) {
        running.vtime = least;
    }
    false
}

/// Now and then, takes a task from another domain whose queue is the longer for each of its CPUs.
#[inline(never)]
fn balance(cpu: u32, class: Queue, now: u64) -> bool {
    let others = kernel::domains() - 1;
    let Some(place) = Place::of(cpu).filter(|place| others > 0 && now >= place.cpu.next_balance)
    else {
        return false;
    };
    place.cpu.next_balance = now + BALANCE_NS;
    #[expect(clippy::cast_possible_truncation, reason = "it only picks a domain")]
    let index = place.nearest(1 + ((now / BALANCE_NS) as u32).wrapping_add(cpu) % others);
    let Some(other) = maps::domain(index) else { return false };
    let (cpus, other_cpus) =
        (load!(place.domain.online).count_ones(), load!(other.online).count_ones());
    let (own, theirs) = (place.queue(class).len(), class.of(index).len());
    theirs > 0 && (theirs - 1) * cpus >= (own + 1) * other_cpus && class.of(index).move_to_local()
}

/// Runs, for no time at all, the tasks whose tiny weight has kept them waiting for very long.
#[inline(never)]
fn run_stalled(cpu: u32, now: u64) -> bool {
    let Some(place) = Place::of(cpu) else { return false };
    let local = Dsq(SCX_DSQ_LOCAL);
    for class in [Queue::Online, Queue::Batch] {
        place.queue(class).each(|queued| {
            let is_stalled =
                task_state(queued.task, 0).is_some_and(|state| state.since + STALL_NS < now);
            !(is_stalled
                && queued.task.may_use(cpu)
                && queued.move_to(local, TOKEN_SLICE)
                && local.len() >= MAX_STALLED)
        });
    }
    local.len() > 0
}

/// Notes that the CPU starts a slice of this task.
#[inline(always)]
pub fn begin(place: &mut Place, cpu: u32, state: &mut TaskState, now: u64) {
    let (class, bit) = (Queue::for_task(state), place.bit());
    state.is_refused = 0;
    let (own, latest) = (class.pick(&mut place.cpu.vtime), class.pick(&mut place.domain.vtime));
    // No online task has been waiting for this CPU, so its time catches up with the others'.
    if class == Queue::Online && place.cpu.online_since == 0 && is_before(*own, *latest) {
        *own = *latest;
    }
    if is_before(state.vtime, *own) {
        state.vtime = state.scale.bound(state.vtime, *own, LAG_NS);
    } else {
        *own = state.vtime;
    }
    if is_before(*latest, *own) {
        *latest = *own;
    }

    let is_preemptible = class == Queue::Batch && place.cpu.floor_since == 0;
    publish(&mut place.domain.idle, bit, false);
    publish(&mut place.domain.batch, bit, is_preemptible);
    if class == Queue::Batch {
        place.cpu.online_since = 0;
        // Online work may have been queued between this CPU's look and now.
        if is_preemptible && place.queue(Queue::Online).len() > place.cpu.passed_over[0] {
            kick(cpu);
        }
        return;
    }
    if place.cpu.online_since == 0 {
        place.cpu.online_since = now;
    }
    place.cpu.preemptible_at = now + (2 * class.slice()).saturating_sub(state.burst);
    if state.class.wants_whole_cores != 0 {
        publish(&mut place.domain.whole, bit, true);
        if load!(place.domain.batch) & siblings(bit) != 0 {
            kick(cpu_at(&place.domain.cpus, siblings(bit)));
        }
    }
}

#[inline(always)]
pub fn go_idle(place: &mut Place, cpu: u32) {
    let bit = place.bit();
    place.cpu.online_since = 0;
    publish(&mut place.domain.batch, bit, false);
    publish(&mut place.domain.idle, bit, true);
    let [online, batch] = place.cpu.passed_over;
    if Dsq(SCX_DSQ_LOCAL).len() > 0
        || place.queue(Queue::Online).len() > online
        || place.queue(Queue::Batch).len() > batch
    {
        kick(cpu);
    }
}
