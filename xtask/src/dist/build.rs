//! Static binaries. They are linked with musl, since a static glibc still loads the host's
//! libraries to look up a user or a name.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::host;

pub const PRODUCT: [&str; 4] = ["--package", "colo-agent", "--package", "colo-extender"];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    /// What Debian and OCI call it.
    pub fn debian(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// What the kernel, Rust and RPM call it.
    pub fn cpu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-musl", self.cpu())
    }

    /// Runs a program that was built for it.
    pub fn command(self, program: &Path) -> Result<Command> {
        if self.cpu() == std::env::consts::ARCH {
            return Ok(Command::new(program));
        }
        host::install(&["qemu-user"])?;
        let mut command = Command::new(format!("qemu-{}", self.cpu()));
        command.arg(program);
        Ok(command)
    }
}

/// Returns the directory that holds the binaries.
pub fn build(arch: Arch) -> Result<PathBuf> {
    host::install(match arch {
        Arch::Amd64 => &["gcc"],
        Arch::Arm64 => &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
    })?;
    let triple = arch.triple();
    let sysroot = host::sysroot()?;
    if !sysroot.join("lib/rustlib").join(&triple).exists() {
        eprintln!("Adding the target {triple} with rustup");
        host::run(Command::new("rustup").args(["target", "add", &triple]))
            .with_context(|| format!("install Rust's standard library for {triple}"))?;
    }

    // Panics name their source files. Cargo gives the workspace's own by relative paths.
    let flags = [(host::cargo_home()?, "cargo"), (sysroot, "rust"), (host::target(), "target")]
        .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    // Rust brings musl itself. The only C is ring's, which needs little more than a compiler.
    let compiler = format!("{}-linux-gnu-gcc", arch.cpu());
    let name = triple.replace('-', "_");
    host::run(
        host::cargo()
            .args(["build", "--release", "--locked", "--target", &triple])
            .args(PRODUCT)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env(format!("CC_{name}"), &compiler)
            .env(format!("CARGO_TARGET_{}_LINKER", name.to_uppercase()), &compiler),
    )?;
    Ok(host::target().join(triple).join("release"))
}

/// Checks that a program is static, names no directory of this machine, runs, and is this version.
pub fn verify(program: &Path, arch: Arch) -> Result<()> {
    let name = program.display();
    let bytes = fs::read(program).with_context(|| format!("cannot read {name}"))?;
    host::install(&["binutils"])?;
    ensure!(
        is_static(program)?,
        "{name} needs shared libraries; build it for {}, or unset COLO_BINARIES",
        arch.triple()
    );
    let text = String::from_utf8_lossy(&bytes);
    // The checkout alone could be as short as `/src`, which any source file's path holds.
    for directory in [host::root().join("colo-"), host::target(), host::cargo_home()?] {
        let directory = directory.to_string_lossy();
        ensure!(!text.contains(&*directory), "{name} holds this machine's path {directory}");
    }
    let version = host::output(arch.command(program)?.arg("--version"))
        .with_context(|| format!("{name} does not run on {}; check --arch", arch.debian()))?;
    ensure!(version.ends_with(&format!(" {}", super::VERSION)), "{name} is {version}");
    Ok(())
}

fn is_static(program: &Path) -> Result<bool> {
    let mut readelf = Command::new("readelf");
    let headers = host::output(readelf.args(["--program-headers", "--dynamic"]).arg(program))?;
    Ok(!headers.contains("INTERP") && !headers.contains("(NEEDED)"))
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_needs_libraries_is_not_static() {
        assert!(!is_static(&std::env::current_exe().unwrap()).unwrap());
    }
}
