//! A QEMU that can run guests of several CPUs.
//!
//! Before 8.1, one emulated CPU can keep a stale translation of code that another has patched. The
//! kernel patches its scheduler whenever a tracepoint is attached, and the guest then hangs for
//! good. Debian 12 has 7.2, so the program alone is taken from its backports and unpacked under
//! `target/`. It uses the libraries and firmware of the installed one.

use std::{fs, path::PathBuf, process::Command, sync::OnceLock};

use anyhow::{Context, Result};

use crate::host;

const PROGRAM: &str = "qemu-system-x86_64";
/// Uses the machine's own mirror and keys, and leaves its package lists alone.
const FETCH: &str = r#"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Origin: Debian' | head -n 1)
    echo "deb $mirror bookworm-backports main" > sources.list
    mkdir -p lists/partial
    set -- -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD"
    apt-get "$@" update
    apt-get "$@" download qemu-system-x86/bookworm-backports
    dpkg-deb --extract qemu-system-x86_*.deb tree
    tree/usr/bin/qemu-system-x86_64 --version
"#;

pub fn path() -> &'static PathBuf {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        fetch().unwrap_or_else(|error| {
            eprintln!(
                "{error:#}\nUsing the installed QEMU. Before 8.1, its guests hang now and then."
            );
            PROGRAM.into()
        })
    })
}

fn fetch() -> Result<PathBuf> {
    let program = host::target().join(PROGRAM);
    if !program.exists() {
        eprintln!("Downloading QEMU from Debian's backports into {}", host::target().display());
        let work = tempfile::tempdir_in(host::target())?;
        host::output(Command::new("sh").args(["-ec", FETCH]).current_dir(work.path()))
            .context("cannot get a newer QEMU")?;
        fs::rename(work.path().join("tree/usr/bin").join(PROGRAM), &program)?;
    }
    Ok(program)
}
