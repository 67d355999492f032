//! Readies disks for `io.max`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use colo_core::model::{Cgroup, Device};

use super::Enforcer;
use crate::{actuator::cgroup::WriteCgroup, kernel::io::Queue};

/// After this much of a pass, the other devices are left for the next.
const BUDGET: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Readiness {
    ready: BTreeSet<Device>,
    /// How many requests each of the others had completed at the last look.
    completed: BTreeMap<Device, u64>,
}

impl Readiness {
    /// The queue of a device that has hung, such as a lost network volume, never empties.
    fn will_drain(&mut self, device: Device, queue: Queue) -> bool {
        let earlier = self.completed.insert(device, queue.completed);
        queue.in_flight == 0 || earlier.is_some_and(|earlier| earlier != queue.completed)
    }
}

impl Enforcer {
    /// From Linux 6.10, a device's first write to any `io.max` waits until its queue is empty. That
    /// must not fall to the fast loop when the queue is at its longest, so this makes one that
    /// names no limit, and so changes none.
    pub(super) fn prepare_io_max(&mut self, batch: &Cgroup, devices: impl Iterator<Item = Device>) {
        let devices: BTreeSet<_> = devices.collect();
        let (state, start) = (&mut self.io_max, Instant::now());
        state.ready.retain(|device| devices.contains(device));
        state.completed.retain(|device, _| devices.contains(device));
        for device in devices.into_iter().take_while(|_| start.elapsed() < BUDGET) {
            if !state.ready.contains(&device)
                && Queue::of(device).is_some_and(|queue| state.will_drain(device, queue))
                && batch.write("io.max", &format!("{device} \n")).is_ok()
            {
                state.ready.insert(device);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_waited_for_only_if_it_is_idle_or_moving() {
        let mut state = Readiness::default();
        let looks = [(7, 2), (7, 2), (8, 2), (8, 0)].map(|(completed, in_flight)| {
            state.will_drain(Device(8, 0), Queue { completed, in_flight })
        });
        assert_eq!(looks, [false, false, true, true]);
    }
}
