use colo_common::units::Share;
use proptest::prelude::*;

use super::*;
use crate::model::Member;

/// Two NUMA nodes of two cores each. CPU `n` and CPU `n + 4` are siblings.
struct Host {
    members: Members,
    cores: Vec<Core>,
    suppressions: CpuSuppression,
    now: Duration,
    is_direct: bool,
}

impl Host {
    fn new() -> Self {
        let members = [("web", 0), ("low", 1), ("peer", 1), ("high", 5)];
        Self {
            members: members.into_iter().map(|(path, level)| Member::sample(path, level)).collect(),
            cores: (0..4)
                .map(|n| Core { cpus: CpuSet::from_iter([n, n + 4]), node: n / 2, cache: 0 })
                .collect(),
            suppressions: CpuSuppression::default(),
            now: Duration::ZERO,
            is_direct: true,
        }
    }

    /// After `seconds`, and harm by these culprits on these CPUs for these milliseconds.
    fn tick(&mut self, seconds: u64, blame: &[(&str, u32, u64)]) -> ControlPlan {
        let harm = self.harm("web", blame);
        self.answer(seconds, &[harm], &mut BTreeMap::new())
    }

    fn harm(&self, victim: &str, blame: &[(&str, u32, u64)]) -> Harm {
        let mut harm =
            Harm { victim: victim.into(), ran_ns: 1, tolerated_ns: 0, waits: <_>::default() };
        for &(path, cpu, millis) in blame {
            harm.waits.entry(path.into()).or_default().add(cpu, millis * 1_000_000, self.is_direct);
        }
        harm
    }

    fn answer(
        &mut self,
        seconds: u64,
        harms: &[Harm],
        victims: &mut BTreeMap<String, Window>,
    ) -> ControlPlan {
        self.now += Duration::from_secs(seconds);
        let allowed = |_: &str| (0..8).collect();
        let node = Node {
            members: &self.members,
            cores: &self.cores,
            allowed: &allowed,
            can_confine: &|_| true,
            floor: 400,
        };
        let mut measures = ControlPlan::default();
        self.suppressions.answer_all(harms, victims, &node, self.now, &mut measures);
        self.suppressions.hold(&node, self.now, &mut measures);
        measures
    }

    /// What is done to each workload, as text.
    fn after(&mut self, seconds: u64, blame: &[(&str, u32, u64)]) -> String {
        let measures = self.tick(seconds, blame);
        let cpus = measures.cpus.iter().map(|(path, (cpus, _))| format!("{path}:{cpus}"));
        let quotas = measures.quotas.iter().map(|(path, (quota, _))| format!("{path}@{quota}"));
        let needs = measures.needs.iter().map(|need| format!("evict {}", need.candidates[0].0));
        cpus.chain(quotas).chain(needs).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn cores_go_whole_then_quota_then_eviction_and_all_comes_back_in_steps() {
    let mut host = Host::new();
    assert_eq!(host.after(1, &[("low", 4, 9)]), "low:1-3,5-7");
    // Core 1 is the last of its NUMA node, so core 2 goes first.
    assert_eq!(host.after(1, &[("low", 1, 6), ("low", 2, 3)]), "low:1,3,5,7");
    assert_eq!(host.after(1, &[("low", 1, 9)]), "low:3,7");
    let on_its_last = [("low", 3, 9)];
    let steps = [(); 3].map(|()| host.after(1, &on_its_last));
    assert_eq!(steps, ["low:3,7 low@1000", "low:3,7 low@500", "low:3,7 low@400"]);
    for _ in 1..STRIKES {
        assert_eq!(host.after(1, &on_its_last), "low:3,7 low@400");
    }
    // A lesser delay beside a throttled workload is put down to the throttle.
    assert_eq!(host.after(1, &[("low", 3, 9), ("peer", 3, 6)]), "low:3,7 low@400 evict low");

    assert_eq!(host.after(9, &[]), "low:3,7 low@400");
    let steps = [(); 6].map(|()| host.after(2, &[]));
    assert_eq!(
        steps,
        ["low:3,7 low@500", "low:3,7 low@1000", "low:3,7", "low:1,3,5,7", "low:1-3,5-7", ""]
    );
}

#[test]
fn the_lowest_guilty_level_goes_first_and_the_innocent_never() {
    let mut host = Host::new();
    assert_eq!(host.after(1, &[("high", 0, 20), ("low", 0, 9), ("peer", 0, 1)]), "low:1-3,5-7");
    // Wherever its harm was done, the next culprit leaves the core that is already clear.
    assert_eq!(host.after(1, &[("high", 3, 20), ("peer", 3, 1)]), "high:1-3,5-7 low:1-3,5-7");
}

#[test]
fn a_newcomer_loses_no_more_than_a_quarter_however_many_cores_are_clear() {
    let mut host = Host::new();
    (0..3).for_each(|cpu| drop(host.tick(1, &[("low", cpu, 9)])));
    assert_eq!(host.after(1, &[("high", 3, 9)]), "high:1-3,5-7 low:3,7");
}

#[test]
fn waits_behind_online_confine_and_throttle_but_never_evict() {
    let mut host = Host { is_direct: false, ..Host::new() };
    let steps: Vec<_> = (0..30).map(|step| host.after(1, &[("low", step.min(3), 9)])).collect();
    assert_eq!(steps[29], "low:3,7 low@400");
    assert!(steps.iter().all(|step| !step.contains("evict")));
}

#[test]
fn a_confinement_that_makes_the_wait_worse_gives_way_to_a_quota() {
    let mut host = Host::new();
    assert_eq!(host.after(1, &[("low", 0, 9)]), "low:1-3,5-7");
    assert_eq!(host.after(1, &[("low", 1, 18)]), "low@4000");
    assert_eq!(host.after(1, &[("low", 1, 9)]), "low@2000");
}

/// With `low` just throttled to the floor, on the core of CPU 3.
fn at_the_floor() -> Host {
    let mut host = Host::new();
    let steps = [0, 1, 2, 3, 3, 3].map(|cpu| host.after(1, &[("low", cpu, 9)]));
    assert_eq!(steps[5], "low:3,7 low@400");
    host
}

#[test]
fn a_culprit_at_the_floor_does_not_keep_another_victim_from_its_answer() {
    let mut host = at_the_floor();
    let (first, second) = (host.harm("api", &[("low", 3, 9)]), host.harm("web", &[("high", 0, 9)]));
    let window = |harm: &Harm| {
        let mut window = Window::new(0, harm.waits.clone());
        (1..3).for_each(|used| window.add(used, harm.waits.clone()));
        (harm.victim.clone(), window)
    };
    let mut victims = BTreeMap::from([window(&first), window(&second)]);
    host.answer(1, std::slice::from_ref(&first), &mut victims);
    let has_evidence = |path| victims[path].harm(path, Share::percent(2)).is_some();
    assert_eq!(["api", "web"].map(has_evidence), [false, true]);
    assert!(host.answer(1, &[first, second], &mut victims).cpus.contains_key("high"));
}

#[test]
fn many_victims_bring_an_eviction_no_sooner_than_one() {
    let mut host = at_the_floor();
    let harms = ["a", "b", "c", "d", "e", "f"].map(|victim| host.harm(victim, &[("low", 3, 9)]));
    let evicts = [(); 5].map(|()| !host.answer(1, &harms, &mut BTreeMap::new()).needs.is_empty());
    assert_eq!(evicts, [false, false, false, false, true]);
}

#[test]
fn a_relapse_doubles_the_wait() {
    let mut host = Host::new();
    host.tick(1, &[("low", 0, 9)]);
    assert_eq!(host.after(10, &[]), "");
    host.tick(1, &[("low", 0, 9)]);
    assert_eq!(host.after(19, &[]), "low:1-3,5-7");
    assert_eq!(host.after(1, &[]), "");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn batch_keeps_its_floor_online_is_untouched_and_calm_frees_everyone(
        ticks in proptest::collection::vec((0..8u64, 0..4usize, 0..8u32), 0..60),
    ) {
        let mut host = Host::new();
        for (seconds, who, cpu) in ticks {
            let measures = host.tick(seconds, &[(["web", "low", "peer", "high"][who], cpu, 9)]);
            prop_assert!(!measures.cpus.contains_key("web") && !measures.quotas.contains_key("web"));
            prop_assert!(measures.quotas.values().all(|(quota, _)| *quota >= 400));
            for (cpus, _) in measures.cpus.values() {
                prop_assert!(!cpus.is_empty() && whole_cores(cpus, &host.cores) == *cpus);
            }
        }
        (0..20).for_each(|_| drop(host.tick(400, &[])));
        prop_assert!(host.suppressions.suppressions.is_empty() && host.suppressions.cleared.is_empty());
    }
}
