//! The tarball, and the image for Kubernetes.

use std::path::Path;

use anyhow::Result;
use colo_lab::package::oci::{self, Image};

use super::{PROGRAMS, Release, Tree, VERSION};
use crate::host;

pub fn tarball(release: &Release, tree: &Tree, directory: &Path) -> Result<()> {
    let name = name(release);
    tree.add_host_files(&name)?;
    tree.seal()?;
    let archive = directory.join(format!("{name}.tar.gz"));
    let gzip = format!("--use-compress-program=gzip -n -{}", if release.compress { 6 } else { 1 });
    host::run(oci::tar(&archive, release.epoch).arg(gzip).arg(name).current_dir(tree.root()))
}

/// The chart runs the programs by name, and `deploy/Dockerfile` has the same layout.
pub fn image(release: &Release, tree: &Tree, directory: &Path) -> Result<()> {
    tree.add_programs(&PROGRAMS, "usr/local")?;
    tree.add_licences("usr")?;
    tree.seal()?;
    // In full, what the chart's default of `colo` means to a runtime.
    let tag = format!("docker.io/library/colo:{VERSION}");
    let image = Image { tags: &[&tag], command: &["colo", "--help"] };
    let archive = directory.join(format!("{}.oci.tar", name(release)));
    oci::write(&archive, &tree.root(), release.arch.debian(), release.epoch, &[image])
}

fn name(release: &Release) -> String {
    format!("colo-{VERSION}-linux-{}", release.arch.debian())
}
