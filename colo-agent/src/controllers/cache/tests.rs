//! The real controller, policy and actuator, against the model of resctrl and a tree of plain files.

mod properties;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

use colo_common::units::Level;
use colo_core::{
    config::{self, Config},
    model::{Health, Inventory, Source, State, Workload},
};
use tempfile::TempDir;

use super::*;
use crate::{
    actuator::{CacheGroups, Enforcer, SlowOutcome},
    kernel::{
        cgroup::Hierarchies,
        resctrl::model::{Hardware, Model},
    },
};

struct Node {
    model: Model,
    dir: TempDir,
    /// The threads of each cgroup.
    cgroups: BTreeMap<String, Vec<u32>>,
    next_thread: u32,
    now: Duration,
    config: config::Cache,
    inventory: Inventory,
    culprits: BTreeSet<String>,
    enforcer: Enforcer,
    controller: Cache,
}

impl Node {
    fn new(hardware: Hardware, keys: &str) -> Self {
        // The journal syncs each write, which only a disk is slow at.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        fs::create_dir(dir.path().join("state")).unwrap();
        Self {
            model: Model::new(hardware),
            enforcer: Enforcer::for_cache_tests(&dir.path().join("state")),
            dir,
            cgroups: BTreeMap::new(),
            next_thread: 100,
            now: Duration::ZERO,
            config: Config::parse(&format!("[cache]\n{keys}")).unwrap().cache,
            inventory: Inventory::default(),
            culprits: BTreeSet::new(),
            controller: Cache::default(),
        }
    }

    /// Level 0 is online.
    fn classify(&mut self, path: &str, level: u8) {
        self.inventory.workloads.retain(|workload| workload.path != path);
        self.inventory.workloads.push(Workload {
            path: path.into(),
            id: Some(1),
            name: None,
            pod: None,
            level: Level::new(level),
            source: Source::Override,
            options: <_>::default(),
        });
    }

    /// A workload with one thread, which is returned.
    fn start(&mut self, path: &str, level: u8) -> u32 {
        self.classify(path, level);
        self.spawn(path, None)
    }

    /// A thread is born in the groups of its parent.
    fn spawn(&mut self, cgroup: &str, parent: Option<u32>) -> u32 {
        self.next_thread += 1;
        let mut kernel = self.model.kernel();
        let place = parent.and_then(|parent| kernel.threads.get(&parent).cloned());
        kernel.threads.insert(self.next_thread, place.unwrap_or_default());
        self.cgroups.entry(cgroup.into()).or_default().push(self.next_thread);
        self.next_thread
    }

    fn plan(&mut self) -> Result<CacheGroups> {
        let root = self.dir.path().join("cgroup");
        for (path, threads) in &self.cgroups {
            fs::create_dir_all(root.join(path))?;
            let text: String = threads.iter().map(|thread| format!("{thread}\n")).collect();
            fs::write(root.join(path).join("cgroup.threads"), text)?;
        }
        let inputs = Inputs {
            now: self.now,
            config: &self.config,
            hierarchies: &Hierarchies { unified: Some(root), ..<_>::default() },
            inventory: &self.inventory,
            culprits: &self.culprits,
            wants_audit: self.enforcer.wants_cache_audit(),
        };
        self.now += Duration::from_secs(1);
        self.controller.groups(&self.model, &inputs)
    }

    fn try_pass(&mut self) -> Result<Health> {
        let groups = self.plan()?;
        let outcome = SlowOutcome {
            failed: self.enforcer.apply_cache(&self.model, groups),
            ..<_>::default()
        };
        Ok(self.controller.report(&outcome, &mut <_>::default()).health.remove(0))
    }

    /// One pass a second, none of which may be refused anything.
    fn run(&mut self, seconds: u64) -> Health {
        let healths = (0..seconds).map(|_| self.try_pass().unwrap());
        let health = healths.reduce(|_, later| later).unwrap();
        assert_eq!(self.enforcer.finish_pass(), [""; 0]);
        assert_eq!(self.model.kernel().refused, [""; 0]);
        health
    }

    /// As after SIGKILL: only the kernel and the journal are left.
    fn crash(&mut self) {
        self.enforcer = Enforcer::for_cache_tests(&self.dir.path().join("state"));
        self.controller = Cache::default();
    }

    fn restore(&mut self) {
        self.enforcer.release_cache(Some(&self.model));
        assert_eq!(self.enforcer.finish_pass(), [""; 0]);
        assert_eq!(fs::read_dir(self.dir.path().join("state")).unwrap().count(), 0);
    }

    fn group_of(&self, thread: u32) -> String {
        self.model.kernel().threads[&thread].0.clone()
    }

    /// What the thread may use of the first cache.
    fn share_of(&self, thread: u32) -> String {
        let group = self.group_of(thread);
        let values = self.model.kernel().groups[&group].values.clone();
        let values = values.iter().filter(|((_, id), _)| *id == 0).map(|(&(name, _), value)| {
            if name == "MB" { format!("MB={value}") } else { format!("{name}={value:x}") }
        });
        values.collect::<Vec<_>>().join(" ")
    }
}

#[track_caller]
fn assert_health(health: &Health, state: State, phrase: &str) {
    assert!(health.state == state && health.to_string().contains(phrase), "{health}");
}

fn mbps() -> Hardware {
    let mut hardware = Hardware::intel();
    hardware.options.mba_mbps = true;
    hardware
}

fn cdp() -> Hardware {
    Hardware { resources: vec!["L3CODE", "L3DATA", "MB"], ..Hardware::intel() }
}

#[test]
fn each_kind_of_hardware_gets_its_own_units() {
    for (hardware, low, high) in [
        (Hardware::intel(), "L3=3 MB=60", "L3=7f MB=100"),
        (Hardware::amd(), "L3=7 MB=240", "L3=3ff MB=2048"),
        (mbps(), "L3=3 MB=28610", "L3=7f MB=4294967290"),
        (cdp(), "L3CODE=3 L3DATA=3 MB=60", "L3CODE=7f L3DATA=7f MB=100"),
    ] {
        let mut node = Node::new(hardware, "memory_capacity = '50GB/s'");
        let [web, one, five] = [("web", 0), ("a", 1), ("b", 5)].map(|(it, n)| node.start(it, n));
        let whole = node.share_of(web);
        assert_eq!(node.run(1), Health::ENFORCED);
        assert_eq!([web, one, five].map(|it| node.share_of(it)), [&whole, low, high]);
    }
}

#[test]
fn what_a_machine_lacks_is_said() {
    let with = |resources: &[_]| Hardware { resources: resources.into(), ..Hardware::intel() };
    let per_core = Hardware { throttle_mode: "max", ..Hardware::intel() };
    for (hardware, state, phrase, share) in [
        (Hardware::amd(), State::Degraded, "memory_capacity", "L3=3f MB=256"),
        (per_core, State::Degraded, "SMT", "L3=f MB=100"),
        (with(&["L3"]), State::Degraded, "only L3", "L3=f"),
        (with(&["MB"]), State::Degraded, "only memory bandwidth", "MB=80"),
        (with(&["L2"]), State::Unsupported, "neither", "L2=7ff"),
        (with(&[]), State::Unsupported, "neither", ""),
        (
            Hardware { closids: 1, ..Hardware::intel() },
            State::Unsupported,
            "every",
            "L3=7ff MB=100",
        ),
    ] {
        let mut node = Node::new(hardware, "");
        let job = node.start("job", 3);
        assert_health(&node.run(1), state, phrase);
        assert_eq!(node.share_of(job), share);
        let snapshot = resctrl::read(&node.model).unwrap();
        assert_health(&cache::support(&node.config, &snapshot), state, phrase);
    }
}

#[test]
fn a_culprits_level_alone_is_tightened_to_the_floor_and_then_relaxed() {
    let mut node = Node::new(Hardware::intel(), "");
    let [hog, other] = [("hog", 4), ("other", 2)].map(|(path, level)| node.start(path, level));
    let watch = |node: &mut Node| {
        let shares = (0..45).map(|_| {
            node.run(1);
            assert_eq!(node.share_of(other), "L3=7 MB=70");
            node.share_of(hog)
        });
        let mut shares: Vec<_> = shares.collect();
        shares.dedup();
        shares
    };
    let mut steps = vec!["L3=3f MB=90", "L3=f MB=70", "L3=7 MB=50", "L3=3 MB=30", "L3=1 MB=10"];
    assert_eq!(watch(&mut node), steps[..1]);
    node.culprits.insert("hog".into());
    assert_eq!(watch(&mut node), steps[1..]);
    node.culprits.clear();
    steps.reverse();
    assert_eq!(watch(&mut node), steps);
}

#[test]
fn after_a_crash_tightening_is_lifted_and_the_groups_are_adopted() {
    let mut node = Node::new(Hardware::intel(), "");
    let hog = node.start("hog", 3);
    node.culprits.insert("hog".into());
    node.run(10);
    node.crash();
    assert_eq!(node.share_of(hog), "L3=1 MB=10");
    node.enforcer.relax_cache(&node.model);
    assert_eq!(node.share_of(hog), "L3=f MB=80");

    node.culprits.clear();
    node.crash();
    node.model.kernel().changes = 0;
    node.run(10);
    assert_eq!(node.model.kernel().changes, 0);

    // Even with the journal lost.
    fs::remove_dir_all(node.dir.path().join("state")).unwrap();
    fs::create_dir(node.dir.path().join("state")).unwrap();
    node.crash();
    node.restore();
    assert_eq!((node.group_of(hog), node.model.kernel().groups.len()), (String::new(), 1));
}

#[test]
fn levels_share_when_groups_are_short_and_part_when_they_are_not() {
    let mut node = Node::new(Hardware { closids: 4, ..Hardware::intel() }, "");
    node.model.make("theirs").unwrap();
    let jobs = [1, 2, 4, 5].map(|level| node.start(&format!("job{level}"), level));
    assert_health(&node.run(1), State::Degraded, "4 levels share the 2");
    let shares = jobs.map(|job| node.share_of(job));
    assert_eq!(shares, ["L3=3 MB=60", "L3=3 MB=60", "L3=3f MB=90", "L3=3f MB=90"]);
    node.classify("job1", 0);
    node.classify("job4", 0);
    assert_eq!(node.run(1), Health::ENFORCED);
    assert_eq!(jobs.map(|job| node.group_of(job)), ["", "colo-level2", "", "colo-level5"]);
}

#[test]
fn what_is_somebody_elses_is_left_alone() {
    let mut node = Node::new(Hardware::intel(), "");
    node.model.write("schemata", "L3:0=7f0;2=7f0\nMB:0=50\n").unwrap();
    node.model.make("theirs").unwrap();
    node.model.write("theirs/schemata", "L3:0=f;2=f\n").unwrap();
    node.model.write("theirs/mode", "exclusive\n").unwrap();
    let [free, watched, taken] = ["a", "b", "c"].map(|path| node.start(path, 3));
    node.model.kernel().threads.insert(watched, (String::new(), "probe".into()));
    assert_health(&node.run(1), State::Degraded, "b: it has threads in somebody else's");
    assert_eq!(node.share_of(free), "L3=f0 MB=50");

    // Taken from Colo's group, and reclassified before any audit.
    node.model.write("theirs/tasks", &taken.to_string()).unwrap();
    node.classify("c", 1);
    assert_health(&node.run(1), State::Degraded, "(and 1 more)");
    node.restore();
    assert_eq!([free, watched, taken].map(|it| node.group_of(it)), ["", "", "theirs"]);
    assert_eq!(node.model.kernel().threads[&watched].1, "probe");
}

#[test]
fn threads_are_followed_in_and_out() {
    let mut node = Node::new(Hardware::intel(), "");
    let [job, inner, web] =
        [("job", 3), ("job/inner", 1), ("job/web", 0)].map(|(path, level)| node.start(path, level));
    node.run(1);
    let deep = node.spawn("job/a/b", None);
    let doomed = node.spawn("job", None);
    node.model.kernel().doomed.insert(doomed);
    let escaped = node.spawn("elsewhere", Some(job));
    assert_eq!(node.run(1), Health::ENFORCED);
    let groups = [job, deep, inner, web].map(|thread| node.group_of(thread));
    assert_eq!(groups, ["colo-level3", "colo-level3", "colo-level1", ""]);
    node.run(AUDIT.as_secs() - 1);
    assert_eq!(node.group_of(escaped), "");

    node.run(1);
    let unseen = node.spawn("job", Some(job));
    node.classify("job", 0);
    node.run(2);
    assert_eq!([job, deep, unseen].map(|thread| node.group_of(thread)), ["", "", ""]);

    node.model.remove("colo-level1").unwrap();
    node.run(1);
    assert_eq!(node.share_of(inner), "L3=3 MB=60");
    node.cgroups.insert("job/inner".into(), vec![0]);
    assert_health(&node.run(1), State::Unsupported, "PID namespace");
}

#[test]
fn a_thread_costs_one_read_and_one_write_once() {
    let mut node = Node::new(Hardware::intel(), "");
    let first = node.start("job", 3);
    node.run(1);
    let cost = |node: &mut Node, seconds| {
        let count = |node: &Node| {
            let kernel = node.model.kernel();
            [kernel.thread_reads, kernel.changes, kernel.list_reads]
        };
        let before = count(node);
        node.run(seconds);
        [0, 1, 2].map(|i| count(node)[i] - before[i])
    };
    (0..2000).for_each(|_| _ = node.spawn("job", None));
    assert_eq!(cost(&mut node, 1), [2000, 2000, 0]);
    node.spawn("job", Some(first));
    assert_eq!(cost(&mut node, 1), [1, 0, 0]);
    assert_eq!(cost(&mut node, 2 * AUDIT.as_secs()), [0, 0, 2]);
}

#[test]
fn a_refusal_is_reported_in_the_kernels_words_and_tried_again() {
    let mut node = Node::new(Hardware::intel(), "");
    let job = node.start("job", 3);
    node.model.kernel().out_of_rmids = true;
    let health = node.try_pass().unwrap();
    assert_health(&health, State::Unsupported, "make colo-level3: no RMID is free");
    node.model.kernel().out_of_rmids = false;
    node.model.kernel().refused.clear();
    assert_eq!((node.run(1), node.group_of(job)), (Health::ENFORCED, "colo-level3".into()));
}

#[test]
fn nothing_changes_in_a_dry_run_or_without_the_journal() {
    let mut node = Node::new(Hardware::intel(), "");
    node.start("job", 3);
    node.model.kernel().changes = 0;
    assert!(
        crate::actuator::of_cache(&node.plan().unwrap().plan)[0]
            .message
            .ends_with("L3:0=f;2=f MB:0=80;2=80")
    );

    fs::remove_dir(node.dir.path().join("state")).unwrap();
    assert_health(&node.try_pass().unwrap(), State::Unsupported, "cannot be saved");
    assert_eq!(node.model.kernel().changes, 0);
}
