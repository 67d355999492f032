//! What people type: the config, and the values in it and on the command line.

use std::fs;

use colo_common::units::{Bandwidth, Bytes, Class, Level, Rate, Room, Share, Span};
use colo_core::{
    config::{CostModel, Labels, NodeSelector, Pattern, cgroup_path},
    model::overrides::Cap,
};
use colo_fuzz::printed;

use crate::config_file;

const SHIPPED: &str = include_str!("../../../deploy/colo.toml");
const MODEL: &str = "rbps=5000 rseqiops=600 rrandiops=500 wbps=4000 wseqiops=400 wrandiops=300";
const NODES: &str = "network.capacity = '1Gbit'\n[[node]]\nselector = 'pool=gpu, zone!=a'\n\
    network.batch_min = '5%'\n[[node.workload]]\nunit = 'ci@'\nlevel = 2\npause = false\n";

#[test]
fn config() {
    // With its examples turned on, and cut into sections so that a mutation is seldom in a comment.
    let lines = SHIPPED.lines().filter(|line| !line.starts_with("# ") && !line.is_empty());
    let whole: String = lines.flat_map(|line| [line.trim_start_matches('#'), "\n"]).collect();
    let sections = whole[1..].split("\n[").map(|section| format!("[{section}\n"));
    let utf16 = format!("\u{feff}{NODES}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = [whole.clone(), NODES.into(), format!("[io.models]\nsda = '{MODEL}'")];
    let samples: Vec<Vec<u8>> = sections.chain(others).map(Into::into).chain([utf16]).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    let labels = Labels::from([("pool".into(), "gpu".into())]);
    colo_fuzz::bytes("config", 1000, &samples, |input| {
        fs::write(&file, input).unwrap();
        config_file::load(file.path(), Some(&labels))
            .map(|it| drop(serde_json::to_vec(&it).unwrap()))
    });
}

#[test]
fn units() {
    printed::<Rate>(
        "rates",
        1000,
        &["100Mbit", "1.5 Gbit/s", "12MB/s", "12MiB/s", "1_500Mbit", "1,5Gbit"],
    );
    printed::<Bandwidth>("bandwidths", 500, &["10%", "0", "100Mibit"]);
    printed::<Cap>("limits", 500, &["none", "8kbit"]);
    printed::<Share>("shares", 500, &["10%", "0.25 %"]);
    printed::<Span>("spans", 1000, &["200ms", "90s", "1.5 min", "2h", "1d"]);
    printed::<Bytes>("sizes", 1000, &["512Mi", "1.5 GiB", "2GB", "4kB"]);
    printed::<Room>("sizes or shares", 500, &["15%", "512MiB"]);
    printed::<Class>("classes", 500, &["batch", "Online"]);
    printed::<Level>("levels", 500, &["1", "5"]);
    printed::<CostModel>("cost models", 500, &["builtin", MODEL]);
}

#[test]
fn selectors() {
    let paths =
        ["machine.slice/*-db.scope", "/sys/fs/cgroup/a/**/job[0-9]?", "0::/{a,b}/my\\x2djobs"];
    printed::<NodeSelector>("node selectors", 500, &["pool=gpu, zone!=a", "spot,!example.com/x"]);
    colo_fuzz::text("globs", 300, &paths, |text| {
        let pattern: Pattern = text.parse()?;
        assert!(pattern.matches(&pattern.to_string()), "it does not match its own spelling");
        Ok::<_, String>(())
    });
    colo_fuzz::text("cgroup paths", 1000, &paths, |text| {
        let path = cgroup_path(text)?;
        assert!(!path.split('/').any(|name| ["", ".", ".."].contains(&name)), "{path}");
        Ok::<_, String>(())
    });
}
