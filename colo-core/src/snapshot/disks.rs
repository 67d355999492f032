//! Whole disks.

use std::collections::BTreeMap;

use crate::model::Device;

/// A device that rests on no other, and so is where workloads meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub name: String,
    pub device: Device,
    /// By number: the names of the devices that rest on it or its partitions, at any height.
    pub above: BTreeMap<Device, String>,
    /// Whether it has a request queue, without which `io.cost` sees nothing.
    pub has_queue: bool,
    /// Whether the kernel times its requests.
    pub is_timed: bool,
    /// Whether it is an NVMe multipath device whose requests the kernel counts only on its paths.
    pub is_uncounted: bool,
}

impl Disk {
    /// Every device through which IO can reach it. The kernel counts a partition's under its disk.
    pub fn stack(&self) -> impl Iterator<Item = Device> {
        [self.device].into_iter().chain(self.above.keys().copied())
    }

    /// A plain disk, for simulations and tests.
    pub fn sample(name: &str, minor: u32) -> Self {
        let (name, device) = (name.into(), Device(8, minor));
        Self {
            name,
            device,
            above: BTreeMap::new(),
            has_queue: true,
            is_timed: true,
            is_uncounted: false,
        }
    }
}
