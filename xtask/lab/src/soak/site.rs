//! The machine of a soak: its workloads, links and disks, and the agent's config.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use anyhow::{Result, ensure};
use nix::{fcntl::posix_fallocate, sys::statvfs::statvfs};

use super::{
    canary::{Canary, Watch},
    restraint::{self, SCHED_IDLE},
    wire::{CEILING, Line, Uplink, Wire},
    work::{Duty, hold, toil},
};
use crate::fixture::{
    Actor, Cgroup, Undo,
    agent::{CONFIG_FILE, STATE_DIR, write_config},
};

/// What changes from one config to the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Config {
    pub swing_is_batch: bool,
    /// Memory counts as running out once half of it is used.
    pub squeezed: bool,
    pub has_scheduler: bool,
}

impl Config {
    pub(super) fn write(self) -> Result<()> {
        let swing = match self.swing_is_batch {
            true => "class = 'batch', evict = 'never', egress = '1Mbit'",
            false => "class = 'online'",
        };
        let scheduler = if self.has_scheduler { "colo" } else { "stock" };
        let evict_below = if self.squeezed { 50 } else { 8 };
        replace_config(&format!(
            "workload = [
               {{ cgroup = 'shared/hog', class = 'batch', evict = 'never' }},
               {{ cgroup = 'shared/swing', {swing} }},
               {{ cgroup = 'shared/db', class = 'online' }},
               {{ cgroup = 'shared/job-*', level = 2, evict = 'always' }},
               {{ cgroup = 'job-*', level = 4, evict = 'always' }},
               {{ cgroup = 'glutton*', level = 1 }},
             ]
             network = {{ interfaces = ['steady', 'shaky'], capacity = '1Gbit', batch_max = '{CEILING}' }}
             ingress.batch_max = '{CEILING}'
             cpu = {{ burst = '50%', turbo = 2, scheduler = '{scheduler}' }}
             interference.learn = '5s'
             memory.evict_below = '{evict_below}%'
             eviction = {{ grace = '200ms', cool_down = '1s', max_per_hour = 3600 }}"
        ))
    }
}

/// At once, so that an agent never reads half of one.
pub(super) fn replace_config(text: &str) -> Result<()> {
    let draft = Path::new(CONFIG_FILE).with_extension("new");
    fs::write(&draft, text)?;
    Ok(fs::rename(draft, CONFIG_FILE)?)
}

/// Fields drop in this order: processes, then their cgroups, then devices.
pub(super) struct Site {
    _work: Vec<Actor<()>>,
    /// Batch's and online's, over each uplink.
    lines: [(Uplink, Line, Line); 2],
    /// Batch, beside online work under one parent, where rank alone does not hold.
    pub hog: Cgroup,
    /// It changes class at each reload.
    pub swing: Cgroup,
    db: Cgroup,
    shared: Cgroup,
    pub web: Cgroup,
    /// Online, and throttled by its own quota, so that Colo boosts it.
    pub capped: Cgroup,
    pub wire: Wire,
    _disks: Undo,
}

impl Site {
    pub(super) fn new() -> Result<Self> {
        let _disks = Undo::after(
            format!(
                "modprobe null_blk irqmode=2 completion_nsec=500000
                 mkdir {STATE_DIR}; mount -t tmpfs -o size=48m tmpfs {STATE_DIR}"
            ),
            format!("umount {STATE_DIR}; rmmod null_blk"),
        )?;
        write_config("")?;
        let shared = Cgroup::with_weight("shared", 100)?;
        // None is at the default weight, which is what clearing `cpu.idle` would give back.
        let (hog, swing) =
            (Cgroup::with_weight("shared/hog", 250)?, Cgroup::with_weight("shared/swing", 70)?);
        let (db, web) = (Cgroup::with_weight("shared/db", 150)?, Cgroup::with_weight("web", 120)?);
        let capped = Cgroup::with_weight("capped", 80)?;
        capped.write("cpu.max", "2000 100000")?;

        let wire = Wire::new()?;
        let pair = |link| anyhow::Ok((link, wire.connect(&hog, link)?, wire.connect(&db, link)?));
        let lines = [pair(Uplink::Steady)?, pair(Uplink::Shaky)?];
        let mut work = vec![Actor::spawn(hold, &1, &swing)?, Actor::spawn(hold, &1, &db)?];
        for (cgroup, busy_ms, rest_ms, writes) in [(&hog, 20, 60, true), (&web, 1, 25, false)] {
            work.push(Actor::spawn(toil, &Duty { busy_ms, rest_ms, writes }, cgroup)?);
        }
        // Under its quota it would take seconds to start.
        work.push(Actor::spawn(toil, &Duty { busy_ms: 10, rest_ms: 100, writes: false }, &web)?);
        work.iter_mut().try_for_each(Actor::wait_ready)?;
        capped.write("cgroup.procs", work[work.len() - 1].pid())?;
        Ok(Self { _work: work, lines, hog, swing, db, shared, web, capped, wire, _disks })
    }

    pub(super) fn watch(&self) -> Result<Watch> {
        let line = self.wire.connect(&self.web, Uplink::Steady)?;
        let canaries = [&self.web, &self.db, &self.shared, &self.capped].map(Canary::new);
        Ok(Watch::start(canaries.into_iter().collect::<Result<_>>()?, line, self.hog.path()))
    }

    /// The first way in which the kernel's state falls short of `config`.
    pub(super) fn shortfall(&mut self, config: Config) -> Result<Option<String>> {
        let swing = restraint::of_workload(&self.swing.path())?;
        if !config.swing_is_batch && (!swing.is_empty() || self.swing.read("cpu.weight")? != "70") {
            return Ok(Some(format!(
                "a workload that is online again lacks its rank, or has {swing:?}"
            )));
        }
        let hog = restraint::of_workload(&self.hog.path())?;
        for held in [Some(hog), config.swing_is_batch.then_some(swing)].into_iter().flatten() {
            // Neither may be evicted, so its OOM score depends on what other batch runs.
            if !["cpu.idle", SCHED_IDLE].iter().all(|it| held.contains(it)) {
                return Ok(Some(format!("a batch workload has only {held:?}")));
            }
        }
        if config.has_scheduler && !crate::cpu::scheduler::is_loaded()? {
            return Ok(Some("the scheduler is not loaded".into()));
        }
        if self.web.read("memory.low").ok().is_none_or(|low| low == "0") {
            return Ok(Some("online memory is not protected".into()));
        }
        for (link, batch, online) in &mut self.lines {
            if !batch.is_paced() {
                return Ok(Some(format!("batch is not paced on {}", link.name())));
            }
            // Or else a dead link would pass for a paced one.
            if online.loss() > 0 {
                return Ok(Some(format!("online loses packets on {}", link.name())));
            }
        }
        Ok(None)
    }

    pub(super) fn is_paced(&mut self) -> bool {
        self.lines.iter_mut().any(|(_, batch, _)| batch.is_paced())
    }

    /// The measures in force that must end with the agent.
    pub(super) fn transients(&self) -> Result<Vec<&'static str>> {
        let mut held = restraint::of_cgroup(&self.hog.path());
        held.retain(|file| restraint::TRANSIENT.contains(file));
        let boosted = self.capped.read("cpu.max.burst")? != "0"
            || self.capped.read("cpu.max")? != "2000 100000";
        held.extend(boosted.then_some("a boost"));
        Ok(held)
    }

    /// What holds batch back, of any kind.
    pub(super) fn restraints(&self) -> Result<Vec<&'static str>> {
        Ok([restraint::of_workload(&self.hog.path())?, restraint::of_workload(&self.swing.path())?]
            .concat())
    }
}

/// Fills the state directory's disk for as long as it is open. Having no name, it is seen by no watch.
pub(super) struct Filler(#[expect(dead_code, reason = "held, never read")] File);

impl Filler {
    pub(super) fn new() -> Result<Self> {
        let mut file = tempfile::tempfile_in(STATE_DIR)?;
        let disk = statvfs(STATE_DIR)?;
        // The agent may have taken some meanwhile. The writes below make up for it.
        let _ =
            posix_fallocate(&file, 0, (disk.blocks_available() * disk.block_size()).cast_signed());
        io::Seek::seek(&mut file, io::SeekFrom::End(0))?;
        let error = io::copy(&mut io::repeat(0), &mut file).err();
        ensure!(
            error.is_some_and(|it| it.kind() == ErrorKind::StorageFull),
            "the disk did not fill"
        );
        Ok(Self(file))
    }
}
