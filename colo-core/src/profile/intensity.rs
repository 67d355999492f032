//! How hard an application uses each resource: its mean use over a fixed reference amount.
//!
//! The references are what comes with one core of a common server: 64 cores, 256 GiB, 3.2 GB/s of
//! disk and 25 Gbit/s. They are the same on every node, so coefficients compare across nodes.

use colo_common::cluster::{self, Kind};
use serde::{Deserialize, Serialize};

use super::usage::{Each, Resource};

pub const REFERENCE: Each<f64> =
    Each { cpu: 1.0, memory: (4_u64 << 30) as f64, disk: 50e6, network: 400e6 };

/// `None` where the use is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Intensity(pub Each<Option<f64>>);

impl Intensity {
    pub fn of(mean: Each<Option<f64>>) -> Self {
        Self(Each::from_fn(|resource| Some(mean[resource]? / REFERENCE[resource])))
    }

    /// Among the resources that are known, if any is.
    pub fn dominant(&self) -> Option<Kind> {
        self.largest().map(|_| self.known().dominant())
    }

    /// With 0 for what is unknown.
    pub fn known(&self) -> cluster::Intensity {
        let Each { cpu, memory, disk, network } = Each::from_fn(|it| self.0[it].unwrap_or(0.0));
        cluster::Intensity { cpu, memory, disk, network }
    }

    /// What applications are ranked by.
    pub fn size(&self) -> f64 {
        self.largest().map_or(0.0, |(_, coefficient)| coefficient)
    }

    fn largest(&self) -> Option<(Resource, f64)> {
        let known = Resource::ALL.into_iter().filter_map(|it| Some((it, self.0[it]?)));
        known.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_known_coefficient_is_dominant() {
        let of = |mean: [Option<f64>; 4]| Intensity::of(Each::from_fn(|it| mean[it as usize]));
        let cases = [
            ([2.0, 1e9, 1e6, 1e6], Kind::Cpu),
            ([0.5, 8e9, 1e6, 1e6], Kind::Memory),
            ([0.5, 1e9, 80e6, 1e6], Kind::Disk),
            ([0.5, 1e9, 1e6, 1e9], Kind::Network),
            ([0.001, 1e7, 0.0, 1e3], Kind::Idle),
        ];
        for (mean, kind) in cases {
            assert_eq!(of(mean.map(Some)).dominant(), Some(kind));
        }
        let partial = of([None, None, Some(25e6), None]);
        assert_eq!((partial.0.cpu, partial.0.disk, partial.size()), (None, Some(0.5), 0.5));
        assert_eq!(of([None; 4]).dominant(), None);
    }
}
