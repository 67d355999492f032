//! Memory: protection for online work, and escalating measures against batch.

pub mod escalation;
pub mod protection;
#[cfg(test)]
mod tests;
mod track;
mod trend;

use std::collections::BTreeSet;

use crate::{
    config::Evict,
    model::{Health, Member, Members, cgroup},
};

const MIB: u64 = 1 << 20;
/// Fewer refaults between two readings than this are noise.
const REFAULTS: u64 = 64;

/// How much page cache batch may keep however full the node is. With less it could not even run
/// its programs, and would load the disk.
fn cache_floor(total: u64) -> u64 {
    total / 20
}

/// The largest batch workloads with no `evict = "never"` in them. Such work keeps its own OOM score
/// while any of those runs, since with more a large job could go before a small one that may be
/// evicted. After that it must still go before online work.
pub fn oom_victims(members: &Members, runs: impl Fn(&Member) -> bool) -> Vec<&Member> {
    let batch = || members.batch().map(|(member, _)| member);
    let spared = batch().filter(|it| it.options.evict() == Evict::Never);
    let spared: BTreeSet<_> =
        spared.flat_map(|it| cgroup::ancestors(&it.path).chain([it.path.as_str()])).collect();
    let is_victim = |path: &str| {
        !spared.contains(path) && members.get(path).is_some_and(|it| it.level.is_some())
    };
    let mut victims: Vec<_> = batch()
        .filter(|it| is_victim(&it.path) && !cgroup::ancestors(&it.path).any(is_victim))
        .collect();
    if !spared.is_empty() && !victims.iter().any(|it| runs(it)) {
        // One that holds online work may not be paused either.
        let is_last = |it: &&Member| spared.contains(&*it.path) && it.may_pause && !it.holds_others;
        victims.extend(batch().filter(is_last));
    }
    victims
}

pub fn support(has_controller: bool, hybrid: bool) -> Health {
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
