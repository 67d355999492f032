//! The chart on a real node. Each test is one story, so that a boot and an install are paid once.

pub mod bench;
pub mod demo;
mod eviction;
mod faults;
mod guide;
mod interference;
mod isolation;
mod lending;
mod lifecycle;
mod limits;
mod metrics;
mod pods;
mod pressure;
mod site;
mod work;

use anyhow::Result;

use self::{
    pods::Batch,
    site::{Scheduler, Site},
};
use super::{
    Steps,
    node::{Driver, Setup},
};
use crate::harness::Kernel;

const CGROUPFS: Setup = Setup {
    kernel: Kernel::V6_12,
    driver: Driver::Cgroupfs,
    nri: false,
    jvm: false,
    eviction_hard: 0,
};
const SYSTEMD: Setup = Setup { driver: Driver::Systemd, nri: true, ..CGROUPFS };

const LOW: Batch = Batch { limit_millicores: 250, ..Batch::new("low", 1) };
const HIGH: Batch = Batch::new("high", 5);

/// Up to the point at which these Jobs run. No later step could pass if one of these fails.
fn open(steps: &mut Steps, setup: Setup, scheduler: Scheduler, jobs: &[Batch]) -> Option<Site> {
    let mut site = None;
    steps.run("a node joins, and runs online pods", || {
        Site::start(setup, scheduler).map(|it| site = Some(it))
    });
    let site = site?;
    steps.run("the chart installs", || site.install(&site::config(&[]))).then_some(())?;
    steps.run("the install alone changes nothing", || lending::only_observes(&site, jobs));
    steps
        .run("batch Jobs land on the fully booked node", || lending::lends(&site, jobs))
        .then_some(site)
}

fn a_node_lends_survives_faults_and_takes_back_under_cgroupfs() -> Result<()> {
    let mut steps = Steps::default();
    let jobs = [eviction::GUARDED, LOW, HIGH];
    let Some(site) = &open(&mut steps, CGROUPFS, Scheduler::Native, &jobs) else {
        return steps.finish();
    };
    steps.run("without NRI, a pod has its class as it starts", || isolation::classed(site, &jobs));
    steps.run("batch is idled and paced", || isolation::holds(site));
    steps.run("Prometheus feeds the alerts and the dashboard", || metrics::are_scraped(site));
    steps.run("a live config change lifts that", || isolation::lifted_by_config(site));
    steps.run("a CPU limit holds", || isolation::cpu_limit(site));
    steps.run("kubectl exec shows pod names", || lending::names_pods(site));
    steps.run("with the extender down, online pods schedule", || faults::extender_down(site));
    steps.run("with the API server down, isolation goes on", || faults::api_server_down(site));
    steps.run("the kubelet restarts after the agent's SIGKILL", || faults::agent_killed(site));
    steps.run("resize and the static CPU manager work", || faults::kubelet_features(site));
    steps.run("spare cycles are no pressure", || eviction::spare_cycles(site));
    steps.run("online load evicts level 1 before 5, but not past a budget", || {
        eviction::by_level_and_budget(site)
    });
    steps.run("the metrics count those evictions", || metrics::count_evictions(site));
    steps.run("a memory limit holds", || isolation::memory_limit(site, eviction::GUARDED));
    steps.finish()
}
crate::cluster_test!(
    a_node_lends_survives_faults_and_takes_back_under_cgroupfs,
    node(),
    timeout(600)
);

/// With a native scheduler: emulation is too slow to replace its pod along with the agent's.
fn a_node_evicts_a_culprit_drains_and_is_upgraded() -> Result<()> {
    let mut steps = Steps::default();
    let jobs = [interference::CULPRIT, HIGH];
    let Some(site) = &open(&mut steps, CGROUPFS, Scheduler::Native, &jobs) else {
        return steps.finish();
    };
    steps.run("proven interference evicts the culprit alone", || interference::evicts(site));
    steps.run("the switch drains the node", || lending::drains(site));
    steps.run("an upgrade and a rollback leave no gap", || lifecycle::rolls(site));
    steps.finish()
}
crate::cluster_test!(a_node_evicts_a_culprit_drains_and_is_upgraded, node(), long(), timeout(600));

fn the_guide_works_as_written() -> Result<()> {
    let site = Site::start(CGROUPFS, Scheduler::Native)?;
    guide::is_followed(&site)?;
    guide::objective_counts_only_where_listed(&site)
}
crate::cluster_test!(the_guide_works_as_written, node(), long(), timeout(600));

fn pods_keep_their_limits_under_colos_scheduler() -> Result<()> {
    let mut steps = Steps::default();
    let setup = Setup { kernel: Kernel::V7_3, ..CGROUPFS };
    let Some(site) = &open(&mut steps, setup, Scheduler::Native, &[LOW, HIGH]) else {
        return steps.finish();
    };
    steps.run("a CPU limit holds, and batch yields", || {
        site.with_config(&[("cpu.scheduler", "'colo'")], || {
            let loaded = site.node.sh("cat /sys/kernel/sched_ext/root/ops")?;
            anyhow::ensure!(loaded.trim() == "colo", "the scheduler is {loaded}");
            isolation::cpu_limit(site).and_then(|()| isolation::holds(site))
        })
    });
    steps.finish()
}
crate::cluster_test!(pods_keep_their_limits_under_colos_scheduler, node(), long(), timeout(600));

fn a_node_lends_and_is_restored_under_systemd() -> Result<()> {
    let mut steps = Steps::default();
    let jobs = [HIGH];
    let Some(site) = &open(&mut steps, SYSTEMD, Scheduler::Pod, &jobs) else {
        return steps.finish();
    };
    steps.run("with NRI, a pod has its class before it starts", || isolation::classed(site, &jobs));
    steps.run("batch is idled and paced", || isolation::holds(site));
    steps.run("the kubelet restarts after the agent's SIGKILL", || faults::agent_killed(site));
    steps.run("resize and the static CPU manager work", || faults::kubelet_features(site));
    steps.run("an uninstall is refused while batch remains", || lifecycle::refuses(site));
    steps.run("an uninstall leaves the node as it was", || lifecycle::restores(site));
    steps.finish()
}
crate::cluster_test!(a_node_lends_and_is_restored_under_systemd, node(), long(), timeout(900));

/// The agent has the chart's own defaults here, so it requests nothing.
fn a_node_keeps_to_what_each_pod_asked_for_and_is_restored_without_a_hook() -> Result<()> {
    let mut steps = Steps::default();
    let setup = Setup { nri: true, jvm: true, eviction_hard: 40, ..CGROUPFS };
    let mut site = None;
    steps.run("a node joins", || Site::start(setup, Scheduler::Native).map(|it| site = Some(it)));
    let Some(site) = &site else { return steps.finish() };
    if !steps.run("the agent reads pods as its node", || limits::install_as_node(site)) {
        return steps.finish();
    }
    steps.run("a JVM sizes its heap by its container's limit", || limits::jvm(site));
    steps.run("limits hold in every mode, and come with the agent", || limits::in_every_mode(site));
    steps.run("a pod keeps its grace period, and holds up no other", || pressure::grace(site));
    let mut used = 0;
    steps.run("batch is killed and marked before the kubelet acts", || {
        pressure::before_the_kubelet(site).map(|mebibytes| used = mebibytes)
    });
    steps.run("removal with no hook restores the node", || lifecycle::without_a_hook(site));
    steps.run("without Colo, the kubelet evicts the service", || pressure::control(site, used));
    steps.finish()
}
crate::cluster_test!(
    a_node_keeps_to_what_each_pod_asked_for_and_is_restored_without_a_hook,
    node(),
    long(),
    timeout(900)
);
