//! Paces what arrives. A packet that is admitted goes on at once, since it has used the link
//! already. Its acknowledgement waits in its place, so the sender sees the delay of a queue.

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_SHOT},
    btf_maps::Array,
    helpers::generated::{bpf_get_hash_recalc, bpf_jiffies64, bpf_skb_cgroup_id},
    macros::{btf_map, cgroup_skb, classifier},
    programs::{SkBuffContext, TcContext},
};
use colo_common::kernel::{
    ARRIVAL_SETS, ArrivalSet, Direction, MAX_WORKLOADS, Packet, ROOT_CGROUP, Tag,
};

use crate::{
    NEXT,
    classify::{self, GENERATION},
    headers::Headers,
    pace::{self, Fate},
};

const DELIVER: i32 = 1;
const LOOPBACK: u32 = 1;
const ETHERNET_HEADER: u32 = 14;
/// The longest acknowledgement: one with SACK blocks, over IPv6, in a tunnel.
const LONGEST_ACK: u64 = 192;

#[btf_map]
static ARRIVALS: Array<ArrivalSet, { ARRIVAL_SETS as usize }> = Array::new();

/// When each workload would have had its latest packet, had that waited in a queue.
#[btf_map]
static DUE: Array<u64, { MAX_WORKLOADS as usize }> = Array::new();

/// Runs as a packet reaches its socket, in any network namespace.
#[cgroup_skb(ingress)]
fn colo_receive(ctx: SkBuffContext) -> i32 {
    let _ = note(ctx.skb.skb);
    DELIVER
}

#[inline(always)]
fn note(skb: *mut __sk_buff) -> Option<()> {
    // SAFETY: `skb` is this program's context.
    let (hash, device) = unsafe { ((*skb).hash, (*skb).ingress_ifindex) };
    if hash == 0 || device == LOOPBACK {
        return None;
    }
    // The generation first: a new tag under an old name is harmless, and the reverse is not.
    let (flow, set) = locate(hash)?;
    // SAFETY: as above.
    let (cgroup, now) = unsafe { (bpf_skb_cgroup_id(skb), bpf_jiffies64()) };
    let tag = if cgroup > ROOT_CGROUP { classify::of_cgroup(skb, cgroup) } else { Tag::NONE };
    // SAFETY: `set` points into a map, and each of its entries is one aligned word.
    unsafe {
        let (way, entry) = set.read_volatile().note(flow, now, tag)?;
        // Volatile, or the compiler would drop the bound that the verifier needs.
        let way = (&raw const way).read_volatile() % (*set).0.len();
        (&raw mut (*set).0[way]).write_volatile(entry);
    }
    Some(())
}

#[inline(always)]
fn locate(hash: u32) -> Option<(u32, *mut ArrivalSet)> {
    // SAFETY: it is one aligned word of a map.
    let generation = unsafe { GENERATION.get_ptr(0)?.read_volatile() };
    let (flow, index) = ArrivalSet::locate(hash, generation);
    Some((flow, ARRIVALS.get_ptr_mut(index)?))
}

#[classifier]
fn colo_ingress(ctx: TcContext) -> i32 {
    ingress(ctx.skb.skb).unwrap_or(NEXT)
}

#[inline(always)]
fn ingress(skb: *mut __sk_buff) -> Option<i32> {
    // SAFETY: `skb` is this program's context.
    let (ifindex, length, segment) = unsafe { ((*skb).ifindex, (*skb).len, (*skb).gso_size) };
    let link = pace::config_of(ifindex, Direction::Ingress)?;
    let mut packet = Packet { bytes: length.into(), frames: 1 };
    if segment != 0 {
        let headers = ETHERNET_HEADER + Headers::of(skb).map_or(0, |headers| headers.length);
        packet = Packet::merged(length.into(), headers.into(), segment.into());
    }
    // SAFETY: as above. The helper keeps the NIC's hash if that covers the ports.
    let (flow, set) = locate(unsafe { bpf_get_hash_recalc(skb) })?;
    // SAFETY: `set` points into a map, and each of its entries is one aligned word.
    let tag = unsafe { set.read_volatile().tag_of(flow, bpf_jiffies64()) };
    match pace::decide(skb, link, Direction::Ingress, packet, tag)? {
        Fate::Go => {}
        // SAFETY: it is one aligned word of a map.
        Fate::Wait(due) => unsafe { DUE.get_ptr_mut(tag.slot())?.write_volatile(due) },
        Fate::Drop => return Some(TC_ACT_SHOT),
    }
    Some(NEXT)
}

/// The time before which a packet must not leave, if it may be an acknowledgement. Else zero.
/// TCP's data is never held, as that would reorder it.
#[inline(always)]
pub fn ack_due(skb: *mut __sk_buff, packet: Packet, tag: Tag) -> u64 {
    if !tag.is_held(Direction::Ingress)
        || packet.bytes > LONGEST_ACK
        || Headers::of(skb).is_none_or(|headers| headers.has_tcp_data)
    {
        return 0;
    }
    // SAFETY: it is one aligned word of a map.
    DUE.get_ptr(tag.slot()).map_or(0, |due| unsafe { due.read_volatile() })
}
