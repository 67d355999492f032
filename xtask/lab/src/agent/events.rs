//! "Was it Colo?" has an answer, even when no agent is left to ask.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Host, find};
use crate::{
    fixture::{agent::colo_json, colo},
    harness::NEWEST,
    test,
};

fn events(filter: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(colo_json(&format!("events {filter}"))?["events"].take())?)
}

fn actions_and_commands_are_on_record_after_a_crash() -> Result<()> {
    ensure!(events("")?.is_empty(), "there are events before any agent has run");
    let host = Host::new()?;
    let agent = host.enforce()?;
    agent.cli("net set --batch-max 40Mbit")?;
    agent.kill()?;

    let all = events("")?;
    let command = find(&all.clone().into(), "kind", "command")?;
    ensure!(command["message"].to_string().contains("40"), "{command}");
    let by = command["by"].to_string();
    ensure!(by.contains("root") || by.contains("uid"), "nobody is named in {command}");

    let of_batch = events("--workload batch")?;
    ensure!(of_batch.iter().all(|event| event["workload"] == "batch"), "{of_batch:?}");
    let action = find(&of_batch.into(), "kind", "action")?;
    let evidence = action.get("evidence").with_context(|| format!("no evidence in {action}"))?;
    ensure!(evidence.to_string().contains("batch"), "{action}");

    ensure!(events("--since 1h")? == all);
    for filter in ["--until 1h", "--since 2999-01-01"] {
        ensure!(events(filter)?.is_empty(), "`{filter}` let events through");
    }
    colo("events")?.exits(0, &["batch", "40"])?;
    colo("events --since whenever")?.exits(2, &["whenever"])?;
    colo("events --workload bacth")?.exits(2, &["did you mean batch?"])?;
    colo("explain batch")?.exits(0, &["No agent is running", "did not pause"])?;
    colo("restore")?.success()?;
    host.enforce()?.stop()?;
    host.enforce()?.stop()?;
    ensure!(colo("events")?.success()?.matches("colo-agent crashed").count() == 1);
    let restore = find(&events("")?.into(), "message", "colo restore")?;
    ensure!(restore["by"].to_string().contains("root"), "nobody is named in {restore}");
    Ok(())
}
test!(actions_and_commands_are_on_record_after_a_crash, kernels(NEWEST));
