//! `colo replay` through the real binary, on a generated trace.

// Lets helper functions unwrap, as tests may.
#![cfg(test)]

use std::f64::consts::TAU;
use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const START: usize = 1_700_000_100;
const DAY: usize = 288;
const HEADER: &str =
    "timestamp,workload,cpu_cores,memory_bytes,cpu_request_cores,memory_request_bytes\n";

/// The CPU of three workloads at each step: a daily wave with noise and bursts, in exact binary.
fn loads(steps: usize) -> Vec<[f64; 3]> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut load = |step: usize| {
        let burst = if random.u16(..300) == 0 { 2.0 } else { 0.0 };
        let wave = (step as f64 / DAY as f64 * TAU).sin();
        ((2.0 + wave + random.f64() / 2.0 + burst) * 64.0).round() / 64.0
    };
    (0..steps).map(|step| [load(step), load(step), load(step)]).collect()
}

fn trace(steps: usize) -> String {
    let mut text = HEADER.to_owned();
    for (step, loads) in loads(steps).into_iter().enumerate() {
        for (name, cpu) in ["a", "b", "c"].into_iter().zip(loads) {
            text += &format!("{},{name},{cpu},{},8,8e9\n", START + step * 300, cpu * 1e9);
        }
    }
    text
}

struct Scratch(TempDir);

impl Scratch {
    fn new(trace: &str) -> Self {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("trace"), trace).unwrap();
        Self(directory)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_colo"));
        command.current_dir(&self.0).arg("replay").args(line.split_whitespace());
        command
    }

    fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    fn replay(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn a_replay_is_repeatable_and_cutting_off_the_future_changes_no_earlier_bound() {
    let replay = |steps| {
        let scratch = Scratch::new(&trace(steps));
        let text = scratch.replay("trace --group-size 2 --bounds out --svg picture");
        [scratch.read("out"), scratch.read("picture"), text]
    };
    let whole = replay(6 * DAY);
    assert!(whole == replay(6 * DAY));
    for steps in [1, DAY + 7, 4 * DAY + 100] {
        let [bounds, ..] = replay(steps);
        assert_eq!(bounds.lines().count(), 1 + 2 * steps);
        assert!(whole[0].starts_with(&bounds), "cut after {steps} steps");
    }
}

#[test]
fn the_figures_are_those_of_the_bounds_written_for_whole_groups() {
    let steps = 6 * DAY;
    let scratch = Scratch::new(&trace(steps));
    let report = scratch.replay("trace --group-size 2 --miss-rate 5% --bounds out --json");
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["nodes"][0]["workloads"], json!(["a", "b"]));
    assert_eq!(report["nodes"][1]["counted"], false);

    let (used, out) = (loads(steps), scratch.read("out"));
    let rows: Vec<_> = out.lines().skip(1).step_by(2).collect();
    let (mut missed, mut lent) = (0.0, 0.0);
    let scored = 3 * DAY..steps - 12;
    for step in scored.clone() {
        let cells = rows[step].strip_prefix(&format!("{},node-001,", START + step * 300)).unwrap();
        let bound: f64 = cells.split_once(',').unwrap().0.parse().unwrap();
        missed += f64::from(used[step + 1..=step + 12].iter().any(|[a, b, _]| a + b > bound));
        lent += 1.0 - bound / 16.0;
    }
    assert!(missed > 0.0 && lent > 0.0);
    for (figure, sum) in [("missed", missed), ("lent", lent)] {
        let printed = report["cpu"][figure].as_f64().unwrap();
        assert!((printed - sum / scored.len() as f64).abs() < 1e-9, "{figure}");
    }
}

#[test]
fn what_cannot_be_scored_is_said_and_names_stay_text() {
    let labels = json!({"workload": "<script>&\u{1b}"});
    let scratch = Scratch::new(&json!([{"metric": labels, "values": [[START, "1"]]}]).to_string());
    let text = scratch.replay("cpu_cores=trace --bounds out --svg picture");
    for part in ["too short to score", "no CPU requests", "no memory use"] {
        assert!(text.contains(part), "{text}");
    }
    assert!(scratch.read("out").ends_with(",\n"));
    assert!(scratch.read("picture").contains("node-001: &lt;script&gt;&amp;\\u{1b}\n<"));
}

#[test]
fn bounds_sent_to_the_standard_output_do_not_replace_its_file() {
    let scratch = Scratch::new(&trace(1));
    let log = fs::File::create(scratch.0.path().join("log")).unwrap();
    assert!(scratch.command("trace --bounds /dev/stdout").stdout(log).status().unwrap().success());
    let log = scratch.read("log");
    assert!(log.starts_with("timestamp,node,") && log.contains("3 workloads"), "{log}");
}

#[test]
fn a_refusal_exits_2_and_writes_nothing() {
    let text = format!("{}{START},d,lots,1,1,1\n", trace(1));
    let scratch = Scratch::new(&text);
    std::os::unix::fs::symlink("trace", scratch.0.path().join("link")).unwrap();
    for (line, cause) in [
        ("trace --bounds out --svg picture", "trace: line 5"),
        ("trace --bounds link", "the trace itself"),
        ("trace --bounds out --svg ./out", "same file"),
        ("trace --svg nowhere/out", "cannot write nowhere/out"),
        ("trace --group-size 0", "from 1"),
        ("trace --miss-rate 0%", "--miss-rate"),
        ("absent", "cannot read"),
    ] {
        let output = scratch.run(line);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(cause), "{line}: {stderr}");
    }
    assert_eq!(scratch.read("trace"), text);
    assert_eq!(fs::read_dir(&scratch.0).unwrap().count(), 2);
}
