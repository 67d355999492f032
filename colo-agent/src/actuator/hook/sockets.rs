//! The program that sees each packet reach its socket: a link on the root cgroup.
//!
//! It is pinned beside the tcx links, as the ingress of [`NO_DEVICE`], so whatever removes those
//! removes this too.

use std::{
    ffi::CString,
    fs::File,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use anyhow::{Context, Result};
use aya::programs::{
    CgroupSkb,
    links::{FdLink, PinnedLink},
};

use super::tcx;
use crate::{
    actuator::{
        journal::Journal,
        pins::{self, bpf},
    },
    kernel::{cgroup::Hierarchies, tc::Side},
};

/// No device has this index.
pub(in crate::actuator) const NO_DEVICE: u32 = 0;

const BPF_OBJ_PIN: libc::c_int = 6;
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_LINK_UPDATE: libc::c_int = 29;
const BPF_CGROUP_INET_INGRESS: i32 = 0;

/// An earlier agent's program is replaced with no gap.
pub(in crate::actuator) fn attach_to_sockets(
    journal: &mut Journal,
    program: &CgroupSkb,
) -> Result<()> {
    let pin = tcx::pin(Side::Ingress, NO_DEVICE);
    let fd = program.fd()?.as_fd().as_raw_fd();
    if let Ok(pinned) = PinnedLink::from_pin(&pin) {
        if FdLink::from(pinned).info()?.program_id() == program.info()?.id()
            || bpf(BPF_LINK_UPDATE, &[pins::open(&pin)?.as_raw_fd(), fd]).is_ok()
        {
            return Ok(());
        }
        // Someone has detached it.
        pins::unpin(&pin)?;
    }
    pins::prepare_pin_dir(journal)?;
    let root = File::open(Hierarchies::find()?.unified.context("cgroup v2 is not mounted")?)?;
    let link = bpf(BPF_LINK_CREATE, &[fd, root.as_raw_fd(), BPF_CGROUP_INET_INGRESS])
        .context("cannot attach a program to the root cgroup, where another may be exclusive")?;
    // SAFETY: BPF_LINK_CREATE returned a new descriptor, which nothing else owns.
    let link = unsafe { OwnedFd::from_raw_fd(link) };
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let attr = (path.as_ptr() as u64).to_ne_bytes().into_iter();
    let attr: Vec<u8> = attr.chain(link.as_raw_fd().to_ne_bytes()).collect();
    bpf(BPF_OBJ_PIN, &attr[..]).with_context(|| format!("cannot make {}", pin.display()))?;
    Ok(())
}
