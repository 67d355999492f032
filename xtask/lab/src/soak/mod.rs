//! The soak: the real agent, with every feature on, under a seeded plan of faults.
//!
//! One agent first lives through a long calm, to show leaks. Then comes a storm of kills. Cgroups
//! come and go during every fault, and after each one batch must be isolated again. All of that, and
//! that online work is never touched, is read from the kernel.

mod canary;
mod churn;
mod faults;
mod holdings;
mod plan;
mod restraint;
mod site;
mod subject;
mod tests;
mod wire;
pub(crate) mod work;

use std::{
    collections::BTreeMap,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::{sys::signal::Signal, time::ClockId};
use serde::{Deserialize, Serialize};

pub use self::{
    canary::Seen,
    holdings::{Holding, Holdings},
    plan::{Moment, Params},
};
use self::{
    canary::Watch,
    churn::Churn,
    plan::{Fault, Plan, Then},
    site::{Config, Site},
    subject::Subject,
};
use crate::{
    fixture::{
        Machine,
        agent::{RUN_DIR, STATE_DIR},
        children, now, wait_until, wait_within,
    },
    harness::progress,
    scenario,
};

const PATIENCE: Duration = Duration::from_secs(20);
/// Longer than the agent's slowest round, so that it has let go of all that it will.
const AT_REST: Duration = Duration::from_secs(6);
/// Longer than the minute for which it remembers each event, to fold repeats.
const MEMORY: Duration = Duration::from_secs(70);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub cgroups: u32,
    /// How many struck, by kind.
    pub faults: BTreeMap<String, u32>,
    pub kills: BTreeMap<Moment, u32>,
    /// Kills that left a draft of the journal, or its two copies unlike.
    pub torn_writes: u32,
    pub full_maps: Vec<String>,
    pub exact_restores: u32,
    /// From the end of a fault until batch was seen to be isolated again.
    pub slowest_recovery: Duration,
    /// The same for a reload while the maps are full.
    pub flooded_recovery: Duration,
    /// A moving mean of how long the agent takes to be ready.
    pub start: Duration,
    pub online: Seen,
    /// The baseline, and then the same after each stage.
    pub holdings: Vec<(String, Holdings)>,
}

/// Fields drop in this order: the agent before the cgroups that it holds.
struct Run {
    agent: Subject,
    churn: Churn,
    watch: Watch,
    site: Site,
    config: Config,
    pristine: (Machine, [usize; 3]),
    /// The true time at which the monotonic clock began.
    booted: Duration,
    figures: Figures,
}

/// Fails at the first broken promise, but for leaks, which are in the figures.
pub fn soak(params: Params) -> Result<Figures> {
    let plan = Plan::new(params);
    let mut run = Run::start(params)?;
    run.stage("warm-up", &plan.warm_up, plan.churn)?;
    run.stage("calm", &plan.calm, plan.churn)?;
    if params.floods() {
        run.flood().context("in the flood")?;
        run.weigh("flood")?;
    }
    run.stop().context("at the end of the calm")?;
    run.restart(&[])?;
    run.settle()?;
    run.stage("kills", &plan.storm, plan.churn)?;
    run.finish().context("at the end")
}
scenario!(soak);

impl Run {
    fn start(Params { seed, scheduler, .. }: Params) -> Result<Self> {
        let (mut site, config) =
            (Site::new()?, Config { has_scheduler: scheduler, ..Config::default() });
        ensure!(
            !site.is_paced() && site.restraints()?.is_empty(),
            "batch is held back with no agent"
        );
        let (pristine, watch) = ((Machine::snapshot()?, holdings::bpf_objects()), site.watch()?);
        config.write()?;
        watch.expect_swap();
        let (started, mut agent) = (Instant::now(), Subject::spawn()?);
        agent.wait_ready()?;
        let figures = Figures { start: started.elapsed(), ..<_>::default() };
        let booted = Duration::from(ClockId::CLOCK_REALTIME.now()?) - now();
        let churn = Churn::new(seed);
        let mut run = Self { agent, churn, watch, site, config, pristine, booted, figures };
        run.settle()?;
        Ok(run)
    }

    fn stage(&mut self, name: &str, faults: &[Fault], churn: u32) -> Result<()> {
        for (number, &fault) in (1..).zip(faults) {
            let place = || format!("{name}, fault {number} of {}", faults.len());
            self.endure(fault, churn).with_context(|| format!("in the {}: {fault:?}", place()))?;
            if number % 25 == 0 {
                progress(place())?;
            }
        }
        self.weigh(name)
    }

    fn endure(&mut self, fault: Fault, churn: u32) -> Result<()> {
        if let Fault::Kill(volley) = fault {
            self.amid_churn(churn / 2, |run| run.strike(fault))?;
            self.bide(volley.then)?;
            self.amid_churn(churn.div_ceil(2), |run| run.restart(&volley.at_start))?;
        } else {
            self.amid_churn(churn, |run| run.strike(fault))?;
        }
        let ended = Instant::now();
        self.settle()?;
        self.figures.slowest_recovery = self.figures.slowest_recovery.max(ended.elapsed());
        Ok(())
    }

    fn amid_churn(
        &mut self,
        count: u32,
        action: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut churn = std::mem::replace(&mut self.churn, Churn::new(0));
        let churning = thread::spawn(move || churn.turn_over(count).map(|()| churn));
        let done = action(self);
        self.churn = churning.join().map_err(|_| anyhow!("the churn panicked"))??;
        done
    }

    fn settle(&mut self) -> Result<()> {
        self.settle_within(PATIENCE)
    }

    /// Waits until batch is isolated, the newest cgroups included, and checks on online work.
    fn settle_within(&mut self, limit: Duration) -> Result<()> {
        let mut shortfall = None;
        let settled = wait_within(limit, "batch is isolated", || {
            self.agent.ensure_running()?;
            shortfall = match self.churn.unranked() {
                Some(cgroup) => Some(format!("{} is not idle", cgroup.display())),
                None => self.site.shortfall(self.config)?,
            };
            Ok(shortfall.is_none())
        });
        settled.with_context(|| shortfall.unwrap_or_default())?;
        self.watch.expect_no_swap();
        ensure_unharmed(&self.watch.seen())
    }

    /// Counts what the agent holds, with the machine and the config as they were at the start.
    fn weigh(&mut self, stage: &str) -> Result<()> {
        self.churn.drain()?;
        if self.config.swing_is_batch {
            self.reload()?;
        }
        self.settle()?;
        // The guard runs from the first boost on, and the probe loads in the background.
        wait_within(3 * PATIENCE, "a quota is boosted", || {
            Ok(self.site.transients()?.contains(&"a boost"))
        })?;
        wait_until("the probe is loaded", || {
            Ok(!subject::status()?.to_string().contains("is loading"))
        })?;
        let (started, mut least) = (Instant::now(), Holdings::default());
        loop {
            least = least.least(&Holdings::of(self.agent.pid())?);
            let baseline = self.figures.holdings.first();
            let has_leaks = baseline.is_some_and(|(_, it)| !least.leaks(it).is_empty());
            let is_done = started.elapsed() > if has_leaks { MEMORY } else { AT_REST };
            if is_done {
                self.figures.holdings.push((stage.into(), least));
                return Ok(());
            }
            thread::sleep(Duration::from_millis(300));
        }
    }

    fn stop(&mut self) -> Result<()> {
        self.watch.expect_swap();
        self.agent.signal(Signal::SIGTERM)?;
        self.agent.was_killed()?;
        self.ensure_restored()
    }

    fn ensure_restored(&mut self) -> Result<()> {
        self.churn.drain()?;
        self.pristine.0.assert_unchanged()?;
        let held = self.site.restraints()?;
        ensure!(held.is_empty(), "batch still has {held:?}");
        wait_until("no BPF object is left", || Ok(holdings::bpf_objects() == self.pristine.1))?;
        for file in [children(Path::new(STATE_DIR))?, children(Path::new(RUN_DIR))?].concat() {
            ensure!(!file.to_string_lossy().contains("journal"), "{} is left", file.display());
        }
        self.figures.exact_restores += 1;
        Ok(())
    }

    fn finish(mut self) -> Result<Figures> {
        self.agent.signal(Signal::SIGKILL)?;
        self.agent.was_killed()?;
        self.bide(Then::Restore)?;
        self.jump(0)?;
        subject::ensure_no_panic()?;
        let online = self.watch.finish()?;
        ensure_unharmed(&online)?;
        Ok(Figures { online, cgroups: self.churn.removed, ..self.figures })
    }
}

fn ensure_unharmed(Seen { harm, lost, .. }: &Seen) -> Result<()> {
    ensure!(harm.is_empty(), "online work was harmed: {harm:?}");
    ensure!(*lost == 0, "online work lost {lost} packets");
    Ok(())
}
