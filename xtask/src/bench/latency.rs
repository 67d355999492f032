//! The latency suites: how true the measured latency is, what it costs, `colo verify`, and objectives.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    harness::{Job, Spec},
    io::Limit,
    latency::{
        cost,
        objective::{self, Case, Harm, ONSET, Run},
        verify::{self, Interval},
    },
    services::timed::{self, Compared, NAMES},
};
use colo_sim::latency as simulated;

use super::{Bench, Table, median, services};
use crate::guest;

const RUNS: u64 = 20;
const SLOWDOWNS: [f64; 3] = [0.0, 0.1, 0.5];
const VERIFY_SECONDS: u32 = 15;
const COST_TURNS: usize = 60;
const OBJECTIVE: f64 = 0.05;

fn percent(share: f64) -> String {
    format!("{:+.1}%", share * 100.0)
}

pub fn accuracy(bench: &mut Bench) -> Result<()> {
    let job = [Job::new(timed::measure, &services::unpack()?)?.timeout(300)];
    for kernel in bench.newest_unless_chosen() {
        let all: Vec<Compared> = bench.lab.run(&Spec::new(kernel).virtual_clock(), &job)?.remove(0);
        let mut table =
            Table::new(format!("Colo's figures against the client's, Linux {kernel}"), &NAMES);
        table.note(
            "the network, by ping",
            all.iter().map(|it| format!("{:.1} us", it.network / 1e3)),
        );
        for (index, name) in ["requests", "p50", "p99"].into_iter().enumerate() {
            let shown = |value: f64| {
                if index == 0 { value.to_string() } else { format!("{:.0} us", value / 1e3) }
            };
            table.note(
                &format!("{name}, by the client"),
                all.iter().map(|it| shown(it.client[index])),
            );
            let errors = all.iter().map(|it| {
                it.colo[index] / (it.client[index] - if index == 0 { 0.0 } else { it.network })
                    - 1.0
            });
            let is_met = errors.clone().all(|error| error.abs() <= 0.05);
            table.row("  Colo differs, less the network", errors.map(percent), "within 5%", is_met);
        }
        bench.print(&table);
        bench.save(&format!("latency-{kernel}"), &all)?;
    }
    Ok(())
}

pub fn cost(bench: &mut Bench) -> Result<()> {
    if let Some(why) = guest::why_not_native() {
        bench.skip("latency-cost", why);
        return Ok(());
    }
    let job = Job::new(cost::measure, &(services::unpack()?, COST_TURNS))?.timeout(600);
    let turns: Vec<[f64; 2]> = bench.lab.get()?.run_natively(&[job])?.remove(0);
    let mut losses: Vec<_> = turns.iter().map(|[off, on]| 1.0 - on / off).collect();
    losses.sort_by(f64::total_cmp);
    // The ranks that hold the median 19 times in 20.
    let (middle, reach) = (COST_TURNS / 2, COST_TURNS.isqrt() + 1);
    let title = format!("The request probe on a saturated Redis: median of {COST_TURNS} turns");
    let mut table = Table::new(title, &["Colo"]).native();
    table.note(
        "requests a second, without it",
        [format!("{:.0}", median(turns.iter().map(|it| it[0]).collect()))],
    );
    table.row("throughput lost", [percent(losses[middle])], "2% or less", losses[middle] <= 0.02);
    table.note(
        "  95% interval",
        [[middle - reach, middle + reach].map(|rank| percent(losses[rank])).join(" to ")],
    );
    bench.print(&table);
    bench.save("latency-cost", &turns)
}

pub fn verify(bench: &mut Bench) -> Result<()> {
    let plan: Vec<_> = (1..=RUNS).zip(SLOWDOWNS.into_iter().cycle()).collect();
    let job = |(seed, slowdown): &(u64, f64)| {
        Job::new(verify::measure, &(*seed, *slowdown, VERIFY_SECONDS))
    };
    for kernel in bench.newest_unless_chosen() {
        let boot = |half: &[_]| {
            Ok((Spec::new(kernel).virtual_clock(), half.iter().map(job).collect::<Result<_>>()?))
        };
        let boots = plan.chunks(plan.len() / 2).map(boot).collect::<Result<Vec<_>>>()?;
        let runs = bench.lab.side_by_side::<[Interval; 2]>(&boots)?.concat();
        let title = format!(
            "colo verify, Linux {kernel}: {RUNS} runs of {VERIFY_SECONDS} s under drifting load"
        );
        let mut table = Table::new(title, &["p50", "p99"]);
        let of = |at: usize| runs.iter().zip(&plan).map(move |(run, (_, truth))| (run[at], *truth));
        let held = [0, 1]
            .map(|at| of(at).filter(|(it, truth)| (it.low..=it.high).contains(truth)).count());
        let is_met = held.iter().all(|held| *held >= 18);
        table.row(
            "intervals that hold the truth",
            held.map(|held| held.to_string()),
            "18 or more",
            is_met,
        );
        for truth in SLOWDOWNS {
            let typical = |at| {
                let part = |part: fn(Interval) -> f64| {
                    percent(median(
                        of(at).filter(|it| it.1 == truth).map(|it| part(it.0)).collect(),
                    ))
                };
                format!(
                    "{} ({} to {})",
                    part(|it| it.estimate),
                    part(|it| it.low),
                    part(|it| it.high)
                )
            };
            table.note(&format!("median finding for {}", percent(truth)), [0, 1].map(typical));
        }
        bench.print(&table);
        bench.save(&format!("verify-{kernel}"), &runs)?;
    }
    Ok(())
}

/// Colo without the objective and with it, no limit, and then each of `fixed`.
fn jobs(harm: Harm, settings: &str, fixed: &[u64], length: Duration) -> Result<Vec<Job>> {
    let colo = [false, true]
        .map(|has_objective| (Case::Colo { settings: settings.into(), has_objective }, length * 4));
    let fixed = [None].into_iter().chain(fixed.iter().copied().map(Some));
    let cases = colo.into_iter().chain(fixed.map(|limit| (Case::Fixed(limit), length)));
    cases
        .map(|(case, length)| Ok(Job::new(objective::measure, &(harm, case, length))?.timeout(400)))
        .collect()
}

fn objective_table(title: String, runs: &[Run], show: fn(f64) -> String) -> Table {
    let keeping = runs[2..].iter().filter(|run| run.rise <= OBJECTIVE);
    let best = keeping.max_by(|a, b| a.batch.total_cmp(&b.batch));
    let shown = [Some(&runs[2]), best, Some(&runs[0]), Some(&runs[1])];
    let cells =
        |of: &dyn Fn(&Run) -> String| shown.map(|run| run.map_or("none keeps it".into(), of));
    let title = format!("{title}: an objective of 5%, after {} s", ONSET.as_secs());
    let mut table =
        Table::new(title, &["nothing", "best fixed limit", "Colo", "with the objective"]);
    table.row(
        "rise in p99",
        cells(&|run| percent(run.rise)),
        "5% or less",
        runs[1].rise <= OBJECTIVE,
    );
    let is_met =
        best.is_some_and(|best| runs[1].rise <= OBJECTIVE && runs[1].batch >= 0.8 * best.batch);
    table.row("batch gets", cells(&|run| show(run.batch)), "80% of the best fixed", is_met);
    table
}

pub fn objectives(bench: &mut Bench) -> Result<()> {
    let rates: Vec<_> =
        std::iter::successors(Some(6_000_000), |rate| Some(rate * 9 / 8)).take(18).collect();
    // The disk's own controller would keep the second by itself, and leave the objective nothing to do.
    let disks = [
        ("A disk of 100 MiB/s", Limit::Rate, ""),
        (
            "A disk of 32 channels, at a `tolerance` of 100%",
            Limit::Channels,
            "[io]\ntolerance = '100%'",
        ),
    ];
    for kernel in bench.newest_unless_chosen() {
        let boot = |(_, limit, settings): &(_, _, &str)| {
            Ok((
                Spec::new(kernel).virtual_clock(),
                jobs(Harm::Disk(*limit), settings, &rates, Duration::from_secs(4))?,
            ))
        };
        let all: Vec<Vec<Run>> =
            bench.lab.side_by_side(&disks.iter().map(boot).collect::<Result<Vec<_>>>()?)?;
        for ((name, ..), runs) in disks.iter().zip(&all) {
            bench.print(&objective_table(format!("{name}, Linux {kernel}"), runs, |rate| {
                format!("{:.1} MB/s", rate / 1e6)
            }));
        }
        bench.save(&format!("objectives-{kernel}"), &all)?;
    }

    let losses = [("5%", ""), ("", "4ms")].map(|(slowdown, latency)| {
        let loss = |seed| {
            let model = simulated::Model { seed, slows_itself: true, ..<_>::default() };
            let counted = Duration::ZERO..Duration::from_secs(600);
            1.0 - simulated::keep(model, simulated::objective(slowdown, latency), counted).shares[0]
        };
        (1..=RUNS).map(loss).collect::<Vec<_>>()
    });
    let title = format!("A service that slows itself: {RUNS} runs of 10 minutes");
    let mut table = Table::new(title, &["slowdown = 5%", "latency = 4ms"]).simulated();
    let worst = losses.each_ref().map(|losses| losses.iter().copied().fold(0.0, f64::max));
    table.note("batch loses, median", losses.clone().map(|losses| percent(median(losses))));
    table.row(
        "  at worst",
        worst.map(percent),
        "3% or less",
        worst.iter().all(|loss| *loss <= 0.03),
    );
    bench.print(&table);
    Ok(())
}

pub fn native_objective(bench: &mut Bench) -> Result<()> {
    if let Some(why) = guest::why_not_native() {
        bench.skip("native-objective", why);
        return Ok(());
    }
    let jobs = jobs(Harm::Cache, "", &[100, 200, 400, 700], Duration::from_secs(6))?;
    let runs: Vec<Run> = bench.lab.get()?.run_natively(&jobs)?;
    let title = "Batch that sweeps the cache and the memory bus".to_owned();
    bench.print(
        &objective_table(title, &runs, |millicores| format!("{:.2} CPUs", millicores / 1e3))
            .native(),
    );
    bench.save("native-objective", &runs)
}
