use clap::CommandFactory;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::page::Column::{Left, Right};
use super::page::Page;
use super::*;

fn shown<T: DeserializeOwned>(view: fn(&T) -> Page, report: Value) -> String {
    view(&serde_json::from_value(report).unwrap()).into_text(None)
}

#[test]
fn the_grammar_is_consistent() {
    Args::command().debug_assert();
}

#[test]
fn run_leaves_the_commands_own_flags_alone() {
    for line in ["colo run --level 2 -- job --json -h", "colo run --level 2 job --json -h"] {
        let args = Args::try_parse_from(line.split(' ')).unwrap();
        let Command::Run(run::Options { level, command, .. }) = args.command else {
            panic!("not run")
        };
        assert_eq!((level.unwrap().get(), args.json), (2, false));
        assert_eq!(command, ["job", "--json", "-h"]);
    }
}

#[test]
fn refusals_and_failures_have_their_own_exit_codes() {
    let code = |response| present(response, Output { json: false }).err().map(|error| error.code);
    assert_eq!(code(Response::Done { notes: Vec::new() }), None);
    assert_eq!(code(Response::Failed { message: String::new() }), Some(1));
    assert_eq!(code(Response::Invalid { message: String::new() }), Some(2));
}

#[test]
fn columns_align_by_the_width_of_the_escaped_text() {
    let mut page = Page::default();
    let rows = [["批处理", "1"], ["a\nb", "22"]].map(|row| row.map(String::from));
    page.table("Title:", [Left("NAME"), Right("N")], rows);
    assert_eq!(page.into_text(None), "Title:\nNAME     N\n批处理   1\na\\nb    22\n");
}

#[test]
fn json_escapes_invisible_characters_without_changing_them() {
    let name = "a\u{9b}\u{202e}\u{e0041}\n";
    let text = output::json(&name).ok().unwrap();
    assert!(text.is_ascii());
    assert_eq!(serde_json::from_str::<String>(&text).unwrap(), name);
}

#[test]
fn status_opens_with_a_verdict_and_keeps_fixes_for_verbose() {
    let mut report = json!({
        "version": "1.0.0", "pid": 7, "mode": "enforcing",
        "features": [
            {"name": "network", "state": "unsupported", "reason": "no fq", "fix": "load it"},
            {"name": "cpu", "state": "enforced"},
        ],
        "workloads": [
            {"cgroup": "web", "class": "online"},
            {"cgroup": "job\u{1b}", "class": "batch", "level": 2, "source": "line 3",
             "cpu": {"state": "degraded", "reason": "nested", "fix": "move it"}},
            {"cgroup": "3f9a", "name": "ci-1", "class": "batch", "level": 3, "source": "line 7"},
        ],
        "overrides": [], "warnings": ["disk full"],
    });
    let expected = r"Colo is enforcing: 2 batch, 1 online workload.
Warnings: 1, below.

Warnings:
  disk full

Features (`colo status --verbose` has reasons and fixes):
  enforced: cpu
  unsupported: network

Batch workloads:
NAME       LEVEL  CPU       MADE BATCH BY
job\u{1b}      2  degraded  line 3
ci-1           3  -         line 7
";
    assert_eq!(shown(|report| status::view(report, false), report.clone()), expected);
    let verbose = shown(|report| status::view(report, true), report.clone());
    assert!(
        ["fix: load it", "fix: move it", "3f9a", "web"].iter().all(|part| verbose.contains(part)),
        "{verbose}"
    );
    report["overrides"] = json!(["colo off"]);
    assert!(!shown(|report| status::view(report, true), report).contains("enforcing"));
}

#[test]
fn a_terminal_wraps_a_long_cell_under_its_own_column() {
    let mut page = Page::default();
    page.table(
        "Title:",
        [Left("A"), Left("B")],
        [["cpu".into(), "one two three four five six".into()]],
    );
    assert_eq!(
        page.into_text(Some(20)),
        "Title:\nA    B\ncpu  one two three\n     four five six\n"
    );
}

#[test]
fn net_show_gives_limits_counters_and_each_fix_once() {
    let sent =
        |rate| json!({"bytes": 9000, "packets": 6, "marks": 2, "drops": 1, "rate_bps": rate});
    let report = json!({
        "state": "degraded", "reason": "no fq", "fix": "load it", "ingress": {"state": "enforced"},
        "links": [{
            "name": "eth0", "uplink": "bond0", "attach": "tcx",
            "state": "degraded", "reason": "no fq", "fix": "load it",
            "capacity_bps": 1_000_000_000, "batch_min_bps": 100_000_000,
            "online": sent(0), "batch": sent(97_300_000),
        }],
        "workloads": [{
            "cgroup": "job", "class": "batch", "level": 3,
            "egress": sent(97_300_000), "ingress": sent(0),
        }],
    });
    let expected = "\
Links, and what batch may send on each:
LINK                STATE     HOOK  CAPACITY   BATCH MIN  BATCH MAX
eth0 (under bond0)  degraded  tcx   1 Gbit/s  100 Mbit/s          -

Sent, by link, since pacing began (the agent started 0 s ago):
LINK  CLASS          RATE  BYTES  PACKETS  MARKS  DROPS
eth0  online      0 bit/s   9000        6      2      1
eth0  batch   97.3 Mbit/s   9000        6      2      1

Sent, by workload, since pacing began (the agent started 0 s ago):
WORKLOAD  CLASS           RATE  BYTES  PACKETS  MARKS  DROPS
job       batch 3  97.3 Mbit/s   9000        6      2      1

eth0 (under bond0) is degraded:
  no fq
  fix: load it
";
    assert_eq!(shown(net::view, report), expected);
}

#[test]
fn net_show_without_links_says_why() {
    let report = json!({
        "state": "off", "reason": "disabled", "fix": "enable", "links": [], "workloads": [],
        "ingress": {"state": "off", "reason": "disabled", "fix": "enable"},
    });
    assert_eq!(shown(net::view, report), "Network pacing is off:\n  disabled\n  fix: enable\n");
}

#[test]
fn net_show_gives_ingress_and_own_limits_tables_of_their_own() {
    let moved = |rate| json!({"bytes": 90, "packets": 6, "marks": 2, "drops": 1, "rate_bps": rate});
    let report = json!({
        "state": "enforced", "ingress": {"state": "degraded", "reason": "no fq", "fix": "load it"},
        "links": [{
            "name": "eth0", "uplink": "eth0", "state": "enforced",
            "online": moved(0), "batch": moved(0),
            "ingress": {"state": "degraded", "capacity_bps": 9000, "online": moved(7), "batch": moved(8)},
        }],
        "workloads": [{
            "cgroup": "web", "class": "online", "egress": moved(0), "ingress": moved(7),
            "ingress_limit_bps": 8000,
        }],
    });
    let expected = "\
What batch may receive:
LINK  STATE     CAPACITY  BATCH MIN  BATCH MAX
eth0  degraded  9 kbit/s          -          -

Received, by link, since pacing began (the agent started 0 s ago):
LINK  CLASS      RATE  BYTES  PACKETS  MARKS  DROPS
eth0  online  7 bit/s     90        6      2      1
eth0  batch   8 bit/s     90        6      2      1

Received, by workload, since pacing began (the agent started 0 s ago):
WORKLOAD  CLASS      RATE  BYTES  PACKETS  MARKS  DROPS
web       online  7 bit/s     90        6      2      1

Workloads with limits of their own:
WORKLOAD  EGRESS   INGRESS
web            -  8 kbit/s

Ingress pacing is degraded:
  no fq
  fix: load it
";
    let text = shown(net::view, report);
    assert!(text.ends_with(expected), "{text}");
}
