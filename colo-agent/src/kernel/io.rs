//! The io controller, and the counters of disks and cgroups.

use std::collections::BTreeMap;

use colo_core::model::{Cgroup, Device};
pub(crate) use colo_core::snapshot::io::{Controller, Flow, Flows, field, merge};

use super::disks::Disk;
use crate::kernel::{
    cgroup::{Hierarchies, ReadCgroup},
    file,
};

const SECTOR: u64 = 512;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters(pub BTreeMap<Device, Flows>);

impl Counters {
    /// What every device has completed.
    pub(crate) fn of_disks() -> Option<Self> {
        file::read("/proc/diskstats").map(|text| Self::parse_diskstats(&text))
    }

    /// What a cgroup and those below it have sent. `None` if it lacks the controller.
    pub(crate) fn of_cgroup(cgroup: &Cgroup) -> Option<Self> {
        cgroup.read("io.stat").map(|text| Self::parse_io_stat(&text))
    }

    pub(crate) fn parse_diskstats(text: &str) -> Self {
        let line = |line: &str| {
            let mut words = line.split_whitespace();
            let device = Device(words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            let mut numbers = words.skip(1).map(|word| word.parse::<u64>().ok());
            let mut flow = || {
                let (ios, sectors, millis) = (numbers.next()??, numbers.nth(1)??, numbers.next()??);
                Some(Flow { ios, bytes: sectors.saturating_mul(SECTOR), millis })
            };
            Some((device, [flow()?, flow()?]))
        };
        Self(text.lines().filter_map(line).collect())
    }

    fn parse_io_stat(text: &str) -> Self {
        let line = |line: &str| {
            // A device with no IO has no figures, and some kernels then leave out its newline too.
            let device = line.split(' ').map_while(|word| word.parse().ok()).last()?;
            let figure = |key| field(line, key)?.parse().ok();
            let flow =
                |ios, bytes| Some(Flow { ios: figure(ios)?, bytes: figure(bytes)?, millis: 0 });
            Some((device, [flow("rios", "rbytes")?, flow("wios", "wbytes")?]))
        };
        Self(text.lines().filter_map(line).collect())
    }

    /// Only the devices that had any IO. A counter that has wrapped or been reset gives none.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        let changes = self
            .0
            .iter()
            .map(|(device, now)| (*device, merge(*now, earlier.get(*device), u64::saturating_sub)));
        Self(changes.filter(|(_, flows)| *flows != Flows::default()).collect())
    }

    pub(crate) fn get(&self, device: Device) -> Flows {
        self.0.get(&device).copied().unwrap_or_default()
    }

    /// What a cgroup may have sent to `disk`, one of `all`. Not every stacked device passes on who
    /// sent a request, and what it has not passed on may have reached any disk below it.
    pub(crate) fn reaching(&self, disk: &Disk, all: &[Disk]) -> Flows {
        let layers = self.0.iter().filter(|(device, _)| disk.above.contains_key(device));
        let untraced = layers.map(|(layer, sent)| {
            let below = all.iter().filter(|it| it.above.contains_key(layer));
            below.fold(*sent, |left, it| merge(left, self.get(it.device), u64::saturating_sub))
        });
        untraced.fold(self.get(disk.device), |most, it| merge(most, it, u64::max))
    }
}

/// A device's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Queue {
    pub completed: u64,
    pub in_flight: u64,
}

impl Queue {
    pub(crate) fn of(device: Device) -> Option<Self> {
        Self::parse(&file::read(format!("/sys/dev/block/{device}/stat"))?)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let figure = |index| text.split_whitespace().nth(index)?.parse::<u64>().ok();
        Some(Self { completed: figure(0)?.wrapping_add(figure(4)?), in_flight: figure(8)? })
    }
}

pub(crate) fn find_controller(hierarchies: &Hierarchies) -> Controller {
    let root = hierarchies.root();
    let has = |root: &Cgroup, controller| root.lists("cgroup.controllers", controller);
    match root.filter(|root| has(root, "io")) {
        Some(root) => {
            Controller::V2 { has_memory: has(&root, "memory"), has_zfs: super::disks::has_zfs() }
        }
        None if hierarchies.cpu_v1.is_some() => Controller::V1,
        None => Controller::Missing,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_a_volume_is_sent_counts_only_where_it_can_have_gone() {
        let volume = Device(253, 0);
        let disks = [("sda", 0), ("sdb", 16)].map(|(name, minor)| Disk {
            above: [(volume, "dm-0".into())].into(),
            ..Disk::sample(name, minor)
        });
        let (some, none) = (Flow { ios: 9, bytes: 4096, millis: 0 }, Flow::default());
        // As on a RAID 5, its reads can be followed and its writes cannot.
        let sent = Counters([(volume, [some, some]), (disks[0].device, [some, none])].into());
        assert_eq!(sent.reaching(&disks[0], &disks), [some, some]);
        assert_eq!(sent.reaching(&disks[1], &disks), [none, some]);
        assert_eq!(sent.reaching(&Disk::sample("sdc", 32), &disks), [none, none]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn counters_are_found_among_other_fields(figures: [u32; 6], new in "( [a-q.]{1,6}=[0-9])*") {
            let [rios, rsectors, rms, wios, wsectors, wms] = figures.map(u64::from);
            let (rbytes, wbytes) = (rsectors * SECTOR, wsectors * SECTOR);
            let expected = |rms, wms| {
                let reads = Flow { ios: rios, bytes: rbytes, millis: rms };
                let writes = Flow { ios: wios, bytes: wbytes, millis: wms };
                Counters([(Device(8, 16), [reads, writes])].into())
            };
            let text = format!("   8  16 sdb {rios} 7 {rsectors} {rms} {wios} 7 {wsectors} {wms} 0 1\n");
            prop_assert_eq!(Counters::parse_diskstats(&text), expected(rms, wms));
            let queue = Queue { completed: rios + wios, in_flight: 0 };
            prop_assert_eq!(Queue::parse(text.split_once("sdb").unwrap().1), Some(queue));
            let text = format!(
                "8:0 \n7:1 8:16 rbytes={rbytes} wbytes={wbytes} rios={rios} wios={wios} dios=0{new}"
            );
            prop_assert_eq!(Counters::parse_io_stat(&text), expected(0, 0));
        }

        #[test]
        fn other_text_gives_no_change(text in "[0-9a-z:= \n]{0,80}") {
            for counters in [Counters::parse_diskstats(&text), Counters::parse_io_stat(&text)] {
                prop_assert_eq!(counters.since(&counters), Counters::default());
            }
        }
    }
}
