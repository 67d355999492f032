//! Cgroups of both classes that come and go.

use std::{collections::VecDeque, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::restraint;
use crate::fixture::Process;

const ROOT: &str = "/sys/fs/cgroup";
const MOST_ALIVE: usize = 24;
/// The stems of names, and whether the config makes them batch.
const KINDS: [(&str, bool); 3] = [("job", true), ("shared/job", true), ("service", false)];

struct Member {
    path: PathBuf,
    is_batch: bool,
    process: Option<Process>,
}

pub(super) struct Churn {
    random: Rng,
    alive: VecDeque<Member>,
    pub removed: u32,
}

impl Churn {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), alive: VecDeque::new(), removed: 0 }
    }

    /// Makes so many, and removes as many. Some go at once, and some take the path of one just gone.
    pub(super) fn turn_over(&mut self, count: u32) -> Result<()> {
        for _ in 0..count {
            let mut vacant = None;
            if self.alive.len() >= MOST_ALIVE {
                let leaving = self.alive.swap_remove_back(self.random.usize(..self.alive.len()));
                vacant = leaving.map(|member| self.remove(member)).transpose()?;
            }
            let namesake = vacant.filter(|_| self.random.u8(..4) == 0);
            let (path, is_batch) = namesake.unwrap_or_else(|| self.new_name());
            self.add(path, is_batch)?;
            if self.random.u8(..64) == 0 {
                self.populate_last()?;
            }
        }
        Ok(())
    }

    /// Makes so many at once, nearly all online, so that they compete with the canaries for the maps.
    pub(super) fn flood(&mut self, count: u32) -> Result<()> {
        (0..count).try_for_each(|index| {
            let (stem, is_batch) = KINDS[if index % 100 == 0 { 0 } else { 2 }];
            self.add(format!("{ROOT}/{stem}-flood{index}").into(), is_batch)
        })
    }

    pub(super) fn drain(&mut self) -> Result<()> {
        while let Some(member) = self.alive.pop_back() {
            self.remove(member)?;
        }
        Ok(())
    }

    /// One that is batch, and has not been made idle.
    pub(super) fn unranked(&self) -> Option<&PathBuf> {
        let batch = self.alive.iter().filter(|member| member.is_batch);
        let is_idle = |path: &PathBuf| fs::read(path.join("cpu.idle")).is_ok_and(|it| it == b"1\n");
        batch.map(|member| &member.path).find(|path| !is_idle(path))
    }

    /// Letters, as a profile's name leaves out numbers.
    fn new_name(&mut self) -> (PathBuf, bool) {
        let (stem, is_batch) = KINDS[self.random.usize(..KINDS.len())];
        let letters: String = (0..8).map(|_| self.random.lowercase()).collect();
        (format!("{ROOT}/{stem}-{letters}").into(), is_batch)
    }

    fn add(&mut self, path: PathBuf, is_batch: bool) -> Result<()> {
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        self.alive.push_back(Member { path, is_batch, process: None });
        Ok(())
    }

    fn populate_last(&mut self) -> Result<()> {
        let member = self.alive.back_mut().context("there is no cgroup")?;
        let process = Process::spawn(Command::new("sleep").arg("infinity"))?;
        fs::write(member.path.join("cgroup.procs"), process.pid().to_string())?;
        member.process = Some(process);
        Ok(())
    }

    fn remove(
        &mut self,
        Member { path, is_batch, mut process }: Member,
    ) -> Result<(PathBuf, bool)> {
        if !is_batch {
            let held = restraint::of_workload(&path)?;
            ensure!(held.is_empty(), "the online {} was held back: {held:?}", path.display());
            let ended = process.as_mut().map(|it| it.0.try_wait()).transpose()?.flatten();
            ensure!(ended.is_none(), "the process of the online {} was ended", path.display());
        }
        drop(process);
        fs::remove_dir(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        self.removed += 1;
        Ok((path, is_batch))
    }
}
