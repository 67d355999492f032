//! The licences of what is linked into the binaries, which must travel with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use colo_lab::fixture::children;
use serde::Deserialize;

use super::build::{Arch, PRODUCT};
use crate::host;

const HEADING: &str = "Colo's programs hold Rust's standard library (MIT OR Apache-2.0), LLVM's \
                       libunwind (Apache-2.0 WITH LLVM-exception), musl (MIT), and these crates.\n\n";
const FILE_PREFIXES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    manifest_path: PathBuf,
}

/// Lists the crates, then gives each text once, after the names of those that it covers.
pub fn collect(arch: Arch) -> Result<String> {
    host::install(&["musl"])?;
    let musl = fs::read_to_string("/usr/share/doc/musl/copyright")
        .context("cannot read musl's licence: reinstall Debian's musl with its documentation")?;
    let mut texts = BTreeMap::from([(musl, BTreeSet::from(["musl".to_owned()]))]);
    let mut notices = HEADING.to_owned();
    for Crate { name, version, license, manifest_path } in linked(arch)? {
        writeln!(notices, "{name} {version}: {}", license.as_deref().unwrap_or("see its text"))?;
        for file in children(manifest_path.parent().context("a crate has no directory")?)? {
            if is_licence(&file) {
                let text = String::from_utf8_lossy(&fs::read(file)?).trim().to_owned();
                texts.entry(text).or_default().insert(name.clone());
            }
        }
    }
    for (text, names) in texts {
        write!(notices, "\n======== {}\n\n{text}\n", Vec::from_iter(names).join(", "))?;
    }
    Ok(notices)
}

fn is_licence(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
    file.is_file() && FILE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// `cargo metadata` knows where crates are, and `cargo tree` which of them the product's features use.
fn linked(arch: Arch) -> Result<Vec<Crate>> {
    let triple = arch.triple();
    let tree = host::output(
        host::cargo()
            .args(["tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none"])
            .args(["--target", &triple])
            .args(PRODUCT),
    )?;
    // The workspace's own crates are followed by their paths.
    let used: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata = host::output(
        host::cargo()
            .args(["metadata", "--locked", "--format-version=1"])
            .args(["--filter-platform", &triple]),
    )?;
    let mut crates = serde_json::from_str::<Metadata>(&metadata)?.packages;
    crates.retain(|it| used.contains(format!("{} v{}", it.name, it.version).as_str()));
    Ok(crates)
}
