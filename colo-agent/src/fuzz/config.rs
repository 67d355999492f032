//! The config file.

use std::fs;

use colo_core::config::Labels;
use colo_fuzz::check;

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
    colo_fuzz::bytes(check!(), 1000, &samples, |input| {
        fs::write(&file, input).unwrap();
        config_file::load(file.path(), Some(&labels))
            .map(|it| drop(serde_json::to_vec(&it).unwrap()))
    });
}
