//! What the agent reads back from its disk, and from its socket.

use std::{fs, time::Duration};

use colo_core::{
    model::Overrides,
    profile::{
        history::{DAY, History},
        usage::{Resource, sample},
    },
};
use colo_fuzz::{bytes, check, stored};
use serde_json::{Value, json};

use crate::{
    api::{events::Reader, protocol::Request},
    store,
};

const OVERRIDES: &str = include_str!("../../tests/stored/overrides-2.json");
const PROFILES: &str = include_str!("../../tests/stored/profiles-1.json");

/// What is under a file's checksum, which would turn away every mutation.
fn data(file: &str) -> String {
    serde_json::from_str::<Value>(file).unwrap()["data"].to_string()
}

#[test]
fn envelopes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // Only outside the checksum can a mutation be harmless.
    let sample = OVERRIDES.replacen('{', &format!("{{\"later\": \"{}\", ", "field ".repeat(20)), 1);
    bytes(check!(), 500, &[sample], |input| {
        fs::write(&file, input).unwrap();
        let read = store::load::<Value>(file.path(), 2);
        read.map(|it| assert_eq!(it.unwrap().to_string(), data(OVERRIDES)))
    });
}

#[test]
fn overrides() {
    let newer = json!({"caps": {"jobs": {"egress": "1Mbit", "ingress": "none"}}, "all_off": true});
    bytes(check!(), 500, &[data(OVERRIDES), newer.to_string()], |input| {
        stored::<Overrides>(input)
            .map(|it| drop((it.describe(), it.limits(&<_>::default(), "eth0"))))
    });
}

#[test]
fn profiles() {
    bytes(check!(), 300, &[data(PROFILES)], |input| {
        let mut history: History = stored(input)?;
        history.trim();
        history.add("web.service", &sample([Some(1.0); 4]), Duration::from_secs(1), |_| false);
        history.advance(1_800_000_000);
        for application in history.applications.values() {
            application.intensity();
            application.series.peaks(Resource::Cpu, history.step(), 24, DAY / 24);
        }
        // The next agent must be able to read what this one goes on to save.
        stored::<History>(&serde_json::to_vec(&history).unwrap()).unwrap();
        Ok::<_, serde_json::Error>(())
    });
}

#[test]
fn event_lines() {
    const TIME: &str = "2026-01-31T03:00:00.5Z";
    let line = json!({
        "format": 1, "time": TIME, "kind": "action", "workload": "jobs", "message": "paused it",
        "evidence": "why", "repeats": {"times": 2, "first": TIME, "last": TIME},
    });
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("events")).unwrap();
    let last = json!({"format": 1, "time": TIME, "kind": "state", "message": "last"});
    bytes(check!(), 500, &[line.to_string()], |input| {
        let text = [input, format!("\n{last}\n").as_bytes()].concat();
        fs::write(dir.path().join("events/1.jsonl"), text).unwrap();
        let mut reader = Reader::open(dir.path()).unwrap().unwrap();
        let entries: Vec<_> = std::iter::from_fn(|| reader.next_entry().unwrap()).collect();
        assert_eq!(entries.last().unwrap().event.summary(), "last", "damage hid a later line");
        if entries.len() > 1 { Ok(()) } else { Err(reader.notes().concat()) }
    });
}

#[test]
fn requests() {
    let requests = [
        json!({"command": "profile", "application": "web"}),
        json!({"command": "run", "level": 2, "program": "make"}),
        json!({"command": "class-set", "cgroup": "a/b", "class": "batch", "level": 1}),
        json!({"command": "net-set", "interface": "eth0", "limits": {"capacity": 1_000_000, "batch_min": "1%"}}),
        json!({"command": "net-limit", "workload": "a", "caps": {"egress": "1Mbit"}}),
        json!({"command": "off-and-evict", "feature": "cpu"}),
    ];
    bytes(check!(), 1000, &requests.map(|it| it.to_string()), |input| {
        stored::<Request>(input).map(drop)
    });
}
