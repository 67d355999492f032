//! The RPM package.

use std::{fs, path::Path};

use anyhow::Result;

use super::{Release, Tree, tree::CONFIG};
use crate::host;

const MACROS: [&str; 7] = [
    "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm",
    "_buildhost localhost",
    "use_source_date_epoch_as_buildtime 1",
    "clamp_mtime_to_source_date_epoch 1",
    // The files are packed as they are.
    "__os_install_post %{nil}",
    "_build_id_links none",
    "debug_package %{nil}",
];

pub fn pack(release: &Release, tree: &Tree, directory: &Path) -> Result<()> {
    host::install(&["rpm"])?;
    tree.add_host_files("usr")?;
    tree.add_config(CONFIG)?;
    tree.seal()?;
    let spec = tree.work().join("colo.spec");
    fs::write(&spec, release.template("colo.spec")?)?;

    let work = tree.work().display();
    let macros = [
        format!("_topdir {work}"),
        format!("_dbpath {work}/database"),
        format!("_rpmdir {}", directory.display()),
        format!("_binary_payload {}", if release.compress { "w6.gzdio" } else { "w0.gzdio" }),
    ];
    let mut rpmbuild = release.tool("rpmbuild");
    for definition in macros.iter().map(String::as_str).chain(MACROS) {
        rpmbuild.args(["--define", definition]);
    }
    let target = format!("{}-linux", release.arch.cpu());
    host::output(rpmbuild.args(["-bb", "--target", &target]).arg(spec)).map(drop)
}
