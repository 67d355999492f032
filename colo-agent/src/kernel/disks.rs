//! The machine's whole disks, and the device-mapper and RAID devices that rest on each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use colo_core::model::Device;
pub(crate) use colo_core::snapshot::disks::Disk;

pub(crate) const SYS_BLOCK: &str = "/sys/block";

/// By name. A device can vanish between any two reads, and is then left out.
pub(crate) fn find(sys_block: &Path) -> Vec<Disk> {
    let read = |name: &str, file: &str| {
        fs::read_to_string(sys_block.join(name).join(file)).unwrap_or_default().trim().to_owned()
    };
    let below: BTreeMap<_, _> = entries(sys_block)
        .map(|name| {
            let slaves = sys_block.join(&name).join("slaves");
            let wholes = entries(&slaves).filter_map(|slave| whole(&slaves.join(slave)));
            (name, wholes.collect::<BTreeSet<_>>())
        })
        .collect();
    let is_storage = |name: &str| {
        let is_image = || name.starts_with("loop") && read(name, "ro") == "1";
        !["ram", "zram"].iter().any(|memory| name.starts_with(memory))
            && read(name, "size") != "0"
            && read(name, "hidden") != "1"
            && !is_image()
    };
    // The paths of nvme0n1 are nvme0c0n1 and so on. Finding partitions has read from one of them.
    let is_uncounted = |name: &str| {
        let has_counted = |name: &str| read(name, "stat").split_whitespace().any(|it| it != "0");
        let head = name.strip_prefix("nvme").and_then(|it| it.split_once('n'));
        let is_path = |other: &&String| {
            head.is_some_and(|(subsystem, namespace)| {
                other.starts_with(&format!("nvme{subsystem}c"))
                    && other.ends_with(&format!("n{namespace}"))
            })
        };
        read(name, "queue/iostats") != "0"
            && below.keys().filter(is_path).any(|path| has_counted(path))
            && !has_counted(name)
    };
    let lowest = below.iter().filter(|(name, slaves)| slaves.is_empty() && is_storage(name));
    let mut disks: BTreeMap<_, _> = lowest
        .filter_map(|(name, _)| {
            let is_uncounted = is_uncounted(name);
            let disk = Disk {
                is_uncounted,
                name: name.clone(),
                device: read(name, "dev").parse().ok()?,
                above: BTreeMap::new(),
                has_queue: sys_block.join(name).join("mq").exists(),
                is_timed: read(name, "queue/iostats") != "0" && !is_uncounted,
            };
            Some((name, disk))
        })
        .collect();
    for (name, slaves) in below.iter().filter(|(_, slaves)| !slaves.is_empty()) {
        let Ok(device) = read(name, "dev").parse() else { continue };
        let (mut unseen, mut seen) = (Vec::from_iter(slaves), BTreeSet::new());
        while let Some(slave) = unseen.pop() {
            if let Some(disk) = disks.get_mut(slave) {
                disk.above.insert(device, name.clone());
            } else if seen.insert(slave) {
                unseen.extend(below.get(slave).into_iter().flatten());
            }
        }
    }
    disks.into_values().collect()
}

/// The disks that a device, or a partition, rests on.
pub(crate) fn under(device: Device) -> Vec<Disk> {
    let name = whole(format!("/sys/dev/block/{device}").as_ref());
    let is_below = |disk: &Disk| {
        name.iter().any(|it| *it == disk.name || disk.above.values().any(|above| above == it))
    };
    find(SYS_BLOCK.as_ref()).into_iter().filter(is_below).collect()
}

/// What tells a disk from another that gets its name at a later boot.
pub(crate) fn identity(name: &str) -> String {
    let read = |file| fs::read_to_string(Path::new(SYS_BLOCK).join(name).join(file)).ok();
    let id = ["wwid", "device/wwid", "serial", "size"].into_iter().find_map(read);
    id.unwrap_or_default().trim().into()
}

/// ZFS issues its IO from threads of its own, so none of it is charged to a workload.
pub(crate) fn has_zfs() -> bool {
    let mounts = || crate::kernel::file::read("/proc/self/mounts").unwrap_or_default();
    Path::new("/sys/module/zfs").exists()
        && mounts().lines().any(|it| it.split(' ').nth(2) == Some("zfs"))
}

fn entries(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// The name of the device that `link` points to or, if that is a partition, of its disk.
fn whole(link: &Path) -> Option<String> {
    let dir = link.canonicalize().ok()?;
    let dir = if dir.join("partition").exists() { dir.parent()? } else { &dir };
    Some(dir.file_name()?.to_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_multipath_device_that_counts_nothing_is_not_timed() {
        let root = tempfile::tempdir().unwrap();
        let is_timed = |stat: &str| {
            for (name, stat, hidden) in [("nvme1n2", stat, "0"), ("nvme1c0n2", "41 0 9", "1")] {
                let dir = root.path().join(name);
                fs::create_dir_all(&dir).unwrap();
                for (file, text) in [("dev", "259:1"), ("stat", stat), ("hidden", hidden)] {
                    fs::write(dir.join(file), text).unwrap();
                }
            }
            find(root.path()).iter().map(|disk| disk.is_timed).collect::<Vec<_>>()
        };
        assert_eq!([is_timed("0 0 0"), is_timed("7 0 2")], [[false], [true]]);
    }

    #[test]
    fn disks_are_found_behind_partitions_raid_and_lvm() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        let names = ["sda", "sdb", "sdc", "md0", "dm-0", "dm-1", "zram0", "loop0", "loop1"];
        for (minor, name) in names.iter().enumerate() {
            write(&format!("{name}/dev"), &format!("8:{minor}\n"));
        }
        write("sda/sda2/partition", "2\n");
        write("sdc/queue/iostats", "0\n");
        write("loop0/size", "0\n");
        write("loop1/ro", "1\n");
        for (upper, lower) in
            [("md0", "sda/sda2"), ("md0", "sdb"), ("dm-0", "md0"), ("dm-1", "sdb")]
        {
            let (slaves, lower) = (root.path().join(upper).join("slaves"), root.path().join(lower));
            fs::create_dir_all(&slaves).unwrap();
            std::os::unix::fs::symlink(&lower, slaves.join(lower.file_name().unwrap())).unwrap();
        }
        let found = find(root.path()).into_iter().map(|disk| {
            format!("{} {} {:?}", disk.name, disk.is_timed, Vec::from_iter(disk.above.values()))
        });
        assert_eq!(
            found.collect::<Vec<_>>(),
            [r#"sda true ["md0", "dm-0"]"#, r#"sdb true ["md0", "dm-0", "dm-1"]"#, "sdc false []"]
        );
    }
}
