//! The values of the BPF maps. Each is `repr(C)`, of integers only, with no implicit padding.

use super::{Bucket, Clock, Pacing};

/// How many devices can be paced at once.
pub const MAX_LINKS: u32 = 32;
/// How many workloads the packet path can tell apart. Slot 0 stands for "none".
pub const MAX_WORKLOADS: u32 = 4096;
/// How far below the root a workload's own cgroup may be. Its descendants may be at any depth.
pub const MAX_DEPTH: u32 = 32;

/// The id of the root cgroup, which holds the kernel's own threads and sockets.
pub const ROOT_CGROUP: u64 = 1;

/// The way that a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Egress = 0,
    Ingress = 1,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];

    /// The key of a device's [`LinkConfig`]. An interface index has 31 bits.
    #[inline(always)]
    pub const fn link_key(self, ifindex: u32) -> u32 {
        ifindex | (self as u32) << 31
    }

    /// Where a workload's slot is, in an array for both directions.
    #[inline(always)]
    pub const fn workload_index(self, slot: u32) -> u32 {
        2 * slot + self as u32
    }
}

/// How many workloads' slots have traffic counters for each CPU, which is all up to 4 CPUs. The
/// rest share one set, so that the counters take 1 MiB on a machine of any size.
pub fn per_cpu_slots(cpus: u32) -> u32 {
    (4 * MAX_WORKLOADS / cpus.max(1)).clamp(1, MAX_WORKLOADS)
}

/// An id's place in a table of `entries`, a power of two. Ids come in steps, so they are mixed.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "only the top bits are left")]
pub const fn spread(id: u64, entries: u32) -> u32 {
    (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - entries.ilog2())) as u32
}

/// How one direction of a device is paced. The packet path only reads it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkConfig {
    /// The device's place in the per-link arrays.
    pub slot: u32,
    /// Non-zero if fq holds packets until their stamp. Otherwise the clock only polices.
    pub stamps: u32,
    pub pacing: Pacing,
}

/// The kernel finds the lock in a map value by this type name, in the object's BTF.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct bpf_spin_lock {
    val: u32,
}

/// What the CPUs share about one device.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct LinkState {
    /// Guards `clock` and the workloads' service on this link. Only batch packets take it.
    pub lock: bpf_spin_lock,
    /// When a diagnostic was last logged, in units of 2^36 ns, plus one.
    pub logged: u32,
    pub clock: Clock,
    // Array values are only 8-byte aligned, so a full cache line goes on each side.
    _before: [u64; 8],
    /// The wire time of all online traffic so far, in nanoseconds.
    pub online_ns: u64,
    _after: [u64; 8],
}

/// What the CPUs share about one [`Limit`](super::Limit).
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct LimitState {
    pub lock: bpf_spin_lock,
    _padding: u32,
    pub bucket: Bucket,
}

/// Traffic as one CPU saw it. Dropped packets count in `drops` alone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub bytes: u64,
    pub packets: u64,
    pub marks: u64,
    pub drops: u64,
}

/// One CPU's own record of one device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkLocal {
    /// Online wire time not yet added to [`LinkState::online_ns`].
    pub unfolded_ns: u64,
    pub online: Counters,
    pub batch: Counters,
    pub lease: super::Lease,
}

/// What a sample of batch's TCP packets on one CPU showed of their connections.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Congestion {
    /// All batch packets, of which some are sampled.
    pub packets: u64,
    pub sampled: u64,
    /// Those whose connection was repairing a loss, or whose round trip had grown.
    pub congested: u64,
    /// The second kind alone.
    pub queued: u64,
    /// The sum of their connections' shares of segments sent again, each in parts of 1,024.
    pub retransmitted: u64,
}

#[cfg(feature = "aya")]
mod pod {
    use crate::kernel::delay;

    macro_rules! pod {
        ($($layout:ty),*) => {$(
            // SAFETY: the type is `repr(C)` and made of integers, so any bytes are a valid value.
            unsafe impl aya::Pod for $layout {}
        )*};
    }
    pod!(super::LinkConfig, super::LinkState, super::LinkLocal, super::Counters, super::super::Tag);
    pod!(super::super::Limit, super::Congestion, super::super::latency::Counts);
    pod!(
        super::super::sched_ext::Constants,
        super::super::sched_ext::Domain,
        super::super::sched_ext::Cpu,
        super::super::sched_ext::Global
    );
    pod!(
        super::super::sched_ext::Exit,
        super::super::sched_ext::Group,
        super::super::sched_ext::Class
    );
    pod!(
        delay::Offsets,
        delay::WorkloadId,
        delay::Delay,
        delay::Blame,
        delay::CpuTime,
        delay::LockWait
    );
}
