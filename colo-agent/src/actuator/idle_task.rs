//! The agent's own heavy work, on a thread that gets only the CPU time that is left over.

use std::{
    io,
    sync::{Arc, OnceLock},
    thread::{self, JoinHandle},
};

use super::threads::Policy;

/// Work in progress. Its owner never waits for the outcome, and shares no lock with it but the
/// allocator's.
pub(crate) struct IdleTask<T> {
    thread: Option<JoinHandle<T>>,
    id: Arc<OnceLock<i32>>,
}

impl<T: Send + 'static> IdleTask<T> {
    pub(crate) fn start(name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let id = Arc::new(OnceLock::new());
        let own = Arc::clone(&id);
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let id = *own.get_or_init(|| nix::unistd::gettid().as_raw());
            // Where the kernel refuses, the work is still done.
            let _ = Policy::IDLE.give(id);
            let outcome = work();
            // Its owner waits for the last few steps.
            let _ = Policy::NORMAL.give(id);
            outcome
        })?;
        Ok(Self { thread: Some(thread), id })
    }

    /// Gives the outcome once, when there is one. The error is a panic.
    pub(crate) fn poll(&mut self) -> Option<thread::Result<T>> {
        self.thread.take_if(|thread| thread.is_finished()).map(JoinHandle::join)
    }
}

/// A process ends only once each of its threads has had a CPU to end on.
impl<T> Drop for IdleTask<T> {
    fn drop(&mut self) {
        if let (Some(thread), Some(id)) = (&self.thread, self.id.get())
            && !thread.is_finished()
        {
            let _ = Policy::NORMAL.give(*id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn the_work_is_idle_and_its_owner_neither_is_nor_waits() {
        let policy = || {
            let me = procfs::process::Process::myself().unwrap();
            me.task_from_tid(nix::unistd::gettid().as_raw()).unwrap().stat().unwrap().policy
        };
        let (before, (release, held)) = (policy(), mpsc::channel::<()>());
        let mut work = IdleTask::start("test", move || (held.recv().is_err(), policy())).unwrap();
        assert!(work.poll().is_none());
        drop(release);
        let outcome = std::iter::repeat_with(|| {
            thread::sleep(std::time::Duration::from_millis(1));
            work.poll()
        });
        let outcome = outcome.flatten().next().unwrap().unwrap();
        assert_eq!(outcome, (true, Some(libc::SCHED_IDLE.cast_unsigned())));
        assert_eq!(policy(), before);
    }
}
