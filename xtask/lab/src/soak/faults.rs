//! Strikes each fault, and fails unless it is seen to have struck.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::{inotify::AddWatchFlags, signal::Signal, time::TimeSpec},
    time::ClockId,
};

use super::{
    Run, holdings,
    plan::{FLOOD, Fault, Moment, Then, Volley, early_in},
    restraint,
    site::{Filler, replace_config},
    subject::{Subject, Tail},
    work::hold,
};
use crate::{
    cpu::inversion,
    fixture::{Actor, Cgroup, agent::STATE_DIR, colo, now, sh, wait_until, wait_within},
    memory::work::grow,
};

const NO_SPACE: &str = "No space left on device";
/// The holder needs 0.6 s of CPU time, which would take 6 s at its floor.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(4);
/// A pass over thousands of workloads is slow under emulation.
const FLOOD_PATIENCE: Duration = Duration::from_secs(120);

impl Run {
    pub(super) fn strike(&mut self, fault: Fault) -> Result<()> {
        let kind = match fault {
            Fault::Reload => self.reload().map(|()| "reloads"),
            Fault::BadReload => self.reload_badly().map(|()| "reloads of a bad file"),
            Fault::Flap { deleted } => self.site.wire.flap(deleted).map(|()| "link flaps"),
            Fault::FullDisk => self.fill_disk().map(|_| "full disks"),
            Fault::ClockJump(offset) => self.jump(offset).map(|()| "clock jumps"),
            Fault::Off => self.turn_off_and_on().map(|()| "turns off and on"),
            Fault::Squeeze => self.squeeze().map(|()| "evictions for memory"),
            Fault::Hang => self.hang().map(|()| "hangs"),
            Fault::NoDescriptors => self.take_descriptors().map(|()| "spells with no descriptors"),
            Fault::LockWait => self.contend_for_lock().map(|()| "waits for batch's lock"),
            Fault::Ejection => self.eject().map(|()| "ejections of the scheduler"),
            Fault::Hotplug => {
                sh("cd /sys/devices/system/cpu/cpu1; echo 0 > online; sleep 0.3; echo 1 > online")
                    .map(|_| "CPUs taken offline")
            }
            Fault::Kill(volley) => return self.kill(volley),
        }?;
        *self.figures.faults.entry(kind.into()).or_default() += 1;
        Ok(())
    }

    pub(super) fn reload(&mut self) -> Result<()> {
        self.config.swing_is_batch ^= true;
        self.config.write()?;
        self.agent.signal(Signal::SIGHUP)
    }

    fn reload_badly(&mut self) -> Result<()> {
        let mut log = Tail::from_now()?;
        replace_config("[network]\ncapacity = 'plenty'")?;
        self.agent.signal(Signal::SIGHUP)?;
        log.wait_for("plenty")?;
        ensure!(self.site.is_paced(), "a bad file lifted pacing");
        self.config.write()?;
        self.agent.signal(Signal::SIGHUP)
    }

    /// Returns once the agent has met the full disk, and has left alone what it could not journal.
    fn fill_disk(&mut self) -> Result<Filler> {
        let (mut log, filler) = (Tail::from_now()?, Filler::new()?);
        let late = Cgroup::new("job-late")?;
        log.wait_for(NO_SPACE)?;
        // A write that was under way as the disk filled can have freed a file's worth of room.
        if restraint::of_cgroup(&late.path()).contains(&"cpu.idle") {
            let journal = fs::read_to_string(Path::new(STATE_DIR).join("journal.json"))?;
            ensure!(journal.contains(late.name()), "a change was made that is in no journal");
        }
        Ok(filler)
    }

    /// The jump stands until the next, so every loop of the agent meets it.
    pub(super) fn jump(&mut self, offset: i64) -> Result<()> {
        let wanted = (self.booted + now()).as_secs().cast_signed() + offset;
        ClockId::CLOCK_REALTIME.set_time(TimeSpec::new(wanted, 0))?;
        let set = ClockId::CLOCK_REALTIME.now()?.tv_sec();
        ensure!((wanted..wanted + 60).contains(&set), "the clock did not jump");
        Ok(())
    }

    fn eject(&mut self) -> Result<()> {
        let mut log = Tail::from_now()?;
        fs::write("/proc/sysrq-trigger", "S")?;
        log.wait_for("the stock means have taken over")?;
        ensure!(
            restraint::of_cgroup(&self.site.hog.path()).contains(&"cpu.idle"),
            "batch is not idle"
        );
        colo("reload")?.success().map(drop)
    }

    fn turn_off_and_on(&mut self) -> Result<()> {
        self.watch.expect_swap();
        colo("off")?.success()?;
        wait_until("all is lifted", || {
            Ok(self.site.restraints()?.is_empty() && !self.site.is_paced())
        })?;
        colo("on")?.success().map(drop)
    }

    /// The online workload is by far the larger, and so the likelier victim of a wrong choice.
    fn squeeze(&mut self) -> Result<()> {
        // One that came back under the same name would be spared.
        let glutton = Cgroup::new(&format!("glutton{}", now().as_secs()))?;
        let mut victim = Actor::spawn(hold, &32, &glutton)?;
        victim.wait_ready()?;
        let crumb = Cgroup::new(&format!("glutton{}-tiny", now().as_secs()))?;
        let mut sleep = std::process::Command::new("sleep");
        crate::fixture::Place::from(&crumb).apply(sleep.arg("infinity"))?;
        let _bystander = crate::fixture::Process::spawn(&mut sleep)?;
        let meminfo = fs::read_to_string("/proc/meminfo")?;
        let figure = |key| holdings::kib(&meminfo, key);
        let excess = figure("MemAvailable")?.saturating_sub(figure("MemTotal")? / 3);
        self.config.squeezed = true;
        self.reload()?;
        let mut service = Actor::spawn(grow, &((excess >> 10).try_into()?, 60), &self.site.web)?;
        service.wait_ready()?;
        wait_until("batch is evicted", || Ok(glutton.read("cgroup.procs")?.is_empty()))?;
        // Memory is still short, and what is left would not free a tenth of the shortfall.
        thread::sleep(Duration::from_secs(1));
        ensure!(!crumb.read("cgroup.procs")?.is_empty(), "a job was killed in vain");
        service.stop().context("the online workload that took the memory did not survive")?;
        self.config.squeezed = false;
        self.reload()
    }

    /// Longer than the guard waits.
    fn hang(&mut self) -> Result<()> {
        self.agent.signal(Signal::SIGSTOP)?;
        let lifted = wait_until("the guard lifts all", || Ok(self.site.transients()?.is_empty()));
        self.agent.signal(Signal::SIGCONT).and(lifted)
    }

    fn take_descriptors(&mut self) -> Result<()> {
        let limit = |soft: u32| sh(format!("prlimit --pid {} --nofile={soft}:", self.agent.pid()));
        let mut log = Tail::from_now()?;
        limit(3)?;
        let struck = log.wait_for("Too many open files");
        limit(1024).and(struck)
    }

    /// A batch job holds a file lock that online work wants, while online work fills the CPUs.
    fn contend_for_lock(&mut self) -> Result<()> {
        wait_until("the probe is loaded", || {
            Ok(!super::subject::status()?.to_string().contains("is loading"))
        })?;
        // Under the same name it would share an earlier job's ten seconds.
        let job = Cgroup::new(&format!("glutton{}-lock", now().as_secs()))?;
        wait_until("it is idle", || Ok(job.read("cpu.idle").is_ok_and(|it| it == "1")))?;
        let waited = inversion::time_to_finish(&job, &self.site.web, true)?;
        ensure!(waited < MAX_LOCK_WAIT, "online work waited {waited:?} for batch's lock");
        Ok(())
    }

    /// Makes more workloads than the maps hold, and removes them again.
    pub(super) fn flood(&mut self) -> Result<()> {
        self.churn.flood(FLOOD)?;
        // The map of delays has room for more shards than this guest has CPUs.
        wait_within(FLOOD_PATIENCE, "the packet path's and the probe's maps are full", || {
            thread::sleep(Duration::from_secs(1));
            self.figures.full_maps = holdings::full_maps();
            Ok(self.figures.full_maps.len() >= 2)
        })?;
        // A workload that changes class now must still be treated rightly.
        let reloaded = Instant::now();
        self.reload()?;
        self.settle_within(FLOOD_PATIENCE)?;
        self.figures.flooded_recovery = reloaded.elapsed();
        self.churn.drain()?;
        self.settle_within(FLOOD_PATIENCE)
    }

    fn kill(&mut self, Volley { moment, delay, .. }: Volley) -> Result<()> {
        let pause = |millis| thread::sleep(early_in(Duration::from_millis(millis), delay));
        let (state, swing) = (Path::new(STATE_DIR), self.site.swing.path());
        let trap = match moment {
            Moment::Drafting => Some((state, AddWatchFlags::IN_CREATE)),
            Moment::BetweenCopies => Some((state, AddWatchFlags::IN_MOVED_TO)),
            Moment::Changing => Some((swing.as_path(), AddWatchFlags::IN_MODIFY)),
            _ => None,
        };
        let filler = (moment == Moment::FullDisk).then(|| self.fill_disk()).transpose()?;
        match moment {
            Moment::Reload => self.reload().map(|()| pause(200))?,
            Moment::Stop => {
                self.watch.expect_swap();
                self.agent.signal(Signal::SIGTERM).map(|()| pause(150))?;
            }
            Moment::Work => pause(2000),
            _ => pause(200),
        }
        let _trap = match trap {
            // The reload is what it then has to write about.
            Some((directory, event)) => {
                Some((self.agent.kill_on(directory, event)?, self.reload()?))
            }
            None => self.agent.signal(Signal::SIGKILL).map(|()| None)?,
        };
        if !self.agent.was_killed()? {
            // It finished its stop first, so this kill goes to the next.
            self.agent = Subject::spawn()?;
            return self.kill_at_start(delay);
        }
        drop(filler);
        *self.figures.kills.entry(moment).or_default() += 1;
        let [first, second] =
            ["journal.json", "journal.copy.json"].map(|it| fs::read(state.join(it)).ok());
        let has_draft =
            ["journal.tmp", "journal.copy.tmp"].iter().any(|it| state.join(it).exists());
        self.figures.torn_writes += u32::from(has_draft || first != second);
        if moment != Moment::Stop {
            let held = restraint::of_cgroup(&self.site.hog.path());
            ensure!(
                held.contains(&"cpu.idle") && self.site.is_paced(),
                "protection ended with the agent"
            );
        }
        Ok(())
    }

    fn kill_at_start(&mut self, delay: f64) -> Result<()> {
        thread::sleep(self.figures.start.mul_f64(delay));
        self.agent.ensure_running()?;
        self.agent.signal(Signal::SIGKILL)?;
        *self.figures.kills.entry(Moment::Start).or_default() +=
            u32::from(self.agent.was_killed()?);
        Ok(())
    }

    /// What happens while there is no agent.
    pub(super) fn bide(&mut self, then: Then) -> Result<()> {
        match then {
            Then::Restart => Ok(()),
            Then::Wait => {
                wait_until("the guard lifts all", || Ok(self.site.transients()?.is_empty()))
            }
            Then::Restore => {
                self.watch.expect_swap();
                colo("restore")?.success()?;
                self.ensure_restored()
            }
        }
    }

    pub(super) fn restart(&mut self, killed_at: &[Option<f64>]) -> Result<()> {
        for &delay in killed_at.iter().flatten() {
            self.agent = Subject::spawn()?;
            self.kill_at_start(delay)?;
        }
        let started = Instant::now();
        self.agent = Subject::spawn()?;
        self.agent.wait_ready()?;
        self.figures.start = (self.figures.start * 3 + started.elapsed()) / 4;
        Ok(())
    }
}
