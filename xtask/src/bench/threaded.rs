//! The suites of the threaded service: its p99 on several CPUs, from the moment that batch starts.

use anyhow::Result;
use colo_lab::{
    cpu::{
        Layout,
        threaded::{self, Case, Params, Run},
    },
    harness::{Job, Kernel, Spec},
};
use serde::Serialize;

use super::{Bench, Table, median, spread};
use crate::guest;

pub(super) const REQUESTS: u32 = 9600;
const THROUGHPUT_CONFIG: &str = "[interference]\nheadroom = \"0%\"\ntolerance = \"20%\"\n";
const COLUMNS: [&str; 3] = ["nothing", "cpu.idle", "Colo"];

#[derive(clap::Args)]
#[group(id = "threaded")]
#[command(next_help_heading = "Threaded, throughput and native suites")]
pub struct Options {
    /// The guests' numbers of CPUs
    #[arg(long, value_delimiter = ',', default_value = "4,8")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=16))]
    pub(super) cpus: Vec<u32>,
    /// Where batch sits in the cgroup tree [default: each that the suite has]
    #[arg(long, value_delimiter = ',')]
    layout: Vec<Layout>,
    /// Leave out the controls, and add this to the agent's config
    #[arg(long)]
    tune: Option<String>,
}

/// One layout's runs. Those at one index saw the same requests.
#[derive(Serialize)]
struct Measured {
    layout: Layout,
    alone: Vec<Run>,
    /// In the order of [`COLUMNS`].
    runs: [Vec<Run>; 3],
}

/// Every run of one machine, in an order in which the cases take turns.
fn plan(bench: &Bench, layouts: &[Layout], config: &str, control_seeds: u64) -> Vec<Params> {
    let options = &bench.threaded;
    let layouts = if options.layout.is_empty() { layouts } else { &options.layout };
    let colo = Case::Colo(format!("{config}{}", options.tune.as_deref().unwrap_or_default()));
    let mut plan = Vec::new();
    for seed in 1..=bench.seeds {
        let mut add = |layout, case| {
            plan.push(Params {
                layout,
                case,
                load: threaded::Load::Light,
                seed,
                requests: REQUESTS,
            })
        };
        // The service's own place is the same in every layout.
        add(Layout::Sibling, Case::Alone);
        for &layout in layouts {
            if seed <= control_seeds && options.tune.is_none() {
                add(layout, Case::Nothing);
                add(layout, Case::CpuIdle);
            }
            add(layout, colo.clone());
        }
    }
    plan
}

fn jobs(plan: &[Params]) -> Result<Vec<Job>> {
    plan.iter().map(|params| Job::new(threaded::measure, params)).collect()
}

fn by_layout(plan: &[Params], runs: &[Run]) -> Vec<Measured> {
    let select = |is_wanted: &dyn Fn(&Params) -> bool| {
        plan.iter().zip(runs).filter(|(it, _)| is_wanted(it)).map(|(_, run)| run.clone()).collect()
    };
    let firsts = plan.iter().filter(|it| it.seed == 1 && matches!(it.case, Case::Colo(_)));
    let measured = |&Params { layout, ref case, .. }: &Params| Measured {
        layout,
        alone: select(&|it| it.case == Case::Alone),
        runs: [&Case::Nothing, &Case::CpuIdle, case]
            .map(|case| select(&|it| it.layout == layout && it.case == *case)),
    };
    firsts.map(measured).collect()
}

impl Measured {
    /// In percent: for each case, a figure of each run and of the run alone with its seed.
    fn each(&self, figure: fn(&Run, &Run) -> f64) -> [Vec<f64>; 3] {
        let of = |runs: &Vec<Run>| {
            runs.iter().zip(&self.alone).map(|(run, alone)| figure(run, alone) * 100.0).collect()
        };
        self.runs.each_ref().map(of)
    }

    fn medians(&self, figure: fn(&Run, &Run) -> f64) -> [Option<f64>; 3] {
        self.each(figure).map(|all| (!all.is_empty()).then(|| median(all)))
    }

    /// `most_rise` and `least_use` are in percent.
    fn add_to(&self, table: &mut Table, most_rise: f64, least_use: Option<f64>) {
        let cells = |figures: [Option<f64>; 3], show: fn(f64) -> String| {
            figures.map(|it| it.map(show).unwrap_or_default())
        };
        let (signed, plain) = (|it| format!("{it:+.1}%"), |it| format!("{it:.1}%"));
        let label = format!("{:?}: rise in p99", self.layout).to_lowercase();
        let rises = self.medians(Run::rise_over);
        let is_met = rises[2].is_some_and(|rise| rise <= most_rise);
        table.row(&label, cells(rises, signed), &format!("{most_rise:.0}% or less"), is_met);
        table.note("  over the seeds", self.each(Run::rise_over).map(|it| spread(it.into_iter())));
        let p50 = self.medians(|run, alone| run.p50.div_duration_f64(alone.p50) - 1.0);
        table.note("  rise in p50", cells(p50, signed));
        let p999 = self.medians(|run, alone| run.p999.div_duration_f64(alone.p999) - 1.0);
        table.note("  rise in p99.9", cells(p999, signed));
        let used = self.medians(|run, _| run.cpu_use);
        match least_use {
            Some(least) => {
                let is_met = used[2].is_some_and(|used| used >= least);
                table.row("  CPUs used", cells(used, plain), &format!("{least}% or more"), is_met);
            }
            None => table.note("  by batch", cells(self.medians(|run, _| run.batch_use), plain)),
        }
    }
}

pub fn defaults(bench: &mut Bench) -> Result<()> {
    let layouts = [Layout::Sibling, Layout::Pod, Layout::Mixed, Layout::Populated];
    let plan = plan(bench, &layouts, "", 1);
    in_guests(bench, ("threaded", &bench.kernels.clone()), &plan, (5.0, 55.0))
}

pub fn throughput(bench: &mut Bench) -> Result<()> {
    let plan = plan(bench, &[Layout::Sibling, Layout::Pod], THROUGHPUT_CONFIG, 1);
    let kernels = if bench.kernels_chosen { bench.kernels.clone() } else { vec![Kernel::V6_12] };
    in_guests(bench, ("throughput", &kernels), &plan, (15.0, 90.0))
}

fn in_guests(
    bench: &mut Bench,
    (suite, kernels): (&str, &[Kernel]),
    plan: &[Params],
    (most_rise, least_use): (f64, f64),
) -> Result<()> {
    let (cpus, seeds) = (&bench.threaded.cpus, &bench.seeds);
    let spec =
        |kernel| cpus.iter().map(move |&cpus| Spec { cpus, ..Spec::new(kernel).virtual_clock() });
    let (specs, seeds): (Vec<_>, _) = (kernels.iter().copied().flat_map(spec).collect(), *seeds);
    let jobs = jobs(plan)?;
    let boots: Vec<_> = specs.iter().map(|&spec| (spec, jobs.clone())).collect();
    for (Spec { kernel, cpus, .. }, runs) in specs.iter().zip(bench.lab.side_by_side(&boots)?) {
        let title = format!(
            "{suite}, Linux {kernel}, {cpus} CPUs: median of {seeds} runs of {REQUESTS} requests"
        );
        let (mut table, measured) = (Table::new(title, &COLUMNS), by_layout(plan, &runs));
        measured.iter().for_each(|it| it.add_to(&mut table, most_rise, Some(least_use)));
        bench.print(&table);
        bench.save(&format!("{suite}-{kernel}-{cpus}"), &measured)?;
    }
    Ok(())
}

pub fn native(bench: &mut Bench) -> Result<()> {
    if let Some(why) = guest::why_not_native() {
        bench.skip("native", why);
        return Ok(());
    }
    let seeds = bench.seeds;
    let plan = plan(bench, &[Layout::Sibling], "", seeds);
    let measured = by_layout(&plan, &bench.lab.get()?.run_natively(&jobs(&plan)?)?);
    let (cpus, machine) = (std::thread::available_parallelism()?, super::sandbox::machine()?);
    let title = format!("{cpus} CPUs of {machine}: median of {seeds} runs of {REQUESTS} requests");
    let mut table = Table::new(title, &COLUMNS).native();
    for layout in &measured {
        let of_cpu_idle = layout.medians(Run::rise_over)[1];
        layout.add_to(&mut table, of_cpu_idle.unwrap_or_default() / 2.0, None);
    }
    bench.print(&table);
    bench.save("native", &measured)
}
