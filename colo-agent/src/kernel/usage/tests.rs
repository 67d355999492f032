use std::{path::Path, time::Duration};

use colo_common::kernel::Direction::{Egress, Ingress};
use colo_core::model::{Device, Traffic};
use proptest::prelude::*;

use super::*;

/// Finds the workload `w` among these files, each under its hierarchy.
fn place(root: &Path, files: &[(&str, &str)]) -> Place {
    for (file, text) in files {
        let (hierarchy, file) = file.split_once('/').unwrap();
        let dir = root.join(hierarchy).join("w");
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join(file), text).unwrap();
    }
    let [unified, cpu_v1, memory_v1] = ["v2", "cpu", "memory"].map(|it| Some(root.join(it)));
    Place::find(&Hierarchies { unified, cpu_v1, memory_v1, ..<_>::default() }, "w").unwrap()
}

#[test]
fn on_v2_cold_cache_is_left_out_and_stacked_disks_count_once() {
    let root = tempfile::tempdir().unwrap();
    let io = "8:0 rbytes=5 wbytes=6 rios=1 wios=1\n253:0 rbytes=5 wbytes=6 rios=1 wios=1";
    let files = [
        ("v2/cgroup.events", "populated 1"),
        ("v2/cpu.stat", "usage_usec 2500000"),
        ("v2/memory.current", "1000"),
        ("v2/memory.stat", "active_file 50\ninactive_file 300\nslab_reclaimable 100"),
        ("v2/io.stat", io),
    ];
    let mut devices = Devices::default();
    devices.disks.push(Device(8, 0));
    let reading = place(root.path(), &files).read(&devices, &Paced::default()).unwrap();
    let totals = [reading.cpu, reading.disk, reading.network].map(|it| Some(it?.total));
    assert_eq!(totals, [Some(Figure::measured(2.5)), Some(Figure::measured(11.0)), None]);
    assert_eq!(reading.memory, Some(Figure::measured(600.0)));

    let empty = place(root.path(), &[("v2/cgroup.events", "populated 0")]);
    assert!(empty.read(&devices, &Paced::default()).is_none());
}

#[test]
fn a_workload_on_v1_alone_is_read_there_or_else_estimated_from_its_processes() {
    let (root, pid) = (tempfile::tempdir().unwrap(), std::process::id().to_string());
    let unused = [("v2/cgroup.events", "populated 0"), ("v2/cpu.stat", "usage_usec 0")];
    let bare = place(root.path(), &[unused[0], unused[1], ("cpu/cgroup.procs", &pid)]);
    assert!(bare.cpu().unwrap().total.estimated);
    assert!(bare.memory().is_some_and(|it| it.estimated && it.value > 0.0));

    let stat = "total_active_anon 7\ntotal_active_file 2\ntotal_inactive_file 90";
    let files = [("cpu/cpuacct.usage", "3000000000"), ("memory/memory.stat", stat)];
    let accounted = place(root.path(), &files);
    assert_eq!(accounted.cpu().unwrap().total, Figure::measured(3.0));
    assert_eq!(accounted.memory(), Some(Figure::measured(9.0)));
}

#[test]
fn there_is_no_rate_across_a_reset_or_another_origin() {
    let start = Instant::now();
    let count = |seconds, total, id| {
        let at = start + Duration::from_secs(seconds);
        Some(Count { total: Figure::measured(total), origin: Origin::Cgroup(id), at })
    };
    assert_eq!(rate(count(0, 4.0, 1), count(2, 10.0, 1)), Some(Figure::measured(3.0)));
    for later in [count(2, 3.0, 1), count(2, 10.0, 2), count(0, 10.0, 1), None] {
        assert_eq!(rate(count(0, 4.0, 1), later), None);
    }
}

#[test]
fn the_pacer_counts_only_while_it_is_on_a_link() {
    let total = |links: &[_]| {
        let links = links.iter().map(|way| Subject::LinkOnline(2, *way));
        let subjects = links.chain([Egress, Ingress].map(|way| Subject::Workload(7, way)));
        let totals = subjects.map(|it| (it, Traffic { bytes: 10, ..Traffic::default() }));
        Some(Paced::of(&totals.collect(), Instant::now()).0.get(&7)?.total)
    };
    assert_eq!(total(&[]), None);
    assert_eq!(total(&[Egress]), Some(Figure::estimate(160.0)));
    assert_eq!(total(&[Egress, Ingress]), Some(Figure::measured(160.0)));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_nodes_figures_are_found_among_others(a: u32, b: u32, other in "[ -~\n]{0,60}") {
        let sum = f64::from(a) + f64::from(b);
        let stat = format!("cpu  1 2 3 {a} {b} 6 7 8 0 0\ncpu0 1\ncpu2 1\nintr 5\n{other}");
        prop_assert_eq!(node::idle_ticks(&stat), Some((2, sum)));
        let dev = format!("Inter-| Receive\n  eth0:{a} 1 0 0 0 0 0 0 {b} 1 0 0 0 0 0 0\n{other}");
        prop_assert_eq!(node::links(&dev).next(), Some(("eth0", sum * 8.0)));
        prop_assert_eq!(node::idle_ticks(&other), None);
    }
}
