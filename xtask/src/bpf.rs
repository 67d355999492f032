//! Builds the kernel programs into the objects that the agent embeds.
//!
//! They are checked in, so that building Colo takes only stable Rust. The hash beside them covers
//! what they were built from, which is how `--check` knows that they are stale.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::host::{self, root, target};

const OBJECTS: [&str; 4] = ["colo", "sched", "sched_ext", "latency"];
const DIRECTORY: &str = "colo-agent/bpf";
const HASH: &str = "colo-agent/bpf/sources.sha256";
const SOURCES: [&str; 4] =
    ["colo-ebpf/src", "colo-ebpf/Cargo.toml", "colo-ebpf/Cargo.lock", "colo-common/src/kernel"];

/// The linker reads rustc's bitcode, so this follows the LLVM of the workspace's Rust.
pub const PACKAGES: [&str; 1] = ["llvm-22-dev"];
const TARGET: &str = "bpfel-unknown-none";
const CARGO_FLAGS: [&str; 4] = ["--release", "--target", TARGET, "-Zbuild-std=core"];
/// Version 3 of the instruction set has the fetching atomics. BTF is derived from debug info.
const RUST_FLAGS: [&str; 3] = ["-Ctarget-cpu=v3", "-Cdebuginfo=2", "-Clink-arg=--btf"];
const LINKER_VERSION: &str = "0.13.0";

pub fn build() -> Result<()> {
    let tools = Tools::set_up()?;
    host::run(&mut tools.cargo("build")?)?;

    for name in OBJECTS {
        let object = root().join(DIRECTORY).join(name).with_extension("o");
        // BTF is in sections of its own, which this keeps.
        host::run(
            Command::new(tools.llvm.join("bin/llvm-objcopy"))
                .arg("--strip-debug")
                .arg(build_directory().join(TARGET).join("release").join(name))
                .arg(&object),
        )?;
        eprintln!("Wrote {DIRECTORY}/{name}.o ({} bytes)", object.metadata()?.len());
    }
    Ok(fs::write(root().join(HASH), source_hash(root())? + "\n")?)
}

pub fn check() -> Result<()> {
    let recorded = fs::read_to_string(root().join(HASH)).unwrap_or_default();
    ensure!(
        recorded.trim() == source_hash(root())?,
        "the objects in {DIRECTORY} were not built from these sources: run `cargo xtask bpf` and commit the result"
    );
    let tools = Tools::set_up()?;
    host::run(host::cargo().current_dir(root().join("colo-ebpf")).args(["fmt", "--check"]))?;
    host::run(tools.cargo("build")?.arg("--locked"))?;
    host::run(tools.cargo("clippy")?.args(["--locked", "--", "-Dwarnings"]))
}

fn build_directory() -> PathBuf {
    target().join("bpf")
}

fn source_hash(root: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    hash.update([CARGO_FLAGS.join(" "), RUST_FLAGS.join(" "), LINKER_VERSION.into()].join("\n"));
    for source in SOURCES {
        hash_tree(&mut hash, root, &root.join(source))?;
    }
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

fn hash_tree(hash: &mut Sha256, root: &Path, path: &Path) -> Result<()> {
    if path.is_dir() {
        let children = colo_lab::fixture::children(path)?;
        return children.iter().try_for_each(|child| hash_tree(hash, root, child));
    }
    let content = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    hash.update(format!("\0{}\0{}\0", path.strip_prefix(root)?.display(), content.len()));
    hash.update(content);
    Ok(())
}

/// What stable Rust lacks for the BPF target.
pub struct Tools {
    llvm: PathBuf,
    linker: PathBuf,
    /// The source of `core`, which has no prebuilt form for this target.
    library: PathBuf,
}

impl Tools {
    pub fn set_up() -> Result<Self> {
        host::install(&PACKAGES)?;
        let llvm = PathBuf::from(host::output(Command::new("llvm-config-22").arg("--prefix"))?);
        Ok(Self { linker: linker(&llvm)?, library: library()?, llvm })
    }

    fn cargo(&self, verb: &str) -> Result<Command> {
        let registry = host::cargo_home()?.join("registry/src");

        // BTF names source files. Of the prefixes that match, rustc takes the last.
        let mut prefixes = vec![(root().to_owned(), "colo"), (self.library.clone(), "rust")];
        let indexes = colo_lab::fixture::children(&registry).unwrap_or_default();
        prefixes.extend(indexes.into_iter().map(|index| (index, "crates")));

        let mut flags = RUST_FLAGS.map(String::from).to_vec();
        flags.push(format!("-Clinker={}", self.linker.display()));
        for (from, to) in prefixes {
            flags.push(format!("--remap-path-prefix={}={to}", from.display()));
        }

        let mut command = host::cargo();
        command
            .current_dir(root().join("colo-ebpf"))
            .arg(verb)
            .args(CARGO_FLAGS)
            .env("CARGO_TARGET_DIR", build_directory())
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("PATH", path_with(self.linker.parent().context("the linker has no directory")?)?)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        Ok(command)
    }
}

fn path_with(directory: &Path) -> Result<std::ffi::OsString> {
    let path = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([directory.to_owned()].into_iter().chain(env::split_paths(&path)))?)
}

fn linker(llvm: &Path) -> Result<PathBuf> {
    let tools = target().join("tools");
    let linker = host::find_program("bpf-linker").unwrap_or(tools.join("bin/bpf-linker"));
    if !linker.exists() {
        eprintln!("Building bpf-linker {LINKER_VERSION} into {}", tools.display());
        host::run(
            host::cargo()
                .args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked"])
                .args(["--no-default-features", "--features", "llvm-22", "--root"])
                .arg(tools)
                // LLVM does its work, so optimising it would only slow the set-up.
                .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
                .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
                .env("LLVM_PREFIX", llvm)
                .env("PATH", path_with(&llvm.join("bin"))?),
        )?;
    }
    Ok(linker)
}

fn library() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let version = host::output(Command::new("rustc").arg("--version"))?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    let prefix = target().join(format!("tools/rust-src-{version}"));
    let places = [host::sysroot()?.join(LIBRARY), prefix.join(LIBRARY)];
    let find = || places.iter().find(|library| library.join("core").exists()).cloned();

    if find().is_none() {
        eprintln!("Adding the rust-src component with rustup");
        if let Err(error) =
            host::output(Command::new("rustup").args(["component", "add", "rust-src"]))
        {
            eprintln!("{error:#}\nInstalling conda-forge's rust-src into {}", prefix.display());
            host::run(
                Command::new("micromamba")
                    .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
                    .arg(&prefix)
                    .arg(format!("rust-src={version}")),
            )
            .context("cannot get Rust's library source: install the rust-src component")?;
        }
    }
    find().context("rust-src was installed, but holds no `core`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_follows_contents_and_names_but_not_the_checkout() {
        let hash_with = |name: &str, content: &str| {
            let root = tempfile::tempdir().unwrap();
            for source in SOURCES {
                fs::create_dir_all(root.path().join(source)).unwrap();
            }
            fs::write(root.path().join("colo-common/src/kernel").join(name), content).unwrap();
            source_hash(root.path()).unwrap()
        };
        assert_eq!(hash_with("a.rs", "1"), hash_with("a.rs", "1"));
        assert_ne!(hash_with("a.rs", "1"), hash_with("a.rs", "2"));
        assert_ne!(hash_with("a.rs", "1"), hash_with("b.rs", "1"));
    }
}
