//! A group's `schemata` file: a line a resource, with a value for each cache.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Resource {
    L3,
    /// With the `cdp` mount option, these two stand in for L3.
    L3Code,
    L3Data,
    Mb,
}

impl Resource {
    const ALL: [Self; 4] = [Self::L3, Self::L3Code, Self::L3Data, Self::Mb];

    fn name(self) -> &'static str {
        match self {
            Self::L3 => "L3",
            Self::L3Code => "L3CODE",
            Self::L3Data => "L3DATA",
            Self::Mb => "MB",
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Values by resource and cache id. The ids have gaps, and come and go with their CPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schemata(pub BTreeMap<Resource, BTreeMap<u32, u32>>);

impl Schemata {
    /// Passes over the resources that Colo does not use.
    pub fn parse(text: &str) -> Option<Self> {
        let mut schemata = Self::default();
        for (name, values) in text.lines().filter_map(|line| line.split_once(':')) {
            if let Some(resource) = Resource::ALL.into_iter().find(|it| it.name() == name.trim()) {
                let radix = if resource == Resource::Mb { 10 } else { 16 };
                let values = values.split(';').map(|entry| {
                    let (id, value) = entry.split_once('=')?;
                    Some((id.trim().parse().ok()?, u32::from_str_radix(value.trim(), radix).ok()?))
                });
                schemata.0.insert(resource, values.collect::<Option<_>>()?);
            }
        }
        Some(schemata)
    }

    /// The values that `current` has too, but otherwise.
    pub fn changes_to(&self, current: &Self) -> Self {
        let mut changes = self.clone();
        changes.0.retain(|resource, values| {
            let current = |id: &u32| current.0.get(resource)?.get(id);
            values.retain(|id, value| current(id).is_some_and(|current| current != value));
            !values.is_empty()
        });
        changes
    }

    pub fn lines(&self) -> Vec<String> {
        let lines = self.0.iter().map(|(resource, values)| {
            let values = values.iter().map(|(id, value)| match resource {
                Resource::Mb => format!("{id}={value}"),
                _ => format!("{id}={value:x}"),
            });
            format!("{resource}:{}", values.collect::<Vec<_>>().join(";"))
        });
        lines.collect()
    }
}

impl fmt::Display for Schemata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::select};

    use super::*;

    #[test]
    fn padding_and_other_resources_are_passed_over() {
        let text = "  SMBA:0=2048;8=2048\n    MB:0=2048;8=  16\n    L3:0=00ff;8=ffff\n";
        assert_eq!(Schemata::parse(text).unwrap().to_string(), "L3:0=ff;8=ffff MB:0=2048;8=16");
        assert_eq!(Schemata::parse("L3:uninitialized\n"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_written_reads_back(
            values in btree_map(
                select(Resource::ALL.to_vec()),
                btree_map(0..64_u32, any::<u32>(), 1..4),
                0..4,
            ),
        ) {
            let schemata = Schemata(values);
            prop_assert_eq!(Schemata::parse(&schemata.lines().join("\n")), Some(schemata));
        }
    }
}
