//! The little that is read of a packet itself.

use aya_ebpf::{bindings::__sk_buff, helpers::generated::bpf_skb_load_bytes_relative};

const IPV4: u32 = 0x0800u16.to_be() as u32;
const IPV6: u32 = 0x86ddu16.to_be() as u32;
const TCP: u8 = 6;
const UDP: u8 = 17;

pub struct Headers {
    /// Of IP and TCP or UDP together.
    pub length: u32,
    pub has_tcp_data: bool,
}

impl Headers {
    /// `None` unless it is TCP or UDP directly over IP.
    #[inline(always)]
    pub fn of(skb: *mut __sk_buff) -> Option<Self> {
        let ip = load::<10>(skb, 0)?;
        let word = |high, low| u32::from(u16::from_be_bytes([high, low]));
        // SAFETY: `skb` is the running program's context.
        let (length, total, protocol) = match unsafe { (*skb).protocol } {
            IPV4 => (u32::from(ip[0] & 0xf) * 4, word(ip[2], ip[3]), ip[9]),
            IPV6 => (40, 40 + word(ip[4], ip[5]), ip[6]),
            _ => return None,
        };
        match protocol {
            TCP => {
                let length = length + u32::from(load::<1>(skb, length + 12)?[0] >> 4) * 4;
                Some(Self { length, has_tcp_data: total != length })
            }
            UDP => Some(Self { length: length + 8, has_tcp_data: false }),
            _ => None,
        }
    }
}

/// `offset` is from the start of the network header.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a few bytes")]
fn load<const N: usize>(skb: *mut __sk_buff, offset: u32) -> Option<[u8; N]> {
    const BPF_HDR_START_NET: u32 = 1;
    let mut bytes = [0; N];
    let to = bytes.as_mut_ptr().cast();
    // SAFETY: `skb` is the running program's context, and `to` has room for `N` bytes.
    let error =
        unsafe { bpf_skb_load_bytes_relative(skb.cast(), offset, to, N as u32, BPF_HDR_START_NET) };
    (error == 0).then_some(bytes)
}
