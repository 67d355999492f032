//! What the machine was like before Colo changed it.
//!
//! An original is on disk before the first change, and is forgotten only after it is put back.
//! Putting one back twice is harmless, so a crash at any point loses nothing. The file is kept
//! twice, so that damage to one copy loses nothing either.
//!
//! Programs and pins replace nothing and carry Colo's name, so they need no entry.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use colo_common::units::Level;
use colo_core::model::{Cgroup, Device, HostKnob, IoLimit, Knob, Rank};
use serde::{Deserialize, Serialize};

use crate::{
    kernel::resctrl::Schemata,
    store::{self, LoadError},
};

/// Each format only adds kinds of original, which an earlier Colo could not put back.
const FORMAT: u32 = 4;
/// A journal that holds none of the latest kinds is saved as this, so that a rollback can read it.
const PREVIOUS_FORMAT: u32 = 3;
const FILES: [&str; 2] = ["journal.json", "journal.copy.json"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Originals {
    /// By workload path.
    pub ranks: BTreeMap<String, SavedRank>,
    /// By systemd unit.
    pub units: BTreeMap<String, SavedProperty>,
    /// By workload path.
    pub threads: BTreeMap<String, SavedThreads>,
    /// By workload path.
    pub scores: BTreeMap<String, super::oom::SavedScores>,
    /// By [`SavedKnob::key`].
    pub knobs: BTreeMap<String, SavedKnob>,
    /// Cgroups in whose `cgroup.subtree_control` Colo enabled a controller.
    pub delegated: BTreeSet<(Cgroup, String)>,
    /// Cgroups that Colo made.
    pub made: BTreeSet<PathBuf>,
    /// By interface index: the kind of the default qdisc that fq replaced.
    pub qdiscs: BTreeMap<u32, String>,
    /// Devices to which Colo added a clsact qdisc.
    pub clsacts: BTreeSet<u32>,
    /// Resctrl groups that Colo made, each with what it has when it is not tightened.
    pub cache_groups: BTreeMap<Level, Schemata>,
    pub mounted_bpffs: bool,
    /// The `default_qdisc` sysctl, for the moment in which it is borrowed.
    pub default_qdisc: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub host: BTreeMap<HostKnob, SavedValue>,
}

impl Originals {
    fn format(&self) -> u32 {
        let is_new =
            |it: &SavedKnob| matches!(it.knob, Knob::Weight | Knob::Shares | Knob::CfsQuota);
        if self.host.is_empty() && !self.knobs.values().any(is_new) {
            PREVIOUS_FORMAT
        } else {
            FORMAT
        }
    }

    /// Whether some file of `controller` below `cgroup` is still to be put back.
    pub(super) fn has_setting_below(&self, cgroup: &Cgroup, controller: &str) -> bool {
        let ranks = self.ranks.values().map(|saved| (&saved.cgroup, "cpu.idle"));
        let knobs = self.knobs.values().map(|saved| (&saved.cgroup, saved.knob.file()));
        ranks.chain(knobs).any(|(below, file)| {
            below.dir.starts_with(&cgroup.dir) && file.split('.').next() == Some(controller)
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedRank {
    pub cgroup: Cgroup,
    pub original: Rank,
    /// What Colo set, by which a later change by the cgroup's owner can be told.
    pub applied: Rank,
    /// What it had just before, and still has if the agent died between this record and the write.
    pub before: Rank,
}

/// A cgroup whose threads have `SCHED_IDLE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedThreads {
    pub cgroup: Cgroup,
    /// By id: the policies of those that were not `SCHED_OTHER`.
    pub unusual: BTreeMap<i32, super::threads::Policy>,
}

/// As [`SavedRank`], for any other file of a cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedKnob {
    pub workload: String,
    pub cgroup: Cgroup,
    pub knob: Knob,
    pub original: String,
    pub applied: String,
    pub before: String,
}

impl SavedKnob {
    /// These words are stored, so they stay whatever the knobs come to be called.
    pub(super) fn key(cgroup: &Cgroup, knob: Knob) -> String {
        let of_disk = |Device(major, minor)| format!("Device({major}, {minor})");
        let name = match knob {
            Knob::Freeze => "Freeze",
            Knob::Cpus => "Cpus",
            Knob::Quota => "Quota",
            Knob::Burst => "Burst",
            Knob::IoWeight => "IoWeight",
            Knob::IoMax(disk, limit) => {
                let limit = match limit {
                    IoLimit::Rbps => "Rbps",
                    IoLimit::Wbps => "Wbps",
                    IoLimit::Riops => "Riops",
                    IoLimit::Wiops => "Wiops",
                };
                &format!("IoMax({}, {limit})", of_disk(disk))
            }
            Knob::CostModel(disk) => &format!("CostModel({})", of_disk(disk)),
            Knob::CostQos(disk) => &format!("CostQos({})", of_disk(disk)),
            Knob::Low => "Low",
            Knob::High => "High",
            Knob::CpuLimit => "CpuLimit",
            Knob::MemoryLimit => "MemoryLimit",
            Knob::Weight => "Weight",
            Knob::Shares => "Shares",
            Knob::CfsQuota => "CfsQuota",
        };
        format!("{} {name}", cgroup.id)
    }
}

/// As [`SavedRank`], for a host-wide setting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedValue {
    pub original: String,
    pub applied: String,
    pub before: String,
}

impl SavedValue {
    /// The first original, unless the operator has since set another value.
    pub(super) fn original_given(&self, current: &str) -> String {
        let is_colos = current == self.applied || current == self.before;
        if is_colos { self.original.clone() } else { current.into() }
    }
}

/// As [`SavedRank`], for a property of a unit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedProperty {
    pub name: String,
    pub original: u64,
    /// Whether the original came from a run-time drop-in, which is then not Colo's to remove.
    pub had_drop_in: bool,
    pub applied: u64,
    pub before: u64,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Ids and kernel state do not outlive a boot, so neither does the journal.
    boot_id: String,
    originals: Originals,
}

pub(super) struct Journal {
    dir: PathBuf,
    boot_id: String,
    originals: Originals,
    /// The files are behind `originals`, or differ from each other.
    unsaved: bool,
}

impl Journal {
    /// Writes nothing. Damage to both copies is [`LoadError::Damaged`].
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let boot_id = procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?;
        let booted = procfs::boot_time_secs().context("cannot read the boot time")?;
        Ok(Self::open_in_boot(dir, boot_id, booted.cast_signed())?)
    }

    fn open_in_boot(dir: &Path, boot_id: String, booted: i64) -> Result<Self, LoadError> {
        let (mut found, mut damage, mut unsaved) = (Vec::new(), None, false);
        for path in FILES.map(|file| dir.join(file)) {
            unsaved |= store::draft_of(&path).exists();
            match store::load::<Stored>(&path, FORMAT) {
                Ok(None) => {}
                Ok(Some(stored)) if stored.boot_id == boot_id => found.push(stored.originals),
                Ok(Some(_)) => unsaved = true,
                // One torn by a power cut describes a kernel that is gone.
                Err(LoadError::Damaged { .. })
                    if fs::metadata(&path).is_ok_and(|metadata| metadata.mtime() < booted) =>
                {
                    unsaved = true;
                }
                Err(error @ LoadError::Damaged { .. }) => damage = damage.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
        // A kill between the two writes leaves the second copy behind.
        unsaved |= found.len() == 1 || found.first() != found.last();
        let found = found.into_iter().next();
        match (damage, &found) {
            (Some(error), None) => return Err(error),
            (Some(error), Some(_)) => {
                tracing::warn!("{error}; its other copy is whole, so nothing is lost");
                unsaved = true;
            }
            (None, _) => {}
        }
        let mut originals = found.unwrap_or_default();
        // Format 3 lists pods' limits, which are the pods' own and are not to be undone.
        unsaved |= originals.knobs.extract_if(.., |_, saved| saved.knob.is_limit()).count() > 0;
        Ok(Self { dir: dir.into(), boot_id, originals, unsaved })
    }

    /// Renames a damaged journal out of the way, and returns where it went.
    pub(super) fn set_aside(dir: &Path) -> Result<PathBuf> {
        for path in FILES.map(|file| dir.join(file)) {
            crate::kernel::file::ignore_gone(fs::rename(&path, path.with_extension("damaged")))
                .with_context(|| format!("cannot rename {}", path.display()))?;
        }
        Ok(dir.join(FILES[0]).with_extension("damaged"))
    }

    pub(super) fn originals(&self) -> &Originals {
        &self.originals
    }

    /// Saves originals. The change that they are for may be made only if this succeeds.
    pub(super) fn record(&mut self, edit: impl FnOnce(&mut Originals)) -> Result<()> {
        let mut originals = self.originals.clone();
        edit(&mut originals);
        if originals != self.originals {
            self.unsaved = true;
            self.save(&originals).context("left as it is, since its original cannot be saved")?;
            self.originals = originals;
            self.unsaved = false;
        }
        Ok(())
    }

    /// Drops originals that have been put back. It reaches the disk at the next [`Self::flush`].
    pub(super) fn forget(&mut self, edit: impl FnOnce(&mut Originals)) {
        edit(&mut self.originals);
        self.unsaved = true;
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        if self.unsaved {
            self.save(&self.originals)?;
            self.unsaved = false;
        }
        Ok(())
    }

    fn save(&self, originals: &Originals) -> Result<()> {
        let mut paths = FILES.iter().map(|file| self.dir.join(file));
        if *originals == Originals::default() {
            return paths.rev().try_for_each(|path| store::remove(&path));
        }
        let stored = Stored { boot_id: self.boot_id.clone(), originals: originals.clone() };
        paths.try_for_each(|path| store::save(&path, originals.format(), &stored))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(dir: &Path, boot: &str) -> Result<Journal, LoadError> {
        Journal::open_in_boot(dir, boot.into(), 0)
    }

    fn written() -> (tempfile::TempDir, Originals) {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = open(dir.path(), "boot").unwrap();
        journal.record(|originals| originals.clsacts.extend([7])).unwrap();
        (dir, journal.originals)
    }

    /// The first release wrote this file, with every kind of original that it had.
    #[test]
    fn a_journal_of_format_3_opens_whole_but_for_pods_limits() {
        let (dir, stored) =
            (tempfile::tempdir().unwrap(), include_str!("../../tests/stored/journal-3.json"));
        fs::write(dir.path().join(FILES[0]), stored).unwrap();
        let originals = open(dir.path(), "boot").unwrap().originals;
        assert!(
            originals.knobs.iter().all(|(key, it)| *key == SavedKnob::key(&it.cgroup, it.knob))
        );

        let mut then: serde_json::Value = serde_json::from_str(stored).unwrap();
        let knobs = then["data"]["originals"]["knobs"].as_object_mut().unwrap();
        knobs.retain(|key, _| !key.ends_with("Limit"));
        assert_eq!((knobs.len(), originals.knobs.len()), (13, 13));
        let now = serde_json::to_value(originals).unwrap();
        assert!(store::keeps_all_of(&now, &then["data"]["originals"]), "{now}");
    }

    #[test]
    fn only_a_journal_with_the_latest_kinds_is_closed_to_the_previous_release() {
        let (dir, _) = written();
        let opens = || store::load::<Stored>(&dir.path().join(FILES[0]), PREVIOUS_FORMAT).is_ok();
        assert!(opens());
        let [original, applied, before] = ["SIS_UTIL", "NO_SIS_UTIL", "SIS_UTIL"].map(String::from);
        let saved = SavedValue { original, applied, before };
        let mut journal = open(dir.path(), "boot").unwrap();
        journal.record(|all| _ = all.host.insert(HostKnob::SisUtil, saved)).unwrap();
        assert!(!opens());
        assert_eq!(open(dir.path(), "boot").unwrap().originals, journal.originals);
    }

    #[test]
    fn either_copy_is_enough_and_the_other_is_mended() {
        for file in FILES {
            let (dir, originals) = written();
            fs::write(dir.path().join(file), "{\"form").unwrap();
            let mut journal = open(dir.path(), "boot").unwrap();
            assert_eq!(journal.originals, originals);
            journal.flush().unwrap();
            let [one, other] = FILES.map(|file| fs::read(dir.path().join(file)).unwrap());
            assert_eq!(one, other);
        }
    }

    #[test]
    fn whatever_a_kill_in_a_save_leaves_is_mended() {
        let (dir, _) = written();
        let [first, second] = FILES.map(|file| dir.path().join(file));
        let mend = || open(dir.path(), "boot").unwrap().flush().unwrap();
        let stale = fs::read(&second).unwrap();
        open(dir.path(), "boot")
            .unwrap()
            .record(|originals| originals.clsacts.extend([8]))
            .unwrap();
        let fresh = fs::read(&first).unwrap();
        fs::write(&second, stale).unwrap();
        mend();
        assert_eq!(fs::read(&second).unwrap(), fresh);
        fs::remove_file(&second).unwrap();
        mend();
        assert_eq!(fs::read(&second).unwrap(), fresh);

        fs::remove_file(&second).unwrap();
        fs::rename(&first, store::draft_of(&first)).unwrap();
        mend();
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[test]
    fn damage_to_both_is_an_error_unless_it_is_from_an_earlier_boot() {
        let (dir, _) = written();
        FILES.iter().for_each(|file| fs::write(dir.path().join(file), "").unwrap());
        assert!(matches!(open(dir.path(), "boot"), Err(LoadError::Damaged { .. })));
        let later = Journal::open_in_boot(dir.path(), "next".into(), i64::MAX).unwrap();
        assert_eq!(later.originals, Originals::default());
    }

    #[test]
    fn another_boots_journal_is_void() {
        let (dir, _) = written();
        let mut journal = open(dir.path(), "next").unwrap();
        assert_eq!(journal.originals, Originals::default());
        journal.flush().unwrap();
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[test]
    fn an_original_that_cannot_be_saved_is_not_held() {
        let (dir, originals) = written();
        let mut journal = open(dir.path(), "boot").unwrap();
        drop(dir);
        assert!(journal.record(|originals| originals.clsacts.extend([8])).is_err());
        assert_eq!(journal.originals, originals);
    }
}
