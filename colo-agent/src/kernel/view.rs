//! The node as the controllers read it in one tick.

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    path::PathBuf,
};

use anyhow::Result;
use colo_core::model::Cgroup;

use super::{cgroup::ReadCgroup, memory, usage::CpuTime};

/// A cgroup's directory, and each file's name with its text. `None` is a file that is gone.
type Files = (PathBuf, Vec<(String, Option<String>)>);

/// Reads each file when it is first wanted, and only once. So two controllers that want `cpu.stat`
/// cost one read, and see the same figures. A failed read is not kept.
#[derive(Default)]
pub(crate) struct NodeView {
    /// By cgroup id.
    files: RefCell<BTreeMap<u64, Files>>,
    memory: OnceCell<Option<memory::Node>>,
    cpu_time: OnceCell<Option<CpuTime>>,
}

impl NodeView {
    pub(crate) fn cgroup<'a>(&'a self, cgroup: &'a Cgroup) -> impl ReadCgroup + 'a {
        CgroupView { node: self, cgroup }
    }

    /// The CPU time that a cgroup has used, in microseconds.
    pub(crate) fn cpu_usage(&self, cgroup: &Cgroup) -> Option<u64> {
        self.cgroup(cgroup).stat("cpu.stat", "usage_usec")
    }

    pub(crate) fn memory_usage(&self, cgroup: &Cgroup) -> Option<memory::Usage> {
        memory::usage(&self.cgroup(cgroup))
    }

    pub(crate) fn memory(&self) -> Option<memory::Node> {
        *self.memory.get_or_init(memory::node)
    }

    /// Memory as pods meet it: the kubelet limits `kubepods` to the node less its reserves, and what
    /// is beyond that limit cannot be had.
    pub(crate) fn memory_within(&self, kubepods: Option<&Cgroup>) -> Option<memory::Node> {
        let node = self.memory()?;
        let within =
            kubepods.and_then(|kubepods| {
                let limit = self.cgroup(kubepods).read("memory.max")?.parse().ok();
                Some(node.within(
                    limit.filter(|limit| *limit < node.total)?,
                    &self.memory_usage(kubepods)?,
                ))
            });
        Some(within.unwrap_or(node))
    }

    pub(crate) fn cpu_time(&self) -> Option<CpuTime> {
        *self.cpu_time.get_or_init(CpuTime::read)
    }
}

struct CgroupView<'a> {
    node: &'a NodeView,
    cgroup: &'a Cgroup,
}

impl ReadCgroup for CgroupView<'_> {
    fn cgroup(&self) -> &Cgroup {
        self.cgroup
    }

    fn try_read(&self, file: &str) -> Result<Option<String>> {
        let mut files = self.node.files.borrow_mut();
        let (dir, files) =
            files.entry(self.cgroup.id).or_insert_with(|| (self.cgroup.dir.clone(), Vec::new()));
        // An id is unique only within one hierarchy.
        if dir.as_os_str() != self.cgroup.dir {
            return self.cgroup.try_read(file);
        }
        if let Some((_, text)) = files.iter().find(|(name, _)| name == file) {
            return Ok(text.clone());
        }
        let text = self.cgroup.try_read(file)?;
        files.push((file.into(), text.clone()));
        Ok(text)
    }
}

#[test]
fn a_file_is_read_once_a_view_and_a_failure_is_not_taken_for_gone() {
    let dir = tempfile::tempdir().unwrap();
    let (cgroup, node) = (Cgroup::at(dir.path().into()).unwrap(), NodeView::default());
    let stat = cgroup.dir.join("cpu.stat");
    std::fs::create_dir(&stat).unwrap();
    assert!(node.cgroup(&cgroup).try_read("cpu.stat").is_err());
    assert_eq!(node.cgroup(&cgroup).try_read("cpu.max").unwrap(), None);
    std::fs::remove_dir(&stat).unwrap();
    for usage in [1, 2] {
        std::fs::write(&stat, format!("usage_usec {usage}")).unwrap();
        assert_eq!(node.cpu_usage(&cgroup), Some(1));
    }
    let elsewhere = Cgroup { dir: cgroup.dir.join("v1"), id: cgroup.id };
    assert_eq!(node.cpu_usage(&elsewhere), None);
    assert_eq!(NodeView::default().cpu_usage(&cgroup), Some(2));
}
