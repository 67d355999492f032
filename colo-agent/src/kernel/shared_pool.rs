//! The CPUs that the kubelet's static CPU manager has not given to single pods.

use colo_core::model::{CpuSet, Members, cgroup};

use crate::kernel::{cgroup::ReadCgroup, file};

/// How many pods are asked. A pod that is starting has no container yet.
const PODS_ASKED: usize = 4;

/// `None` without that manager. It gives the whole pool to each container that is not Guaranteed.
pub(crate) fn read(members: &Members) -> Option<CpuSet> {
    let is_in_pool = |path: &str| {
        let group = cgroup::name(cgroup::parent(path));
        group.contains("besteffort") || group.contains("burstable")
    };
    let pods = members.iter().filter(|member| member.pod.is_some() && is_in_pool(&member.path));
    let containers = pods.take(PODS_ASKED).flat_map(|pod| pod.cgroup.children());
    containers.filter(|container| container.is_populated()).find_map(|container| {
        container.read("cpuset.cpus")?.parse().ok().filter(|cpus: &CpuSet| !cpus.is_empty())
    })
}

/// How many of the online CPUs are outside `pool`, and how many seconds those have been idle.
pub(crate) fn idle_outside(pool: &CpuSet) -> Option<(usize, f64)> {
    let (count, ticks) = idle_ticks_outside(&file::read("/proc/stat")?, pool);
    Some((count, ticks as f64 / procfs::ticks_per_second() as f64))
}

fn idle_ticks_outside(stat: &str, pool: &CpuSet) -> (usize, u64) {
    let idle = file::lines_after(stat, "cpu").filter_map(|line| {
        let (number, times) = line.split_once(' ')?;
        number.parse().ok().filter(|cpu| !pool.contains(cpu))?;
        let idle_and_iowait = times.split_whitespace().skip(3).take(2);
        Some(idle_and_iowait.filter_map(|it| it.parse().ok()).fold(0, u64::saturating_add))
    });
    idle.fold((0, 0), |(count, all), ticks| (count + 1, ticks.saturating_add(all)))
}

#[test]
fn only_the_cpus_outside_the_pool_are_counted() {
    let stat = "cpu  9 9 9 99 9\ncpu0 1 1 1 10 1\ncpu1 1 1 1 20 2 7\ncpu12 1 1 1 30 3\nctxt 5\n";
    assert_eq!(idle_ticks_outside(stat, &"0".parse().unwrap()), (2, 55));
}
