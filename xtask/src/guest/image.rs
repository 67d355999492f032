//! Debian's kernels, unpacked under `target/` and never installed, each with a small initramfs.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use colo_lab::{fixture::children, harness::Kernel};

use crate::host;

/// What it takes to mount the root. Any other module is loaded from there on demand.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

pub struct Image(PathBuf);

impl Image {
    /// Downloads and unpacks the kernel, unless that has been done.
    pub fn fetch(kernel: Kernel) -> Result<Self> {
        let kernels = host::target().join("kernels");
        let directory = kernels.join(kernel.to_string());
        if !directory.exists() {
            fs::create_dir_all(&kernels)?;
            let work = tempfile::tempdir_in(&kernels)?;
            unpack(&download(kernel, work.path())?, work.path())?;
            fs::rename(work.path().join("image"), &directory)?;
        }
        Ok(Self(directory))
    }

    pub fn kernel(&self) -> PathBuf {
        self.0.join("vmlinuz")
    }

    /// The guest's `/lib/modules`.
    pub fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }

    /// Builds an initramfs in `directory`. That takes milliseconds, so it is never cached.
    pub fn initramfs(&self, directory: &Path) -> Result<PathBuf> {
        let tree = directory.join("initramfs");
        fs::create_dir(&tree)?;
        fs::copy("/bin/busybox", tree.join("busybox"))?;
        fs::write(tree.join("init"), include_str!("init.sh"))?;
        fs::write(tree.join("colo-lab.service"), include_str!("colo-lab.service"))?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        for module in children(&self.0.join("boot-modules"))? {
            fs::copy(&module, tree.join(module.file_name().context("a module has no name")?))?;
        }
        let archive = "find . | ./busybox cpio -o -H newc > ../initramfs.cpio";
        host::output(Command::new("sh").args(["-ec", archive]).current_dir(tree))?;
        Ok(directory.join("initramfs.cpio"))
    }
}

fn download(kernel: Kernel, directory: &Path) -> Result<PathBuf> {
    let metapackage = match kernel {
        Kernel::V6_1 => "linux-image-amd64",
        Kernel::V6_12 => "linux-image-6.12-amd64",
    };
    let attempt = || -> Result<()> {
        let depends = host::output(Command::new("apt-cache").args(["depends", metapackage]))?;
        let prefix = format!("linux-image-{kernel}.");
        let package = depends.split_whitespace().find(|word| word.starts_with(&prefix));
        let package = package.with_context(|| {
            format!("{metapackage} does not give Linux {kernel} here, as it does on Debian 12")
        })?;
        eprintln!("Downloading {package} into {}", host::target().display());
        host::output(Command::new("apt-get").args(["download", package]).current_dir(directory))?;
        Ok(())
    };
    // Mirrors drop old kernels, so package lists that are stale are as bad as none.
    if attempt().is_err() {
        eprintln!("Updating apt's package lists, as root");
        host::update_package_lists()?;
        attempt()?;
    }
    children(directory)?.pop().context("apt-get downloaded nothing")
}

/// Lays the package out as `image` in `work`.
fn unpack(package: &Path, work: &Path) -> Result<()> {
    let (tree, image) = (work.join("tree"), work.join("image"));
    host::run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&tree))?;
    let modules = tree.join("lib/modules");
    let release = children(&modules)?.pop().context("the kernel package has no modules")?;
    let release = release.file_name().context("no kernel release")?.to_string_lossy().into_owned();
    host::run(kmod("depmod")?.arg("--basedir").arg(&tree).arg(&release))?;

    let boot_modules = image.join("boot-modules");
    fs::create_dir_all(&boot_modules)?;
    let plan = host::output(
        kmod("modprobe")?
            .args(["--show-depends", "--all", "--set-version", &release, "--dirname"])
            .arg(&tree)
            .args(BOOT_MODULES),
    )?;
    let files: Vec<_> = plan.lines().filter_map(|line| line.strip_prefix("insmod ")).collect();
    // The numbers make init's glob load each module after those that it needs.
    for (index, file) in files.iter().enumerate().filter(|&(at, file)| !files[..at].contains(file))
    {
        let plain = Command::new("xz").args(["-dcf", file.trim()]).output()?;
        anyhow::ensure!(plain.status.success(), "cannot decompress {file}");
        fs::write(boot_modules.join(format!("{index:02}.ko")), plain.stdout)?;
    }

    fs::rename(tree.join(format!("boot/vmlinuz-{release}")), image.join("vmlinuz"))?;
    Ok(fs::rename(modules, image.join("modules"))?)
}

fn kmod(tool: &str) -> Result<Command> {
    Ok(Command::new(host::find_program(tool).with_context(|| format!("{tool} is missing"))?))
}
