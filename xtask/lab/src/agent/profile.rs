//! The agent learns what each application uses, and keeps it.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{feature, find};
use crate::{
    cpu::start_hog,
    fixture::{Agent, Cgroup, Machine, agent::STATE_DIR, colo, wait_until},
    harness::NEWEST,
    test,
};

const APPLICATION: &str = "encode-*.scope";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn a_busy_workload_is_profiled_across_restarts_and_a_damaged_file() -> Result<()> {
    let file = Path::new(STATE_DIR).join("profiles.json");
    fs::create_dir_all(STATE_DIR)?;
    fs::write(&file, r#"{"format": 1, "crc32": 7, "da"#)?;
    let (first, second) = (Cgroup::new("encode-101.scope")?, Cgroup::new("encode-102.scope")?);
    let hog = start_hog(&first, None)?;
    let before = Machine::snapshot()?;

    let agent = Agent::start("")?;
    let mut report = Value::Null;
    wait_until("the hog is CPU-dominant, and counts as online", || {
        report = agent.json("profile")?;
        let profile = find(&report["applications"], "name", APPLICATION).unwrap_or_default();
        Ok(profile["dominant"] == "cpu"
            && number(&profile["intensity"]["cpu"]) > 0.2
            && number(&report["outlook"]["cpu"]["supply"]["online"]) > 0.2)
    })?;
    let usage = &find(&report["applications"], "name", APPLICATION)?["use"];
    ensure!(number(&usage["memory"]["now"]) > 0.0 && usage["network"]["now"].is_null(), "{usage}");
    ensure!(report["outlook"]["cpu"]["supply"]["forecast"]["method"] == "cold", "{report}");
    ensure!(file.with_extension("json.damaged").exists(), "the damaged file is not set aside");
    colo("status")?.exits(0, &["profiles.json.damaged"])?;
    println!("{}{}", agent.cli("profile")?, agent.cli("profile encode-101.scope")?);
    before.assert_unchanged()?;
    agent.stop()?;
    drop(hog);
    colo("events")?.exits(0, &["profiles.json.damaged"])?;

    let agent = Agent::start(&second.batch_rule())?;
    let kept = find(&agent.json("profile")?["applications"], "name", APPLICATION)?;
    ensure!(kept["instances"] == 0 && kept["dominant"] == "cpu", "{kept}");

    // The next run is the same application, and now batch.
    let _hog = start_hog(&second, None)?;
    wait_until("the hog counts as batch, and not as online", || {
        let report = agent.json("profile")?;
        let cpu = |class: &str| number(&report["node"][class]["cpu"]["now"]);
        Ok(find(&report["applications"], "name", APPLICATION)?["instances"] == 1
            && cpu("batch") > 0.2
            && cpu("online") < cpu("whole") - 0.2)
    })?;
    agent.cli("off forecast")?;
    let report = agent.json("profile")?;
    ensure!(report["outlook"].is_null() && feature(&agent, "forecast")?["state"] == "off");
    ensure!(report["node"]["whole"]["cpu"]["now"].is_number(), "history has stopped: {report}");
    colo("profile encode")?.exits(2, &["no profile"])
}
test!(a_busy_workload_is_profiled_across_restarts_and_a_damaged_file, kernels(NEWEST));
