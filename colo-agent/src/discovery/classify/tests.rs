use colo_core::config::Config;

use super::*;

/// `rules` are (cgroup, level), with level 0 for online. sshd runs in `admin/ssh`.
fn inventory(leaves: &[&str], rules: &[(&str, u8)], overrides: &[(&str, u8)]) -> Inventory {
    let rule = |(cgroup, level): &(&str, u8)| match level {
        0 => format!("[[workload]]\ncgroup = '{cgroup}'\nclass = 'online'\n"),
        _ => format!("[[workload]]\ncgroup = '{cgroup}'\nclass = 'batch'\nlevel = {level}\n"),
    };
    let config = Config::parse(&rules.iter().map(rule).collect::<String>()).unwrap();
    let overrides = overrides.iter().map(|(path, level)| ((*path).into(), Level::new(*level)));
    let rules = Rules {
        sessions: &<_>::default(),
        jobs_per_user: 2,
        is_installed: |_| false,
        overrides: &overrides.collect(),
        config: &config.workloads,
        vitals: &Vitals(vec![("admin/ssh".into(), "sshd".into())]),
        containers: &Catalog::default(),
        kubelet: None,
    };
    classify(&rules, |parent| children(leaves, parent))
}

pub(in crate::discovery) fn children(
    leaves: &[&str],
    parent: &str,
) -> BTreeMap<String, Option<u64>> {
    let all = leaves.iter().flat_map(|leaf| cgroup::ancestors(leaf).chain([*leaf]));
    let children = all.filter(|path| cgroup::parent(path) == parent);
    children.map(|path| (cgroup::name(path).into(), Some(1))).collect()
}

fn levels(inventory: &Inventory) -> Vec<(&str, u8)> {
    let all = inventory.workloads.iter();
    all.map(|workload| (workload.path.as_str(), workload.level.map_or(0, Level::get))).collect()
}

#[test]
fn with_no_rule_units_containers_and_top_level_cgroups_are_online() {
    let found =
        inventory(&["a/b", "docker/c1/x", "system.slice/x.slice/db.service/main"], &[], &[]);
    assert_eq!(
        levels(&found),
        [("a", 0), ("docker/c1", 0), ("system.slice/x.slice/db.service", 0)]
    );
}

#[test]
fn the_first_rule_wins_and_an_exception_covers_its_descendants() {
    let leaves = ["jobs/a/deep", "jobs/keep/deep"];
    let found = inventory(&leaves, &[("jobs/keep", 0), ("jobs/*/**", 2)], &[]);
    let batch: Vec<_> = found.batch().map(|(workload, _)| workload.path.as_str()).collect();
    assert_eq!(batch.len(), 1, "{batch:?}");
    assert!(cgroup::is_within(batch[0], "jobs/a"));
}

#[test]
fn batch_inside_batch_has_its_own_level() {
    let found = inventory(&["b/low", "b/x"], &[("b", 3), ("b/low", 1), ("**", 0)], &[]);
    assert_eq!(levels(&found), [("b", 3), ("b/low", 1)]);
}

#[test]
fn batch_is_split_around_online_work_whichever_is_named_first() {
    let leaves = ["b/low", "b/x", "b/deep/db/wal", "b/deep/y"];
    let expected =
        [("b", 0), ("b/deep", 0), ("b/deep/db", 0), ("b/deep/y", 2), ("b/low", 1), ("b/x", 2)];
    let (batch, low, db) = (("b", 2), ("b/low", 1), ("b/deep/db", 0));
    for (rules, overrides) in [
        (&[db, batch, low][..], &[][..]),
        (&[batch, low, db], &[]),
        (&[low, db], &[batch]),
        (&[batch, low], &[db]),
    ] {
        let found = inventory(&leaves, rules, overrides);
        assert_eq!(levels(&found), expected, "{rules:?} and {overrides:?}");
        assert_eq!((found.split.len(), found.refused.len()), (2, 0));
    }
}

#[test]
fn online_work_in_the_batch_slice_is_never_paused_or_killed() {
    let leaves = ["colo.slice/a/db", "colo.slice/db", "colo.slice/job"];
    let found = inventory(&leaves, &[("colo.slice/db", 0), ("colo.slice/a/db", 0)], &[]);
    let spared = found.workloads.iter().filter(|it| it.options.evict() == Evict::Never);
    let spared: Vec<_> = spared.map(|it| (it.path.as_str(), it.options.may_pause())).collect();
    assert_eq!(spared, [("colo.slice/a", false), ("colo.slice/db", false)]);
}

#[test]
fn roots_logins_are_never_batch_even_before_the_first() {
    let (root, user) = ("user.slice/user-0.slice/session-1.scope", "user.slice/user-9.slice");
    for leaves in [&[user][..], &[root, user]] {
        for pattern in ["user.slice", "user.slice/*"] {
            let found = inventory(leaves, &[(pattern, 3)], &[]);
            assert!(found.batch().map(|(it, _)| it.path.as_str()).eq([user]), "{found:?}");
        }
    }
    assert_eq!(inventory(&[root], &[], &[(root, 3)]).batch().count(), 0);
}

#[test]
fn roots_session_has_the_rule_of_the_users_job_or_service_that_opened_it() {
    let text = "[[workload]]\ncgroup = 'user.slice/user-9.slice'\nlevel = 1\nevict = 'never'\npause = false";
    let (config, session) =
        (Config::parse(text).unwrap(), "user.slice/user-0.slice/session-1.scope");
    for origin in
        ["user.slice/user-9.slice", "user.slice/user-9.slice/colo-run-level5-7-9-make.scope"]
    {
        let rules = Rules {
            sessions: &[(session.into(), (1, origin.into()))].into(),
            jobs_per_user: 2,
            is_installed: |_| false,
            overrides: &BTreeMap::new(),
            config: &config.workloads,
            vitals: &Vitals::default(),
            containers: &Catalog::default(),
            kubelet: None,
        };
        let found = classify(&rules, |parent| children(&[session, origin], parent));
        let (own, level) = found.batch().find(|(it, _)| it.path == session).expect(origin);
        assert_eq!(
            (level.get(), own.options.evict(), own.options.may_pause()),
            (1, Evict::Never, false)
        );
    }
}

#[test]
fn an_override_outranks_a_rule_and_reaches_any_depth() {
    let found = inventory(&["a", "p/q/r"], &[("a", 3)], &[("a", 0), ("p/q/r", 5)]);
    assert_eq!(levels(&found), [("a", 0), ("p", 0), ("p/q/r", 5)]);
}

#[test]
fn a_cgroup_that_holds_a_vital_process_stays_online() {
    let found = inventory(&["admin/ssh", "admin2"], &[("admin*", 3)], &[]);
    assert_eq!(levels(&found), [("admin", 0), ("admin2", 3)]);
    assert!(found.refused[0].1.contains("sshd"), "{:?}", found.refused);
}

#[test]
fn everything_in_the_batch_slice_is_batch_at_the_level_in_its_name() {
    let job = "colo.slice/colo-run-level1-77-1.scope".to_owned();
    let found = inventory(&[&job, "colo.slice/other.service/sub"], &[], &[]);
    assert_eq!(levels(&found), [("colo.slice", 3), (&job, 1), ("colo.slice/other.service", 3)]);
}

#[test]
fn no_rule_makes_the_batch_slice_online() {
    for pattern in ["colo.slice", "*.slice", "**"] {
        let found = inventory(&["colo.slice/job/inner"], &[(pattern, 0)], &[]);
        assert_eq!(levels(&found), [("colo.slice", 3), ("colo.slice/job", 3)]);
        assert!(
            matches!(&found.refused[..], [(_, why)] if why.contains("always batch")),
            "{:?}",
            found.refused
        );
    }
}

#[test]
fn a_rule_that_matches_nothing_is_warned_of() {
    let found = inventory(&["a"], &[("a", 3), ("typo", 3)], &[]);
    assert_eq!(found.warnings.len(), 1);
    assert!(found.warnings[0].contains("typo"));
}

#[test]
fn pods_are_workloads_and_only_started_willing_ones_are_batch() {
    let batch = Pod { is_batch: true, level: Level::new(2), name: "job".into(), ..Pod::default() };
    let exempt = Pod { exemption: Some("it is critical".into()), ..Pod::default() };
    let pods = Pods::from([("1".into(), batch.clone()), ("2".into(), batch), ("3".into(), exempt)]);
    let leaves = [
        "k8s/kubepods/besteffort/pod1/sandbox",
        "k8s/kubepods/besteffort/pod2",
        "k8s/kubepods/pod3/sandbox",
        "k8s/kubepods/pod4/sandbox",
    ];
    let walk = |text: &str, is_lending: bool| {
        let config = Config::parse(text).unwrap();
        let asks = is_lending.then_some(&config.kubernetes);
        let rules = Rules {
            sessions: &<_>::default(),
            jobs_per_user: 2,
            is_installed: |_| false,
            overrides: &BTreeMap::new(),
            config: &config.workloads,
            vitals: &Vitals::default(),
            containers: &Catalog::default(),
            kubelet: Some(Kubelet {
                root: "k8s/kubepods",
                pods: &pods,
                config: asks,
                namespaces: &["shop".into()].into(),
            }),
        };
        let found = classify(&rules, |parent| children(&leaves, parent));
        let levels = levels(&found)
            .into_iter()
            .map(|(path, level)| format!("{}:{level}", cgroup::name(path)));
        (levels.collect::<Vec<_>>().join(" "), found.refused.len())
    };
    assert_eq!(walk("", false), ("pod1:0 pod2:0 pod3:0 pod4:0".into(), 0));
    assert_eq!(walk("", true), ("pod1:2 pod3:0 pod4:0".into(), 0));
    let rule = "[[workload]]\ncgroup = 'k8s/kubepods/*'\nclass = 'batch'";
    assert_eq!(walk(rule, true), ("pod1:2 pod3:0".into(), 2));
}

#[test]
fn a_users_jobs_are_adopted_up_to_a_limit_and_gain_nothing_over_a_rule() {
    let (slice, apps) = (Place::UserSlice(7).path(), Place::UserManager(7).path());
    let job = |parent: &str, pid| format!("{parent}/colo-run-level5_never-{pid}-9.scope");
    let leaves = [job(&slice, 1), job(&apps, 2), job(&apps, 3), job(&apps, 4)];
    let leaves = leaves.each_ref().map(String::as_str);
    let found = inventory(&leaves, &[("user.slice/**", 0)], &[]);
    let batch = Vec::from_iter(found.batch().map(|(job, level)| (job.path.as_str(), level.get())));
    assert_eq!(batch, [(leaves[0], 5), (leaves[1], 5), (leaves[2], 5)]);
    assert!(found.batch().skip(1).all(|(job, _)| job.options.evict() == Evict::Memory));
    let found = inventory(&leaves, &[(&slice, 2)], &[]);
    assert!(found.batch().count() == 4 && found.batch().all(|(_, level)| level.get() == 2));
}
