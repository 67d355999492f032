//! The resctrl filesystem itself.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::Path,
};

use colo_core::model::Health;
use nix::sys::statfs::{RDTGROUP_SUPER_MAGIC, statfs};

use super::Tid;

pub(super) const ROOT: &str = "/sys/fs/resctrl";

/// Paths are from the top of resctrl. The last three methods are for `enforce/` alone.
pub(crate) trait Filesystem {
    fn options(&self) -> MountOptions;
    fn read(&self, path: &str) -> io::Result<String>;
    fn folders(&self, path: &str) -> io::Result<Vec<String>>;
    /// The thread's `cpu_resctrl_groups` in `/proc`.
    fn groups_of(&self, thread: Tid) -> io::Result<String>;
    /// One `write` call.
    fn write(&self, path: &str, text: &str) -> io::Result<()>;
    fn make(&self, group: &str) -> io::Result<()>;
    fn remove(&self, group: &str) -> io::Result<()>;
}

/// What bears on resctrl, and is in none of its files.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MountOptions {
    pub mba_mbps: bool,
    pub smt: bool,
}

#[derive(Clone)]
pub(crate) struct Mount(MountOptions);

impl Mount {
    /// Where there is none, this is one system call.
    pub(crate) fn find() -> Result<Self, Health> {
        // The kernel makes the mount point only if the CPU has something to put there.
        let Ok(found) = statfs(ROOT) else {
            return Err(Health::unsupported(
                "this machine has no resctrl",
                "use a CPU with Intel RDT or AMD QoS, outside a virtual machine, and a kernel with \
                 CONFIG_X86_CPU_RESCTRL",
            ));
        };
        if found.filesystem_type() != RDTGROUP_SUPER_MAGIC {
            return Err(Health::unsupported(
                "resctrl is not mounted",
                format!("run `mount -t resctrl resctrl {ROOT}`, and add it to /etc/fstab"),
            ));
        }
        if !Path::new("/proc/self/cpu_resctrl_groups").exists() {
            return Err(Health::unsupported(
                "the kernel does not tell which resctrl group a thread is in",
                "use a kernel with CONFIG_PROC_CPU_RESCTRL",
            ));
        }
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Ok(Self(MountOptions {
            mba_mbps: has_mba_mbps(&read("/proc/self/mounts")),
            smt: read("/sys/devices/system/cpu/smt/active").trim() != "0",
        }))
    }

    /// The advisory lock by which resctrl's users take turns. `None` while another has it.
    pub(crate) fn try_lock(&self) -> Option<File> {
        let root = File::open(ROOT).ok()?;
        (!matches!(root.try_lock(), Err(TryLockError::WouldBlock))).then_some(root)
    }
}

fn has_mba_mbps(mounts: &str) -> bool {
    mounts.lines().any(|line| {
        let mut fields = line.split(' ').skip(2);
        fields.next() == Some("resctrl")
            && fields.next().is_some_and(|options| options.split(',').any(|it| it == "mba_MBps"))
    })
}

impl Filesystem for Mount {
    fn options(&self) -> MountOptions {
        self.0
    }

    fn read(&self, path: &str) -> io::Result<String> {
        fs::read_to_string(Path::new(ROOT).join(path))
    }

    fn folders(&self, path: &str) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(Path::new(ROOT).join(path))?.flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(folders.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
    }

    fn groups_of(&self, thread: Tid) -> io::Result<String> {
        let text = fs::read(format!("/proc/{thread}/task/{thread}/cpu_resctrl_groups"))?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        File::options().write(true).open(Path::new(ROOT).join(path))?.write_all(text.as_bytes())
    }

    fn make(&self, group: &str) -> io::Result<()> {
        fs::create_dir(Path::new(ROOT).join(group))
    }

    fn remove(&self, group: &str) -> io::Result<()> {
        fs::remove_dir(Path::new(ROOT).join(group))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_resctrls_own_option_counts() {
        assert!(has_mba_mbps("none /sys/fs/resctrl resctrl rw,relatime,cdp,mba_MBps 0 0\n"));
        assert!(!has_mba_mbps("resctrl /mba_MBps tmpfs mba_MBps 0 0\nnone /r resctrl rw 0 0\n"));
    }
}
