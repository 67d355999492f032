//! Work on a cgroup that may block, on a thread of its own.

use std::{
    sync::{
        Arc, Weak,
        mpsc::{self, Receiver},
    },
    thread,
};

use anyhow::{Result, anyhow};
use colo_core::model::Cgroup;

/// Work in progress. Dropping it cancels what is left.
pub(crate) struct BlockingTask<T = ()> {
    outcome: Receiver<Result<T>>,
    _wanted: Arc<()>,
}

impl<T: Send + 'static> BlockingTask<T> {
    /// `work` is to stop early once its weak reference has no strong one.
    pub(super) fn start(
        name: &str,
        cgroup: &Cgroup,
        work: impl FnOnce(&Cgroup, &Weak<()>) -> Result<T> + Send + 'static,
    ) -> Self {
        let ((report, outcome), wanted) = (mpsc::channel(), Arc::new(()));
        let (cgroup, weak, failure) = (cgroup.clone(), Arc::downgrade(&wanted), report.clone());
        let run = move || drop(report.send(work(&cgroup, &weak)));
        if let Err(error) = thread::Builder::new().name(name.into()).spawn(run) {
            drop(failure.send(Err(anyhow!("cannot start a thread: {error}"))));
        }
        Self { outcome, _wanted: wanted }
    }

    /// Gives the outcome once, when there is one.
    pub(crate) fn poll(&self) -> Option<Result<T>> {
        self.outcome.try_recv().ok()
    }
}
