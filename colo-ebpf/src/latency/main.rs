//! Times the requests on accepted TCP connections. It reads only headers, and lets every packet by.
//!
//! Both programs are attached to the root cgroup, and so see each packet at its socket, in any
//! network namespace.

#![no_std]
#![no_main]
// The BPF target has no stable atomic read-modify-write.
#![feature(core_intrinsics)]
#![expect(internal_features)]

#[path = "../object.rs"]
mod object;
mod socket;

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{Array, HashMap},
    helpers::generated::{bpf_get_smp_processor_id, bpf_ktime_get_ns},
    macros::{btf_map, cgroup_skb},
    programs::SkBuffContext,
};
use colo_common::kernel::latency::{Counts, MAX_SERVICES, Move, SHARDS};

const DELIVER: i32 = 1;

/// By [`Counts::key`]. An entry is made at its first request, so most workloads cost no memory.
#[btf_map]
static REQUESTS: HashMap<
    u64,
    Counts,
    { (MAX_SERVICES * SHARDS) as usize },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();

/// What a new entry is copied from, since it would not fit on the stack.
#[btf_map]
static NO_REQUESTS: Array<Counts, 1> = Array::new();

#[cgroup_skb(ingress)]
fn colo_request(ctx: SkBuffContext) -> i32 {
    if let Some((connection, segment)) = socket::measured(ctx.skb.skb) {
        // SAFETY: the helper takes no argument.
        connection.receive(unsafe { bpf_ktime_get_ns() }, segment);
    }
    DELIVER
}

#[cgroup_skb(egress)]
fn colo_reply(ctx: SkBuffContext) -> i32 {
    let _ = reply(ctx.skb.skb);
    DELIVER
}

#[inline(always)]
fn reply(skb: *mut __sk_buff) -> Option<()> {
    let (connection, segment) = socket::measured(skb)?;
    // SAFETY: the helpers take no argument.
    let (now, cpu) = unsafe { (bpf_ktime_get_ns(), bpf_get_smp_processor_id()) };
    let Move { from, to } = connection.send(now, segment)?;
    let key = Counts::key(connection.workload, cpu);
    let counts = REQUESTS.get_ptr_mut(key).or_else(|| {
        // It fails if another CPU was first, or if the map is full.
        let _ = REQUESTS.insert(key, NO_REQUESTS.get(0)?, BPF_NOEXIST.into());
        REQUESTS.get_ptr_mut(key)
    })?;
    add(counts, to, 1);
    add(counts, from, u32::MAX);
    Some(())
}

#[inline(always)]
fn add(counts: *mut Counts, counter: u16, wrapping: u32) {
    // SAFETY: it is in a map, and aligned. Volatile, or the compiler would drop the bound that the
    // verifier needs.
    unsafe {
        let index = usize::from(counter);
        if let Some(count) = (*counts).0.get_mut((&raw const index).read_volatile()) {
            atomic_xadd::<u32, u32, { AtomicOrdering::Relaxed }>(count, wrapping);
        }
    }
}
