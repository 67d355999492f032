//! The real `colo` binary, on what needs no agent: `check` and wrong usage.

// Lets helper functions unwrap, as tests may.
#![cfg(test)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A scratch directory with a config file in it, and no agent at its socket.
struct Scratch(TempDir);

impl Scratch {
    fn new(config: &str) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("colo.toml"), config).unwrap();
        Self(dir)
    }

    fn colo(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_colo"));
        command.current_dir(&self.0).args(["--socket", "none.sock"]).args(line.split_whitespace());
        command
    }

    fn run(&self, line: &str) -> Output {
        self.colo(line).output().unwrap()
    }
}

#[track_caller]
fn assert_fails(output: &Output, code: i32, parts: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    assert!(output.stdout.is_empty());
    for part in parts {
        assert!(stderr.contains(part), "no {part:?} in: {stderr}");
    }
}

#[test]
fn check_prints_the_settings_as_understood() {
    let scratch = Scratch::new(
        r#"
        [network]
        capacity = "125 MB/s"
        [network.link.eth1]
        batch_max = "50mbit"
        [[workload]]
        cgroup = "/jobs/keep/"
        class = "Online"
        ingress = "1 MB/s"
        [[workload]]
        cgroup = "jobs/*"
        class = "batch"
        "#,
    );
    let output = scratch.run("check --json colo.toml");
    assert!(output.status.success());
    let expected = json!({
        "network": {
            "enabled": true, "interfaces": null,
            "capacity": 1_000_000_000, "batch_min": "10%", "batch_max": "100%",
            "links": {
                "eth1": {"capacity": 1_000_000_000, "batch_min": "50Mbit", "batch_max": "50Mbit"},
            },
        },
        "ingress": {
            "enabled": true, "capacity": null, "batch_min": "10%", "batch_max": "100%", "links": {},
        },
        "cpu": {
            "enabled": true, "scheduler": "stock", "burst": "0%", "turbo": 1.0, "safe_load": "60%",
        },
        "interference": {
            "enabled": true, "tolerance": "2%", "floor": "10%", "learn": "10m", "headroom": "100%",
            "idle_search": true, "confine_kernel_threads": false,
        },
        "latency": {"enabled": true, "always": false, "namespaces": []},
        "cache": {
            "enabled": true, "memory_capacity": null,
            "l3": ["20%", "30%", "40%", "50%", "60%"], "l3_floor": "10%",
            "bandwidth": ["60%", "70%", "80%", "90%", "100%"], "bandwidth_floor": "10%",
        },
        "io": {"enabled": true, "tolerance": "10%", "batch_min": 8_000_000, "models": {}},
        "memory": {"enabled": true, "headroom": "15%", "evict_below": "8%", "trim": true},
        "forecast": {
            "enabled": true, "miss_rate": "1%", "cpu_reserve": "5%", "memory_reserve": "10%",
            "act_ahead": true,
        },
        "eviction": {"enabled": true, "grace": "10s", "max_pod_grace": "5m", "cool_down": "30s", "max_per_hour": 10},
        "jobs": {"per_user": 16},
        "kubernetes": {
            "enabled": true, "cpu_scheduling_mark": "65%", "cpu_eviction_mark": "80%",
            "memory_scheduling_mark": "80%", "memory_eviction_mark": "90%", "hysteresis": "5%",
            "hold": "10s", "batch_cpu": null, "batch_memory": null, "peers": [],
            "bandwidth_annotations": false, "nri_socket": "/run/nri/nri.sock",
        },
        "metrics": {"enabled": true, "listen": "127.0.0.1:9465", "token_file": null},
        "workloads": [
            {"cgroup": "jobs/keep", "class": "online", "ingress": 8_000_000},
            {"cgroup": "jobs/*", "class": "batch", "level": 3},
        ],
    });
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap(), expected);

    let text = String::from_utf8(scratch.run("check colo.toml").stdout).unwrap();
    assert!(text.starts_with("colo.toml is valid.") && text.contains("\"jobs/*\""), "{text}");
}

#[test]
fn a_bad_file_exits_2_naming_the_key_the_value_and_the_line() {
    for (setting, fix) in [
        (r#"capcity = "1Gbit""#, "did you mean `capacity`"),
        (r#"capacity = "-1Gbit""#, "negative"),
        (r#"capacity = "100mb""#, "MB/s"),
        (r#"batch_min = "60%""#, "above batch_max (50%)"),
    ] {
        let scratch = Scratch::new(&format!("[network]\nbatch_max = \"50%\"\n{setting}\n"));
        assert_fails(&scratch.run("check colo.toml"), 2, &["colo.toml: line 3", setting, fix]);
    }
    assert_fails(&Scratch::new("").run("check absent.toml"), 2, &["absent.toml", "cannot read"]);
}

#[test]
fn check_reads_a_pipe() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"[cpu]\nenabled = 7\n").unwrap();
    drop(writer);
    let output = Scratch::new("").colo("check /dev/stdin").stdin(reader).output().unwrap();
    assert_fails(&output, 2, &["line 2: cpu.enabled = 7"]);
}

#[test]
fn the_examples_in_the_manual_are_valid() {
    let manual = include_str!("../../docs/configuration.md");
    let examples: Vec<_> = manual.split("```toml\n").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let output = Scratch::new(example.split("```").next().unwrap()).run("check colo.toml");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn wrong_usage_exits_2_before_any_agent_is_asked() {
    let scratch = Scratch::new("");
    for (line, cause) in [
        ("", "subcommand"),
        ("stauts", "status"),
        ("run", "<COMMAND>"),
        ("run --level 0 -- true", "1 (yields first) to 5"),
        ("class set / batch", "root cgroup"),
        ("class set a/../b batch", "`..`"),
        ("class set a offline", "unknown class"),
        ("class set a online --level 2", "only batch has levels"),
        ("net set", "--capacity"),
        ("net set --capacity 100mbps", "MB/s"),
        ("net set --batch-min -5Mbit", "negative"),
        ("net set --batch-min 60% --batch-max 50%", "above batch_max"),
        ("completions tcsh", "bash, zsh, fish"),
        ("net reset eth0,eth1", "by itself"),
    ] {
        assert_fails(&scratch.run(line), 2, &[cause]);
    }
}

#[test]
fn a_closed_reader_is_no_failure_but_a_full_disk_is() {
    let scratch = Scratch::new("");
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = scratch.colo("check colo.toml").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");

    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = scratch.colo("check colo.toml").stdout(full).output().unwrap();
    assert_fails(&output, 1, &["cannot write the output"]);
}

#[test]
fn events_filters_the_record_with_no_agent() {
    let scratch = Scratch::new("");
    let dir = scratch.0.path().join("events");
    fs::create_dir(&dir).unwrap();
    let line = |hour, workload| {
        let time = format!("2026-01-31T0{hour}:00:00Z");
        json!({"format": 1, "time": time, "kind": "action", "workload": workload, "message": "m"})
    };
    let lines = [line(1, "a/b"), line(2, "a/bc"), line(3, "x\u{1b}/b")];
    fs::write(dir.join("00000001.jsonl"), lines.map(|line| format!("{line}\n")).concat()).unwrap();

    for (filter, expected) in [
        ("--workload /a/", json!(["a/b", "a/bc"])),
        ("--workload b", json!(["a/b", "x\u{1b}/b"])),
        ("--since 2026-01-31T01:30Z --until 2026-01-31T02:00Z", json!(["a/bc"])),
        ("--until 2026-01-01", json!([])),
    ] {
        let output = scratch.run(&format!("events --json --state-dir . {filter}"));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let events = report["events"].as_array().unwrap().iter();
        assert_eq!(events.map(|event| event["workload"].clone()).collect::<Value>(), expected);
    }
    let mut local = scratch.colo("events --state-dir . --since 2026-01-31T12:00");
    let text = String::from_utf8(local.env("TZ", "JST-9").output().unwrap().stdout).unwrap();
    assert_eq!(text, "2026-01-31 12:00:00 +09:00  action   x\\u{1b}/b: m\n");
    assert_fails(&scratch.run("events --since 1h --until 2h"), 2, &["is after --until"]);
    assert_fails(&scratch.run("events --since 30"), 2, &["30m", "@30"]);
}

#[test]
fn completions_offer_the_visible_commands_and_their_flags() {
    let scratch = Scratch::new("");
    let script = |shell| String::from_utf8(scratch.run(&format!("completions {shell}")).stdout);
    for script in ["bash", "zsh", "fish"].map(|shell| script(shell).unwrap()) {
        assert!(script.contains("batch-max") && !script.contains("manual"), "{script}");
    }
    for (words, expected) in [
        ("colo sta", "status\n"),
        ("colo net set --batch-m", "--batch-min --batch-max\n"),
        ("colo status --js", "--json\n"),
        ("colo off net", "network\n"),
    ] {
        let press_tab = format!(
            "COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _colo colo ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        fs::write(scratch.0.path().join("tab"), script("bash").unwrap() + &press_tab).unwrap();
        let output = Command::new("bash").arg(scratch.0.path().join("tab")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{output:?}");
    }
}

#[test]
fn the_manual_has_a_page_for_each_visible_command_and_the_agent() {
    let scratch = Scratch::new("");
    assert!(scratch.run("manual share/man").status.success());
    let page = |name| fs::read_to_string(scratch.0.path().join("share/man").join(name));
    for (name, part) in [
        ("colo.1", r"colo\-status(1)"),
        ("colo-net.1", r"colo\-net\-set(1)"),
        ("colo-net-set.1", r"\-\-batch\-max"),
        ("colo-net-set.1", r"\-\-socket"),
        ("colo-agent.8", r"\-\-dry\-run"),
    ] {
        assert!(page(name).unwrap().contains(part), "no {part} in {name}");
    }
    assert!(page("colo-manual.1").is_err() && page("colo-help.1").is_err());
    assert!(!page("colo-agent.8").unwrap().contains("guard"));
    assert_fails(&scratch.run("manual colo.toml"), 1, &["cannot write to colo.toml"]);
}
