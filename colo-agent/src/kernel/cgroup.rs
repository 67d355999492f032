//! Where the cgroup hierarchies are, and what their files say.

use std::{
    collections::{BTreeSet, HashSet},
    fs, io,
    os::unix::fs::DirEntryExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use colo_core::model::{Cgroup, Knob, Rank};

use crate::kernel::file::{self, counter};

/// The mounted hierarchies that Colo uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Hierarchies {
    /// cgroup v2, by which packets are classified.
    pub unified: Option<PathBuf>,
    /// The cpu controller, where it is on cgroup v1.
    pub cpu_v1: Option<PathBuf>,
    /// The same for the cpuset controller.
    pub cpuset_v1: Option<PathBuf>,
    /// The same for the memory controller, which is only read there.
    pub memory_v1: Option<PathBuf>,
    /// Whether a cgroup on v2 hands its memory protection down unasked.
    pub has_recursive_protection: bool,
}

impl Hierarchies {
    pub(crate) fn find() -> Result<Self> {
        let mounts = procfs::process::Process::myself().and_then(|me| me.mountinfo());
        let mut mounts = mounts.context("cannot read /proc/self/mountinfo")?.0;
        // A hierarchy may be mounted twice, or only in part. Prefer the whole, in its usual place.
        mounts.retain(|mount| mount.root == "/");
        mounts.sort_by_key(|mount| !mount.mount_point.starts_with("/sys/fs/cgroup"));
        let find = |fs_type: &str, option: Option<&str>| {
            let mut mounts = mounts.iter().filter(|mount| mount.fs_type == fs_type);
            mounts
                .find(|mount| option.is_none_or(|option| mount.super_options.contains_key(option)))
                .map(|mount| mount.mount_point.clone())
        };
        Ok(Self {
            unified: find("cgroup2", None),
            cpu_v1: find("cgroup", Some("cpu")),
            cpuset_v1: find("cgroup", Some("cpuset")),
            memory_v1: find("cgroup", Some("memory")),
            has_recursive_protection: find("cgroup2", Some("memory_recursiveprot")).is_some(),
        })
    }

    /// The root of cgroup v2.
    pub(crate) fn root(&self) -> Option<Cgroup> {
        Cgroup::at(self.unified.clone()?)
    }

    /// The hierarchy that has the cpu controller, if any could.
    pub(crate) fn cpu(&self) -> Option<&Path> {
        self.cpu_v1.as_deref().or(self.unified.as_deref())
    }

    pub(crate) fn roots(&self) -> impl Iterator<Item = &Path> {
        self.unified.iter().chain(&self.cpu_v1).map(PathBuf::as_path)
    }
}

/// Reads a cgroup from the file system. Only the actuator can write to one.
pub(crate) trait ReadCgroup {
    fn cgroup(&self) -> &Cgroup;

    /// `None` if there is no cgroup there.
    fn at(dir: PathBuf) -> Option<Cgroup> {
        let id = file::stat(&dir).filter(|it| it.st_mode & libc::S_IFMT == libc::S_IFDIR)?.st_ino;
        Some(Cgroup { dir, id })
    }

    /// False only if it is known to be gone.
    fn exists(&self) -> bool {
        file::try_stat(&self.cgroup().dir)
            .map_or(true, |it| it.is_some_and(|it| it.st_ino == self.cgroup().id))
    }

    /// `None` if the file is not there: the cgroup is gone, or lacks the controller.
    fn try_read(&self, file: &str) -> Result<Option<String>> {
        let path = self.cgroup().dir.join(file);
        let text = file::try_read(&path);
        let mut text = text.with_context(|| format!("cannot read {}", path.display()))?;
        text.iter_mut().for_each(|text| text.truncate(text.trim_end().len()));
        Ok(text)
    }

    /// For measurements: a failure is `None` too. So it is with each other method that has a
    /// `try_` form, which whatever undoes a change must use.
    fn read(&self, file: &str) -> Option<String> {
        self.try_read(file).ok()?
    }

    /// Whether `file`, a list of words, holds `word`.
    fn try_lists(&self, file: &str, word: &str) -> Result<bool> {
        Ok(self.try_read(file)?.is_some_and(|text| text.split_whitespace().any(|it| it == word)))
    }

    fn lists(&self, file: &str, word: &str) -> bool {
        self.try_lists(file, word).unwrap_or(false)
    }

    /// Whether any process may be in this cgroup or below it.
    fn is_populated(&self) -> bool {
        match self.try_read("cgroup.events") {
            Ok(Some(events)) => events.lines().any(|line| line == "populated 1"),
            Ok(None) => self.has_processes() || self.children().iter().any(Cgroup::is_populated),
            Err(_) => true,
        }
    }

    fn has_processes(&self) -> bool {
        self.read("cgroup.procs").is_some_and(|pids| !pids.is_empty())
    }

    /// The processes in this cgroup and below it, where 0 stands for any that the agent's pid
    /// namespace cannot see. None if its path has passed to another.
    fn try_processes(&self) -> Result<BTreeSet<i32>> {
        members(self.cgroup(), &|cgroup| match cgroup.try_read("cgroup.procs") {
            // A threaded cgroup refuses to list processes, and they are listed further up.
            Err(_) if cgroup.lists("cgroup.type", "threaded") => Ok(None),
            listed => listed,
        })
    }

    fn processes(&self) -> BTreeSet<i32> {
        self.try_processes().unwrap_or_default()
    }

    /// The ids of the threads in this cgroup and below it.
    fn try_threads(&self) -> Result<BTreeSet<i32>> {
        let mut ids = members(self.cgroup(), &|it| read_either(it, "cgroup.threads", "tasks"))?;
        // To a system call, 0 means the caller.
        ids.remove(&0);
        Ok(ids)
    }

    fn threads(&self) -> BTreeSet<i32> {
        self.try_threads().unwrap_or_default()
    }

    /// On cgroup v2, those above this one, the root first.
    fn ancestors(&self) -> Vec<Cgroup> {
        let above = self.cgroup().dir.ancestors().skip(1).filter_map(|dir| Cgroup::at(dir.into()));
        let mut above: Vec<_> = above.take_while(Cgroup::is_v2).collect();
        above.reverse();
        above
    }

    /// One counter of a file of `key value` lines, such as `cpu.stat`.
    fn stat(&self, file: &str, key: &str) -> Option<u64> {
        counter(&self.read(file)?, key)
    }

    fn try_children(&self) -> Result<Vec<Cgroup>> {
        // Each child adds a link. Most cgroups have none, and scores of files to list.
        if file::stat(&self.cgroup().dir).is_some_and(|it| it.st_nlink == 2) {
            return Ok(Vec::new());
        }
        let entries =
            fs::read_dir(&self.cgroup().dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = file::unless_gone(entries)
            .with_context(|| format!("cannot list {}", self.cgroup().dir.display()))?;
        let dirs =
            entries.into_iter().flatten().filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        Ok(dirs.map(|entry| Cgroup { dir: entry.path(), id: entry.ino() }).collect())
    }

    fn children(&self) -> Vec<Cgroup> {
        self.try_children().unwrap_or_default()
    }

    fn is_v2(&self) -> bool {
        self.cgroup().dir.join("cgroup.controllers").exists()
    }

    fn default_rank(&self) -> Rank {
        Rank::Weight(if self.is_v2() { 100 } else { 1024 })
    }

    /// How it stands against its siblings. `None` without the cpu controller.
    fn try_rank(&self) -> Result<Option<Rank>> {
        if self.try_lists("cpu.idle", "1")? {
            return Ok(Some(Rank::Idle));
        }
        let weight = read_either(self.cgroup(), "cpu.weight", "cpu.shares")?;
        Ok(weight.and_then(|it| it.parse().ok()).map(Rank::Weight))
    }

    fn rank(&self) -> Option<Rank> {
        self.try_rank().ok()?
    }

    /// `None` if the cgroup is gone, or lacks the controller.
    fn try_knob(&self, knob: Knob) -> Result<Option<String>> {
        Ok(self.try_read(knob.file())?.filter(|_| self.exists()).map(|text| knob.value_in(text)))
    }

    fn knob(&self, knob: Knob) -> Option<String> {
        self.try_knob(knob).ok()?
    }
}

impl ReadCgroup for Cgroup {
    fn cgroup(&self) -> &Cgroup {
        self
    }
}

fn members(
    cgroup: &Cgroup,
    list: &dyn Fn(&Cgroup) -> Result<Option<String>>,
) -> Result<BTreeSet<i32>> {
    let (mut ids, mut unread) = (BTreeSet::new(), vec![cgroup.clone()]);
    while let Some(cgroup) = unread.pop() {
        let listed = list(&cgroup)?.unwrap_or_default();
        ids.extend(listed.lines().filter_map(|id| id.parse::<i32>().ok()));
        unread.extend(cgroup.try_children()?);
    }
    Ok(if cgroup.exists() { ids } else { BTreeSet::new() })
}

fn read_either(cgroup: &Cgroup, on_v2: &str, on_v1: &str) -> Result<Option<String>> {
    cgroup.try_read(on_v2)?.map_or_else(|| cgroup.try_read(on_v1), |text| Ok(Some(text)))
}

/// On cgroup v2, all that are above any of these. Siblings' parents are looked up once.
pub(crate) fn above<'a>(cgroups: impl Iterator<Item = &'a Cgroup>) -> BTreeSet<Cgroup> {
    let mut parents = HashSet::new();
    cgroups.filter(|it| parents.insert(it.dir.parent())).flat_map(Cgroup::ancestors).collect()
}
