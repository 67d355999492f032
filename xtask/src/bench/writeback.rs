//! The writeback suite: what `confine_kernel_threads` gains the service, and costs online's writes.

use anyhow::Result;
use colo_lab::{
    cpu::{
        Layout,
        threaded::{Case, Params},
        writeback::{self, Run},
    },
    harness::{Job, Spec},
};

use super::{Bench, Table, median, threaded::REQUESTS};

type Figure = (&'static str, fn(&Run) -> f64);
const FIGURES: [Figure; 3] = [
    ("service p99, ms", |run| run.service.p99.as_secs_f64() * 1e3),
    ("p99 of online's writes, ms", |run| run.write_p99.as_secs_f64() * 1e3),
    ("CPUs used, %", |run| run.service.cpu_use * 100.0),
];

pub fn run(bench: &mut Bench) -> Result<()> {
    for kernel in bench.newest_unless_chosen() {
        let boot = |is_on: bool| {
            let job = |seed| {
                let case = Case::Colo(format!("[interference]\nconfine_kernel_threads = {is_on}"));
                let params = Params {
                    layout: Layout::Sibling,
                    case,
                    load: colo_lab::cpu::threaded::Load::Light,
                    seed,
                    requests: REQUESTS,
                };
                Job::new(writeback::measure, &params)
            };
            let jobs = (1..=bench.seeds).map(job).collect::<Result<_>>()?;
            anyhow::Ok((Spec { cpus: 4, ..Spec::new(kernel).virtual_clock() }, jobs))
        };
        let cases: Vec<Vec<Run>> = bench.lab.side_by_side(&[boot(false)?, boot(true)?])?;
        let title = format!("Writeback, Linux {kernel}, 4 CPUs: median of {} runs", bench.seeds);
        let mut table = Table::new(title, &["Colo", "with confine_kernel_threads"]);
        for (name, figure) in FIGURES {
            let medians = cases.iter().map(|runs| median(runs.iter().map(figure).collect()));
            table.note(name, medians.map(|it| format!("{it:.2}")));
        }
        bench.print(&table);
    }
    Ok(())
}
