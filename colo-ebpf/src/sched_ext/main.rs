//! Colo's sched_ext scheduler: online work has strict priority, and batch runs in what is left.
//!
//! Each program here is the callback of `sched_ext_ops` that it is named after. aya's parser knows
//! no section for those, so they lie in a tracepoint's, and the agent's loader gives them their type.

#![no_std]
#![no_main]
// The BPF target has no stable atomic read-modify-write.
#![feature(core_intrinsics)]
#![expect(internal_features)]

mod account;
mod claim;
mod dispatch;
mod floor;
mod kernel;
mod maps;
#[path = "../object.rs"]
mod object;
mod throttle;

use aya_ebpf::{
    bindings::BPF_LOCAL_STORAGE_GET_F_CREATE, helpers::generated::bpf_probe_read_kernel_str,
    programs::BtfTracePointContext as Context,
};
use colo_common::kernel::sched_ext::{
    BATCH_GROUP, SCX_DSQ_GLOBAL, SCX_DSQ_LOCAL, SCX_DSQ_LOCAL_ON, SCX_ENQ_PREEMPT, SCX_ENQ_WAKEUP,
    SCX_SLICE_DFL, is_before, siblings,
};

use crate::{
    claim::{NONE, can_kick, claim, cpu_at, kick, publish},
    dispatch::{LAG_NS, TOKEN_SLICE},
    kernel::{Cgroup, Dsq, Task, repeat},
    maps::{EXIT, GROUPS, Place, Queue, TaskState, task_state},
};

const ENOMEM: i32 = 12;

/// aya's own macro would drop what a callback returns.
macro_rules! callbacks {
    ($($name:ident),*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("colo_", stringify!($name)))]
            #[unsafe(link_section = "tp_btf")]
            fn $name(ctx: *mut core::ffi::c_void) -> i64 {
                crate::$name(Context::new(ctx)).into()
            }
        };
    )*};
}
callbacks!(
    select_cpu,
    enqueue,
    dispatch,
    running,
    stopping,
    tick,
    update_idle,
    cpu_release,
    cpu_online,
    cpu_offline,
    init_task,
    cgroup_exit,
    init,
    exit
);

/// A waking task goes straight to a CPU that it can claim.
#[inline(always)]
fn select_cpu(ctx: Context) -> u32 {
    let (task, last_cpu, now) = (Task(ctx.arg(0)), ctx.arg(1), kernel::now());
    let Some(state) = account::weighed(task, now) else { return last_cpu };
    (state.since, state.burst) = (now, 0);
    if account::throttled_until(task, state, now) != 0 {
        return last_cpu;
    }
    let cpu = claim(task, state, last_cpu);
    let Some(mut place) = Place::of(cpu) else { return last_cpu };
    bound(state, &mut place);
    run_here(task, state, !state.is_batch());
    cpu
}

#[inline(always)]
fn bound(state: &mut TaskState, place: &mut Place) {
    let now = load!(*Queue::for_task(state).pick(&mut place.cpu.vtime));
    // A new task has slept for none of its life, and so has saved nothing up.
    state.vtime = if state.vtime == 0 { now } else { state.scale.bound(state.vtime, now, LAG_NS) };
}

#[inline(always)]
fn run_here(task: Task, state: &TaskState, preempts: bool) {
    Dsq(SCX_DSQ_LOCAL).insert(
        task,
        Queue::for_task(state).slice(),
        if preempts { SCX_ENQ_PREEMPT } else { 0 },
    );
}

#[inline(always)]
fn enqueue(ctx: Context) -> i32 {
    let (task, flags, now): (_, u64, _) = (Task(ctx.arg(0)), ctx.arg(1), kernel::now());
    let (cpu, is_waking) = (task.cpu(), flags & SCX_ENQ_WAKEUP != 0);
    let (Some(state), Some(mut place)) = (account::weighed(task, now), Place::of(cpu)) else {
        Dsq(SCX_DSQ_GLOBAL).insert(task, Queue::Online.slice(), 0);
        return 0;
    };
    if is_waking {
        (state.since, state.burst) = (now, 0);
    }
    bound(state, &mut place);
    let (class, until) = (Queue::for_task(state), account::throttled_until(task, state, now));
    if until != 0 {
        throttle::hold(task, &mut place, class, until, now);
        return 0;
    }
    let claimed = if can_kick() { claim(task, state, cpu) } else { NONE };
    if is_waking && claimed == cpu {
        run_here(task, state, !state.is_batch());
        return 0;
    }
    if is_waking && claimed == NONE && class == Queue::Online {
        // As under the stock scheduler, a task that seldom runs does not wait for one that always does.
        let preempts = place.cpu.online_since != 0
            && now >= place.cpu.preemptible_at
            && !is_before(place.cpu.vtime[0], state.vtime);
        // A CPU's own kernel threads do its deferred interrupts and work, and go next.
        if preempts || (task.is_pinned() && task.is_kernel_thread()) {
            run_here(task, state, preempts);
            return 0;
        }
    }
    place.queue(class).insert_by(task, class.slice(), state.vtime, 0);
    if claimed != NONE {
        kick(claimed);
    }
    0
}

#[inline(always)]
fn dispatch(ctx: Context) -> i32 {
    dispatch::dispatch(ctx.arg(0), Task(ctx.arg(1)));
    0
}

#[inline(always)]
fn running(ctx: Context) -> i32 {
    let (task, now) = (Task(ctx.arg(0)), kernel::now());
    let cpu = task.cpu();
    let (Some(state), Some(mut place)) = (account::classified(task, now), Place::of(cpu)) else {
        return 0;
    };
    // What it has run under a real-time policy is no quota's.
    state.runtime = task.runtime();
    // The kernel queues a task that cannot migrate by itself, with its default slice, and would do
    // so again at once. The tick stops that one.
    let is_throttled =
        task.slice() != SCX_SLICE_DFL && account::throttled_until(task, state, now) != 0;
    state.is_refused = (is_throttled || task.slice() == TOKEN_SLICE).into();
    if state.is_refused != 0 {
        // The kick has the CPU choose again, so it need not be announced.
        publish(&mut place.domain.idle, 1 << (place.cpu.slot % 64), false);
        kick(cpu);
    } else {
        dispatch::begin(&mut place, cpu, state, now);
    }
    0
}

#[inline(always)]
fn stopping(ctx: Context) -> i32 {
    let (task, now) = (Task(ctx.arg(0)), kernel::now());
    let (Some(state), Some(mut place)) = (task_state(task, 0), Place::of(task.cpu())) else {
        return 0;
    };
    account::charge(task, state, now);
    let bit = place.bit();
    if state.is_batch() {
        floor::settle(&mut place, now);
    }
    publish(&mut place.domain.batch, bit, false);
    if load!(place.domain.whole) & bit != 0 {
        publish(&mut place.domain.whole, bit, false);
        if load!(place.domain.idle) & siblings(bit) != 0 && place.queue(Queue::Batch).len() > 0 {
            kick(cpu_at(&place.domain.cpus, siblings(bit)));
        }
    }
    0
}

/// Ends a slice early where a quota has run out, or where a kick was lost in a race.
#[inline(always)]
fn tick(ctx: Context) -> i32 {
    let (task, now) = (Task(ctx.arg(0)), kernel::now());
    let (Some(state), Some(place)) = (account::classified(task, now), Place::of(task.cpu())) else {
        return 0;
    };
    state.is_refused = 0;
    account::charge(task, state, now);
    let (bit, idle) = (place.bit(), load!(place.domain.idle) & load!(place.domain.online));
    if idle != 0 && place.queue(Queue::Online).len() > place.cpu.passed_over[0] {
        kick(cpu_at(&place.domain.cpus, idle & idle.wrapping_neg()));
    }
    // Batch that may run only beside this task still needs its floor, and that CPU has no tick.
    if load!(place.domain.whole) & bit != 0
        && idle & siblings(bit) != 0
        && now >= place.cpu.next_sibling_kick
    {
        place.cpu.next_sibling_kick = now + floor::PERIOD_NS;
        kick(cpu_at(&place.domain.cpus, siblings(bit)));
    }
    let must_yield = state.is_batch()
        && place.cpu.floor_since == 0
        && (place.queue(Queue::Online).len() > 0
            || Dsq(SCX_DSQ_LOCAL).len() > 0
            || siblings(load!(place.domain.whole)) & place.bit() != 0);
    if must_yield
        || now >= load!(place.domain.release_at)
        || account::throttled_until(task, state, now) != 0
    {
        task.set_slice(0);
    }
    0
}

#[inline(always)]
fn update_idle(ctx: Context) -> i32 {
    let (cpu, is_idle): (_, u64) = (ctx.arg(0), ctx.arg(1));
    let Some(mut place) = Place::of(cpu) else { return 0 };
    if is_idle & 0xff != 0 {
        dispatch::go_idle(&mut place, cpu);
    } else {
        let bit = place.bit();
        publish(&mut place.domain.idle, bit, false);
    }
    0
}

/// A real-time task has taken the CPU, so what waits for it looks for another.
#[inline(always)]
fn cpu_release(ctx: Context) -> i32 {
    if let Some(place) = Place::of(ctx.arg(0)) {
        place.cpu.online_since = 0;
    }
    kernel::reenqueue_local();
    0
}

#[inline(always)]
fn cpu_online(ctx: Context) -> i32 {
    if let Some(place) = Place::of(ctx.arg(0)) {
        let bit = place.bit();
        publish(&mut place.domain.online, bit, true);
    }
    0
}

/// The CPU takes nothing more from the queues, and cannot go while it has tasks. So they are handed
/// to it, and the kernel moves them on.
#[inline(always)]
fn cpu_offline(ctx: Context) -> i32 {
    let cpu = ctx.arg(0);
    let Some(place) = Place::of(cpu) else { return 0 };
    let bit = place.bit();
    publish(&mut place.domain.online, bit, false);
    repeat(Queue::COUNT, |queue| {
        Dsq(place.queue(Queue::Online).0 + u64::from(queue)).each(|queued| {
            if queued.task.cpu() == cpu {
                queued.move_to(Dsq(SCX_DSQ_LOCAL_ON | u64::from(cpu)), Queue::Online.slice());
            }
            true
        });
        true
    });
    0
}

#[inline(always)]
fn init_task(ctx: Context) -> i32 {
    if task_state(Task(ctx.arg(0)), BPF_LOCAL_STORAGE_GET_F_CREATE.into()).is_some() {
        0
    } else {
        -ENOMEM
    }
}

#[inline(always)]
fn cgroup_exit(ctx: Context) -> i32 {
    let id = Cgroup(ctx.arg(0)).id();
    let _ = (GROUPS.remove(id), GROUPS.remove(id | BATCH_GROUP));
    0
}

#[inline(always)]
fn init(_: Context) -> i32 {
    let mut has_failed = false;
    repeat(kernel::domains(), |domain| {
        has_failed = throttle::set_up(domain) != 0
            || [Queue::Online, Queue::Batch, Queue::Throttled]
                .iter()
                .any(|queue| queue.of(domain).create() != 0);
        !has_failed
    });
    if has_failed { -ENOMEM } else { 0 }
}

#[inline(always)]
fn exit(ctx: Context) -> i32 {
    let (kind, reason, message) = kernel::exit_info(ctx.arg(0));
    let Some(exit) = EXIT.get_ptr_mut(0) else { return 0 };
    // SAFETY: it is in a map, and the helper is told the size of each text.
    unsafe {
        bpf_probe_read_kernel_str((&raw mut (*exit).reason).cast(), 128, reason.cast());
        bpf_probe_read_kernel_str((&raw mut (*exit).message).cast(), 256, message.cast());
        (&raw mut (*exit).kind).write_volatile(kind.into());
    }
    0
}
