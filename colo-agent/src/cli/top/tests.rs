use std::fs;

use colo_core::{
    model::{ByClass, Delay},
    text::is_invisible,
};
use proptest::prelude::*;
use ratatui::{Terminal, backend::TestBackend, buffer::Buffer, style::Color};
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use super::*;
use crate::api::{
    protocol::Status,
    usage::{Snapshot, Stalls},
};

const JOB: &str = "colo.slice/colo-run-level3-71-9-ffmpeg.scope";

/// The totals of an agent that has run for `age` seconds at steady rates.
fn steady(start: Instant, pid: u32, age: u32, service: &str) -> Sample {
    let (seconds, whole) = (f64::from(age), u64::from(age));
    let delay = |batch_ms: u64, online_ms: u64| {
        let mut delay = Delay::default();
        delay.batch.total_ns = batch_ms * whole * 1_000_000;
        delay.online.total_ns = online_ms * whole * 1_000_000;
        delay.batch.histogram[12] = whole;
        delay
    };
    let moved = |rate| json!({"bytes": 0, "packets": 0, "marks": 0, "drops": 0, "rate_bps": rate});
    let links = json!([{
        "name": "eth0", "uplink": "eth0", "state": "enforced", "capacity_bps": 1_000_000_000,
        "online": moved(250_000_000), "batch": moved(500_000_000),
        "ingress": {"state": "unsupported", "online": moved(0), "batch": moved(0)},
    }]);
    let stalls = Stalls { cpu_seconds: 0.05 * seconds, ..Stalls::default() };
    let usage = Snapshot {
        pid,
        seconds,
        cpus: 4,
        memory_capacity_bytes: 8 << 30,
        workloads: ByClass { online: 3, batch: 1 },
        cpu_seconds: ByClass { online: seconds, batch: 2.5 * seconds },
        memory_bytes: ByClass { online: 2 << 30, batch: 1 << 30 },
        disk_written_bytes: ByClass { online: 0, batch: whole * (40 << 20) },
        pressure: Some(ByClass { online: stalls, batch: Stalls::default() }),
        delay: Some(Delay::default()),
        links: serde_json::from_value(links).unwrap(),
        ..Snapshot::default()
    };
    let status = json!({
        "version": "1.0.0", "pid": pid, "mode": "enforcing", "overrides": [], "warnings": [],
        "features": [{"name": "cpu", "state": "enforced"}, {"name": "io", "state": "degraded"}],
        "workloads": [
            {"cgroup": "3f9a", "name": "db", "class": "online", "delay": delay(0, 90)},
            {"cgroup": "idle", "class": "online", "delay": delay(0, 0)},
            {"cgroup": service, "class": "online", "delay": delay(30, 2), "behind": [JOB]},
            {"cgroup": JOB, "class": "batch", "delay": delay(500, 0), "measures": ["confined it"]},
        ],
    });
    let status: Status = serde_json::from_value(status).unwrap();
    let time = Timestamp::UNIX_EPOCH;
    let events = json!([{"time": time, "kind": "action", "workload": service, "message": service}]);
    let events = Ok(serde_json::from_value(events).unwrap());
    Sample { at: start + Duration::from_secs(whole), time, usage, status, events }
}

fn running(service: &str) -> Model {
    let start = Instant::now();
    let mut model = Model::new(steady(start, 7, 10, service));
    (11..20).for_each(|age| model.add(steady(start, 7, age, service)));
    model
}

fn drawn(model: &Model, (width, height): (u16, u16), late: u64, in_colour: bool) -> Buffer {
    let now = model.latest.at + Duration::from_secs(late);
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| terminal::draw(frame, model, now, in_colour)).unwrap().buffer.clone()
}

/// With the clock masked, since it is in local time.
fn shown(model: &Model, size: (u16, u16), late: u64) -> String {
    let buffer = drawn(model, size, late, true);
    let rows = buffer.content.chunks(size.0.into());
    let rows = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
    let text: String = rows.map(|row| row.trim_end().to_owned() + "\n").collect();
    let time = model.latest.time.to_zoned_datetime(jiff::tz::TimeZone::system());
    text.trim_end().replace(&time.strftime("%T").to_string(), "HH:MM:SS")
}

#[test]
fn totals_become_rates_and_the_worst_delayed_online_workload_comes_first() {
    let report = serde_json::to_value(running("web").report()).unwrap();
    let of = |list: &str, key: &str| -> Value {
        report[list].as_array().unwrap().iter().map(|it| it[key].clone()).collect()
    };
    assert_eq!(report["seconds"], 3.0);
    assert_eq!(
        of("resources", "name"),
        json!(["cpu", "memory", "disk read", "disk write", "eth0 out"])
    );
    assert_eq!(of("resources", "batch"), json!([2.5, 1_073_741_824.0, 0.0, 41_943_040.0, 5e8]));
    assert_eq!(of("resources", "capacity"), json!([4.0, 8_589_934_592.0, null, null, 1e9]));
    let expected = json!([
        {"cgroup": "web", "batch": 0.03, "online": 0.002, "quota": 0.0, "behind": [JOB]},
        {"cgroup": "3f9a", "batch": 0.0, "online": 0.09, "quota": 0.0, "behind": []},
    ]);
    assert_eq!(report["waits"], expected);
}

#[test]
fn an_ordinary_terminal_shows_everything() {
    let expected = "\
colo top  HH:MM:SS  enforcing  workloads: 3 online, 1 batch              q quits
degraded: io  (see `colo status`)

RESOURCE         ONLINE       BATCH USED █ online ▒ batch           ONLINE STALL
cpu          1.00 cores  2.50 cores  88% ██████▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒···           5%
memory         2.00 GiB    1.00 GiB  38% ██████▒▒▒▒················           0%
disk read         0 B/s       0 B/s    -                                      0%
disk write        0 B/s  40.0 MiB/s    -                                      0%
eth0 out     250 Mbit/s  500 Mbit/s  75% ██████▒▒▒▒▒▒▒▒▒▒▒▒▒·······            -

WAITS FOR A CPU          ON ONLINE  ON QUOTA  ON BATCH BEHIND
system.slice/web.service  2.0 ms/s         0 30.0 ms/s run:ffmpeg
db                       90.0 ms/s         0         0

IN FORCE ON              COLO HAS
run:ffmpeg               confined it

TIME     RECENT ACTIONS
HH:MM:SS system.slice/web.service: system.slice/web.service";
    let text = shown(&running("system.slice/web.service"), (80, 24), 0);
    assert_eq!(text, expected, "\n{text}");
}

#[test]
fn a_small_terminal_keeps_every_table_and_a_wide_one_adds_history() {
    let model = running("system.slice/web.service");
    let small = shown(&model, (40, 15), 0);
    for part in ["250 Mbit/s", "web.service     30.0 ms/s run:ffmpeg", "confined", "RECENT"] {
        assert!(small.contains(part), "no {part} in\n{small}");
    }
    assert!(shown(&model, (40, 14), 0).contains("CPU WAITS +1"));
    let wide = shown(&model, (160, 50), 0);
    for part in ["4.00 cores", "< 4.2 ms", " ▃▃▃▃▃▃▃▃▃ ", " ▇▇▇▇▇▇▇▇▇\n"]
    {
        assert!(wide.contains(part), "no {part} in\n{wide}");
    }
}

#[test]
fn silence_and_a_restart_are_told_and_two_agents_are_never_compared() {
    let (mut model, size) = (running("web"), (80, 24));
    assert!(!shown(&model, size, 2).contains("Stale"));
    assert!(shown(&model, size, 9).contains("Stale for 9 s: the agent is not answering"));
    model.failure = Some("no agent is running".into());
    assert!(shown(&model, size, 1).contains("Stale for 1 s: no agent is running"));

    let start = model.latest.at;
    model.add(steady(start, 8, 100, "web"));
    let text = shown(&model, size, 0);
    assert!(text.contains("restarted at") && !text.contains("Stale") && !text.contains("cores"));
    (101..200).for_each(|age| model.add(steady(start, 8, age, "web")));
    let text = shown(&model, size, 0);
    assert!(text.contains("2.50 cores") && !text.contains("restarted"), "{text}");
}

#[test]
fn a_repeated_snapshot_gives_no_rates() {
    let start = Instant::now();
    let mut model = Model::new(steady(start, 7, 10, "web"));
    model.add(steady(start, 7, 10, "web"));
    assert!(model.report().is_none());
}

#[test]
fn no_color_changes_nothing_but_colour() {
    let model = running("web");
    let [mut coloured, bare] = [true, false].map(|it| drawn(&model, (160, 50), 0, it));
    assert_ne!(coloured, bare);
    coloured.content.iter_mut().for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
    assert_eq!(coloured, bare);
}

#[test]
fn a_name_cannot_forge_output_or_shift_the_columns() {
    let text = plain_frame(&running("批处理\u{1b}[2J\n\u{202e}")).into_text(None);
    let row = text.lines().find(|row| row.starts_with(r"批处理\u{1b}[2J\n\u{202e} ")).unwrap();
    let heading = text.lines().find(|row| row.starts_with("WAITS")).unwrap();
    assert_eq!(row[..row.find("run:ffmpeg").unwrap()].width(), heading.find("BEHIND").unwrap());
}

#[test]
fn only_the_end_of_the_record_is_read_across_its_files() {
    let dir = tempfile::tempdir().unwrap();
    assert!(recent_events(dir.path()).unwrap().is_none());
    let line = |kind: &str, message: &str| {
        let time = Timestamp::UNIX_EPOCH;
        json!({"format": 1, "time": time, "kind": kind, "message": message}).to_string() + "\n"
    };
    let files = [
        line("action", "too old"),
        line("action", "also") + &line("state", "filler").repeat(1000) + &line("action", "old"),
        line("command", "new") + "{\"torn",
    ];
    fs::create_dir(dir.path().join("events")).unwrap();
    for (number, text) in files.iter().enumerate() {
        fs::write(dir.path().join(format!("events/{number}.jsonl")), text).unwrap();
    }
    let entries = recent_events(dir.path()).unwrap().unwrap();
    assert_eq!(entries.iter().map(|it| &it.event.message).collect::<Vec<_>>(), ["new", "old"]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_name_stays_text_and_fits_any_size(
        name in "(?s)(.|[批\u{1b}\u{301}/]){0,80}",
        size in (prop_oneof![0..45_u16, 0..300_u16], 0..60_u16),
    ) {
        let model = running(&name);
        let lines = screen::lines(&model, (size.0.into(), size.1.into()), None);
        prop_assert!(lines.len() <= usize::from(size.1));
        for line in lines.iter().map(ToString::to_string) {
            prop_assert!(!line.contains(is_invisible), "{line:?}");
            prop_assert!(line.width() <= usize::from(size.0), "{line:?}");
        }
        drawn(&model, size, 9, true);
    }
}
