//! The ways in which a workload's processes send, other than by a socket in this namespace.

use std::{
    collections::BTreeSet,
    fs,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use colo_core::model::Cgroup;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    nsid::{NsidAttribute, NsidMessage},
};
use nix::{errno::Errno, sys::stat};

use crate::kernel::{cgroup::ReadCgroup, file, netlink};

/// How many of a workload's processes, and of their descriptors, are looked at.
const MAX_PROCESSES: usize = 64;
const MAX_DESCRIPTORS: usize = 4096;
/// Devices whose traffic passes no hook at which it could be told apart.
const BYPASSES: [(&str, &str); 2] = [("/dev/infiniband/uverbs", "RDMA"), ("/dev/tap", "macvtap")];

#[derive(Clone, Default)]
pub(crate) struct OpenDevices {
    /// By name.
    pub taps: BTreeSet<String>,
    pub bypass: Option<&'static str>,
}

/// Whether this machine has any device of [`BYPASSES`].
pub(crate) fn has_bypass() -> bool {
    let lists = |class| fs::read_dir(class).is_ok_and(|mut it| it.next().is_some());
    ["/sys/class/infiniband_verbs", "/sys/class/macvtap"].into_iter().any(lists)
}

pub(crate) fn open_devices(cgroup: &Cgroup) -> OpenDevices {
    let descriptors = cgroup.processes().into_iter().take(MAX_PROCESSES).flat_map(|pid| {
        let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        entries.map(move |entry| (pid, entry))
    });
    let mut open = OpenDevices::default();
    for (pid, entry) in descriptors.take(MAX_DESCRIPTORS) {
        let file = fs::read_link(entry.path()).unwrap_or_default();
        let file = file.to_string_lossy();
        if file == "/dev/net/tun" {
            // A container's own tap can have the name of one of the host's.
            match entry
                .file_name()
                .to_string_lossy()
                .parse()
                .map(|fd| is_in_this_namespace(pid, fd))
            {
                Ok(Ok(true)) => {}
                Ok(Err(Errno::EPERM | Errno::ENOSYS)) => {
                    open.bypass = Some("a tap that the agent may not inspect with pidfd_getfd");
                    continue;
                }
                _ => continue,
            }
            let info = format!("/proc/{pid}/fdinfo/{}", entry.file_name().display());
            let info = file::read(info).unwrap_or_default();
            open.taps.extend(file::lines_after(&info, "iff:").map(|it| it.trim().into()));
        } else if let Some((_, name)) = BYPASSES.iter().find(|(path, _)| file.starts_with(path)) {
            open.bypass = Some(name);
        }
    }
    open
}

/// Whether the device of a process's descriptor for `/dev/net/tun` is.
fn is_in_this_namespace(pid: i32, descriptor: i32) -> nix::Result<bool> {
    const TUNGETDEVNETNS: libc::c_long = 0x54e3;
    let open = |call, first: i32, second: libc::c_long| {
        // SAFETY: each of these calls takes no pointer, and returns a new descriptor.
        let new = Errno::result(unsafe { libc::syscall(call, first, second, 0) })?;
        // SAFETY: nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(new.try_into().map_err(|_| Errno::EBADF)?) })
    };
    let process: OwnedFd = open(libc::SYS_pidfd_open, pid, 0)?;
    let tun = open(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor.into())?;
    // The number may have passed to another file, which must not be sent this request.
    if stat::fstat(&tun)?.st_rdev != libc::makedev(10, 200) {
        return Ok(false);
    }
    let namespace = open(libc::SYS_ioctl, tun.as_raw_fd(), TUNGETDEVNETNS)?;
    Ok(stat::fstat(&namespace)?.st_ino == stat::stat("/proc/self/ns/net")?.st_ino)
}

/// The ids by which this namespace knows those of a workload's processes.
pub(crate) fn namespaces(cgroup: &Cgroup) -> BTreeSet<i32> {
    let id = |pid: i32| {
        let mut request = NsidMessage::default();
        request.attributes.push(NsidAttribute::Pid(pid.cast_unsigned()));
        let Message::NewNsId(answer) = netlink::get(Message::GetNsId(request)).ok()?? else {
            return None;
        };
        let mut attributes = answer.attributes.into_iter();
        attributes.find_map(|it| if let NsidAttribute::Id(id) = it { Some(id) } else { None })
    };
    cgroup.processes().into_iter().take(MAX_PROCESSES).filter_map(id).collect()
}
