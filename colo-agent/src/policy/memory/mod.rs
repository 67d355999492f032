//! Memory: shelter for online work, and a ladder of measures against batch.

pub(crate) mod ladder;
pub(crate) mod shelter;
#[cfg(test)]
mod tests;
mod track;
mod trend;

use crate::report::api::Health;

const MIB: u64 = 1 << 20;

/// How much page cache batch may keep however full the node is. With less it could not even run
/// its programs, and would load the disk.
fn cache_floor(total: u64) -> u64 {
    total / 20
}

pub(crate) fn support(has_controller: bool, hybrid: bool) -> Health {
    const LOST: &str = "so nothing is protected, reclaimed or capped; batch is still evicted when \
                        memory runs out";
    match (has_controller, hybrid) {
        (true, _) => Health::ENFORCED,
        (false, true) => Health::unsupported(
            format!("the memory controller is on cgroup v1, {LOST}"),
            "switch to cgroup v2: boot with systemd.unified_cgroup_hierarchy=1",
        ),
        (false, false) => Health::unsupported(
            format!("cgroup v2 has no memory controller here, {LOST}"),
            "boot with systemd.unified_cgroup_hierarchy=1, and without cgroup_disable=memory",
        ),
    }
}
