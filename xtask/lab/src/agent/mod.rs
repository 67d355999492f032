//! Kernel tests of the agent and its CLI, driven as an operator would drive them.

mod classes;
mod config;
mod faults;
mod restore;
mod run;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    cpu::contested_share,
    fixture::{Agent, Cgroup, Output, Undo, sh, wait_until},
};

const NETWORK: &str = "[network]\ninterfaces = [\"uplink\"]\ncapacity = \"100Mbit\"\n";

/// A small host on which every feature has something to do.
struct Host {
    /// Not at the default weight, which is what clearing `cpu.idle` would give back.
    batch: Cgroup,
    online: Cgroup,
    /// A veth pair: the uplink, and a second link for the agent to classify on.
    _uplink: Undo,
}

impl Host {
    fn new() -> Result<Self> {
        Ok(Self {
            batch: Cgroup::with_weight("batch", 250)?,
            online: Cgroup::with_weight("online", 100)?,
            _uplink: Undo::after(
                "ip link add uplink up type veth peer name wire; ip link set wire up",
                "ip link delete uplink",
            )?,
        })
    }

    fn config(&self) -> String {
        format!("{NETWORK}{}", self.batch.batch_rule())
    }

    /// Starts an agent, and checks that it has taken hold of both the CPU and the link.
    fn enforce(&self) -> Result<Agent> {
        let agent = Agent::start(&self.config())?;
        for name in ["cpu", "network"] {
            let feature = feature(&agent, name)?;
            ensure!(feature["state"] == "enforced", "{feature}");
        }
        ensure!(is_idle(&self.batch) && has_fq()?, "`enforced`, but nothing was changed");
        Ok(agent)
    }

    /// Checks, by running hogs, that `cgroup` gets next to nothing of a CPU that online wants.
    fn assert_yields(&self, cgroup: &Cgroup) -> Result<()> {
        let share = contested_share(cgroup, &self.online)?;
        ensure!(share < 0.15, "{} won {share:.2} of the CPU from online", cgroup.name());
        Ok(())
    }

    /// The control for [`Self::assert_yields`].
    fn assert_competes(&self, cgroup: &Cgroup) -> Result<()> {
        let share = contested_share(cgroup, &self.online)?;
        ensure!(share > 0.3, "{} won only {share:.2} of the CPU", cgroup.name());
        Ok(())
    }
}

fn has_fq() -> Result<bool> {
    Ok(sh("tc qdisc show dev uplink")?.contains("qdisc fq "))
}

fn is_idle(cgroup: &Cgroup) -> bool {
    cgroup.read("cpu.idle").is_ok_and(|idle| idle == "1")
}

fn wait_until_idle(cgroup: &Cgroup) -> Result<()> {
    wait_until(&format!("{} is idle", cgroup.name()), || Ok(is_idle(cgroup)))
}

/// Runs an agent that is expected to exit by itself.
fn agent_once() -> Result<Output> {
    Output::of(&mut Command::new("colo-agent"))
}

fn feature(agent: &Agent, name: &str) -> Result<Value> {
    find(&agent.json("status")?["features"], "name", name)
}

/// The item of a JSON list whose `key` is `value`.
fn find(list: &Value, key: &str, value: &str) -> Result<Value> {
    let item = list.as_array().and_then(|items| items.iter().find(|item| item[key] == value));
    item.cloned().with_context(|| format!("no item with {key} = {value} in {list}"))
}

/// Checks that a feature or a check is not enforced, and gives a fix and a reason with `cause` in it.
fn assert_explained(item: &Value, cause: &str) -> Result<()> {
    ensure!(item["state"] != "enforced", "{item}");
    ensure!(item["reason"].as_str().is_some_and(|it| it.contains(cause)), "no `{cause}` in {item}");
    ensure!(item["fix"].as_str().is_some_and(|fix| !fix.is_empty()), "no fix in {item}");
    Ok(())
}
