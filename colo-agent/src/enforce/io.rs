//! Readies disks for `io.max`.

use std::collections::BTreeSet;

use super::Enforcer;
use crate::{cgroup::Cgroup, sense::disks::Device};

impl Enforcer {
    /// From Linux 6.10, a device's first write to any `io.max` waits until its queue is empty. That
    /// must not fall to the control loop when the queue is at its longest, so this makes one that
    /// names no limit, and so changes none.
    pub(crate) fn prepare_io_max(&mut self, batch: &Cgroup, devices: impl Iterator<Item = Device>) {
        let devices: BTreeSet<_> = devices.collect();
        self.ready_for_io_max.retain(|device| devices.contains(device));
        for device in devices {
            if !self.ready_for_io_max.contains(&device)
                && batch.write("io.max", &format!("{device} \n")).is_ok()
            {
                self.ready_for_io_max.insert(device);
            }
        }
    }
}
