//! The four resources, and how much of each is in use.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// In cores.
    Cpu,
    /// The working set, in bytes.
    Memory,
    /// Read and written, in bytes a second.
    Disk,
    /// Sent and received, in bits a second.
    Network,
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Memory, Self::Disk, Self::Network];
}

/// One `T` for each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Each<T> {
    pub cpu: T,
    pub memory: T,
    pub disk: T,
    pub network: T,
}

impl<T> Each<T> {
    pub fn from_fn(of: impl FnMut(Resource) -> T) -> Self {
        let [cpu, memory, disk, network] = Resource::ALL.map(of);
        Self { cpu, memory, disk, network }
    }
}

impl<T> Index<Resource> for Each<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        match resource {
            Resource::Cpu => &self.cpu,
            Resource::Memory => &self.memory,
            Resource::Disk => &self.disk,
            Resource::Network => &self.network,
        }
    }
}

impl<T> IndexMut<Resource> for Each<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        match resource {
            Resource::Cpu => &mut self.cpu,
            Resource::Memory => &mut self.memory,
            Resource::Disk => &mut self.disk,
            Resource::Network => &mut self.network,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub value: f64,
    /// Whether it comes from something other than the kernel's own account of just this.
    pub estimated: bool,
}

impl Figure {
    pub const fn measured(value: f64) -> Self {
        Self { value, estimated: false }
    }

    pub const fn estimate(value: f64) -> Self {
        Self { value, estimated: true }
    }

    /// The sum of the parts that are known, which is an estimate unless they all are. `None` if
    /// there are parts, and none is known.
    pub fn sum(parts: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let (mut sum, mut any_known, mut any_unknown) = (Self::measured(0.0), false, false);
        for part in parts {
            sum.value += part.map_or(0.0, |part| part.value);
            sum.estimated |= part.is_none_or(|part| part.estimated);
            *(if part.is_some() { &mut any_known } else { &mut any_unknown }) = true;
        }
        (any_known || !any_unknown).then_some(sum)
    }

    /// What is left without `part`. If that is unknown all is left, as an estimate.
    pub fn less(self, part: Option<Self>) -> Self {
        let part = part.unwrap_or(Self::estimate(0.0));
        let value = (self.value - part.value).max(0.0);
        Self { value, estimated: self.estimated || part.estimated }
    }
}

/// `None` is unknown, and never zero.
pub type Usage = Each<Option<Figure>>;

/// Something of the node as a whole, and of each class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Classes<T> {
    pub whole: T,
    pub online: T,
    pub batch: T,
}

impl Classes<Usage> {
    /// Online is all that is not batch: the kernel too, and whatever is in no workload.
    pub fn split(whole: Usage, batch: Usage) -> Self {
        let batch = Each::from_fn(|it| {
            let most = whole[it].map_or(f64::MAX, |whole| whole.value);
            batch[it].map(|batch| Figure { value: batch.value.min(most), ..batch })
        });
        Self { whole, online: Each::from_fn(|it| Some(whole[it]?.less(batch[it]))), batch }
    }
}

/// For simulations and tests.
pub fn sample(values: [Option<f64>; 4]) -> Usage {
    Each::from_fn(|resource| values[resource as usize].map(Figure::measured))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_sum_says_what_it_lacks() {
        let one = Some(Figure::measured(1.0));
        assert_eq!(Figure::sum([]), Some(Figure::measured(0.0)));
        assert_eq!(Figure::sum([one, one]), Some(Figure::measured(2.0)));
        assert_eq!(Figure::sum([one, None]), Some(Figure::estimate(1.0)));
        assert_eq!(Figure::sum([None, None]), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_classes_add_up_and_unknown_batch_counts_as_online(
            whole in 0.0..64.0,
            batch in prop::option::of(0.0..64.0),
        ) {
            let split = Classes::split(sample([Some(whole); 4]), sample([batch; 4]));
            let online = split.online.cpu.unwrap();
            let sum = online.value + split.batch.cpu.map_or(0.0, |it| it.value);
            prop_assert!(online.value >= 0.0 && (sum - whole).abs() < 1e-9);
            prop_assert_eq!(online.estimated, batch.is_none());
        }
    }
}
