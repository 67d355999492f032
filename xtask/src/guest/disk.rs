//! A Debian system with systemd, Docker and Podman, as a disk image made once under `target/`.

use std::{fs, path::PathBuf, process::Stdio};

use anyhow::Result;

use crate::host;

pub const TOOLS: [&str; 2] = ["debootstrap", "e2fsprogs"];
/// debootstrap does not choose among alternatives, so Podman's runtime and network stack are named.
const PACKAGES: &str = "systemd,dbus,docker.io,podman,crun,netavark,kmod,iproute2,busybox-static";
/// Runs as root, so it also removes the tree, which the user could not.
const BUILD: &str = r#"
    trap 'rm -rf --one-file-system "$1/tree"' EXIT
    debootstrap --variant=minbase --include="$2" bookworm "$1/tree"
    rm -r "$1"/tree/var/cache/apt/archives
    mkfs.ext4 -q -O ^has_journal -d "$1/tree" "$1/image" 2G
    chown --reference="$1" "$1/image"
"#;

/// Makes the image, unless that has been done.
pub fn fetch() -> Result<PathBuf> {
    let image = host::target().join("systemd.img");
    if !image.exists() {
        host::install(&TOOLS)?;
        eprintln!("Making {} with debootstrap, as root: {PACKAGES}", image.display());
        let work = tempfile::tempdir_in(host::target())?;
        let mut build = host::as_root();
        build.args(["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "sh", "-ec", BUILD, "sh"]);
        host::run(build.arg(work.path()).arg(PACKAGES).stdout(Stdio::null()))?;
        fs::rename(work.path().join("image"), &image)?;
    }
    Ok(image)
}
