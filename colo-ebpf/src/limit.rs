//! Applies a workload's own limit.

use aya_ebpf::{
    btf_maps::Array,
    helpers::generated::{bpf_spin_lock, bpf_spin_unlock},
    macros::btf_map,
};
use colo_common::kernel::{Direction, Limit, LimitState, MAX_WORKLOADS, Packet, Tag, Verdict};

#[btf_map]
static LIMITS: Array<Limit, { 2 * MAX_WORKLOADS as usize }> = Array::new();

#[btf_map]
static LIMIT_STATE: Array<LimitState, { 2 * MAX_WORKLOADS as usize }> = Array::new();

pub struct Limiter {
    limit: Limit,
    state: *mut LimitState,
}

impl Limiter {
    #[inline(always)]
    pub fn of(tag: Tag, direction: Direction) -> Option<Self> {
        if !tag.is_limited(direction) {
            return None;
        }
        let limit = LIMITS.get_ptr(direction.workload_index(tag.slot()))?;
        // SAFETY: it is one aligned word of a map.
        let limit = unsafe { limit.read_volatile() };
        let state = LIMIT_STATE.get_ptr_mut(direction.workload_index(limit.owner()))?;
        Some(Self { limit, state })
    }

    #[inline(always)]
    pub fn admit(&self, now: u64, packet: Packet) -> Verdict {
        // SAFETY: `state` points into a map, and the lock makes the reference exclusive.
        unsafe {
            let lock = (&raw mut (*self.state).lock).cast();
            bpf_spin_lock(lock);
            let verdict = (*self.state).bucket.admit(self.limit, now, packet);
            bpf_spin_unlock(lock);
            verdict
        }
    }

    #[inline(always)]
    pub fn refund(&self, packet: Packet) {
        // SAFETY: as in `admit`.
        unsafe {
            let lock = (&raw mut (*self.state).lock).cast();
            bpf_spin_lock(lock);
            (*self.state).bucket.refund(packet);
            bpf_spin_unlock(lock);
        }
    }
}
