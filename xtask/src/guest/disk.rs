//! Debian systems with systemd, as disk images made once under `target/`.

use std::{fs, path::PathBuf, process::Stdio};

use anyhow::Result;

use crate::{apt, host};

pub const TOOLS: [&str; 2] = ["debootstrap", "e2fsprogs"];
/// Runs as root, so it also removes the tree, which the user could not.
const BUILD: &str = r#"
    trap 'rm -rf --one-file-system "$1/tree"' EXIT
    debootstrap --variant=minbase --include="$2" "$3" "$1/tree" "$4"
    rm -r "$1"/tree/var/cache/apt/archives
    mkfs.ext4 -q -O ^has_journal -d "$1/tree" "$1/image" 2G
    chown --reference="$1" "$1/image"
"#;

pub struct System {
    /// Of its file. A change to the packages needs a new one.
    name: &'static str,
    suite: &'static str,
    packages: &'static str,
}

/// debootstrap does not choose among alternatives, so Podman's runtime and network stack are named.
pub const DEBIAN_12: System = System {
    name: "bookworm",
    suite: "bookworm",
    packages: "systemd,dbus,docker.io,podman,crun,netavark,kmod,iproute2,busybox-static",
};
pub const DEBIAN_13: System = System {
    name: "trixie-logins",
    suite: "trixie",
    packages: "systemd,dbus,kmod,iproute2,busybox-static,libpam-systemd,dbus-user-session,cron,sudo",
};
/// Only the demo and its long test need it.
pub const SERVER: System = System {
    name: "trixie-server",
    suite: "trixie",
    packages: "systemd,dbus,kmod,iproute2,busybox-static,libpam-systemd,dbus-user-session,cron,sudo,\
               postgresql,nginx,docker.io,docker-cli,make,tmux",
};

impl System {
    /// Makes the image, unless that has been done.
    pub fn fetch(&self) -> Result<PathBuf> {
        let Self { name, suite, packages } = self;
        let image = host::target().join(format!("{name}.img"));
        if !image.exists() {
            host::install(&TOOLS)?;
            eprintln!("Making {} with debootstrap, as root: {packages}", image.display());
            let work = tempfile::tempdir_in(host::target())?;
            let mut build = host::as_root();
            build.args(["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "sh", "-ec", BUILD, "sh"]);
            build.arg(work.path()).args([packages, suite]).arg(apt::mirror()?);
            host::run(build.stdout(Stdio::null()))?;
            fs::rename(work.path().join("image"), &image)?;
        }
        Ok(image)
    }
}
