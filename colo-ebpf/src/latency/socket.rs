//! Finds a packet's connection: whether it was accepted, and by which workload.

use core::ptr;

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE, BPF_TCP_LISTEN, bpf_sock,
    },
    btf_maps::{Array, HashMap, SkStorage},
    helpers::generated::{
        bpf_sk_fullsock, bpf_sk_lookup_tcp, bpf_sk_release, bpf_sk_storage_get,
        bpf_skb_ancestor_cgroup_id, bpf_tcp_sock,
    },
    macros::btf_map,
};
use colo_common::kernel::{
    MAX_DEPTH, MAX_WORKLOADS,
    latency::{Connection, Segment},
};

const IPV4: u32 = 0x0800u16.to_be() as u32;
const IPV6_HEADER: u32 = 40;
const TCP: u8 = 6;
const CURRENT_NETNS: u64 = u64::MAX;

/// By each workload's own cgroup id: whether it is measured.
#[btf_map]
static SERVICES: HashMap<u64, u8, { MAX_WORKLOADS as usize }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// The agent adds one after each change to `SERVICES`.
#[btf_map]
static GENERATION: Array<u32, 1> = Array::new();

#[btf_map]
static CONNECTIONS: SkStorage<Connection> = SkStorage::new();

/// `None` unless the packet has data, and is on a connection that a measured workload accepted.
#[inline(always)]
pub fn measured(skb: *mut __sk_buff) -> Option<(&'static mut Connection, Segment)> {
    // SAFETY: `skb` is the running program's context, and the rest are checked for null.
    let (socket, connection) = unsafe {
        let socket = bpf_sk_fullsock(ptr::NonNull::new((*skb).__bindgen_anon_2.sk)?.as_ptr());
        let socket = ptr::NonNull::new(socket)?.as_ptr();
        if (*socket).protocol != u32::from(TCP) {
            return None;
        }
        (socket, storage(socket, ptr::null_mut(), 0))
    };
    // A client's own connections leave here, before any header is read.
    if connection.as_ref().is_some_and(|connection| connection.is_accepted == 0) {
        return None;
    }
    let segment = segment(skb)?;
    let connection = connection.or_else(|| begin(skb, socket))?;
    // SAFETY: it is one aligned word of a map.
    let generation = unsafe { GENERATION.get_ptr(0)?.read_volatile() };
    if connection.generation != generation && connection.is_accepted != 0 {
        (connection.generation, connection.workload) = (generation, workload(skb));
    }
    (connection.workload != 0).then_some((connection, segment))
}

#[inline(always)]
fn storage(
    socket: *mut bpf_sock,
    first: *mut Connection,
    flags: u32,
) -> Option<&'static mut Connection> {
    let map = ptr::from_ref(&CONNECTIONS).cast_mut().cast();
    // SAFETY: `socket` is a full socket, and its storage stays readable until the program ends.
    unsafe {
        bpf_sk_storage_get(map, socket.cast(), first.cast(), flags.into())
            .cast::<Connection>()
            .as_mut()
    }
}

/// A connection was accepted if something listens at its own address. That holds for those that are
/// older than the probe too.
#[inline(always)]
fn begin(skb: *mut __sk_buff, socket: *mut bpf_sock) -> Option<&'static mut Connection> {
    // SAFETY: `skb` is the running program's context, and `socket` is its full socket. The tuple
    // has the layout of `bpf_sock_tuple`, with no source.
    unsafe {
        if (*socket).state == BPF_TCP_LISTEN {
            return None;
        }
        let tcp = ptr::NonNull::new(bpf_tcp_sock(socket))?.as_ptr();
        let (received, sent) = ((*tcp).rcv_nxt, (*tcp).snd_nxt);
        let [.., high, low] = (*socket).src_port.to_be_bytes();
        let ports = u32::from_ne_bytes([0, 0, high, low]);
        let mut tuple = [0; 9];
        let listener = if (*skb).protocol == IPV4 {
            (tuple[1], tuple[2]) = ((*socket).src_ip4, ports);
            bpf_sk_lookup_tcp(skb.cast(), tuple.as_mut_ptr().cast(), 12, CURRENT_NETNS, 0)
        } else {
            // The verifier allows only whole words of the socket to be read.
            let word =
                |index| (&raw const (*socket).src_ip6).cast::<u32>().add(index).read_volatile();
            tuple = [0, 0, 0, 0, word(0), word(1), word(2), word(3), ports];
            bpf_sk_lookup_tcp(skb.cast(), tuple.as_mut_ptr().cast(), 36, CURRENT_NETNS, 0)
        };
        let mut first = Connection::new(false, received, sent);
        if !listener.is_null() {
            first.is_accepted = u8::from((*listener).state == BPF_TCP_LISTEN);
            bpf_sk_release(listener.cast());
        }
        storage(socket, &raw mut first, BPF_SK_STORAGE_GET_F_CREATE)
    }
}

/// The cgroup id of the innermost workload, if that is measured. Else 0.
#[inline(always)]
fn workload(skb: *mut __sk_buff) -> u64 {
    let mut found = 0;
    for level in 1..=MAX_DEPTH.cast_signed() {
        // SAFETY: `skb` is the running program's context.
        let cgroup = unsafe { bpf_skb_ancestor_cgroup_id(skb, level) };
        if cgroup == 0 {
            break;
        }
        if let Some(is_measured) = SERVICES.get_ptr(cgroup) {
            // SAFETY: a map value stays readable until the program ends.
            found = cgroup * u64::from(unsafe { *is_measured });
        }
    }
    found
}

/// `None` if it has no data, or has IPv6 extension headers.
#[inline(always)]
fn segment(skb: *mut __sk_buff) -> Option<Segment> {
    // SAFETY: `skb` is the running program's context.
    let (protocol, total) = unsafe { ((*skb).protocol, (*skb).len) };
    let ip = load::<8>(skb, 0)?;
    let offset = match protocol {
        IPV4 => u32::from(ip[0] & 0xf) * 4,
        _ if ip[6] == TCP => IPV6_HEADER,
        _ => return None,
    };
    let [_, _, _, _, s0, s1, s2, s3, a0, a1, a2, a3, words, ..] = load::<16>(skb, offset)?;
    let length = total.checked_sub(offset + u32::from(words >> 4) * 4).filter(|data| *data > 0)?;
    let end = u32::from_be_bytes([s0, s1, s2, s3]).wrapping_add(length);
    Some(Segment { end, length, ack: u32::from_be_bytes([a0, a1, a2, a3]) })
}

/// A cgroup's programs see a packet from its network header on, and TCP has made its own linear.
#[inline(always)]
fn load<const N: usize>(skb: *mut __sk_buff, offset: u32) -> Option<[u8; N]> {
    // SAFETY: `skb` is the running program's context, and each read is checked against its end.
    unsafe {
        let (start, end) = ((*skb).data as usize + offset as usize, (*skb).data_end as usize);
        (start + N <= end).then(|| (start as *const [u8; N]).read())
    }
}
