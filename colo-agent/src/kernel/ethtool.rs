//! A device's speed and driver. sysfs has them too, but may show another network namespace.

use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

const ETHTOOL_GSET: u32 = 1;
const ETHTOOL_GDRVINFO: u32 = 3;

/// In bits a second, if the driver knows.
pub(super) fn speed(interface: &str) -> Option<u64> {
    // struct ethtool_cmd: the low half of the speed is at byte 12, and the high half at 28.
    let reply = call::<44>(interface, ETHTOOL_GSET)?;
    let half = |at: usize| u32::from(u16::from_ne_bytes([reply[at], reply[at + 1]]));
    let megabits = half(12) | (half(28) << 16);
    (![0, 0xffff, u32::MAX].contains(&megabits)).then_some(u64::from(megabits) * 1_000_000)
}

pub(super) fn driver(interface: &str) -> Option<String> {
    // struct ethtool_drvinfo: the name is 32 bytes, after the command.
    let reply = call::<196>(interface, ETHTOOL_GDRVINFO)?;
    let name = reply[4..36].split(|byte| *byte == 0).next()?;
    Some(String::from_utf8_lossy(name).into())
}

/// `SIZE` must be the size of the struct that `command` fills.
fn call<const SIZE: usize>(interface: &str, command: u32) -> Option<[u8; SIZE]> {
    let socket =
        socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).ok()?;
    let mut buffer = [0; SIZE];
    buffer[..4].copy_from_slice(&command.to_ne_bytes());
    // SAFETY: `ifreq` is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    request.ifr_ifru.ifru_data = buffer.as_mut_ptr().cast();
    // SAFETY: the name is terminated, and the kernel writes at most `SIZE` bytes to the buffer.
    let code = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    (code == 0).then_some(buffer)
}
