//! Sets of CPUs, in the kernel's list format.

use std::{collections::BTreeSet, fmt, ops::Deref, str::FromStr};

/// Above the kernel's largest `NR_CPUS`.
const MAX_CPU: u32 = 1 << 14;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuSet(BTreeSet<u32>);

impl CpuSet {
    /// Reads the kernel's other format: hexadecimal words of 32 bits, the highest first.
    pub fn from_mask(text: &str) -> Result<Self, std::num::ParseIntError> {
        let mut cpus = BTreeSet::new();
        for (first, word) in (0..MAX_CPU).step_by(32).zip(text.trim().rsplit(',')) {
            let bits = u32::from_str_radix(word, 16)?;
            cpus.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit));
        }
        Ok(Self(cpus))
    }

    pub fn to_mask(&self) -> String {
        let word = |index: u32| {
            let cpus = self.range(index * 32..(index + 1) * 32);
            format!("{:x}", cpus.map(|cpu| 1u32 << (cpu % 32)).sum::<u32>())
        };
        let words = (0..=self.last().map_or(0, |last| last / 32)).rev();
        words.map(word).collect::<Vec<_>>().join(",")
    }

    pub fn without(&self, other: &Self) -> Self {
        self.difference(other).copied().collect()
    }
}

impl Deref for CpuSet {
    type Target = BTreeSet<u32>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl<'a> FromIterator<&'a Self> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(sets: I) -> Self {
        sets.into_iter().flat_map(|set| set.iter().copied()).collect()
    }
}

impl FromStr for CpuSet {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut cpus = BTreeSet::new();
        for range in text.trim().split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse()?..=MAX_CPU.min(last.parse()?));
        }
        Ok(Self(cpus))
    }
}

/// As the kernel prints it, so that what is written can be compared with what is read.
impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.iter().collect();
        let ranges = cpus.chunk_by(|a, b| **a + 1 == **b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_are_printed_as_the_kernel_prints_them() {
        assert_eq!(CpuSet::from_iter([0, 1, 3, 8, 9, 10]).to_string(), "0-1,3,8-10");
        assert_eq!(CpuSet::from_mask("01,00000006\n").unwrap().to_string(), "1-2,32");
        assert_eq!("\n".parse(), Ok(CpuSet::default()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_set_survives_printing(cpus in proptest::collection::btree_set(0..100u32, 0..30)) {
            let set = CpuSet(cpus);
            prop_assert_eq!(CpuSet::from_mask(&set.to_mask()), Ok(set.clone()));
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}
