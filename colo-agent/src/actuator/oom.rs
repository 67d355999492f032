//! Makes batch the choice of the kernel's OOM killer.
//!
//! A new process inherits its parent's score, and so has no original of its own. It gets back the
//! one that most of its workload had.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use anyhow::{Context, Result};
use caps::{CapSet, Capability};
use colo_core::model::{Cgroup, Event, Health};
use serde::{Deserialize, Serialize};

use super::{Enforcer, threads::children};
use crate::kernel::{cgroup::ReadCgroup, file};

/// With this, a process outranks any that has no adjustment, whatever their sizes.
const FIRST: i16 = 1000;
/// A process can be forked from one that has not been reached yet.
const MAX_SWEEPS: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedScores {
    cgroup: Cgroup,
    usual: i16,
    /// By pid.
    unusual: BTreeMap<i32, i16>,
}

struct Offer {
    saved: SavedScores,
    pids: Vec<i32>,
    is_first: bool,
}

impl Enforcer {
    /// `plan` has cgroups by workload path. Only new processes are looked at, unless `recheck`.
    /// Returns, by path, what failed.
    pub(super) fn offer_to_oom_killer(
        &mut self,
        plan: &BTreeMap<String, Cgroup>,
        recheck: bool,
    ) -> BTreeMap<String, Health> {
        let saved = self.journal.originals().scores.iter();
        let unwanted = saved.filter(|(path, saved)| plan.get(*path) != Some(&saved.cgroup));
        for (path, saved) in unwanted.map(|(a, b)| (a.clone(), b.clone())).collect::<Vec<_>>() {
            let released = self.withdraw(&path, &saved);
            self.note(
                released.with_context(|| format!("cannot put back the OOM scores of {path}")),
            );
        }
        self.offered.retain(|path, _| plan.contains_key(path));
        let (mut failed, mut offers) = (BTreeMap::new(), Vec::new());
        for (path, cgroup) in plan {
            match self.survey(path, cgroup, recheck) {
                Ok(offer) => offers.extend(offer.map(|offer| (path, offer))),
                Err(error) => drop(failed.insert(path.clone(), Health::failed(&error))),
            }
        }
        if offers.is_empty() {
            return failed;
        }
        // One write to the journal, however many workloads have appeared.
        let recorded = self.journal.record(|all| {
            all.scores.extend(offers.iter().map(|(path, it)| ((*path).clone(), it.saved.clone())));
        });
        for (path, Offer { pids, is_first, .. }) in offers {
            let set = |&()| {
                set_scores(pids.iter().map(|pid| (*pid, FIRST)).collect())
                    .map_err(|it| Health::failed(&it))
            };
            if let Err(why) = recorded.as_ref().map_err(Health::failed).and_then(set) {
                failed.insert(path.clone(), why);
            } else if is_first {
                let event = Event::action("made it the OOM killer's first choice").about(path);
                self.log.record(event.because("it is batch"));
            }
        }
        failed
    }

    /// Lets go of the processes that have left, and returns what is to be done for the rest.
    fn survey(&mut self, path: &str, cgroup: &Cgroup, recheck: bool) -> Result<Option<Offer>> {
        let mut present = cgroup.try_processes()?;
        anyhow::ensure!(
            !present.remove(&0),
            "its processes are out of sight: run the agent in the host's pid namespace"
        );
        let seen = self.offered.get(path).cloned().unwrap_or_default();
        let earlier = self.journal.originals().scores.get(path).cloned();
        if let Some(saved) = &earlier {
            let strays = if recheck { self.strays(cgroup)? } else { BTreeSet::new() };
            release(&(&seen - &present) | &strays, saved)?;
        }
        let unread = present.iter().filter(|pid| recheck || !seen.contains(pid));
        let mut scores = scores_of(unread.copied())?;
        self.offered.insert(path.into(), present.clone());
        let mut saved = match earlier.clone() {
            Some(saved) => {
                scores.retain(|_, score| *score != FIRST);
                saved
            }
            None => {
                let mut sorted: Vec<_> = scores.values().copied().collect();
                sorted.sort_unstable();
                let Some(&usual) = sorted.get(sorted.len() / 2) else { return Ok(None) };
                SavedScores { cgroup: cgroup.clone(), usual, unusual: BTreeMap::new() }
            }
        };
        saved.unusual.retain(|pid, _| present.contains(pid) && !scores.contains_key(pid));
        saved.unusual.extend(scores.iter().filter(|(_, score)| **score != saved.usual));
        let is_due = !scores.is_empty() || earlier.as_ref() != Some(&saved);
        Ok(is_due.then(|| Offer {
            saved,
            pids: scores.into_keys().collect(),
            is_first: earlier.is_none(),
        }))
    }

    /// Children that moved out as soon as they were forked, and so were never seen in the cgroup.
    fn strays(&self, cgroup: &Cgroup) -> Result<BTreeSet<i32>> {
        let mut unread: Vec<_> = cgroup.processes().into_iter().flat_map(children).collect();
        // Read afterwards, so that a child that was forked meanwhile is no stray.
        let (inside, mut strays) = (cgroup.try_processes()?, BTreeSet::new());
        while let Some(pid) = unread.pop() {
            let is_batch =
                inside.contains(&pid) || self.offered.values().any(|it| it.contains(&pid));
            if !is_batch && strays.insert(pid) {
                unread.extend(children(pid));
            }
        }
        Ok(strays)
    }

    /// For a process that is not in the workload at `path` any more.
    pub(super) fn release_score(&self, pid: i32, path: &str) -> Result<()> {
        let is_batch = self.offered.values().any(|it| it.contains(&pid));
        let saved = self.journal.originals().scores.get(path).filter(|_| !is_batch);
        saved.map_or(Ok(()), |saved| release([pid].into(), saved).map(drop))
    }

    fn withdraw(&mut self, path: &str, saved: &SavedScores) -> Result<()> {
        let seen = self.offered.remove(path).unwrap_or_default();
        release(&seen | &self.strays(&saved.cgroup)?, saved)?;
        if saved.cgroup.exists() {
            for _ in 0..MAX_SWEEPS {
                if release(saved.cgroup.try_processes()?, saved)? == 0 {
                    break;
                }
            }
            self.log.record(Event::action("put its OOM scores back").about(path));
        }
        self.journal.forget(|originals| _ = originals.scores.remove(path));
        Ok(())
    }
}

/// Returns how many it changed.
fn release(pids: BTreeSet<i32>, saved: &SavedScores) -> Result<usize> {
    let raised = scores_of(pids.into_iter())?.into_iter().filter(|(_, score)| *score == FIRST);
    let originals =
        raised.map(|(pid, _)| (pid, saved.unusual.get(&pid).copied().unwrap_or(saved.usual)));
    let originals: Vec<_> = originals.filter(|(_, original)| *original != FIRST).collect();
    let count = originals.len();
    set_scores(originals).map(|()| count)
}

/// By pid, without the processes that are gone.
fn scores_of(pids: impl Iterator<Item = i32>) -> Result<BTreeMap<i32, i16>> {
    let mut scores = BTreeMap::new();
    for pid in pids {
        let text = file::try_read(format!("/proc/{pid}/oom_score_adj"))
            .with_context(|| format!("cannot read the OOM score of pid {pid}"))?;
        scores.extend(text.and_then(|it| Some((pid, it.trim().parse::<i16>().ok()?))));
    }
    Ok(scores)
}

/// A writer with `CAP_SYS_RESOURCE` also sets the least score that the process may give itself, which
/// would make its own later writes fail. So this thread lays that capability down meanwhile.
fn set_scores(scores: Vec<(i32, i16)>) -> Result<()> {
    const RESOURCE: Capability = Capability::CAP_SYS_RESOURCE;
    if scores.is_empty() {
        return Ok(());
    }
    let has_it = caps::has_cap(None, CapSet::Effective, RESOURCE)?;
    let write = |&(pid, value): &(i32, i16)| {
        let written = fs::write(format!("/proc/{pid}/oom_score_adj"), value.to_string());
        file::unless_gone(written).map(drop)
    };
    caps::drop(None, CapSet::Effective, RESOURCE)?;
    let refused: Vec<_> = scores.iter().filter(|it| write(it).is_err()).collect();
    if has_it {
        caps::raise(None, CapSet::Effective, RESOURCE)?;
    }
    // Such as an original below that least score.
    refused.into_iter().try_for_each(|it| {
        write(it).with_context(|| format!("cannot set the OOM score of pid {}", it.0))
    })
}
