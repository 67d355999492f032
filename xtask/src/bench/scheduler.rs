//! The suites of Colo's sched_ext scheduler, each against the stock scheduler in the same guest.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    cpu::{
        Layout, saturation,
        scheduler::{self, Trial},
        threaded::{self, Case, Load, Params, Run},
    },
    harness::{Job, Kernel, SCHED_EXT, Spec},
    services::{self, SERVICES, saturated},
};
use serde::de::DeserializeOwned;

use super::{
    Bench, Table, median,
    services::{percentile, unpack},
    spread,
    threaded::REQUESTS,
};

const FLOOR_LENGTH: Duration = Duration::from_secs(600);

fn kernels(bench: &Bench) -> Vec<Kernel> {
    bench.kernels.iter().copied().filter(|kernel| SCHED_EXT.contains(kernel)).collect()
}

fn guests(bench: &Bench, cpus: &[u32]) -> Vec<Spec> {
    let of =
        |kernel| cpus.iter().map(move |&cpus| Spec { cpus, ..Spec::new(kernel).virtual_clock() });
    kernels(bench).into_iter().flat_map(of).collect()
}

/// Runs the same jobs in each guest.
fn in_each<R: DeserializeOwned + Send>(
    bench: &Bench,
    specs: Vec<Spec>,
    jobs: Result<Vec<Job>>,
) -> Result<Vec<(Spec, Vec<R>)>> {
    let jobs = jobs?;
    let boots: Vec<_> = specs.iter().map(|spec| (*spec, jobs.clone())).collect();
    Ok(specs.into_iter().zip(bench.lab.side_by_side(&boots)?).collect())
}

/// A row of the median of some percentages, and their range.
fn add(
    table: &mut Table,
    label: &str,
    percents: Vec<f64>,
    (target, is_met): (&str, impl Fn(f64) -> bool),
) {
    let (range, middle) = (spread(percents.iter().copied()), median(percents));
    table.row(label, [format!("{middle:+.1}%"), range], target, is_met(middle));
}

fn rise(value: f64, base: f64) -> f64 {
    (value / base - 1.0) * 100.0
}

pub fn tails(bench: &mut Bench) -> Result<()> {
    let cases = [
        (Load::Light, Layout::Sibling),
        (Load::Light, Layout::Pod),
        (Load::Light, Layout::Mixed),
        (Load::Heavy, Layout::Sibling),
        (Load::FannedOut, Layout::Sibling),
    ];
    let mut plan = Vec::new();
    for (seed, (load, layout)) in (1..=bench.seeds).flat_map(|seed| cases.map(|case| (seed, case)))
    {
        let alone = (layout == Layout::Sibling).then_some(Case::Alone);
        plan.extend(alone.into_iter().chain([Case::Scheduler]).map(|case| Params {
            layout,
            case,
            load,
            seed,
            requests: REQUESTS,
        }));
    }
    let jobs = plan.iter().map(|params| Job::new(threaded::measure, params)).collect();
    for (Spec { kernel, cpus, .. }, runs) in
        in_each::<Run>(bench, guests(bench, &bench.threaded.cpus), jobs)?
    {
        let title = format!(
            "Scheduler, Linux {kernel}, {cpus} CPUs: median of {} runs of {REQUESTS} requests",
            bench.seeds
        );
        let mut table = Table::new(title, &["Colo", "over the seeds"]);
        let select = |case: Case, load, layout| {
            let all = plan.iter().zip(&runs);
            all.filter(move |(params, _)| {
                (&params.case, params.load, params.layout) == (&case, load, layout)
            })
            .map(|(_, run)| run)
        };
        for (load, layout) in cases {
            let pairs = || {
                select(Case::Scheduler, load, layout).zip(select(
                    Case::Alone,
                    load,
                    Layout::Sibling,
                ))
            };
            let rises = |time: fn(&Run) -> Duration| {
                pairs()
                    .map(|(run, alone)| rise(time(run).as_secs_f64(), time(alone).as_secs_f64()))
                    .collect()
            };
            let most = if load != Load::Light {
                5.0
            } else if cpus > 4 {
                4.0
            } else {
                2.0
            };
            let label = format!("{load:?}, {layout:?}: rise in p99").to_lowercase();
            add(
                &mut table,
                &label,
                rises(|run| run.p99),
                (&format!("{most}% or less"), |rise| rise <= most),
            );
            if load == Load::Light {
                add(
                    &mut table,
                    "  rise in p99.9",
                    rises(|run| run.p999),
                    ("5% or less", |rise| rise <= 5.0),
                );
            }
            table.note(
                "  rise in p50",
                [format!("{:+.1}%", median(rises(|run| run.p50))), String::new()],
            );
            let used = median(pairs().map(|(run, _)| run.cpu_use * 100.0).collect());
            table.row(
                "  CPUs used",
                [format!("{used:.1}%"), String::new()],
                "95% or more",
                used >= 95.0,
            );
        }
        bench.print(&table);
        bench.save(&format!("scheduler-{kernel}-{cpus}"), &runs)?;
    }
    Ok(())
}

pub fn real_services(bench: &mut Bench) -> Result<()> {
    let (packages, length) = (unpack()?, services::MEAN_GAP * super::services::REQUESTS);
    let job = |seed, case| {
        let params = services::Params {
            layout: services::Layout::Systemd,
            case,
            seed,
            length,
            packages: packages.clone(),
        };
        Job::new(services::measure, &params)
    };
    let jobs = (1..=bench.seeds)
        .flat_map(|seed| [job(seed, services::Case::Alone), job(seed, services::Case::Scheduler)]);
    let specs = kernels(bench).into_iter().map(services::partitioned_guest).collect();
    for (Spec { kernel, .. }, runs) in in_each::<services::Run>(bench, specs, jobs.collect())? {
        let title =
            format!("Scheduler and real services, Linux {kernel}: median of {} runs", bench.seeds);
        let (mut table, pairs) =
            (Table::new(title, &["Colo", "over the seeds"]), runs.as_chunks().0);
        for (index, service) in SERVICES.iter().enumerate() {
            let rises = |percent| {
                pairs
                    .iter()
                    .map(|[alone, run]| {
                        rise(percentile(run, index, percent), percentile(alone, index, percent))
                    })
                    .collect()
            };
            add(
                &mut table,
                &format!("{service}: rise in p99"),
                rises(99),
                ("3% or less", |rise| rise <= 3.0),
            );
            table.note("  rise in p50", [format!("{:+.1}%", median(rises(50))), String::new()]);
        }
        let used = median(pairs.iter().map(|[_, run]| run.cpu_use * 100.0).collect());
        table.row("CPUs used", [format!("{used:.1}%"), String::new()], "90% or more", used >= 90.0);
        bench.print(&table);
        bench.save(&format!("scheduler-services-{kernel}"), &runs)?;
    }
    Ok(())
}

/// A row of the stock scheduler's figure and Colo's.
fn compare(
    table: &mut Table,
    label: &str,
    [stock, colo]: [f64; 2],
    digits: usize,
    (target, is_met): (&str, fn(f64) -> bool),
) {
    let change = rise(colo, stock);
    table.row(
        label,
        [format!("{stock:.digits$}"), format!("{colo:.digits$}"), format!("{change:+.1}%")],
        target,
        is_met(change),
    );
}

pub fn alone(bench: &mut Bench) -> Result<()> {
    let packages = unpack()?;
    let of_services = [false, true]
        .map(|has_scheduler| Job::new(saturated::measure, &(packages.clone(), has_scheduler)));
    let of_messages =
        [Case::Nothing, Case::Scheduler].map(|case| Job::new(saturation::throughput, &case));
    let jobs = of_services.into_iter().chain(of_messages).collect();
    for (Spec { kernel, cpus, .. }, results) in
        in_each::<serde_json::Value>(bench, guests(bench, &[4]), jobs)?
    {
        let (stock, colo, stock_messages, messages): (Vec<f64>, Vec<f64>, f64, f64) =
            serde_json::from_value(results.into())?;
        let title =
            format!("Online alone and saturated, Linux {kernel}, {cpus} CPUs: answers a second");
        let mut table = Table::new(title, &["stock", "Colo", "change"]);
        let rates = stock.into_iter().zip(colo).chain([(stock_messages, messages)]);
        for (name, rates) in SERVICES.into_iter().chain(["message passing"]).zip(rates) {
            compare(
                &mut table,
                name,
                rates.into(),
                0,
                ("no more than 3% lower", |change| change >= -3.0),
            );
        }
        bench.print(&table);
    }
    Ok(())
}

pub fn shares(bench: &mut Bench) -> Result<()> {
    let trials = Trial::ALL.into_iter().flat_map(|trial| {
        [false, true].map(|has_scheduler| (trial, has_scheduler, Duration::from_secs(4)))
    });
    let jobs = trials.map(|params| Job::new(scheduler::shares, &params)).collect();
    for (Spec { kernel, cpus, .. }, results) in
        in_each::<Vec<(String, f64)>>(bench, guests(bench, &[4]), jobs)?
    {
        let mut table = Table::new(
            format!("CPUs used by each cgroup, Linux {kernel}, of {cpus}"),
            &["stock", "Colo", "change"],
        );
        for (trial, [stock, colo]) in Trial::ALL.iter().zip(results.as_chunks().0) {
            for ((name, stock), (_, colo)) in stock.iter().zip(colo) {
                compare(
                    &mut table,
                    &format!("{trial:?}: {name}").to_lowercase(),
                    [*stock, *colo],
                    3,
                    ("within 5%", |change| change.abs() <= 5.0),
                );
            }
        }
        bench.print(&table);
    }
    Ok(())
}

pub fn floor(bench: &mut Bench) -> Result<()> {
    let job = Job::new(scheduler::starve, &(8, FLOOR_LENGTH))
        .map(|job| vec![Job { timeout: 2 * FLOOR_LENGTH, ..job }]);
    for (Spec { kernel, cpus, .. }, results) in
        in_each::<(f64, bool)>(bench, guests(bench, &[2]), job)?
    {
        let (used, is_loaded) = results[0];
        let mut table = Table::new(
            format!("Online fills {cpus} CPUs for ten minutes, Linux {kernel}"),
            &["Colo"],
        );
        table.row("ejected", [(!is_loaded).to_string()], "false", is_loaded);
        table.row(
            "CPUs that batch gets",
            [format!("{used:.3}")],
            "0.1, within 5%",
            rise(used, 0.1).abs() <= 5.0,
        );
        bench.print(&table);
    }
    Ok(())
}
