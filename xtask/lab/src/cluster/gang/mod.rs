//! Pod groups under the real scheduler, on nodes that have neither a kubelet nor an agent.

mod affinity;
mod batch;
mod case;
mod claims;
pub mod contention;
pub mod fairness;
mod faults;
mod group;
mod kills;
pub mod large;
mod life;
mod membership;
mod refusal;
mod rivals;
mod room;
mod sharing;
mod team;

use anyhow::Result;
use serde_json::json;

use self::{
    case::{Case, SMALL, WHOLE_NODE},
    group::Group,
    refusal::{Refusal, STUCK},
};
use super::{Steps, extender::Rig};

/// Priority classes of one value. A pod of the second never preempts.
const HIGH: &str = "high";
const HIGH_NEVER: &str = "high-never";

/// A case's name, which is also its namespace and its pool of nodes, and what it does.
type Entry = (&'static str, fn(Case) -> Result<()>);

const TOGETHER: &[Entry] = &[
    ("affinity-met", affinity::met),
    ("affinity-broken", affinity::broken),
    ("anti-affinity-met", affinity::anti_met),
    ("anti-affinity-broken", affinity::anti_broken),
    ("both-met", affinity::both_met),
    ("both-with-affinity-broken", affinity::both_with_affinity_broken),
    ("both-with-anti-affinity-broken", affinity::both_with_anti_broken),
    ("both-broken", affinity::both_broken),
    ("terms-contradict", affinity::contradiction),
    ("outsider-meets-a-term", affinity::outsider),
    ("terms-match-their-own-pod", affinity::own_terms),
    ("gated-member", affinity::gated),
    ("group-missing", membership::group_missing),
    ("bad-min-member", membership::bad_min_member),
    ("late-members", membership::late),
    ("member-behind-another-gate", membership::foreign_gate),
    ("replaced-member", membership::replaced),
    ("mixed-priority", membership::mixed_priority),
    ("higher-member-never-preempts", membership::never_preempts),
    ("unfit-group-blocks-nobody", room::passed_over),
    ("stock-scheduler-splits-groups", room::stock_splits),
    ("batch-avoids-closed-nodes", batch::closed_nodes),
    ("spare-members", batch::spare),
    ("release-after-eviction", batch::release),
    ("parked-member-deleted", faults::member_deleted),
    ("reserved-node-lost", faults::node_lost),
    ("reserved-room-taken", faults::room_taken),
    ("bind-refused", faults::bind_refused),
    ("undo-meets-a-budget", faults::undo_refused),
    ("pool-scaled-to-zero", affinity::no_nodes_yet),
    ("cron-runs-overlap", life::overlapping_runs),
    ("overbooked-after-all", rivals::overbooked),
    ("cause-is-named", room::cause_is_named),
    ("failed-attempt-pins-no-volume", claims::pins_nothing),
];

/// Any pod that binds makes the scheduler retry, which would hide a missed wake-up in these.
const ALONE: &[Entry] = &[
    ("member-before-its-target", affinity::before_its_target),
    ("two-groups-on-room-for-one", room::two_groups),
    ("preempts-only-if-it-fits", room::preemption),
    ("victims-would-come-back", rivals::replacements),
    ("stuck-volumes-block-nobody", claims::never_provisioned),
    ("schedulers-race-for-a-gpu", rivals::race),
];

fn groups_are_placed_all_or_nothing() -> Result<()> {
    let rig = &Rig::start()?;
    let _stock = rig.start_stock_scheduler()?;
    for (name, policy) in [(HIGH, "PreemptLowerPriority"), (HIGH_NEVER, "Never")] {
        let class = json!({"metadata": {"name": name}, "value": 1000, "preemptionPolicy": policy});
        rig.create("/apis/scheduling.k8s.io/v1/priorityclasses", &class)?;
    }
    let first = Case::open(rig, "both-schedulers-run")?;
    first.add_nodes(0..1)?;
    first.place(first.pod("colo", SMALL))?;
    first.place(first.pod("stock", SMALL).for_stock_scheduler())?;

    let step = |&(name, run): &Entry| (name, move || run(Case::open(rig, name)?));
    let mut steps = Steps::default();
    steps.side_by_side(TOGETHER.iter().map(step));
    for (name, run) in ALONE.iter().map(step) {
        steps.run(name, run);
    }
    steps.finish()
}
crate::cluster_test!(groups_are_placed_all_or_nothing, timeout(240));

fn groups_end_whole_or_empty_after_kills() -> Result<()> {
    let rig = &mut Rig::start()?;
    let mut steps = Steps::default();
    kills::story(rig, &mut steps);
    steps.finish()
}
crate::cluster_test!(groups_end_whole_or_empty_after_kills, long(), timeout(300));

fn groups_stay_whole_or_empty_all_their_lives() -> Result<()> {
    life::story(&mut Rig::start()?, 1, 40)
}
crate::cluster_test!(groups_stay_whole_or_empty_all_their_lives, timeout(240));

fn groups_stay_whole_or_empty_under_more_seeds() -> Result<()> {
    let rig = &mut Rig::start()?;
    (2..6).try_for_each(|seed| life::story(rig, seed, 60))
}
crate::cluster_test!(groups_stay_whole_or_empty_under_more_seeds, long(), timeout(900));
