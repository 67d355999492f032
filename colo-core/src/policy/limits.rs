//! Whose traffic the packet path tells apart, and under which limit each is.
//!
//! A limit belongs to a cgroup, and is for the total of everything below it, but for what has a
//! limit of its own in that direction. One set at run time outranks a rule's.

use std::collections::BTreeMap;

use colo_common::{
    kernel::Direction,
    units::{Level, Rate},
};

use crate::model::{Workload, cgroup, overrides::Caps};

/// A workload, or any other cgroup that has a limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    pub path: String,
    /// `None` if it exists only on cgroup v1.
    pub id: Option<u64>,
    pub level: Option<Level>,
    /// By [`Direction`].
    pub bounds: [Option<Bound>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bound {
    pub rate: Rate,
    /// The id of the cgroup whose limit it is.
    pub owner: Option<u64>,
}

impl Tenant {
    /// Whether anything may hold its packets back.
    pub fn is_held(&self) -> bool {
        self.level.is_some() || self.bounds != [None; 2]
    }

    pub fn rate(&self, direction: Direction) -> Option<Rate> {
        self.bounds[direction as usize].map(|bound| bound.rate)
    }

    /// Its limit, unless that is shared with a cgroup above it.
    pub fn own_rate(&self, direction: Direction) -> Option<Rate> {
        self.bounds[direction as usize].filter(|it| it.owner == self.id).map(|bound| bound.rate)
    }
}

pub fn name(direction: Direction) -> &'static str {
    match direction {
        Direction::Egress => "egress",
        Direction::Ingress => "ingress",
    }
}

/// `find` gives the v2 id of a cgroup that exists.
pub fn tenants(
    workloads: &[Workload],
    live: &BTreeMap<String, Caps>,
    mut find: impl FnMut(&str) -> Option<Option<u64>>,
) -> Vec<Tenant> {
    // In this order, a cgroup comes after all those above it.
    let mut known: BTreeMap<&str, Option<&Workload>> =
        live.keys().map(|path| (path.as_str(), None)).collect();
    known.extend(workloads.iter().map(|workload| (workload.path.as_str(), Some(workload))));
    let mut tenants = BTreeMap::<&str, Tenant>::new();
    for (path, workload) in known {
        let Some(id) = workload.map(|it| it.id).or_else(|| find(path)) else { continue };
        let outer = cgroup::ancestors(path).find_map(|above| tenants.get(above));
        let bounds = Direction::BOTH.map(|direction| {
            let rate = match live.get(path).and_then(|caps| caps.of(direction)) {
                Some(cap) => cap.0,
                None => workload.and_then(|workload| workload.options.limit(direction)),
            };
            let own = rate.map(|rate| Bound { rate, owner: id });
            own.or_else(|| outer?.bounds[direction as usize])
        });
        let level = workload.map_or(outer.and_then(|outer| outer.level), |it| it.level);
        tenants.insert(path, Tenant { path: path.into(), id, level, bounds });
    }
    tenants.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::WorkloadOptions, model::Source};

    /// Each tenant as `path level egress/owner ingress/owner`. An id is the length of the path.
    fn resolve(live: &[(&str, &str, &str)]) -> Vec<String> {
        let workload = |path: &str, level, egress: &str| Workload {
            path: path.into(),
            id: Some(path.len() as u64),
            name: None,
            pod: None,
            level: Level::new(level),
            source: Source::Default,
            options: WorkloadOptions { egress: egress.parse().ok(), ..WorkloadOptions::default() },
        };
        let workloads = [workload("s/job", 2, "9Mbit"), workload("s/www", 0, "")];
        let live = live.iter().map(|(path, egress, ingress)| {
            (
                (*path).to_owned(),
                Caps { egress: egress.parse().ok(), ingress: ingress.parse().ok() },
            )
        });
        let find = |path: &str| (path != "gone").then_some(Some(path.len() as u64));
        let show = |Tenant { path, level, bounds, .. }| {
            let [egress, ingress] = bounds.map(|bound: Option<Bound>| {
                bound.map_or("-".into(), |it| format!("{}/{}", it.rate, it.owner.unwrap()))
            });
            format!("{path} {} {egress} {ingress}", level.map_or(0, Level::get))
        };
        tenants(&workloads, &live.collect(), find).into_iter().map(show).collect()
    }

    #[test]
    fn run_time_outranks_a_rule_one_direction_at_a_time() {
        assert_eq!(resolve(&[("s/job", "", "1Mbit")])[0], "s/job 2 9Mbit/5 1Mbit/5");
        assert_eq!(resolve(&[("s/job", "2Mbit", "")])[0], "s/job 2 2Mbit/5 -");
        assert_eq!(resolve(&[("s/job", "none", "")])[0], "s/job 2 - -");
    }

    #[test]
    fn a_limit_is_shared_by_all_below_it_that_have_none_of_their_own() {
        let got = resolve(&[("s", "1Mbit", "2Mbit"), ("gone", "1Mbit", "")]);
        assert_eq!(
            got,
            ["s 0 1Mbit/1 2Mbit/1", "s/job 2 9Mbit/5 2Mbit/1", "s/www 0 1Mbit/1 2Mbit/1"]
        );
    }

    #[test]
    fn a_limited_part_of_a_workload_keeps_its_class() {
        assert_eq!(resolve(&[("s/job/a", "", "1Mbit")])[1], "s/job/a 2 9Mbit/5 1Mbit/7");
    }
}
