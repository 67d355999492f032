//! Writes families of samples whose values are known already.

use std::fmt;

use colo_common::kernel::delay::BUCKETS;
use colo_core::model::Waits;
use prometheus_client::{
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};

pub(super) type Labels<'a> = Vec<(&'static str, &'a str)>;

pub(super) struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    pub(super) fn gauge<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        let mut samples = samples.into_iter();
        samples.try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }

    /// The name gets `_total`.
    pub(super) fn counter<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        samples.into_iter().try_for_each(|(labels, value)| {
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, f64, f64>(&value, None)
        })
    }

    /// With the kernel's own buckets.
    pub(super) fn histogram<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, &'a Waits)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        samples.into_iter().try_for_each(|(labels, Waits { total_ns, histogram })| {
            let ends = (0..BUCKETS - 1).map(|it| (1024_u64 << it) as f64 / 1e9);
            let buckets: Vec<_> = ends.chain([f64::INFINITY]).zip(*histogram).collect();
            let (sum, count) = (*total_ns as f64 / 1e9, histogram.iter().sum());
            family
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
        })
    }
}

/// A family of one sample, or of none.
pub(super) fn lone(value: impl Into<Option<f64>>) -> Option<(Labels<'static>, f64)> {
    value.into().map(|value| (Vec::new(), value))
}

/// One sample for each value of a label.
pub(super) fn by<'a, T>(
    label: &'static str,
    samples: impl IntoIterator<Item = (&'a str, T)>,
) -> impl Iterator<Item = (Labels<'a>, T)> {
    samples.into_iter().map(move |(name, value)| (vec![(label, name)], value))
}
