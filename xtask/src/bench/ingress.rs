//! The ingress suite: batch's downloads beside online's, and a workload's own limits.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    harness::{Job, Kernel, Spec},
    net::{
        inbound::{self, Downloads, FAST, Round, Setting, Site, TAKEN_BACK},
        ms,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Bench, Table, millis};

const MIN_BORROWED: f64 = 85.0;
const MAX_TAKE_BACK: Duration = ms(100);
const MAX_LIMIT_ERROR: f64 = 0.02;
const TIMEOUT: Duration = Duration::from_secs(300);

const fn near(site: Site) -> Setting {
    Setting { site, distance: Duration::ZERO, rounds: 3 }
}

/// The last has no target: from that far, online's own slow start outlasts it.
const SETTINGS: [Setting; 4] = [
    near(Site::Host),
    near(Site::Pod),
    near(Site::NatPod),
    Setting { site: Site::Pod, distance: ms(20), rounds: 2 },
];
const LIMITED: [Site; 2] = [Site::Host, Site::NatPod];
/// Each is measured over many times what TCP has in flight.
const LADDER: [(u64, Duration); 4] =
    [(1, ms(40_000)), (10, ms(4000)), (100, ms(1000)), (1000, ms(600))];

#[derive(Serialize)]
struct Measured {
    kernel: Kernel,
    downloads: Vec<[Downloads; 2]>,
    limits: Vec<Vec<[f64; 2]>>,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut all = Vec::new();
    for kernel in bench.newest_unless_chosen() {
        let downloads = SETTINGS.iter().map(|setting| Job::new(inbound::downloads, setting));
        let limits = LIMITED.iter().map(|site| Job::new(inbound::limits, &(*site, LADDER.into())));
        let jobs = downloads.chain(limits).map(|job| Ok(Job { timeout: TIMEOUT, ..job? }));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        let results: Vec<Value> = bench.lab.run(&Spec::new(kernel).virtual_clock(), &jobs)?;
        let (downloads, limits) = results.split_at(SETTINGS.len());
        let measured = Measured {
            kernel,
            downloads: downloads.iter().map(<_>::deserialize).collect::<Result<_, _>>()?,
            limits: limits.iter().map(<_>::deserialize).collect::<Result<_, _>>()?,
        };
        for (setting, cases) in SETTINGS.iter().zip(&measured.downloads) {
            bench.print(&download_table(kernel, setting, cases));
        }
        for (site, rates) in LIMITED.into_iter().zip(&measured.limits) {
            bench.print(&limit_table(kernel, site, rates));
        }
        all.push(measured);
    }
    bench.save("ingress", &all)
}

fn name(site: Site) -> &'static str {
    match site {
        Site::Host => "the host's network",
        Site::Pod => "a routed pod",
        Site::NatPod => "a pod behind NAT",
    }
}

fn download_table(kernel: Kernel, setting: &Setting, cases: &[Downloads; 2]) -> Table {
    let Setting { site, distance, rounds } = *setting;
    let title = format!(
        "Downloads to {} on {kernel}, 100 Mbit/s, {} ms away: the worst of {rounds} rounds",
        name(site),
        distance.as_millis()
    );
    let mut table = Table::new(title, &["nothing", "Colo"]);
    let cases = cases.each_ref();
    let least = |of: fn(&Round) -> f64| {
        cases.map(|case| case.rounds.iter().map(of).fold(f64::INFINITY, f64::min))
    };
    let percent = |mbit: [f64; 2]| mbit.map(|mbit| format!("{mbit:.1}%"));
    let borrowed = least(|round| round.borrowed);
    let take_back = cases.map(|case| {
        case.rounds
            .iter()
            .try_fold(Duration::ZERO, |worst, round| Some(worst.max(round.take_back?)))
    });
    let mut row = |label: &str, cells: [String; 2], target: String, met| match distance.is_zero() {
        true => table.row(label, cells, &target, met),
        false => table.note(label, cells),
    };
    row(
        "batch borrows",
        percent(borrowed),
        format!("{MIN_BORROWED}% or more"),
        borrowed[1] >= MIN_BORROWED,
    );
    row(
        &format!("online has {TAKEN_BACK}% after"),
        take_back.map(millis),
        format!("{} ms or less", MAX_TAKE_BACK.as_millis()),
        take_back[1].is_some_and(|time| time <= MAX_TAKE_BACK),
    );
    table.note("online's share from 100 ms on", percent(least(|round| round.online)));
    table.note("batch's share beside it", percent(least(|round| round.batch)));
    table.note("upstream queue, p99, batch alone", cases.map(|case| millis(case.upstream_p99)));
    table
}

/// `rates` begins with the control.
fn limit_table(kernel: Kernel, site: Site, rates: &[[f64; 2]]) -> Table {
    let title = format!(
        "An online workload's own limit in {} on {kernel}: Mbit/s of frames on a link of {}",
        name(site),
        FAST.mbit
    );
    let mut table = Table::new(title, &["nothing", "Colo"]);
    for ((limit, _), limited) in LADDER.iter().zip(&rates[1..]) {
        for (way, direction) in ["egress", "ingress"].into_iter().enumerate() {
            let error = limited[way] / *limit as f64 - 1.0;
            table.row(
                &format!("{direction} {limit} Mbit/s"),
                [
                    format!("{:.0}", rates[0][way]),
                    format!("{:.3} ({:+.2}%)", limited[way], error * 100.0),
                ],
                &format!("within {:.0}%", MAX_LIMIT_ERROR * 100.0),
                error.abs() <= MAX_LIMIT_ERROR,
            );
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_round_is_a_miss_and_so_is_an_error_on_either_side() {
        let case = |borrowed, take_back: Option<u64>| {
            let round =
                |borrowed, take_back| Round { borrowed, take_back, online: 0.0, batch: 0.0 };
            let rounds = vec![round(90.0, Some(ms(20))), round(borrowed, take_back.map(ms))];
            Downloads { rounds, upstream_p99: None }
        };
        let missed = |(borrowed, take_back)| {
            let cases = [case(0.0, None), case(borrowed, take_back)];
            download_table(Kernel::V6_12, &SETTINGS[0], &cases).missed()
        };
        let cases = [(85.0, Some(100)), (84.0, Some(10)), (90.0, Some(110)), (90.0, None)];
        assert_eq!(cases.map(missed), [0, 1, 1, 1]);
        let missed = |rates| limit_table(Kernel::V6_12, Site::Host, &[[9.0; 2], rates]).missed();
        assert_eq!([[0.99, 1.01], [0.97, 1.0], [1.0, 1.03]].map(missed), [0, 1, 1]);
    }
}
