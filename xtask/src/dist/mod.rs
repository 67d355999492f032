//! `cargo xtask dist`: the release's archives and packages.
//!
//! Each is packed by its own distribution's tool from a [`tree::Tree`]. Owners, modes, order and
//! times are fixed, so the same binaries give the same bytes.

mod archive;
mod build;
mod deb;
mod notices;
mod rpm;
mod tree;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use colo_lab::{fixture::children, package::Format};

use self::{build::Arch, tree::Tree};
use crate::{
    guest::{self, Profile},
    host,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const HOST_PROGRAMS: [&str; 2] = ["colo", "colo-agent"];
const PROGRAMS: [&str; 3] = ["colo", "colo-agent", "colo-extender"];
const SUMS: &str = "SHA256SUMS";

#[derive(clap::Args)]
pub struct Args {
    /// The processor to build for
    #[arg(long, value_enum, default_value_t = Arch::Amd64)]
    arch: Arch,
}

pub fn run(&Args { arch }: &Args) -> Result<()> {
    let epoch = epoch()?;
    let binaries = match env::var_os("COLO_BINARIES") {
        Some(given) => std::path::absolute(given)?,
        None => build::build(arch)?,
    };
    PROGRAMS.iter().try_for_each(|name| build::verify(&binaries.join(name), arch))?;
    let notices = notices::collect(arch)?;
    let release = Release { arch, revision: 1, binaries, notices, epoch, compress: true };

    // A run that fails leaves the last one's files and sums as they were.
    let work = tempfile::tempdir_in(host::target())?;
    release.pack(&[Format::Tarball, Format::Deb, Format::Rpm, Format::Image], work.path())?;
    let dist = host::target().join("dist");
    fs::create_dir_all(&dist)?;
    for file in children(work.path())? {
        let to = dist.join(file.strip_prefix(work.path())?);
        fs::rename(&file, &to)?;
        println!("{:>6} KiB  {}", to.metadata()?.len() >> 10, to.display());
    }
    sh(&dist, &format!("sha256sum colo[-_]{VERSION}-* > {SUMS}"))
}

/// Packs the binaries under test twice, in `1` and `2` under `directory`, so that a guest has a
/// package to upgrade to.
pub fn for_guest(formats: &[Format], under_test: &Path, directory: &Path) -> Result<()> {
    let binaries = tempfile::tempdir_in(host::target())?;
    for name in HOST_PROGRAMS {
        fs::hard_link(under_test.join(name), binaries.path().join(name))?;
    }
    if formats.contains(&Format::Image) {
        fs::copy(guest::extender(Profile::Dev)?, binaries.path().join("colo-extender"))?;
    }
    for revision in [1, 2] {
        let release = Release {
            arch: Arch::Amd64,
            revision,
            binaries: binaries.path().into(),
            notices: String::new(),
            epoch: 1_000_000_000 + u64::from(revision),
            // An emulated guest takes long to decompress.
            compress: false,
        };
        let directory = directory.join(revision.to_string());
        fs::create_dir_all(&directory)?;
        release.pack(formats, &directory)?;
    }
    Ok(())
}

struct Release {
    arch: Arch,
    /// Of the packages, after [`VERSION`].
    revision: u32,
    binaries: PathBuf,
    /// The licences of what is linked in.
    notices: String,
    /// The time of every file, in seconds since 1970.
    epoch: u64,
    compress: bool,
}

impl Release {
    fn pack(&self, formats: &[Format], directory: &Path) -> Result<()> {
        formats.iter().try_for_each(|format| {
            let tree = Tree::new(self)?;
            match format {
                Format::Tarball => archive::tarball(self, &tree, directory),
                Format::Image => archive::image(self, &tree, directory),
                Format::Deb => deb::pack(self, &tree, directory),
                Format::Rpm => rpm::pack(self, &tree, directory),
            }
            .with_context(|| format!("cannot pack the {format:?}"))
        })
    }

    /// A file of `deploy/package/`, with its `@NAME@`s filled in.
    fn template(&self, name: &str) -> Result<String> {
        let read = |name| fs::read_to_string(host::root().join("deploy/package").join(name));
        Ok(read(name)?
            .replace("@FUNCTIONS@", read("functions.sh")?.trim_end())
            .replace("@VERSION@", VERSION)
            .replace("@REVISION@", &self.revision.to_string())
            .replace("@ARCH@", self.arch.debian()))
    }

    /// A packing tool, told the release's time.
    fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.env("SOURCE_DATE_EPOCH", self.epoch.to_string());
        command
    }
}

fn epoch() -> Result<u64> {
    let text = env::var("SOURCE_DATE_EPOCH").or_else(|_| {
        let mut git = Command::new("git");
        host::output(git.args(["log", "-1", "--format=%ct"]).current_dir(host::root()))
            .context("files take the last commit's time; outside git, set SOURCE_DATE_EPOCH")
    })?;
    text.parse().with_context(|| format!("SOURCE_DATE_EPOCH is `{text}`; give seconds since 1970"))
}

fn sh(directory: &Path, script: &str) -> Result<()> {
    let mut sh = Command::new("sh");
    host::output(sh.args(["-ec", script]).current_dir(directory).env("LC_ALL", "C")).map(drop)
}
