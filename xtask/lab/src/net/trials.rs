//! The scenarios of the links benchmark: many CPUs, fair shares, a restart and `colo off`.

use std::time::Duration;

use anyhow::{Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType};
use serde::{Deserialize, Serialize};

use super::{Bed, Flow, Load, Time, Trace, UPLINK, Window, config, ms};
use crate::fixture::{Agent, Cgroup, Place, sh, wait_until};
use crate::{harness::progress, scenario};

/// A full datagram's Ethernet frame over IPv4, which is what `batch_max` counts, to its payload.
const FRAME_TO_PAYLOAD: f64 = 1482.0 / 1440.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Crowd {
    /// Each has one batch sender bound to it, which offers half of `max_mbit`.
    pub cpus: usize,
    pub max_mbit: u64,
    pub seconds: u64,
}

/// The Mbit/s of frames that arrive from all CPUs together, without Colo and with it.
pub fn crowd(Crowd { cpus, max_mbit, seconds }: Crowd) -> Result<[f64; 2]> {
    let bed = Bed::new()?;
    let rate = |seconds| {
        // On the real clock, an emulated process is slow to start.
        let window = (Time::now() + ms(3000)).lasting(ms(500) + Duration::from_secs(seconds));
        let start = |cpu| bed.out().send(&bed.batch, Load::udp(max_mbit / 2), window)?.bind_to(cpu);
        let traces = finish((0..cpus).map(start).collect::<Result<_>>()?)?;
        let mbit: f64 = traces.iter().map(|trace| trace.mbit(window.skip(ms(500)))).sum();
        anyhow::Ok(mbit * FRAME_TO_PAYLOAD)
    };
    let nothing = rate(1)?;
    let _agent = Agent::start_settled(&config(&format!("batch_max = \"{max_mbit}Mbit\"")))?;
    Ok([nothing, rate(seconds)?])
}
scenario!(crowd);

fn finish(flows: Vec<Flow>) -> Result<Vec<Trace>> {
    flows.into_iter().map(Flow::finish).collect()
}

/// A batch workload that wants the link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rival {
    pub level: u8,
    pub load: Load,
}

impl Bed {
    /// Each rival's goodput in Mbit/s in each of `seconds`, under an agent with `settings` or none.
    pub(super) fn share(
        &self,
        rivals: [Rival; 2],
        settings: Option<&str>,
        seconds: u64,
    ) -> Result<Vec<[f64; 2]>> {
        let cgroups = [Cgroup::new("first")?, Cgroup::new("second")?];
        let both = || cgroups.iter().zip(rivals);
        let rules: String = both()
            .map(|(cgroup, rival)| format!("{}level = {}\n", cgroup.batch_rule(), rival.level))
            .collect();
        let _agent = settings.map(|it| Agent::start_settled(&(config(it) + &rules))).transpose()?;

        let window = Time::soon().lasting(Duration::from_secs(seconds));
        let flows = both().map(|(cgroup, rival)| self.out().send(cgroup, rival.load, window));
        let traces = finish(flows.collect::<Result<_>>()?)?;
        Ok(window.bins(ms(1000)).map(|bin| [0, 1].map(|index| traces[index].mbit(bin))).collect())
    }
}

/// Each rival's mean goodput in Mbit/s: over a second without Colo, and `seconds` with it.
///
/// The start counts. A workload that loses then is made up for it later, so leaving out a warm-up
/// would count the amends and not the loss.
pub fn shares((rivals, seconds): ([Rival; 2], u64)) -> Result<[[f64; 2]; 2]> {
    let bed = Bed::new()?;
    let (nothing, colo) = (bed.share(rivals, None, 1)?, bed.share(rivals, Some(""), seconds)?);
    progress(format!("shares, second by second: {colo:.1?}"))?;
    let mean = |index: usize| colo.iter().map(|it| it[index]).sum::<f64>() / seconds as f64;
    Ok([nothing[0], [mean(0), mean(1)]])
}
scenario!(shares);

/// What online's datagrams met, from before a restart until after it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restart {
    /// From SIGTERM until the new agent answers.
    pub took: Duration,
    pub worst_delay: Option<Duration>,
    pub lost: u64,
}

/// Restarts the agent while batch floods the link and online sends 70 Mbit/s.
pub fn restart(hand_over: bool) -> Result<Restart> {
    let bed = Bed::new()?;
    let args: &[&str] = if hand_over { &["--keep-on-exit"] } else { &[] };
    let agent = Agent::start_with(&config(""), args, Place::default())?;
    let window = Time::soon().lasting(ms(5000));
    let batch = bed.out().send(&bed.batch, Load::FLOOD, window)?;
    let online = bed.out().send(&bed.online, Load::udp(70), window)?;

    let start = window.start + ms(100);
    start.wait();
    agent.stop()?;
    let _successor = Agent::start_settled(&config(""))?;
    let took = Time::now() - start;
    ensure!(Time::now() + ms(100) < window.end, "the restart, of {took:?}, outlasted the traffic");

    let (batch, online) = (batch.finish()?, online.finish()?);
    ensure!(batch.lost() > batch.offered() / 4, "batch did not overload the link");
    Ok(Restart { took, worst_delay: online.delay_percentile(100, window), lost: online.lost() })
}
scenario!(restart);

/// Times since `colo off` was started.
#[derive(Debug, Serialize, Deserialize)]
pub struct Off {
    /// Until batch is above its former ceiling for good.
    pub unpaced: Option<Duration>,
    /// Until the qdisc, the programs and the CPU rank were all seen to be gone.
    pub lifted: Duration,
}

pub fn off((): ()) -> Result<Off> {
    let bed = Bed::new()?;
    bed.batch.enable("cpu")?;
    let agent = Agent::start_settled(&config("batch_max = \"10Mbit\""))?;
    let in_force = || {
        let qdiscs = sh(format!("tc qdisc show dev {UPLINK}"))?;
        let mut attached = qdiscs.contains("clsact");
        for (link, side) in [(UPLINK, TcAttachType::Egress), ("pod1", TcAttachType::Ingress)] {
            // The query fails on a kernel without tcx.
            attached |= SchedClassifier::query_tcx(link, side).is_ok_and(|(_, it)| !it.is_empty());
        }
        let idle = bed.batch.read("cpu.idle")? == "1";
        anyhow::Ok([qdiscs.contains("qdisc fq "), attached, idle])
    };
    ensure!(in_force()? == [true; 3], "not everything was enforced to begin with");

    let window = Time::soon().lasting(ms(1500));
    let flow = bed.out().send(&bed.batch, Load::udp(30), window)?;
    let after = window.skip(ms(300));
    after.start.wait();
    agent.cli("off")?;
    wait_until("all enforcement is lifted", || Ok(in_force()? == [false; 3]))?;
    let lifted = Time::now() - after.start;

    let trace = flow.finish()?;
    let before = trace.mbit(Window { end: after.start, ..window });
    ensure!(before < 12.0, "batch had {before:.1} Mbit/s before `colo off`");
    Ok(Off { unpaced: trace.time_to_reach(27.0, after), lifted })
}
scenario!(off);
