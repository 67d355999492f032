//! Fuzzes the values that people type and that the kernel prints.

use colo_fuzz::{check, printed, text};

use crate::{
    config::{CostModel, NodeSelector, Pattern, cgroup_path},
    model::{CpuSet, Device, Quota, overrides::Cap},
};

const MODEL: &str = "rbps=5000 rseqiops=600 rrandiops=500 wbps=4000 wseqiops=400 wrandiops=300";
const PATHS: [&str; 3] =
    ["machine.slice/*-db.scope", "/sys/fs/cgroup/a/**/job[0-9]?", "0::/{a,b}/my\\x2djobs"];

printed!(limits, Cap, 500, ["none", "8kbit"]);
printed!(cost_models, CostModel, 500, ["builtin", MODEL]);
printed!(node_selectors, NodeSelector, 500, ["pool=gpu, zone!=a", "spot,!example.com/x"]);
printed!(cpu_lists, CpuSet, 200, ["0-3,8,10-11\n", "7"]);
printed!(quotas, Quota, 500, ["max 100000", "2000 100000"]);
printed!(device_numbers, Device, 200, ["259:0"]);

#[test]
fn globs() {
    text(check!(), 300, &PATHS, |text| {
        let pattern: Pattern = text.parse()?;
        assert!(pattern.matches(&pattern.to_string()), "it does not match its own spelling");
        Ok::<_, String>(())
    });
}

#[test]
fn cgroup_paths() {
    text(check!(), 1000, &PATHS, |text| {
        let path = cgroup_path(text)?;
        assert!(!path.split('/').any(|name| ["", ".", ".."].contains(&name)), "{path}");
        Ok::<_, String>(())
    });
}
