//! Whatever the hardware, its other users and the course of events.

use std::time::Duration;

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

#[derive(Clone, Debug)]
enum Happening {
    Classify(usize, u8),
    Spawn { job: usize, inherits: bool, doomed: bool },
    Empty(usize),
    Blame(usize),
    Forgive,
    Wait(u64),
    Crash { relax: bool },
}

fn happening() -> impl Strategy<Value = Happening> {
    let job = || 0..6_usize;
    prop_oneof![
        3 => (job(), 0..=5_u8).prop_map(|(job, level)| Happening::Classify(job, level)),
        3 => (job(), any::<bool>(), prop::bool::weighted(0.2))
            .prop_map(|(job, inherits, doomed)| Happening::Spawn { job, inherits, doomed }),
        1 => job().prop_map(Happening::Empty),
        3 => job().prop_map(Happening::Blame),
        1 => Just(Happening::Forgive),
        2 => (1..70_u64).prop_map(Happening::Wait),
        1 => any::<bool>().prop_map(|relax| Happening::Crash { relax }),
    ]
}

prop_compose! {
    fn hardware()(
        kind in select(vec![Hardware::intel(), Hardware::amd(), mbps(), cdp()]),
        caches in prop::collection::btree_set(0..40_u32, 1..4),
        ways in 8..=32_u32,
        min_bits in 1..=2_u32,
        step in select(vec![5, 10, 20]),
        closids in 3..=8_usize,
        has_l2: bool,
    ) -> Hardware {
        let mut it = Hardware { caches: caches.into_iter().collect(), ways, closids, ..kind };
        if !it.amd {
            it = Hardware { min_bits, step, shareable: 0b11 << (ways - 2), ..it };
        }
        it.resources.extend(has_l2.then_some("L2"));
        it
    }
}

prop_compose! {
    fn keys()(
        mut l3 in vec(1..=100_u8, 5),
        bandwidth in 1..=100_u8,
        floors in (1..=100_u8, 1..=100_u8),
        capacity in 1..=1250_u32,
    ) -> String {
        l3.sort();
        let l3: Vec<_> = l3.iter().map(|share| format!("{share}%")).collect();
        format!(
            "l3 = {l3:?}\nbandwidth = '{bandwidth}%'\nl3_floor = '{}%'\nbandwidth_floor = '{}%'\n\
             memory_capacity = '{capacity}GB/s'",
            floors.0, floors.1
        )
    }
}

/// Gives two ways, `shift` from the end, to a group in `mode`. The default group keeps those above.
fn set_aside(model: &Model, mode: &str, shift: u32) {
    let hardware = &model.hardware;
    let write = |path: &str, mask: u32| {
        for name in hardware.resources.iter().filter(|name| name.starts_with('L')) {
            for id in &hardware.caches {
                model.write(path, &format!("{name}:{id}={mask:x}\n")).unwrap();
            }
        }
    };
    let below = if hardware.amd { (1 << shift) - 1 } else { 0 };
    write("schemata", hardware.all_ways() & (u32::MAX << (shift + 2)) | below);
    model.make("theirs").unwrap();
    write("theirs/schemata", 0b11 << shift);
    if mode != "shareable" {
        model.write("theirs/mode", mode).unwrap();
    }
}

fn happen(node: &mut Node, happening: Happening) {
    let path = |job: usize| format!("job{job}");
    match happening {
        Happening::Classify(job, level) => node.classify(&path(job), level),
        Happening::Spawn { job, inherits, doomed } => {
            let parent = node.cgroups[&path(job)].first().copied().filter(|_| inherits);
            let thread = node.spawn(&path(job), parent);
            node.model.kernel().doomed.extend(doomed.then_some(thread));
        }
        Happening::Empty(job) => {
            for thread in node.cgroups.insert(path(job), Vec::new()).unwrap() {
                node.model.kernel().threads.remove(&thread);
            }
        }
        Happening::Blame(job) => _ = node.culprits.insert(path(job)),
        Happening::Forgive => node.culprits.clear(),
        Happening::Wait(seconds) => node.now += Duration::from_secs(seconds),
        Happening::Crash { relax } => {
            node.crash();
            if relax {
                node.enforcer.relax_cache(&node.model);
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_plan_is_refused_and_restore_is_exact(
        hardware in hardware(),
        keys in keys(),
        mode in select(vec!["", "shareable", "exclusive", "pseudo-locked"]),
        shift in 2..=4_u32,
        levels in vec(0..=5_u8, 6),
        happenings in vec(happening(), 1..20),
    ) {
        let mut node = Node::new(hardware, &keys);
        for (job, level) in levels.into_iter().enumerate() {
            node.start(&format!("job{job}"), level);
        }
        if !mode.is_empty() {
            set_aside(&node.model, mode, shift);
        }
        let theirs = node.start("placed", 3);
        let place = match mode {
            "" | "pseudo-locked" => (String::new(), "probe".to_owned()),
            _ => ("theirs".to_owned(), String::new()),
        };
        node.model.kernel().threads.insert(theirs, place.clone());
        let before = node.model.kernel().groups.clone();

        for happening in happenings {
            happen(&mut node, happening);
            prop_assert_eq!(node.run(1).state, State::Degraded);
            // At the same instant, a second pass finds nothing left to do.
            node.now -= Duration::from_secs(1);
            node.model.kernel().changes = 0;
            node.run(1);
            let kernel = node.model.kernel();
            prop_assert_eq!(kernel.changes, 0);
            for workload in node.inventory.workloads.iter().filter(|it| it.path != "placed") {
                let threads = node.cgroups[&workload.path].iter();
                for (group, _) in threads.filter_map(|thread| kernel.threads.get(thread)) {
                    prop_assert_eq!(group.starts_with("colo-"), workload.level.is_some());
                }
            }
            for (name, group) in &kernel.groups {
                prop_assert!(before.get(name).is_none_or(|original| original == group));
                let own = group.values.iter().filter(|_| name.starts_with("colo-"));
                for (key, &value) in own.filter(|((resource, _), _)| *resource != "L2") {
                    let default = before[""].values[key];
                    let within = if key.0 == "MB" { value <= default } else { value & !default == 0 };
                    prop_assert!(within && value != 0, "{} has {:?} = {}", name, key, value);
                }
            }
        }

        node.crash();
        node.restore();
        let mut kernel = node.model.kernel();
        prop_assert_eq!(&kernel.groups, &before);
        prop_assert_eq!(kernel.threads.remove(&theirs), Some(place));
        prop_assert!(kernel.threads.values().all(|place| *place == <_>::default()));
    }
}
