//! Rules that name containers, under Debian's Docker and Podman.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::{
    systemd::{self, Units, rule, systemctl},
    units::daemon_reload,
};
use crate::{
    agent::{assert_competes, assert_yields, is_idle, wait_until_idle, workload},
    fixture::{
        Cgroup,
        agent::{colo_json, write_config},
        colo, sh, wait_until,
    },
    harness::{Flavour, NEWEST},
    test,
};

/// `docker` or `podman`, with an image that holds only busybox.
struct Runtime(&'static str);

impl Runtime {
    fn with_image(program: &'static str) -> Result<Self> {
        sh(format!("tar -C /bin -c busybox | {program} import - localhost/busybox"))?;
        Ok(Self(program))
    }

    /// Starts a container that sleeps, and returns the cgroup of its process.
    fn run(&self, options: &str) -> Result<Cgroup> {
        let (program, command) = (self.0, "localhost/busybox /busybox sleep 900");
        let id = sh(format!("{program} run --detach --network=none {options} {command}"))?;
        let pids = fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name());
        pids.filter_map(|pid| Cgroup::of_process(pid.display()).ok())
            .find(|cgroup| cgroup.name().contains(id.trim()) && !cgroup.name().contains("conmon"))
            .with_context(|| format!("{options}: nothing runs"))
    }
}

fn warnings() -> Result<String> {
    Ok(colo_json("status")?["warnings"].to_string())
}

/// With crun, a container's processes are in a child of the scope that stands for it.
fn wait_until_ranked(container: &Cgroup) -> Result<()> {
    let scope = container.path().to_string_lossy().trim_end_matches("/container").to_owned();
    wait_until(&format!("{scope} is idle"), || {
        Ok(fs::read(format!("{scope}/cpu.idle")).is_ok_and(|idle| idle == b"1\n"))
    })
}

fn rules_find_containers_by_name_and_by_label() -> Result<()> {
    let _units = Units::install(&[])?;
    // The guest has no network, and loading netfilter is slow.
    fs::create_dir_all("/etc/docker")?;
    fs::write("/etc/docker/daemon.json", r#"{"bridge": "none", "iptables": false}"#)?;
    systemctl("start docker.service podman.socket")?;
    let docker = Runtime::with_image("docker")?;
    let (early, web) = (docker.run("--name=ci-1")?, docker.run("--name=web --label=tier=front")?);
    assert_competes(&early, &web)?;

    let rules = [("container", "ci-*"), ("label", "tier=batch"), ("container", "misspelt")];
    systemd::start_ranking(&rules.map(|(key, value)| rule(key, value)).concat())?;
    wait_until_idle(&early)?;
    ensure!(!systemd::settings(systemd::AGENT)?.contains("CPUWeight=idle"), "systemd ranked it");
    daemon_reload()?;
    wait_until_idle(&early)?;
    assert_yields(&early, &web)?;
    colo("status")?.exits(0, &["ci-1 "])?;
    wait_until("the record names the container and its rule", || {
        Ok(colo("events --workload ci-1")?.success()?.contains("the rule on line 1"))
    })?;

    let labelled = docker.run("--label=tier=batch")?;
    wait_until_idle(&labelled)?;
    assert_yields(&labelled, &web)?;
    ensure!(!is_idle(&web), "a container that no rule names was made batch");
    wait_until("only the rule that matches nothing is warned of", || {
        let warnings = warnings()?;
        Ok(warnings.contains("misspelt") && !warnings.contains("tier=batch"))
    })?;

    let sliced = docker.run("--cgroup-parent=colo.slice")?;
    let status = workload(&sliced)?;
    ensure!(status["class"] == "batch" && status["cpu"]["state"] == "enforced", "{status}");
    assert_yields(&sliced, &web)?;

    // Podman's containers are in machine.slice, so their rival must be too.
    let podman = Runtime::with_image("podman")?;
    let database = podman.run("--name=database")?;
    for options in ["--name=ci-2", "--label=tier=batch"] {
        let container = podman.run(options)?;
        wait_until_ranked(&container)?;
        assert_yields(&container, &database)?;
    }

    // Containers are not below their daemon, so a rule for it would only starve the daemon.
    write_config(&rule("unit", "docker.service"))?;
    colo("reload")?.exits(0, &["docker.service"])?;
    let warnings = warnings()?;
    ensure!(
        ["docker.service", "--cgroup-parent"].iter().all(|it| warnings.contains(it)),
        "{warnings}"
    );
    ensure!(!is_idle(&systemd::cgroup("docker.service")?), "the daemon was made batch");
    assert_competes(&early, &web)?;
    systemd::assert_no_failed_write()
}
// The memory also gives it a boot of its own, which spares stopping the containers. Docker would
// want AppArmor's tools, which the image lacks.
test!(
    rules_find_containers_by_name_and_by_label,
    kernels(NEWEST),
    flavour(Flavour::Systemd),
    memory_mib(2048),
    boot_args("apparmor=0"),
    long(),
    timeout(480)
);
