use std::fs;

use colo_core::{
    model::{Cgroup, Knob, Knobs, Rank, Setting},
    policy::cpu::{Plan, Ranking},
};

use super::*;
use crate::kernel::{cgroup::ReadCgroup, file::faults};

/// Such a workload has no process, or came while the disk was full.
#[test]
fn a_workload_that_never_reached_the_journal_is_forgotten_too() {
    let dir = tempfile::tempdir().unwrap();
    let journal = Journal::open(&dir.path().join("missing")).unwrap();
    let mut enforcer = Enforcer::with(journal, Log::default());
    let one = BTreeMap::from([("job".to_owned(), Cgroup::at(dir.path().into()).unwrap())]);
    for plan in [one, BTreeMap::new()] {
        enforcer.offer_to_oom_killer(&plan, false);
        enforcer.idle_threads(&plan);
        assert_eq!([enforcer.offered.len(), enforcer.idled.len()], [plan.len(); 2]);
    }
}

/// A directory that stands for one cgroup, and an enforcer with a journal of its own.
struct Fake {
    cgroup: Cgroup,
    enforcer: Enforcer,
    _dirs: [tempfile::TempDir; 2],
}

impl Fake {
    fn with(files: &[(&str, &str)]) -> Self {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        files.iter().for_each(|(file, text)| fs::write(dirs[0].path().join(file), text).unwrap());
        let enforcer = Enforcer::with(Journal::open(dirs[1].path()).unwrap(), Log::default());
        Self { cgroup: Cgroup::at(dirs[0].path().into()).unwrap(), enforcer, _dirs: dirs }
    }

    fn plan(&self, values: &[(Knob, &str)]) -> Knobs {
        let setting = |(knob, value): &(Knob, &str)| {
            let [workload, value, action, evidence] = ["job", value, "", ""].map(String::from);
            ((self.cgroup.clone(), *knob), Setting { workload, value, action, evidence })
        };
        values.iter().map(setting).collect()
    }
}

#[test]
fn no_failed_read_or_write_loses_an_original() {
    const FILES: [(&str, &str); 7] = [
        ("cgroup.controllers", "cpu"),
        ("cgroup.freeze", "0"),
        ("cpu.max", "90000 100000"),
        ("cpuset.cpus", "0-3"),
        ("memory.high", "max"),
        ("cpu.idle", "0"),
        ("cpu.weight", "250"),
    ];
    let mut problems = 0;
    for seed in 0..40 {
        let (mut fake, mut random) = (Fake::with(&FILES), fastrand::Rng::with_seed(seed));
        let knobs = fake.plan(&[
            (Knob::Freeze, "1"),
            (Knob::Quota, "1000 100000"),
            (Knob::Cpus, "1"),
            (Knob::High, "4096"),
        ]);
        let ranking = Ranking { cgroup: fake.cgroup.clone(), rank: Rank::Idle, reason: "".into() };
        let ranks = Plan { ranks: [("job".into(), ranking)].into(), ..Plan::default() };
        let mut pass = |is_wanted: bool| {
            fake.enforcer.apply_knobs(&if is_wanted { knobs.clone() } else { Knobs::new() });
            fake.enforcer.apply_cpu(&if is_wanted { ranks.clone() } else { Plan::default() });
            fake.enforcer.finish_pass().len()
        };
        for is_wanted in [true, true, false, true, false] {
            problems += faults::during(&mut random, || pass(is_wanted));
        }
        assert!((0..100).any(|_| pass(false) == 0), "seed {seed}");
        for (file, original) in FILES {
            assert_eq!(fake.cgroup.read(file).unwrap(), original, "{file}, with seed {seed}");
        }
        assert_eq!(*fake.enforcer.journal.originals(), <_>::default());
    }
    assert!(problems > 0, "no fault struck");
}

#[test]
fn a_pods_limit_only_lowers_a_file_and_is_never_undone() {
    for (knob, none, ours, lower) in [
        (Knob::MemoryLimit, "max", "8388608", "4194304"),
        (Knob::CpuLimit, "max 100000", "50000 100000", "20000 100000"),
    ] {
        for (found, expected) in [(none, ours), (lower, lower)] {
            let fake = Fake::with(&[(knob.file(), found)]);
            let limits = PodLimits { knobs: fake.plan(&[(knob, ours)]), are_binding: true };
            assert!(limits::apply_limits(&limits, &fake.enforcer.log).is_empty());
            assert_eq!(fake.cgroup.knob(knob).unwrap(), expected);
            assert_eq!(*fake.enforcer.journal.originals(), <_>::default());
        }
    }
}
