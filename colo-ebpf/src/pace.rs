//! Applies the link clock to each packet that leaves by a paced device.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, TC_ACT_SHOT},
    btf_maps::{Array, HashMap, PerCpuArray},
    helpers::generated::{
        bpf_ktime_get_ns, bpf_skb_ecn_set_ce, bpf_skb_set_tstamp, bpf_spin_lock, bpf_spin_unlock,
    },
    macros::{btf_map, classifier},
    programs::TcContext,
};
use aya_log_ebpf::warn;
use colo_common::kernel::{
    Counters, LinkConfig, LinkLocal, LinkState, MAX_LINKS, MAX_WORKLOADS, Packet, Tag, Verdict,
};

use crate::{
    NEXT,
    classify::{self, GENERATION},
};

/// A CPU adds its online wire time to the shared total once it has this much. However fast the
/// link and however many CPUs, that is at most one write to a shared line in each such span.
const QUANTUM_NS: u64 = 16_000;
/// `BPF_SKB_TSTAMP_DELIVERY_MONO`, which newer kernels call `BPF_SKB_CLOCK_MONOTONIC`.
const MONOTONIC: u8 = 1;
const LINK_CACHE_ENTRIES: u32 = 64;

#[btf_map]
static LINKS: HashMap<u32, LinkConfig, { MAX_LINKS as usize }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// Each CPU's own copies of `LINKS`. Unlike a hash, an array is looked up without a call, and
/// unlike a shared array's, these values cannot be read while the agent has half written them.
#[btf_map]
static LINK_CACHE: PerCpuArray<CachedLink, { LINK_CACHE_ENTRIES as usize }> = PerCpuArray::new();

#[btf_map]
static LINK_STATE: Array<LinkState, { MAX_LINKS as usize }> = Array::new();

#[btf_map]
static LINK_LOCAL: PerCpuArray<LinkLocal, { MAX_LINKS as usize }> = PerCpuArray::new();

/// Each workload's service on each link, guarded by that link's lock.
#[btf_map]
static SERVICE: Array<u64, { (MAX_LINKS * MAX_WORKLOADS) as usize }> = Array::new();

#[btf_map]
static SENT: PerCpuArray<Counters, { MAX_WORKLOADS as usize }> = PerCpuArray::new();

#[repr(C)]
struct CachedLink {
    /// No device has index 0, so an empty entry matches none.
    ifindex: u32,
    generation: u32,
    config: LinkConfig,
}

#[classifier]
fn colo_egress(ctx: TcContext) -> i32 {
    egress(&ctx).unwrap_or(NEXT)
}

/// `None` means that the device is not paced.
#[inline(always)]
fn egress(ctx: &TcContext) -> Option<i32> {
    let skb = ctx.skb.skb;
    // SAFETY: `skb` is this program's context.
    let (ifindex, bytes, frames) = unsafe { ((*skb).ifindex, (*skb).wire_len, (*skb).gso_segs) };
    let packet = Packet { bytes: bytes.into(), frames: frames.max(1).into() };
    let link = config_of(ifindex)?;
    let tag = classify::of_packet(skb);
    let state = LINK_STATE.get_ptr_mut(link.slot)?;
    // SAFETY: these are this CPU's own values, and tc programs do not interrupt each other.
    let (local, sent) =
        unsafe { (&mut *LINK_LOCAL.get_ptr_mut(link.slot)?, &mut *SENT.get_ptr_mut(tag.slot())?) };

    if !tag.is_batch() {
        local.unfolded_ns += link.pacing.wire_time(packet);
        if local.unfolded_ns >= QUANTUM_NS {
            // SAFETY: `state` points into a map, and the field is aligned.
            unsafe {
                atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(
                    &raw mut (*state).online_ns,
                    local.unfolded_ns,
                );
            }
            local.unfolded_ns = 0;
        }
        count(&mut local.online, packet, false);
        count(sent, packet, false);
        return Some(NEXT);
    }

    let (departure, marked) = match admit(link, state, packet, tag)? {
        Verdict::Send(at) => (at, false),
        // SAFETY: `skb` is this program's context. The helper leaves a packet without ECN alone.
        Verdict::Mark(at) => (at, unsafe { bpf_skb_ecn_set_ce(skb) } == 1),
        Verdict::Drop => {
            local.batch.drops += packet.frames;
            sent.drops += packet.frames;
            return Some(TC_ACT_SHOT);
        }
    };
    count(&mut local.batch, packet, marked);
    count(sent, packet, marked);
    if link.stamps != 0 {
        stamp(ctx, state, departure);
    }
    Some(NEXT)
}

#[inline(always)]
fn config_of<'program>(ifindex: u32) -> Option<&'program LinkConfig> {
    let generation = GENERATION.get_ptr(0)?;
    let cached = LINK_CACHE.get_ptr_mut(ifindex % LINK_CACHE_ENTRIES)?;
    // SAFETY: both point into maps, and tc programs do not interrupt each other on one CPU.
    let (generation, cached) = unsafe { (generation.read_volatile(), &mut *cached) };
    if cached.ifindex != ifindex || cached.generation != generation {
        // SAFETY: the agent replaces a value whole, and the old one outlives this program.
        let config = unsafe { *LINKS.get(ifindex)? };
        *cached = CachedLink { ifindex, generation, config };
    }
    Some(&cached.config)
}

#[inline(always)]
fn admit(link: &LinkConfig, state: *mut LinkState, packet: Packet, tag: Tag) -> Option<Verdict> {
    let service = SERVICE.get_ptr_mut(link.slot * MAX_WORKLOADS + tag.slot())?;
    // SAFETY: `state` and `service` point into maps, and the lock makes the references exclusive.
    unsafe {
        let now = bpf_ktime_get_ns();
        let lock = (&raw mut (*state).lock).cast();
        bpf_spin_lock(lock);
        let online_ns = (&raw const (*state).online_ns).read_volatile();
        let verdict =
            (*state).clock.admit(&link.pacing, now, online_ns, packet, tag, &mut *service);
        bpf_spin_unlock(lock);
        Some(verdict)
    }
}

#[inline(always)]
fn count(counters: &mut Counters, packet: Packet, marked: bool) {
    counters.bytes += packet.bytes;
    counters.packets += packet.frames;
    if marked {
        counters.marks += packet.frames;
    }
}

#[inline(always)]
fn stamp(ctx: &TcContext, state: *mut LinkState, departure: u64) {
    let skb = ctx.skb.skb;
    // SAFETY: `skb` is this program's context, and `state` points into a map.
    unsafe {
        // TCP stamps its own packets, and its pacing must not be hurried.
        if (*skb).tstamp_type == MONOTONIC {
            // The stamp is on the right clock already, so it takes no call to move it.
            (*skb).tstamp = (*skb).tstamp.max(departure);
            return;
        }
        let error = bpf_skb_set_tstamp(skb, departure, MONOTONIC.into());
        if error == 0 {
            return;
        }
        // The helper takes only IP packets. fq honours the bare field just as well.
        (*skb).tstamp = departure;
        let minute = (departure >> 36) as u32 + 1;
        if (*state).logged != minute {
            (*state).logged = minute;
            #[expect(clippy::cast_possible_truncation, reason = "an EtherType has 16 bits")]
            let (ifindex, protocol) = ((*skb).ifindex, u16::from_be((*skb).protocol as u16));
            warn!(
                ctx,
                "interface {}: batch sends frames that are not IP (EtherType 0x{:x}); they are \
                 paced, but cannot be marked",
                ifindex,
                protocol
            );
        }
    }
}
