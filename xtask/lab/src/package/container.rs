//! The image archive, under each engine that Debian has.

use std::fs;

use anyhow::{Result, ensure};

use super::{Format, PACKAGES};
use crate::{fixture::sh, harness::NEWEST, host::systemd::systemctl, test};

const CHART: &str = include_str!("../../../../deploy/helm/colo/Chart.yaml");
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn the_image_loads_and_runs_as_the_chart_would_run_it() -> Result<()> {
    ensure!(CHART.contains(&format!("\nappVersion: {VERSION}\n")), "the chart wants another tag");
    let archive = format!("{PACKAGES}/1/colo-{VERSION}-linux-amd64.oci.tar");
    // Test builds are not static. A release's binaries, from `COLO_BINARIES`, are lent nothing.
    let libraries = sh("ldd /run/share/bin/colo-agent || true")?;
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    let libraries: String = libraries.map(|it| format!(" --volume={it}:{it}:ro")).collect();
    let run = format!("run --rm --pull=never --network=none --read-only{libraries}");

    sh(format!("podman load --input {archive}"))?;
    for (user, program) in [(0, "colo-agent"), (65532, "colo-extender")] {
        let said = sh(format!("podman {run} --user={user} colo:{VERSION} {program} --version"))?;
        ensure!(said.trim() == format!("{program} {VERSION}"), "{said}");
    }

    fs::create_dir_all("/etc/docker")?;
    fs::write("/etc/docker/daemon.json", r#"{"bridge": "none", "iptables": false}"#)?;
    systemctl("start containerd.service docker.service")?;
    let help = sh(format!("docker load --input {archive}; docker {run} colo:{VERSION}"))?;
    ensure!(help.contains("Usage: colo"), "{help}");

    let names = sh(format!("ctr images import {archive} >&2; ctr images list --quiet"))?;
    ensure!(names.trim() == format!("docker.io/library/colo:{VERSION}"), "{names}");
    Ok(())
}
// Docker would want AppArmor's tools, which the guest lacks.
test!(
    the_image_loads_and_runs_as_the_chart_would_run_it,
    kernels(NEWEST),
    packages(&[Format::Image]),
    memory_mib(2048),
    boot_args("apparmor=0"),
    long(),
    timeout(480)
);
