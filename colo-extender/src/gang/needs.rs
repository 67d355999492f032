//! Amounts of any resource, as the scheduler books them.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::LazyLock,
};

use colo_common::cluster::{Amounts, Pod, Quantities, names, parse_quantity};

/// Amounts by the hash of the resource's name, sorted, and none of them zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs(Vec<(u64, u64)>);

fn id(resource: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(resource)
}

impl Needs {
    pub fn of(quantities: &Quantities) -> Self {
        let amounts = quantities.0.iter().filter_map(|(name, quantity)| {
            let amount = parse_quantity(&quantity.0, if name == "cpu" { 3 } else { 0 })?;
            (amount > 0).then(|| (id(name), amount))
        });
        let mut amounts: Vec<_> = amounts.collect();
        amounts.sort_unstable();
        Self(amounts)
    }

    /// The peak of its containers, or what it asks as a whole; its overhead; and one of `pods`.
    pub fn of_pod(pod: &Pod) -> Self {
        let (mut running, mut starting) = (Self::default(), Self::default());
        for container in &pod.spec.init_containers {
            let mut together = Self::of(&container.resources.requests);
            together.add(&running);
            starting.merge(&together, u64::max);
            if container.restart_policy.as_deref() == Some("Always") {
                running = together;
            }
        }
        pod.spec.containers.iter().for_each(|it| running.add(&Self::of(&it.resources.requests)));
        running.merge(&starting, u64::max);
        running.merge(&Self::of(&pod.spec.resources.requests), |_, whole| whole);
        running.add(&Self::of(&pod.spec.overhead));
        running.add(&Self(vec![(id("pods"), 1)]));
        running
    }

    pub fn add(&mut self, other: &Self) {
        self.merge(other, u64::saturating_add);
    }

    pub fn remove(&mut self, other: &Self) {
        self.merge(other, u64::saturating_sub);
    }

    /// How many times it goes into what `booked` leaves of `offered`.
    pub fn times_in(&self, offered: &Self, booked: &Self) -> usize {
        let times =
            |&(id, amount): &(u64, u64)| offered.get(id).saturating_sub(booked.get(id)) / amount;
        self.0.iter().map(times).min().and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)
    }

    /// Whether it has more of anything than `other`.
    pub fn exceeds(&self, other: &Self) -> bool {
        self.0.iter().any(|&(id, amount)| amount > other.get(id))
    }

    /// Whether `booked` is over `offered` in anything that this asks for.
    pub fn is_overbooked(&self, offered: &Self, booked: &Self) -> bool {
        self.0.iter().any(|&(id, _)| booked.get(id) > offered.get(id))
    }

    /// The same, but only in what the node lists. Dynamic allocation provides other resources.
    pub fn overbooks_listed(&self, offered: &Self, booked: &Self) -> bool {
        self.0.iter().any(|&(id, _)| (1..booked.get(id)).contains(&offered.get(id)))
    }

    /// What it asks for of the resources in which `booked` is over `offered`.
    pub fn overbooked_part(&self, offered: &Self, booked: &Self) -> Self {
        Self(self.0.iter().copied().filter(|&(id, _)| booked.get(id) > offered.get(id)).collect())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|&(id, _)| other.get(id) > 0)
    }

    pub fn batch(&self) -> Amounts {
        static IDS: LazyLock<[u64; 2]> =
            LazyLock::new(|| [names::BATCH_CPU, names::BATCH_MEMORY].map(id));
        Amounts { cpu: self.get(IDS[0]), memory: self.get(IDS[1]) }
    }

    /// With `cpu` and `memory` counted as the batch resources.
    pub fn as_batch(&self) -> Self {
        let mut mapped = self.clone();
        for (ordinary, batch) in [("cpu", names::BATCH_CPU), ("memory", names::BATCH_MEMORY)] {
            mapped.remove(&Self(vec![(id(ordinary), u64::MAX)]));
            mapped.add(&Self(vec![(id(batch), self.amount(ordinary))]));
        }
        mapped
    }

    /// As much of each resource as `free` has.
    pub fn within(&self, free: &Self) -> Self {
        Self(
            self.0
                .iter()
                .map(|&(id, amount)| (id, amount.min(free.get(id))))
                .filter(|(_, amount)| *amount > 0)
                .collect(),
        )
    }

    /// The largest part of it that `free` has, with each resource in proportion.
    pub fn in_proportion(&self, free: &Self) -> Self {
        let part = |amount: u64| {
            self.0
                .iter()
                .map(|&(id, all)| {
                    u128::from(amount) * u128::from(free.get(id).min(all)) / u128::from(all)
                })
                .min()
        };
        let parts = self.0.iter().filter_map(|&(id, amount)| {
            Some((id, u64::try_from(part(amount)?).ok().filter(|part| *part > 0)?))
        });
        Self(parts.collect())
    }

    pub fn amount(&self, resource: &str) -> u64 {
        self.get(id(resource))
    }

    fn get(&self, id: u64) -> u64 {
        self.0.iter().find(|it| it.0 == id).map_or(0, |it| it.1)
    }

    fn merge(&mut self, other: &Self, merge: impl Fn(u64, u64) -> u64) {
        for &(id, amount) in &other.0 {
            match self.0.binary_search_by_key(&id, |it| it.0) {
                Ok(at) => self.0[at].1 = merge(self.0[at].1, amount),
                Err(at) => self.0.insert(at, (id, merge(0, amount))),
            }
        }
        self.0.retain(|it| it.1 > 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::testing::{from, seeded};

    fn needs(amounts: Value) -> Needs {
        Needs::of(&from(amounts))
    }

    #[test]
    fn a_pod_is_booked_as_the_scheduler_books_it() {
        let asks = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu, "x/gpu": "1"}}});
        let mut spec = json!({
            "initContainers": [asks("3")],
            "containers": [asks("1"), asks("500m")],
            "overhead": {"cpu": "10m"},
        });
        let of = |spec: &Value| Needs::of_pod(&from(json!({"spec": spec})));
        assert_eq!(of(&spec), needs(json!({"cpu": "3010m", "x/gpu": "2", "pods": "1"})));
        spec["initContainers"][0]["restartPolicy"] = "Always".into();
        assert_eq!(of(&spec), needs(json!({"cpu": "4510m", "x/gpu": "3", "pods": "1"})));
        spec["resources"] = json!({"requests": {"cpu": "6"}});
        assert_eq!(of(&spec), needs(json!({"cpu": "6010m", "x/gpu": "3", "pods": "1"})));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn as_many_fit_as_are_said_to(asked in [1..9_u8, 0..9], offered in [0..40_u8, 0..40]) {
            let pair = |[a, b]: [u8; 2]| needs(json!({"a": a.to_string(), "b": b.to_string()}));
            let (asked, offered, mut booked) = (pair(asked), pair(offered), Needs::default());
            for _ in 0..asked.times_in(&offered, &booked) {
                booked.add(&asked);
            }
            prop_assert!(!booked.exceeds(&offered));
            let full = booked.clone();
            booked.add(&asked);
            prop_assert!(asked.is_overbooked(&offered, &booked));
            booked.remove(&asked);
            prop_assert_eq!(booked, full);
        }
    }
}
