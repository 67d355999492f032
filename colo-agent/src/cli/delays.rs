//! The table of run-queue delay in `colo status`.

use std::cmp::Reverse;

use colo_common::{kernel::delay::BUCKETS, units::Class};
use colo_core::model::Delay;

use super::page::{
    Column::{Left, Right},
    Page, or_dash, period,
};
use super::status::short_name;
use crate::api::protocol::Status;

const MAX_ROWS: usize = 20;
const FEW_ROWS: usize = 5;
const NOTABLE_NS: u64 = 1_000_000;

/// Online workloads first, and those that batch has delayed most before the rest.
/// Unless `is_verbose`, it has only the few services that have waited for batch.
pub(super) fn table(page: &mut Page, status: &Status, is_verbose: bool) {
    let measured = status.workloads.iter().filter_map(|it| Some((it, it.delay.as_ref()?)));
    let mut rows: Vec<_> = measured.filter(|(_, delay)| percentile(delay, 50).is_some()).collect();
    rows.sort_by_key(|(workload, delay)| {
        (workload.class == Class::Batch, Reverse((delay.batch.total_ns, delay.online.total_ns)))
    });
    if !is_verbose {
        rows.retain(|(workload, delay)| {
            workload.class == Class::Online && delay.batch.total_ns >= NOTABLE_NS
        });
        rows.truncate(FEW_ROWS);
    }
    let columns = [
        Left("WORKLOAD"),
        Right("MEDIAN"),
        Right("P99"),
        Right("BATCH"),
        Right("ONLINE"),
        Right("QUOTA"),
    ];
    page.table(
        &format!(
            "Waits for a CPU, and their total by cause{}:",
            String::from_iter(
                status
                    .delay_seconds
                    .map(|seconds| format!(", in the last {}", period(seconds as f64)))
            )
        ),
        columns,
        rows.iter().take(MAX_ROWS).map(|(workload, delay)| {
            [
                short_name(workload),
                or_dash(percentile(delay, 50)),
                or_dash(percentile(delay, 99)),
                time(delay.batch.total_ns),
                time(delay.online.total_ns),
                time(delay.quota.total_ns),
            ]
        }),
    );
    if rows.len() > MAX_ROWS {
        page.line(&format!("{} more are in `colo status --json`.", rows.len() - MAX_ROWS));
    }
}

/// The bound of the bucket that holds this percentile of all waits. `None` if there were none.
pub(super) fn percentile(delay: &Delay, percent: u64) -> Option<String> {
    let count = |bucket: usize| {
        [&delay.batch, &delay.online, &delay.quota]
            .iter()
            .map(|it| it.histogram[bucket])
            .sum::<u64>()
    };
    let all: u64 = (0..BUCKETS).map(count).sum();
    let mut below = 0;
    let bucket = (0..BUCKETS).find(|&bucket| {
        below += count(bucket);
        below > 0 && below * 100 >= all * percent
    })?;
    Some(if bucket == BUCKETS - 1 {
        format!("> {}", time(512 << bucket))
    } else {
        format!("< {}", time(1024 << bucket))
    })
}

fn time(nanoseconds: u64) -> String {
    let value = nanoseconds as f64;
    match nanoseconds {
        0 => "0".into(),
        1..1_000_000 => format!("{:.0} us", value / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} ms", value / 1e6),
        _ => format!("{:.1} s", value / 1e9),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_span_all_causes() {
        let mut delay = Delay::default();
        assert_eq!(percentile(&delay, 50), None);
        (delay.online.histogram[2], delay.batch.histogram[12]) = (98, 1);
        delay.quota.histogram[BUCKETS - 1] = 1;
        let bounds = [50, 99, 100].map(|percent| percentile(&delay, percent).unwrap());
        assert_eq!(bounds, ["< 4 us", "< 4.2 ms", "> 268.4 ms"]);
    }
}
