//! The Debian package.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};

use super::{Release, Tree, sh, tree::CONFIG};
use crate::host;

const SCRIPTS: [&str; 3] = ["postinst", "prerm", "postrm"];
/// Debian has places of its own for licences and for zsh's completions.
const REARRANGE: &str = "
    cd usr/share
    mv zsh/site-functions zsh/vendor-completions
    cat licenses/colo/* > doc/colo/copyright
    rm -r licenses
";

pub fn pack(release: &Release, tree: &Tree, directory: &Path) -> Result<()> {
    tree.add_host_files("usr")?;
    tree.add_config(CONFIG)?;
    sh(&tree.root(), REARRANGE)?;

    // Only files count, since the size of a directory depends on the filesystem.
    let mut find = Command::new("find");
    let sizes = host::output(find.arg(tree.root()).args(["-type", "f", "-printf", "%s "]))?;
    let kib = sizes.split(' ').map(|size| size.parse().map(|bytes: u64| bytes.div_ceil(1024)));
    let kib: u64 = kib.sum::<Result<_, _>>().context("find printed no sizes")?;
    tree.write("DEBIAN/control", release.template("control")?.replace("@KIB@", &kib.to_string()))?;
    tree.write("DEBIAN/conffiles", format!("/{CONFIG}\n"))?;
    for script in SCRIPTS {
        tree.write(&format!("DEBIAN/{script}"), release.template(script)?)?;
        sh(&tree.root(), &format!("chmod +x DEBIAN/{script}"))?;
    }
    sh(&tree.root(), "find usr -type f | sort | xargs -d '\n' md5sum > DEBIAN/md5sums")?;
    tree.seal()?;

    let mut dpkg = release.tool("dpkg-deb");
    dpkg.args(["--root-owner-group", if release.compress { "-Zgzip" } else { "-Znone" }]);
    host::output(dpkg.arg("--build").arg(tree.root()).arg(directory)).map(drop)
}
