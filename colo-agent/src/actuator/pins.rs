//! Colo's directory in the BPF filesystem. What is pinned there outlives the agent.

use std::{
    ffi::CString,
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nix::{
    mount::{MsFlags, mount, umount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};

use crate::{actuator::journal::Journal, paths::BPFFS};

const VERSION: u32 = 1;

fn pin_root() -> PathBuf {
    Path::new(BPFFS).join("colo")
}

pub(super) fn pin_dir() -> PathBuf {
    pin_root().join(format!("v{VERSION}"))
}

pub(super) fn entries(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

/// Fails if a newer Colo has programs attached.
pub(super) fn check_pin_version() -> Result<()> {
    for (name, path) in entries(&pin_root()) {
        if name.strip_prefix('v').and_then(|n| n.parse::<u32>().ok()).is_some_and(|n| n > VERSION) {
            bail!(
                "{} was left by a newer Colo; this one knows up to v{VERSION}, and has changed \
                 nothing. Run the newer Colo, or use its `colo restore` before going back",
                path.display()
            );
        }
    }
    Ok(())
}

pub(super) fn prepare_pin_dir(journal: &mut Journal) -> Result<()> {
    if !statfs(BPFFS).is_ok_and(|fs| fs.filesystem_type() == BPF_FS_MAGIC) {
        journal.record(|originals| originals.mounted_bpffs = true)?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("bpf"), BPFFS, Some("bpf"), flags, Some("mode=700"))
            .with_context(|| format!("cannot mount the BPF filesystem on {BPFFS}"))?;
    }
    fs::create_dir_all(pin_dir()).with_context(|| format!("cannot make {}", pin_dir().display()))
}

/// Removing the pin alone would detach the program only some time later.
pub(super) fn unpin(pin: &Path) -> Result<()> {
    const BPF_LINK_DETACH: libc::c_int = 34;
    let detach = || -> io::Result<()> {
        bpf(BPF_LINK_DETACH, &[open(pin)?.as_raw_fd()])?;
        fs::remove_file(pin)
    };
    detach().with_context(|| format!("cannot detach {}", pin.display()))
}

pub(super) fn open(pin: &Path) -> io::Result<OwnedFd> {
    const BPF_OBJ_GET: libc::c_int = 7;
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let link = bpf(BPF_OBJ_GET, &[path.as_ptr() as u64])?;
    // SAFETY: BPF_OBJ_GET returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// For the commands that aya does not offer. `attr` is the start of their `bpf_attr`.
pub(super) fn bpf<T>(command: libc::c_int, attr: &[T]) -> io::Result<i32> {
    // SAFETY: the kernel reads only the size that it is given, and these commands write nothing.
    let code = unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_ptr(), size_of_val(attr)) };
    i32::try_from(code).ok().filter(|code| *code >= 0).ok_or_else(io::Error::last_os_error)
}

/// Removes the directory, and a mount that Colo made, once nothing is pinned.
pub(super) fn tidy(journal: &mut Journal) {
    // These fail, as they should, while anything is still pinned there.
    let _ = fs::remove_dir(pin_dir());
    let _ = fs::remove_dir(pin_root());
    if journal.originals().mounted_bpffs && !pin_root().exists() {
        // A new BPF filesystem may come with the kernel's own iterators, named `*.debug`.
        if entries(Path::new(BPFFS)).all(|(name, _)| name.ends_with(".debug")) {
            let _ = umount(BPFFS);
        }
        journal.forget(|originals| originals.mounted_bpffs = false);
    }
}

pub(super) fn pin(object: &impl AsFd, pin: &Path) -> Result<()> {
    const BPF_OBJ_PIN: libc::c_int = 6;
    let (path, fd) = (CString::new(pin.as_os_str().as_bytes())?, object.as_fd().as_raw_fd());
    let pinned = bpf(BPF_OBJ_PIN, &[path.as_ptr() as u64, fd.cast_unsigned().into()]);
    pinned.map(drop).with_context(|| format!("cannot pin {}", pin.display()))
}
