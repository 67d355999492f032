//! The links suite: the ceiling on many CPUs, fair shares, a restart, and `colo off`.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    harness::{Job, Kernel, Spec},
    net::{
        Load,
        trials::{self, Crowd, Off, Restart, Rival},
    },
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Bench, Table, millis};

const CROWD: Crowd = Crowd { cpus: 4, max_mbit: 20, seconds: 5 };
const MAX_CEILING_ERROR: f64 = 0.03;
/// How long rivals compete under Colo.
const SECONDS: u64 = 5;
const MAX_SHARE_GAP: f64 = 0.10;
const MAX_DELAY: Duration = Duration::from_millis(5);
const MAX_OFF: Duration = Duration::from_secs(1);

const fn tcp(level: u8, flows: usize) -> Rival {
    Rival { level, load: Load::Tcp { flows } }
}

/// Only the first has a target.
const RIVALS: [(&str, [Rival; 2]); 3] = [
    ("1 TCP flow : 32, one level", [tcp(3, 1), tcp(3, 32)]),
    ("level 1 : level 5, 4 TCP flows each", [tcp(1, 4), tcp(5, 4)]),
    ("1 TCP flow : a UDP flood, one level", [tcp(3, 1), Rival { level: 3, load: Load::FLOOD }]),
];

/// Each pair is a control, then Colo.
#[derive(Serialize)]
struct Measured {
    kernel: Kernel,
    crowd: [f64; 2],
    shares: Vec<[[f64; 2]; 2]>,
    restarts: [Restart; 2],
    off: Off,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut all = Vec::new();
    for kernel in bench.newest_unless_chosen() {
        let shares = RIVALS.iter().map(|(_, rivals)| Job::new(trials::shares, &(*rivals, SECONDS)));
        let mut jobs = shares.collect::<Result<Vec<_>>>()?;
        jobs.extend([
            Job::new(trials::restart, &false)?,
            Job::new(trials::restart, &true)?,
            Job::new(trials::off, &())?,
        ]);
        let results: Vec<Value> = bench.lab.run(&Spec::new(kernel).virtual_clock(), &jobs)?;
        let (shares, rest) = results.split_at(RIVALS.len());
        let shares = shares.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let (restarts, off) = ([parse(&rest[0])?, parse(&rest[1])?], parse(&rest[2])?);
        bench.print(&share_table(kernel, &shares));
        bench.print(&restart_table(kernel, &restarts));
        bench.print(&off_table(kernel, &off));

        let spec = Spec { cpus: CROWD.cpus.try_into()?, ..Spec::new(kernel) };
        let crowd = bench.lab.run(&spec, &[Job::new(trials::crowd, &CROWD)?])?[0];
        bench.print(&crowd_table(kernel, crowd));
        all.push(Measured { kernel, crowd, shares, restarts, off });
    }
    bench.save("links", &all)
}

fn parse<T: DeserializeOwned>(result: &Value) -> Result<T> {
    Ok(T::deserialize(result)?)
}

fn crowd_table(kernel: Kernel, rates: [f64; 2]) -> Table {
    let Crowd { cpus, max_mbit, seconds } = CROWD;
    let title = format!(
        "{cpus} CPUs sending at once on {kernel}, real clock, batch_max {max_mbit} Mbit/s, {seconds} s"
    );
    let mut table = Table::new(title, &["nothing", "Colo"]);
    table.note("batch's frames", rates.map(|mbit| format!("{mbit:.2} Mbit/s")));
    let errors = rates.map(|mbit| mbit / max_mbit as f64 - 1.0);
    table.row(
        "against batch_max",
        errors.map(|error| format!("{:+.1}%", error * 100.0)),
        &format!("within {:.0}%", MAX_CEILING_ERROR * 100.0),
        errors[1].abs() <= MAX_CEILING_ERROR,
    );
    table
}

/// How far the greater share is above the lesser.
fn gap([first, second]: [f64; 2]) -> f64 {
    first.max(second) / first.min(second) - 1.0
}

fn share_table(kernel: Kernel, shares: &[[[f64; 2]; 2]]) -> Table {
    let title = format!("Two batch workloads on {kernel}: goodput in Mbit/s on a link of 100");
    let mut table = Table::new(title, &["nothing", "Colo"]);
    for (index, ((label, _), cases)) in RIVALS.iter().zip(shares).enumerate() {
        let cells = cases.map(|[first, second]| format!("{first:.1} : {second:.1}"));
        if index == 0 {
            let target = format!("within {:.0}%", MAX_SHARE_GAP * 100.0);
            table.row(label, cells, &target, gap(cases[1]) <= MAX_SHARE_GAP);
        } else {
            table.note(label, cells);
        }
    }
    table
}

fn restart_table(kernel: Kernel, restarts: &[Restart; 2]) -> Table {
    let title = format!("A restart on {kernel}, under a batch flood, with online at 70 Mbit/s");
    let mut table = Table::new(title, &["plain", "hand-over"]);
    let (cases, kept) = (restarts.each_ref(), &restarts[1]);
    table.note("the restart took", cases.map(|it| millis(Some(it.took))));
    table.row(
        "online's worst delay",
        cases.map(|it| millis(it.worst_delay)),
        &format!("{} ms or less", MAX_DELAY.as_millis()),
        kept.worst_delay.is_some_and(|delay| delay <= MAX_DELAY),
    );
    table.row("online datagrams lost", cases.map(|it| it.lost.to_string()), "none", kept.lost == 0);
    table
}

fn off_table(kernel: Kernel, off: &Off) -> Table {
    let mut table = Table::new(format!("`colo off` on {kernel}"), &["Colo"]);
    for (label, time) in [
        ("batch is above its former ceiling", off.unpaced),
        ("qdisc, programs and CPU rank are gone", Some(off.lifted)),
    ] {
        let target = format!("{} s or less", MAX_OFF.as_secs());
        table.row(label, [millis(time)], &target, time.is_some_and(|time| time <= MAX_OFF));
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_on_either_side_is_a_miss() {
        let missed = |shares| share_table(Kernel::V6_12, &[[[0.0; 2], shares]]).missed();
        assert_eq!(
            [[45.0, 48.0], [42.0, 48.0], [48.0, 42.0], [0.0, 0.0]].map(missed),
            [0, 1, 1, 1]
        );
        let missed = |mbit| crowd_table(Kernel::V6_12, [40.0, mbit]).missed();
        assert_eq!([19.3, 20.0, 20.7].map(missed), [1, 0, 1]);
    }
}
