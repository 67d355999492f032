//! Lists cgroups, and watches each folder that it lists.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use colo_core::model::{Cgroup, cgroup, jobs::is_job_name};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use crate::kernel::cgroup::{Hierarchies, ReadCgroup};

/// In bytes. It leaves room within `PATH_MAX` for the name of any file in a cgroup.
const MAX_DIR: usize = 4032;
const SEARCH_DEPTH: usize = 5;

/// Becomes readable when a cgroup is made or removed in a watched folder.
#[derive(Clone)]
pub(crate) struct Watcher(Arc<Inotify>);

impl Watcher {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?)))
    }

    /// Reads some events, and says whether any was of a cgroup.
    pub(crate) fn read(&self) -> io::Result<bool> {
        let of_cgroup = AddWatchFlags::IN_ISDIR | AddWatchFlags::IN_Q_OVERFLOW;
        Ok(self.0.read_events()?.iter().any(|event| event.mask.intersects(of_cgroup)))
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// The cgroup tree. On a hybrid host it is the union of the v2 and cpu hierarchies.
pub(crate) struct Tree {
    hierarchies: Hierarchies,
    /// Without one, new cgroups are found by the periodic walk alone.
    watcher: Option<Watcher>,
    watches: BTreeMap<Cgroup, WatchDescriptor>,
    /// A cgroup that the last walk had to leave out, with the cause.
    pub unmanaged: Option<String>,
}

impl Tree {
    pub(crate) fn new(hierarchies: Hierarchies, watcher: Option<Watcher>) -> Self {
        Self { hierarchies, watcher, watches: BTreeMap::new(), unmanaged: None }
    }

    /// The children of `path` by name, each with its v2 id.
    pub(crate) fn list(&mut self, path: &str) -> BTreeMap<String, Option<u64>> {
        let roots: Vec<PathBuf> = self.hierarchies.roots().map(Path::to_owned).collect();
        let mut children = BTreeMap::new();
        for root in roots {
            let Some(parent) = Cgroup::at(root.join(path)) else { continue };
            // Watch first: a child made between the two is then seen twice, not missed.
            self.watch(&parent);
            let unified = self.hierarchies.unified.as_ref() == Some(&root);
            for child in parent.children() {
                let cause = match child.dir.file_name().and_then(|name| name.to_str()) {
                    None => "its name is not UTF-8",
                    Some(_) if child.dir.as_os_str().len() > MAX_DIR => "its path is too long",
                    // systemd keeps the unit of a job that has ended, and may make its cgroup again.
                    Some(name)
                        if is_job_name(name)
                            && name.ends_with(".service")
                            && !child.is_populated() =>
                    {
                        continue;
                    }
                    Some(name) => {
                        children.entry(name.to_owned()).or_insert(unified.then_some(child.id));
                        continue;
                    }
                };
                if self.unmanaged.is_none() && child.is_populated() {
                    let name = child.dir.file_name().unwrap_or_default().to_string_lossy();
                    self.unmanaged = Some(format!("the cgroup {name} is not managed: {cause}"));
                }
            }
        }
        children
    }

    /// The path of the shallowest cgroup on v2 with such a name. Watches nothing.
    pub(crate) fn find(&self, is_meant: impl Fn(&str) -> bool) -> Option<String> {
        let root = Cgroup::at(self.hierarchies.unified.clone()?)?;
        let mut level = vec![root.clone()];
        for _ in 0..SEARCH_DEPTH {
            level = level.iter().flat_map(Cgroup::children).collect();
            let paths = level.iter().map(|it| it.path_from(&root));
            if let Some(path) = paths.filter(|path| is_meant(cgroup::name(path))).min() {
                return Some(path);
            }
        }
        None
    }

    fn watch(&mut self, cgroup: &Cgroup) {
        if let Some(watcher) = &self.watcher
            && !self.watches.contains_key(cgroup)
            && let Ok(watch) = watcher.0.add_watch(
                &cgroup.dir,
                AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE,
            )
        {
            self.watches.insert(cgroup.clone(), watch);
        }
    }

    /// kernfs does not end a watch when its cgroup is removed, and the watch would pin the cgroup.
    pub(crate) fn forget_removed(&mut self) {
        self.unmanaged = None;
        let Some(watcher) = &self.watcher else { return };
        for (_, watch) in self.watches.extract_if(.., |cgroup, _| !cgroup.exists()) {
            let _ = watcher.0.rm_watch(watch);
        }
    }
}
