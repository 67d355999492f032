//! One boot of QEMU. The guest can write only to its shared directory, and has no network device
//! unless it is a cluster's node.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use colo_lab::{
    fixture::Process,
    harness::{Clock, EVENTS_FILE, Event, Flavour, GUEST_MARK, JOBS_FILE, Job, Spec},
    package,
};
use nix::sys::{prctl, signal::Signal};
use tempfile::TempDir;

use super::{disk, emulator, image::Image};
use crate::{dist, host};

/// Without the self-tests and mitigations, an emulated kernel boots and runs much sooner. QEMU
/// translates code anew at each address, so random addresses would make every process start slow.
const BOOT_ARGS: &str = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests \
                         no_timer_check tsc=reliable random.trust_cpu=on norandmaps \
                         init_on_alloc=0";
/// On the virtual clock the CPUs take turns, each until the next timer. This filter, on a hub that
/// leads nowhere, is a timer of 40 µs that the guest never sees.
const SHORT_TURNS: &str =
    "-netdev hubport,id=n,hubid=0 -object filter-buffer,id=f,netdev=n,interval=40";
const CONSOLE_LINES: usize = 40;

pub struct Guest {
    qemu: Process,
    events: BufReader<File>,
    directory: TempDir,
}

impl Guest {
    pub fn boot(spec: &Spec, binaries: &Path, jobs: &[Job]) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("guest-").tempdir_in(host::target())?;
        let mut qemu = command(spec, binaries, jobs, directory.path())?;
        let events = BufReader::new(File::open(directory.path().join("share").join(EVENTS_FILE))?);
        let console = File::create(directory.path().join("console"))?;
        qemu.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
        // SAFETY: the closure makes one system call, which ties the guest's life to xtask's.
        unsafe { qemu.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        Ok(Self { qemu: Process::spawn(&mut qemu)?, events, directory })
    }

    /// Waits for the guest's next event. An error means that it died or hangs.
    pub fn next_event(&mut self, patience: Duration) -> Result<Event> {
        let deadline = Instant::now() + patience;
        let mut line = Vec::new();
        loop {
            let exited = self.qemu.0.try_wait()?;
            self.events.read_until(b'\n', &mut line)?;
            if line.ends_with(b"\n") {
                return Ok(serde_json::from_slice(&line)?);
            }
            if let Some(status) = exited {
                bail!("the guest stopped ({status})");
            }
            ensure!(Instant::now() < deadline, "the guest was silent for {patience:?}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// The last of what the kernel, init and QEMU printed.
    pub fn console(&self) -> String {
        let console = fs::read(self.directory.path().join("console")).unwrap_or_default();
        colo_lab::harness::tail(&console, CONSOLE_LINES)
    }
}

/// Makes the directory through which the lab gets its programs and jobs, and reports.
pub(super) fn share(binaries: &Path, jobs: &[Job], directory: &Path) -> Result<PathBuf> {
    let share = directory.join("share");
    fs::create_dir_all(share.join("bin"))?;
    for binary in colo_lab::fixture::children(binaries)? {
        fs::hard_link(&binary, share.join("bin").join(binary.strip_prefix(binaries)?))?;
    }
    fs::write(share.join(JOBS_FILE), serde_json::to_vec(jobs)?)?;
    File::create(share.join(EVENTS_FILE))?;
    Ok(share)
}

/// Lays out `directory` for a guest, and gives the command that boots it.
pub fn command(spec: &Spec, binaries: &Path, jobs: &[Job], directory: &Path) -> Result<Command> {
    let image = Image::fetch(spec.kernel)?;
    let share = share(binaries, jobs, directory)?;
    let mut flavour = flavour_args(spec.flavour).to_owned();
    if !spec.packages.is_empty() {
        let packages = share.join(package::DIRECTORY);
        dist::for_guest(spec.packages, binaries, &packages)?;
        let checkout = Path::new(package::HOST_ROOT).join(host::root().strip_prefix("/")?);
        std::os::unix::fs::symlink(checkout, packages.join("checkout"))?;
        flavour += " lab_packages=1";
    }
    let mut qemu = Command::new(emulator::path());
    if !spec.topology.is_empty() {
        // The default model is an AMD one that cannot tell a guest of its threads.
        qemu.args(["-cpu", "qemu64,vendor=GenuineIntel"]);
    }
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"])
        .args([
            "-serial",
            "stdio",
            "-smp",
            format!("{},{}", spec.cpus, spec.topology).trim_end_matches(','),
        ])
        .args(["-m", &spec.memory_mib.to_string()])
        .args(accelerator(spec.clock).split(' '))
        .arg("-kernel")
        .arg(image.kernel())
        .arg("-initrd")
        .arg(image.initramfs(directory)?)
        .args(["-append", &format!("{BOOT_ARGS} {GUEST_MARK} {flavour} {}", spec.boot_args)])
        .args(["-virtfs", &(export("root", Path::new("/")) + ",readonly=on")])
        .args(["-virtfs", &(export("modules", &image.modules()) + ",readonly=on")])
        .args(["-virtfs", &export("share", &share)]);
    if spec.clock == Clock::Virtual && spec.cpus > 1 {
        qemu.args(SHORT_TURNS.split(' '));
    }
    if spec.flavour.has_systemd() {
        let system = match spec.flavour {
            Flavour::Debian13 => disk::DEBIAN_13,
            Flavour::Server => disk::SERVER,
            _ => disk::DEBIAN_12,
        };
        // With `snapshot`, writes go to a temporary file.
        let options = "if=virtio,format=raw,snapshot=on";
        qemu.args(["-drive", &format!("file={},{options}", escape(&system.fetch()?))]);
    }
    Ok(qemu)
}

/// What `init.sh`, and then systemd, read from the kernel's command line.
fn flavour_args(flavour: Flavour) -> &'static str {
    match flavour {
        Flavour::Plain => "",
        Flavour::Hybrid => "lab_hybrid=1",
        Flavour::Systemd | Flavour::Debian13 | Flavour::Server => "lab_systemd=1",
        Flavour::HybridSystemd => "lab_systemd=1 systemd.unified_cgroup_hierarchy=0",
    }
}

/// A path as the value of a QEMU option.
fn escape(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

fn export(tag: &str, path: &Path) -> String {
    let path = escape(path);
    format!("local,mount_tag={tag},path={path},security_model=none,multidevs=remap")
}

fn accelerator(clock: Clock) -> &'static str {
    match clock {
        Clock::Virtual => "-accel tcg -icount shift=0,sleep=off",
        Clock::Real if has_kvm() => "-accel kvm -cpu host",
        Clock::Real => "-accel tcg,thread=multi",
    }
}

/// Some sandboxes have the device without the processor's support.
pub fn has_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
