//! What the kernel prints.

use std::fs;

use colo_common::kernel::delay::Offsets;
use colo_core::model::{Cgroup, Device, IoLimit, Knob};
use colo_fuzz::{bytes, check, text};

use crate::kernel::{
    cgroup::ReadCgroup,
    io::{Counters, Queue},
    memory,
    pressure::Pressure,
    quota,
    resctrl::Schemata,
};

const UNREAD: &str = "it cannot be read";

#[test]
fn resctrl_schemata() {
    text(
        check!(),
        1000,
        &["    L3:0=7ff;2=0f0\n    MB:0= 50;2=100\n", "L3CODE:0=f\nL2:0=3"],
        |text| {
            let schemata = Schemata::parse(text).ok_or(UNREAD)?;
            assert_eq!(Schemata::parse(&schemata.lines().join("\n")), Some(schemata));
            Ok::<_, &str>(())
        },
    );
}

#[test]
fn meminfo() {
    let meminfo = "MemTotal: 900 kB\nMemFree: 80 kB\nMemAvailable: 70 kB\nActive(file): 6 kB\n\
                   AnonPages: 5 kB\nShmem: 4 kB\nSwapFree: 3 kB\nHugetlb: 2 kB\n";
    text(check!(), 1000, &[meminfo], |text| {
        memory::parse_meminfo(text).map(|node| assert!(node.total > 0)).ok_or(UNREAD)
    });
}

#[test]
fn pressure() {
    let pressure = "some avg10=0.00 avg60=0.10 total=123\nfull avg10=0.00 avg60=0.00 total=45\n";
    text(check!(), 500, &[pressure], |text| Pressure::parse(text).map(drop).ok_or(UNREAD));
}

#[test]
fn diskstats() {
    text(check!(), 1000, &["   8  0 sda 11 12 13 14 15 16 17 18 0 20 21\n"], |text| {
        Counters::parse_diskstats(text).since(&Counters::default());
        Queue::parse(text.split_once("sda").ok_or(UNREAD)?.1).map(drop).ok_or(UNREAD)
    });
}

#[test]
fn cgroup_files() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("file");
    fs::write(dir.path().join("memory.current"), "4096\n").unwrap();
    for name in ["cpu.stat", "memory.stat", "memory.events", "io.stat", "io.max", "io.cost.qos"] {
        std::os::unix::fs::symlink(&file, dir.path().join(name)).unwrap();
    }
    let cgroup = Cgroup::at(dir.path().into()).unwrap();
    let samples = [
        "usage_usec 9\nnr_throttled 2\nthrottled_usec 30\nnr_bursts 0\nhigh 1\nmax 2\n",
        "shmem 1\nactive_anon 2\ninactive_anon 3\nactive_file 4\ninactive_file 5\n",
        "7:0 8:0 rbytes=1 wbytes=2 rios=3 wios=4\n",
        "8:0 rbps=max wbps=1000 enable=1 ctrl=auto min=1.00\n",
    ];
    text(check!(), 500, &samples, |text| {
        fs::write(&file, text).unwrap();
        quota::throttling(&cgroup);
        memory::limits_met(&cgroup);
        Counters::of_cgroup(&cgroup);
        cgroup.knob(Knob::IoMax(Device(8, 0), IoLimit::Wbps));
        cgroup.knob(Knob::CostQos(Device(8, 0)));
        memory::usage(&cgroup).map(|it| assert!(it.inactive <= it.cache)).ok_or(UNREAD)
    });
}

/// The least that has every offset. Each member is of type 1, which has all the inner members.
fn btf() -> Vec<u8> {
    const STRUCTS: [&str; 10] = [
        "inner flags cfs_rq run_delay last_queued parent",
        "file_lock fl_type fl_start fl_end",
        "inode i_ino i_sb",
        "super_block s_dev",
        "task_struct pid prio cpus_mask thread_info cgroups se sched_info",
        "css_set dfl_cgrp",
        "cgroup kn self",
        "cgroup_subsys_state cgroup",
        "kernfs_node id",
        "cfs_rq rq",
    ];
    let (mut types, mut names) = (Vec::new(), vec![0]);
    let count = |length: usize| u32::try_from(length).unwrap();
    for words in STRUCTS.into_iter().chain(["rq clock cpu curr"]) {
        let members = count(words.split(' ').count() - 1);
        for (index, name) in (0..).zip(words.split(' ')) {
            types.push(count(names.len()));
            types.extend(if index == 0 { [4 << 24 | members, 64] } else { [1, 64 * index] });
            names.extend(name.bytes().chain([0]));
        }
    }
    let size = count(types.len() * 4);
    let words = [0x1_eb9f, 24, 0, size, size, count(names.len())].into_iter().chain(types);
    words.flat_map(u32::to_ne_bytes).chain(names).collect()
}

#[test]
fn type_information() {
    bytes(check!(), 2000, &[btf()], |input| Offsets::from_btf(input, 4).map(drop));
}
