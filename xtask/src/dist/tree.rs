//! The files of a release, laid out in a temporary directory.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use colo_lab::fixture::{Output, children};
use tempfile::TempDir;

use super::{HOST_PROGRAMS, Release, sh};
use crate::host;

pub const CONFIG: &str = "etc/colo/colo.toml";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/colo"),
    ("zsh", "zsh/site-functions/_colo"),
    ("fish", "fish/vendor_completions.d/colo.fish"),
];

pub struct Tree<'a> {
    release: &'a Release,
    work: TempDir,
}

impl<'a> Tree<'a> {
    pub fn new(release: &'a Release) -> Result<Self> {
        Ok(Self { release, work: tempfile::tempdir_in(host::target())? })
    }

    /// Holds the tree as `tree`, and has room for a tool's own files.
    pub fn work(&self) -> &Path {
        self.work.path()
    }

    pub fn root(&self) -> PathBuf {
        self.work().join("tree")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.place(name)?, content)?)
    }

    /// `from` is absolute, or within the checkout.
    fn copy(&self, from: impl AsRef<Path>, name: &str) -> Result<()> {
        let from = host::root().join(from);
        let copied = fs::copy(&from, self.place(name)?);
        copied.map(drop).with_context(|| format!("cannot copy {}", from.display()))
    }

    fn place(&self, name: &str) -> Result<PathBuf> {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().context("a file has no directory")?)?;
        Ok(path)
    }

    pub fn add_programs(&self, names: &[&str], prefix: &str) -> Result<()> {
        names.iter().try_for_each(|name| {
            self.copy(self.release.binaries.join(name), &format!("{prefix}/bin/{name}"))
        })
    }

    pub fn add_licences(&self, prefix: &str) -> Result<()> {
        for name in ["LICENSE-APACHE", "LICENSE-MIT"] {
            self.copy(name, &format!("{prefix}/share/licenses/colo/{name}"))?;
        }
        self.write(&format!("{prefix}/share/licenses/colo/THIRD-PARTY"), &self.release.notices)
    }

    pub fn add_config(&self, name: &str) -> Result<()> {
        self.copy("deploy/colo.toml", name)
    }

    /// All that a host gets but its config, in a layout that suits `/usr` and `/usr/local`.
    pub fn add_host_files(&self, prefix: &str) -> Result<()> {
        self.add_programs(&HOST_PROGRAMS, prefix)?;
        self.add_licences(prefix)?;
        for unit in ["colo-agent.service", "colo.slice"] {
            self.copy(format!("deploy/{unit}"), &format!("{prefix}/lib/systemd/system/{unit}"))?;
        }
        let docs = format!("{prefix}/share/doc/colo");
        self.add_config(&format!("{docs}/colo.toml"))?;
        self.copy("README.md", &format!("{docs}/README.md"))?;
        self.add_all(&host::root().join("docs"), &format!("{docs}/docs"))?;

        for (shell, name) in COMPLETIONS {
            self.write(&format!("{prefix}/share/{name}"), self.colo(&["completions", shell])?)?;
        }
        self.colo(&["manual", "pages"])?;
        sh(self.work(), "gzip -9 --no-name pages/*")?;
        for page in children(&self.work().join("pages"))? {
            let name = page.file_name().context("a page has no name")?.to_string_lossy();
            let section = name.rsplit('.').nth(1).context("a page has no section")?;
            self.copy(&page, &format!("{prefix}/share/man/man{section}/{name}"))?;
        }
        Ok(())
    }

    fn add_all(&self, from: &Path, name: &str) -> Result<()> {
        if !from.is_dir() {
            return self.copy(from, name);
        }
        children(from)?.iter().try_for_each(|child| {
            self.add_all(child, &format!("{name}/{}", child.strip_prefix(from)?.display()))
        })
    }

    /// The release's own `colo` describes itself.
    fn colo(&self, args: &[&str]) -> Result<String> {
        let mut colo = self.release.arch.command(&self.release.binaries.join("colo"))?;
        Output::of(colo.args(args).current_dir(self.work()))?.success()
    }

    /// Fixes modes and times, which would otherwise follow the user's umask and the clock.
    pub fn seal(&self) -> Result<()> {
        let touch = format!("find . -exec touch --date=@{} {{}} +", self.release.epoch);
        sh(&self.root(), &format!("chmod -R u=rwX,go=rX,a-s .; {touch}"))
    }
}
