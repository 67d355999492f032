use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::{config::WorkloadOptions, model::Pod};

fn job(path: &str, level: u8, evict: Evict) -> Member {
    let options = WorkloadOptions { evict: Some(evict), ..WorkloadOptions::default() };
    Member { options, ..Member::sample(path, level) }
}

fn need(cause: Cause, amount: u64, candidates: &[(&str, u64)]) -> Need {
    let candidates = candidates.iter().map(|(path, frees)| ((*path).into(), *frees)).collect();
    Need { cause, amount, candidates, within: None, evidence: "a need".into() }
}

fn interference() -> Need {
    need(Cause::Interference, 10, &[("a", 5), ("b", 4), ("c", 3)])
}

fn urgent(millis: u64) -> Need {
    let within = Some(Duration::from_millis(millis));
    Need { cause: Cause::Memory, amount: 4, within, evidence: "urgent".into(), ..interference() }
}

/// A node whose victims die only when told to.
#[derive(Default)]
struct Node {
    evictor: Evictor,
    config: Eviction,
    members: Members,
    empty: BTreeSet<String>,
    /// The pods that the API server will not evict.
    guarded: BTreeSet<String>,
    off: bool,
    now: Duration,
}

impl Node {
    fn of(members: impl IntoIterator<Item = Member>) -> Self {
        Self { members: members.into_iter().collect(), ..Self::default() }
    }

    /// `a` and `b` at level 1, and `c` at level 2.
    fn new() -> Self {
        Self::of(
            [("a", 1), ("b", 1), ("c", 2)].map(|(path, level)| job(path, level, Evict::Always)),
        )
    }

    /// The same as pods, of which the API server refuses some.
    fn of_pods(guarded: &[&str]) -> Self {
        let pod = |it: &Member| {
            let pod = Pod { name: it.path.clone(), grace: Some(3), ..Pod::default() };
            Member { pod: Some(pod.into()), ..it.clone() }
        };
        let guarded = guarded.iter().map(|path| (*path).into()).collect();
        Self { guarded, ..Self::of(Self::new().members.iter().map(pod)) }
    }

    /// One tick, so many milliseconds after the last. Says what happened.
    fn after(&mut self, millis: u64, needs: &[Need]) -> String {
        self.now += Duration::from_millis(millis);
        let Self { evictor, config, members, empty, guarded, off, now } = self;
        let is_populated = &|member: &Member| !empty.contains(&member.path);
        let view = View { now: *now, config, members, needs, off: *off, is_populated };
        let restarts = evictor.review(&view).into_iter();
        let mut said: Vec<_> = restarts.map(|(path, time)| format!("{path} {time:?}")).collect();
        let (victims, unmet) = evictor.choose(&view);
        said.extend(unmet.into_iter().map(|(_, obstacle)| obstacle.reason));
        for victim in victims {
            said.push(format!("evict {} in {:?}", victim.member.path, victim.grace));
            evictor.begin(*now, victim);
        }
        for Victim { member, is_asked_for, .. } in evictor.victims().cloned().collect::<Vec<_>>() {
            let is_refused = is_asked_for && guarded.contains(&member.path);
            let fate = if is_refused { Fate::Refused } else { Fate::Alive };
            let fate = if is_populated(&member) { fate } else { Fate::Gone };
            said.extend(evictor.advance(&view, &member.path, fate).map(|step| format!("{step:?}")));
        }
        said.join("; ")
    }

    fn dies(&mut self, path: &str) {
        self.empty.insert(path.into());
        assert!(self.after(100, &[]).starts_with("Gone"));
    }
}

#[test]
fn a_refused_pod_is_passed_over_at_once_and_asked_for_again_later() {
    let (mut node, needs) = (Node::of_pods(&["a", "b"]), [interference()]);
    node.config.max_per_hour = 1;
    assert_eq!(node.after(0, &needs), "evict a in 3s; Refused");
    assert_eq!(node.after(100, &needs), "evict b in 3s; Refused");
    assert_eq!(node.after(100, &needs), "evict c in 3s");
    assert_eq!(node.after(22_900, &needs), "", "the kubelet is to end it");
    assert_eq!(node.after(100, &needs), "Kill(None)");
    assert!(node.evictor.refused().eq(["a", "b"]));
    node.after(8_000, &[]);
    assert_eq!(node.evictor.refused().count(), 0);
}

#[test]
fn a_pod_keeps_its_own_grace_period_and_holds_up_only_what_its_end_will_cure() {
    let pod = |it: &Member| {
        let grace = Some(if it.path == "a" { 120 } else { 3600 });
        Member { pod: Some(Pod { grace, ..Pod::default() }.into()), ..it.clone() }
    };
    let mut node = Node::of(Node::new().members.iter().map(pod));
    let load = |amount| [need(Cause::Load, amount, &[("a", 5), ("b", 4), ("c", 3)])];
    assert_eq!(node.after(0, &load(5)), "evict a in 120s");
    assert_eq!(node.after(60_000, &load(5)), "", "its end will be enough");
    assert_eq!(node.after(100, &load(6)), "evict b in 300s");
    assert_eq!(node.after(100, &load(12)), "", "the load has not been sampled since");

    let elsewhere = Need { candidates: vec![("c".into(), 4)], ..urgent(0) };
    assert_eq!(node.after(100, &[elsewhere]), "evict c in 0ns; Kill(Some(\"urgent\"))");
    node.dies("c");
    let of_b = Need { candidates: vec![("b".into(), 4)], ..urgent(0) };
    assert_eq!(node.after(100, &[of_b]), "Kill(Some(\"urgent\"))");
    assert!(node.evictor.is_terminating("a") && !node.evictor.is_terminating("b"));
}

#[test]
fn within_a_level_a_pod_that_breaks_no_group_goes_first() {
    // The first victim and its evidence, with these in a group, and those of them spare.
    let first = |grouped: &[&str], spare: &[&str]| {
        let pod = |it: &Member| {
            let group = grouped.contains(&it.path.as_str()).then(|| "train".to_owned());
            let pod = Pod { group, is_spare: spare.contains(&it.path.as_str()), ..Pod::default() };
            Member { pod: Some(pod.into()), ..it.clone() }
        };
        let mut node = Node::of(Node::new().members.iter().map(pod));
        node.after(0, &[interference()]);
        let victim = node.evictor.victims().next().unwrap();
        format!("{}: {}", victim.member.path, victim.evidence)
    };
    for (said, victim, ending) in [
        (first(&[], &[]), "a:", "50% of what is needed"),
        (first(&["a"], &[]), "b:", "it breaks no pod group, unlike 1 at that level"),
        (first(&["a", "b"], &["b"]), "b:", "it breaks no pod group, unlike 1 at that level"),
        (first(&["a", "c"], &["a"]), "a:", "50% of what is needed"),
        // Not `c`, which is of a higher level.
        (first(&["a", "b"], &[]), "a:", "group train, for want of a victim that breaks none"),
    ] {
        assert!(said.starts_with(victim) && said.ends_with(ending), "{said}");
    }
}

#[test]
fn only_memory_that_cannot_wait_overrides_a_refusal() {
    let (mut node, needs) = (Node::of_pods(&["a", "b", "c"]), [interference()]);
    for _ in 0..3 {
        assert!(node.after(100, &needs).ends_with("Refused"));
    }
    assert_eq!(node.after(100, &needs), "the API server does not evict /a, /b, /c");
    assert_eq!(node.after(100, &[urgent(2000)]), "evict a in 0ns; Kill(None)");
}

#[test]
fn load_evicts_until_it_is_met_with_only_a_new_sample_between() {
    let (mut node, needs) = (Node::of_pods(&[]), [Need { cause: Cause::Load, ..interference() }]);
    node.config.max_per_hour = 1;
    for path in ["a", "b", "c"] {
        assert_eq!(node.after(200, &needs), format!("evict {path} in 3s"));
        node.dies(path);
        assert_eq!(node.after(2000, &needs), "");
    }
}

#[test]
fn one_at_a_time_with_a_grace_period_and_a_cool_down() {
    let (mut node, needs) = (Node::new(), [interference()]);
    assert_eq!(node.after(0, &needs), "evict a in 10s");
    assert_eq!(node.after(9_900, &needs), "");
    assert_eq!(node.after(100, &[]), "Kill(None)");
    assert_eq!(node.after(40_000, &needs), "");
    node.dies("a");
    assert_eq!(node.after(29_900, &needs), "");
    assert_eq!(node.after(100, &needs), "evict b in 10s");
    node.dies("b");
    assert_eq!(node.after(60_000, &[]), "");
}

#[test]
fn only_willing_batch_with_something_to_free_is_a_victim() {
    let mut node = Node::of([
        job("web", 0, Evict::Always),
        job("slice", 1, Evict::Always),
        job("slice/never", 1, Evict::Never),
        job("empty", 1, Evict::Always),
        Member::sample("default", 5),
    ]);
    node.empty.insert("empty".into());
    for (path, cause, outcome) in [
        ("web", Cause::Memory, "web is not batch"),
        ("gone", Cause::Memory, "gone is not batch"),
        ("slice", Cause::Memory, "slice holds other workloads"),
        ("slice/never", Cause::Memory, "slice/never has evict = \"never\""),
        ("empty", Cause::Memory, "empty has nothing to free"),
        ("default", Cause::Interference, "default may be evicted only for memory"),
        ("default", Cause::Memory, "evict default in 10s"),
    ] {
        assert_eq!(node.after(100, &[need(cause, 1, &[(path, 1)])]), outcome);
    }
}

#[test]
fn a_need_with_no_victim_does_not_hold_up_another() {
    let hopeless = Need { candidates: Vec::new(), ..urgent(1000) };
    let mut node = Node::new();
    node.config.grace = "0".parse().unwrap();
    let said = node.after(0, &[interference(), hopeless]);
    assert_eq!(said, "no batch workload would help; evict a in 0ns; Kill(None)");
}

#[test]
fn the_rate_limit_holds_up_all_but_an_urgent_need() {
    let (mut node, needs) = (Node::new(), [interference()]);
    node.config.max_per_hour = 1;
    node.after(0, &needs);
    node.dies("a");
    assert_eq!(node.after(60_000, &needs), "the limit of 1 an hour is reached");
    assert_eq!(node.after(100, &[urgent(60_000)]), "evict b in 10s");
    node.dies("b");
    assert_eq!(node.after(3_600_000, &needs), "evict c in 10s");
}

#[test]
fn an_urgent_need_waits_only_as_long_as_it_can_afford() {
    let mut node = Node::new();
    assert_eq!(node.after(0, &[interference(), urgent(4000)]), "evict a in 2s");
    assert_eq!(node.after(100, &[urgent(1000)]), "");
    assert_eq!(node.after(500, &[urgent(500)]), "Kill(Some(\"urgent\"))");
    assert_eq!(node.after(100, &[urgent(0)]), "", "the last victim is not gone yet");
    node.dies("a");
    assert_eq!(node.after(10, &[urgent(0)]), "", "nothing has been measured since");
    assert_eq!(node.after(100, &[urgent(100_000)]), "", "there is time for the cool-down");
    assert_eq!(node.after(100, &[urgent(300)]), "evict b in 0ns; Kill(None)");
}

#[test]
fn a_victim_is_spared_if_its_class_its_rule_or_the_switch_changes() {
    for (member, off, why) in [
        (job("a", 0, Evict::Always), false, "it is not batch"),
        (job("a", 1, Evict::Memory), false, "it may be evicted only for memory"),
        (job("a", 1, Evict::Always), true, "eviction is turned off"),
    ] {
        let mut node = Node::new();
        node.after(0, &[interference()]);
        (node.members, node.off) = (Members::from_iter([member]), off);
        assert_eq!(node.after(10_000, &[urgent(0)]), format!("Spared({why:?})"));
        assert_eq!(node.after(10_000, &[]), "");
    }
}

#[test]
fn a_victim_that_is_only_restarted_is_left_alone_for_longer_each_time() {
    let (mut node, needs) = (Node::new(), [need(Cause::Interference, 1, &[("a", 1), ("c", 1)])]);
    for seconds in [600, 1200, 2400] {
        assert_eq!(node.after(1000, &needs), "evict a in 10s");
        node.dies("a");
        node.empty.clear();
        assert_eq!(node.after(5000, &[]), format!("a {seconds}s"));
        assert_eq!(node.after(seconds * 1000 - 500, &needs), "evicting only gets it restarted: a");
    }
    assert_eq!(node.after(0, &[urgent(60_000)]), "evict a in 10s");
    node.dies("a");
    node.after(121_000, &[]);
    node.empty.clear();
    assert_eq!(node.after(100, &needs), "evict a in 10s", "a later run is no restart");
}

#[test]
fn a_victim_that_outlives_the_kill_is_passed_over() {
    let (mut node, needs) = (Node::new(), [urgent(0)]);
    assert_eq!(node.after(0, &needs), "evict a in 0ns; Kill(None)");
    assert_eq!(node.after(900, &needs), "");
    assert_eq!(node.after(58_000, &[]), "", "without haste it has a minute");
    assert_eq!(node.after(100, &needs), "Stuck");
    assert_eq!(node.after(100, &needs), "evict b in 0ns; Kill(None)");
    node.empty.insert("a".into());
    node.dies("b");
    assert!(node.evictor.stuck().is_empty());
}

#[test]
fn a_memory_round_takes_what_the_need_takes_and_spares_what_would_not_help() {
    let round = |amount, sizes: [u64; 3]| {
        let candidates = ["a", "b", "c"].into_iter().zip(sizes).collect::<Vec<_>>();
        let mut node = Node::new();
        let said = node.after(0, &[need(Cause::Memory, amount, &candidates)]);
        said.replace(" in 10s", "")
    };
    assert_eq!(round(100, [60, 50, 500]), "evict a; evict b");
    assert_eq!(round(300, [250, 1, 1]), "evict a");
    assert_eq!(round(300, [1, 1, 250]), "evict c");
    assert_eq!(round(300, [3, 3, 3]), "batch holds too little to help");
}

#[test]
fn a_kill_that_the_config_forbids_is_no_fault() {
    let members = Members::from_iter([Member::sample("a", 1)]);
    let (config, needs) = (&Eviction::default(), &[interference()]);
    let is_populated = &|_: &Member| true;
    let view =
        View { now: Duration::ZERO, config, members: &members, needs, off: false, is_populated };
    let (victims, unmet) = Evictor::default().choose(&view);
    assert!(victims.is_empty() && matches!(unmet[..], [(_, Obstacle { fix: None, .. })]));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_round_frees_a_tenth_from_the_lowest_level_that_can_and_with_no_victim_to_spare(
        jobs in proptest::collection::vec((1..=3u8, 1..100u64), 1..8),
        amount in 1..1500u64,
    ) {
        let all = || jobs.iter().enumerate();
        let mut node = Node::of(all().map(|(i, job)| Member::sample(&i.to_string(), job.0)));
        let candidates = all().map(|(i, job)| (i.to_string(), job.1)).collect();
        node.after(0, &[Need { amount, candidates, ..urgent(0) }]);
        let taken = node.evictor.victims().map(|it| jobs[it.member.path.parse::<usize>().unwrap()]);
        let (levels, sizes): (BTreeSet<u8>, Vec<u64>) = taken.unzip();

        let of_level = |level| jobs.iter().filter(|job| job.0 == level).map(|job| job.1).sum::<u64>();
        let lowest = (1..=3).find(|level| of_level(*level) * 10 >= amount);
        prop_assert_eq!(levels, BTreeSet::from_iter(lowest));
        let freed: u64 = sizes.iter().sum();
        prop_assert!(sizes.iter().all(|size| freed * 10 >= amount && freed - size < amount));
    }
}

#[test]
fn a_drain_keeps_each_grace_period_whatever_is_needed_and_never_kills_a_pod() {
    for (mut node, last) in [
        (Node::new(), Step::Kill(None)),
        (Node::of_pods(&[]), Step::Spared("its grace period is over".into())),
    ] {
        let needs = [urgent(0)];
        let view = |seconds| View {
            now: Duration::from_secs(seconds),
            config: &node.config,
            members: &node.members,
            needs: &needs,
            off: true,
            is_populated: &|_| true,
        };
        let victim = node.evictor.drained(&view(0), "a", "asked").unwrap();
        node.evictor.is_draining = true;
        node.evictor.begin(Duration::ZERO, victim);
        let steps = [2, 60].map(|seconds| node.evictor.advance(&view(seconds), "a", Fate::Alive));
        assert_eq!(steps, [None, Some(last)]);
    }
}
