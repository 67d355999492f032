//! Batch's floor: one total for the machine, taken from online work only where batch starves.

use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd};

use colo_common::kernel::sched_ext::SCX_DSQ_LOCAL;

use crate::{
    kernel::Dsq,
    load,
    maps::{FLOOR_DUE, GLOBAL, Place, Queue, task_state},
};

/// For this long a CPU must have run only online work, and a batch task must have waited.
const STARVED_NS: u64 = 30_000_000;
/// The same wait, for the other thread of a core that a service wants whole.
const STARVED_ON_RESERVED_NS: u64 = 500_000_000;
/// About how often batch is given a turn, and the most that unused turns are saved up for.
pub const PERIOD_NS: u64 = 50_000_000;

/// A turn's length, and how many nanoseconds of waiting pay for each of its microseconds.
#[inline(always)]
fn terms() -> Option<(u64, u64)> {
    let millicores = GLOBAL.get(0)?.floor_millicores.max(1);
    Some(((PERIOD_NS * millicores / 1000).clamp(1_000_000, 10_000_000), 1_000_000 / millicores))
}

/// Gives this CPU to a starved batch task, if one is owed it.
#[inline(never)]
pub fn grant(cpu: u32, is_reserved: bool, now: u64) -> bool {
    let (Some(place), Some(due), Some((turn, price))) =
        (Place::of(cpu), FLOOR_DUE.get_ptr_mut(0), terms())
    else {
        return false;
    };
    let wait = if is_reserved { STARVED_ON_RESERVED_NS } else { STARVED_NS };
    let owed_at = load!(*due);
    if now < owed_at {
        return false;
    }
    place.queue(Queue::Batch).each(|queued| {
        let is_starved = queued.task.may_use(cpu)
            && task_state(queued.task, 0).is_some_and(|state| state.since + wait < now);
        let next = owed_at.max(now.saturating_sub(PERIOD_NS)) + turn / 1000 * price;
        if is_starved
            // SAFETY: it is in a map.
            && unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(due, owed_at, next) }.1
            && queued.move_to(Dsq(SCX_DSQ_LOCAL), turn)
        {
            place.cpu.floor_since = now;
        }
        !is_starved
    });
    place.cpu.floor_since != 0
}

#[inline(always)]
pub fn may_be_owed(place: &Place, is_reserved: bool, now: u64) -> bool {
    (is_reserved || place.cpu.online_since != 0 && place.cpu.online_since + STARVED_NS < now)
        && place.queue(Queue::Batch).len() > 0
}

/// Ends this CPU's turn, if it has one, and corrects the account by how long that really took.
#[inline(always)]
pub fn settle(place: &mut Place, now: u64) {
    if place.cpu.floor_since != 0
        && let (Some(due), Some((turn, price))) = (FLOOR_DUE.get_ptr_mut(0), terms())
    {
        let took = now.saturating_sub(core::mem::take(&mut place.cpu.floor_since));
        let correction = (took / 1000).wrapping_sub(turn / 1000).wrapping_mul(price);
        // SAFETY: it is in a map.
        unsafe { atomic_xadd::<_, u64, { SeqCst }>(due, correction) };
    }
}
