//! A real node: a guest with the kubelet and containerd, joined to the sandbox by a tap.

pub mod disk;
mod remote;
mod settings;
pub(crate) mod worker;

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::remote::{Playing, Remote};
use super::{ADDRESS, Api, Daemon, credentials::NODE, holds, sandbox, scratch, wait_for};
use crate::{
    fixture::{children, sh},
    harness::{Flavour, Job, Kernel, Spec},
};

pub const NODE_PATH: &str = "/api/v1/nodes/node";
const NODE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 2);
const POD_NETWORK: &str = "10.88.0.0/24";
/// Go's collector is dear under emulation.
const ENVIRONMENT: &str = "export PATH=/lab/bin:$PATH:/lab/image/usr/local/bin GOGC=400";

/// Gives the QEMU command for a guest that has these binaries and jobs, and this directory.
pub type Emulator = fn(&Spec, &Path, &[Job], &Path) -> Result<Command>;

/// Where xtask has put what a node is made of.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parts {
    /// Colo's and the lab's.
    pub binaries: PathBuf,
    pub kubernetes: PathBuf,
    /// Debian's packages, unpacked.
    pub runtime: PathBuf,
    pub jvm: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Cgroupfs,
    Systemd,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub kernel: Kernel,
    pub driver: Driver,
    pub nri: bool,
    /// Whether the images have `/jvm/bin/java`.
    pub jvm: bool,
    /// The kubelet evicts pods when less than this percentage of memory is available.
    pub eviction_hard: u32,
}

/// Roles that are played through it run on the node itself, outside any pod.
pub struct Node {
    remote: Remote,
    driver: Driver,
    qemu: Daemon,
}

impl Deref for Node {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.remote
    }
}

impl Node {
    /// Starts the guest, and does not wait. The control plane's credentials must exist.
    pub fn power_on(setup: Setup) -> Result<Self> {
        let sandbox = sandbox::get();
        let parts = sandbox.parts.as_ref().context("register this test with `node()`")?;
        sh(format!(
            "ip tuntap add tap0 mode tap; ip address add {ADDRESS}/24 dev tap0; ip link set tap0 up
             ip route add {POD_NETWORK} via {NODE_ADDRESS}"
        ))?;
        let (binaries, guest) = (scratch("guest-binaries"), scratch("guest"));
        let pod_logs = sandbox.logs.join("pods");
        for directory in [&binaries, &guest, &pod_logs] {
            fs::create_dir(directory)?;
        }
        fs::copy(parts.binaries.join("colo-lab"), binaries.join("colo-lab"))?;
        thread::spawn(move || keep_logs(&pod_logs));

        let flavour = match setup.driver {
            Driver::Cgroupfs => Flavour::Plain,
            Driver::Systemd => Flavour::Systemd,
        };
        let spec = Spec { flavour, memory_mib: 3072, ..Spec::new(setup.kernel) };
        let job = Job { timeout: sandbox.job.timeout, ..Job::new(serve, &())? };
        let escape = |path: &Path| path.to_string_lossy().replace(',', ",,");
        let (disk, logs) = (escape(&disk::make(parts, setup)?), escape(&sandbox.logs));
        let mut qemu = sandbox::emulator()(&spec, &binaries, &[job], &guest)?;
        qemu.args(["-netdev", "tap,id=tap,ifname=tap0,script=no,downscript=no"])
            .args(["-device", "virtio-net-pci,netdev=tap,romfile="])
            .args(["-drive", &format!("file={disk},if=virtio,format=raw,cache=unsafe")])
            .args(["-virtfs", &format!("local,mount_tag=logs,path={logs},security_model=none")]);
        Ok(Self {
            remote: Remote(IpAddr::V4(NODE_ADDRESS)),
            driver: setup.driver,
            qemu: Daemon::start("console", &mut qemu)?,
        })
    }

    /// Starts the runtime and the kubelet, and waits until the node is ready and has its images.
    pub fn join(&self, api: &Api) -> Result<()> {
        wait_for("the guest answers", 120, || self.qemu.check().map(|()| self.answers()))?;
        self.sh("mkdir -p /lab /logs /var/log/pods /var/lib/containerd /var/lib/kubelet
                 mount -t ext4 -o noatime $(ls /dev/vd? | tail -n 1) /lab
                 mount -t 9p -o trans=virtio,version=9p2000.L logs /logs
                 mount --bind /logs/pods /var/log/pods
                 mount -t tmpfs tmpfs /var/lib/containerd
                 mount -t tmpfs tmpfs /var/lib/kubelet
                 mount --make-rshared /")?;
        self.daemon("containerd", "--config /lab/etc/containerd.toml")?;
        self.sh("modprobe -a overlay veth
                 until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done")?;
        self.start_kubelet()?;
        self.sh("ctr --namespace k8s.io images import /lab/images.tar
                 layer=$(find /var/lib/containerd/*.overlayfs -name mark -printf %h)
                 mount --bind /lab/image $layer")?;
        wait_for("the node is ready", 60, || {
            Ok(api.find(NODE_PATH)?.is_some_and(|node| holds(&node, "Ready")))
        })
    }

    pub fn start_kubelet(&self) -> Result<()> {
        let flags = format!(
            "--config /lab/etc/kubelet.json --kubeconfig /lab/etc/kubeconfig \
             --hostname-override {NODE} --node-ip {NODE_ADDRESS} --housekeeping-interval 1m"
        );
        self.daemon("kubelet", &flags)
    }

    pub fn stop_kubelet(&self) -> Result<()> {
        self.sh(match self.driver {
            Driver::Cgroupfs => {
                "pid=$(cat /run/kubelet.pid); kill $pid
                 while [ -e /proc/$pid/exe ]; do sleep 0.1; done"
            }
            Driver::Systemd => "systemctl stop kubelet.scope",
        })
        .map(drop)
    }

    /// Under systemd the runtime's unit has `Delegate=yes`, and only that enables every controller.
    fn daemon(&self, program: &str, flags: &str) -> Result<()> {
        let launcher = match self.driver {
            Driver::Cgroupfs => String::new(),
            Driver::Systemd => format!("systemd-run -q --scope -p Delegate=yes --unit={program}"),
        };
        self.sh(format!(
            "{launcher} {program} {flags} >> /logs/{program}.log 2>&1 < /dev/null &
             echo $! > /run/{program}.pid"
        ))
        .map(drop)
    }

    /// Like [`sh`], on the node.
    pub fn sh(&self, script: impl AsRef<str>) -> Result<String> {
        self.call(shell, &format!("{ENVIRONMENT}\n{}", script.as_ref()))
    }

    /// What the node's agent says to a `colo` command, with `--json`.
    pub fn colo(&self, args: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.sh(format!("colo --json {args}"))?)?)
    }
}

/// What a pod's first container has printed since its last start. Costs the guest nothing.
pub fn log_of(pod: &Value) -> Result<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let directory = ["namespace", "name", "uid"].map(|key| text(&pod["metadata"][key])).join("_");
    let status = &pod["status"]["containerStatuses"][0];
    let file = format!("pods/{directory}/{}/{}.log", text(&status["name"]), status["restartCount"]);
    let log = fs::read(sandbox::get().logs.join(&file));
    Ok(String::from_utf8_lossy(&log.with_context(|| format!("cannot read {file}"))?).into_owned())
}

/// The guest's one job.
fn serve((): ()) -> Result<()> {
    let listener = remote::listen()?;
    sh(format!(
        "modprobe -q crc32c_generic || true # ext4 needs it before Linux 6.14, which dropped it.
         modprobe -a virtio_net virtio_blk ext4
         ip address add {NODE_ADDRESS}/24 dev eth0; ip link set eth0 up; ip link set lo up
         ip route add default via {ADDRESS}"
    ))?;
    remote::serve(&listener)
}
crate::scenario!(serve);

fn shell(script: String) -> Result<String> {
    sh(script)
}
crate::role!(shell);

/// The kubelet deletes a pod's logs along with it. This gives each a second name, beside `pods`.
fn keep_logs(pods: &Path) -> ! {
    let within = |directory: &Path| children(directory).unwrap_or_default();
    loop {
        for log in within(pods).iter().flat_map(|it| within(it)).flat_map(|it| within(&it)) {
            let path = log.strip_prefix(pods).unwrap_or(&log).to_string_lossy().into_owned();
            // NAMESPACE_POD_UID/CONTAINER/RESTARTS.log
            if let [_, pod, _, container, file] = path.split(['_', '/']).collect::<Vec<_>>()[..] {
                let _ =
                    fs::hard_link(&log, pods.with_file_name(format!("{pod}.{container}.{file}")));
            }
        }
        thread::sleep(Duration::from_millis(500));
    }
}
