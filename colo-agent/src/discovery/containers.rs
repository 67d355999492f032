//! The names and labels of containers, asked of their runtimes off the fast loop.
//!
//! The cgroup tree says which containers run, and a runtime is asked only while one of its own
//! does: connecting would start a socket-activated one. Each runtime has a thread, so one that
//! hangs delays neither the agent nor the other.

mod client;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use colo_core::{
    config::Container,
    model::{Running, Runtime, cgroup},
};

use crate::store;

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a new agent waits for its first answers.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// How often known containers are asked after again, since a rename leaves the cgroup as it was.
const PERIOD: Duration = Duration::from_secs(10);
/// The pause before asking again after a container that was not listed. It doubles up to `PERIOD`.
const FIRST_RETRY: Duration = Duration::from_millis(250);

/// A victim's grace period is running meanwhile.
const STOP_SIGNAL_TIMEOUT: Duration = Duration::from_millis(500);
/// Of the last list, which is kept until the next boot.
const FORMAT: u32 = 1;

/// The stop signal of the container that a cgroup of this name holds, if it has one of its own.
pub(crate) fn stop_signal(cgroup: &str) -> Option<i32> {
    let run = Path::new("/run");
    let (runtime, id) = Runtime::of_cgroup(cgroup).filter(|(it, _)| !was_stopped(*it, run))?;
    client::stop_signal(&run.join(socket(runtime)), id, STOP_SIGNAL_TIMEOUT)
}

/// What the runtimes last said.
#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog(BTreeMap<Runtime, Answer>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Answer {
    /// The last good list, which stands while the runtime is down.
    containers: BTreeMap<String, Container>,
    problem: Option<String>,
}

impl Catalog {
    pub(super) fn get(&self, runtime: Runtime, id: &str) -> Option<&Container> {
        self.0.get(&runtime)?.containers.get(id)
    }

    /// The name of the container whose own cgroup is at `path`.
    pub(crate) fn name_of(&self, path: &str) -> Option<&str> {
        let (runtime, id) = Runtime::of_cgroup(cgroup::name(path))?;
        Some(&self.get(runtime, id)?.name)
    }

    pub(super) fn problem(&self, runtime: Runtime) -> Option<String> {
        self.0.get(&runtime)?.problem.clone()
    }
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Arc<Catalog>>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Arc<Catalog>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Containers {
    catalog: Shared,
    workers: Vec<(Runtime, Sender<BTreeSet<String>>)>,
    has_waited: bool,
    run: PathBuf,
}

impl Containers {
    /// Asks nothing until [`Self::refresh`]. `on_change` runs after each answer that differs.
    pub(crate) fn start(on_change: impl Fn() + Clone + Send + 'static) -> io::Result<Self> {
        Self::start_in("/run".as_ref(), on_change)
    }

    fn start_in(run: &Path, on_change: impl Fn() + Clone + Send + 'static) -> io::Result<Self> {
        let catalog = Shared::default();
        let mut workers = Vec::new();
        for runtime in [Runtime::Docker, Runtime::Podman] {
            if let Ok(Some(containers)) = store::load(&last_list(runtime, run), FORMAT) {
                let answer = Answer { containers, problem: None };
                Arc::make_mut(&mut catalog.lock()).0.insert(runtime, answer);
            }
            let (sender, inbox) = mpsc::channel();
            let worker = Worker { runtime, run: run.into(), catalog: catalog.clone() };
            let on_change = on_change.clone();
            thread::Builder::new()
                .name("containers".into())
                .spawn(move || worker.run(&inbox, on_change))?;
            workers.push((runtime, sender));
        }
        Ok(Self { catalog, workers, has_waited: false, run: run.into() })
    }

    /// Tells the workers what the latest walk saw. Never blocks.
    pub(crate) fn refresh(&self, running: &Running) {
        for (runtime, worker) in &self.workers {
            let _ = worker.send(running.get(runtime).cloned().unwrap_or_default());
        }
    }

    /// In place of [`Self::refresh`] where only profiles want names. A runtime is asked only until it
    /// has named each container, and Docker only while it runs.
    pub(crate) fn learn_names<'a>(&self, paths: impl Iterator<Item = &'a str>) {
        let (catalog, mut unnamed) = (self.current(), Running::new());
        let paths = paths.filter(|path| !path.contains("kubepods"));
        for (runtime, id) in paths.filter_map(|path| Runtime::of_cgroup(cgroup::name(path))) {
            if catalog.get(runtime, id).is_none() && !was_stopped(runtime, &self.run) {
                unnamed.entry(runtime).or_default().insert(id.into());
            }
        }
        self.refresh(&unnamed);
    }

    /// On its first call only, gives the runtimes a moment to answer, so that a new agent does not
    /// take the containers it adopts for online. Returns whether there was anything to wait for.
    pub(crate) fn await_first(&mut self, running: &Running) -> bool {
        if std::mem::replace(&mut self.has_waited, true) || running.is_empty() {
            return false;
        }
        let deadline = Instant::now() + FIRST_WAIT;
        while running.keys().any(|runtime| !self.current().0.contains_key(runtime))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(5));
        }
        true
    }

    pub(crate) fn current(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }
}

struct Worker {
    runtime: Runtime,
    run: PathBuf,
    catalog: Shared,
}

impl Worker {
    fn run(&self, inbox: &Receiver<BTreeSet<String>>, on_change: impl Fn()) {
        let mut running = BTreeSet::new();
        let (mut asked_at, mut pause) = (Instant::now(), PERIOD);
        loop {
            let left = pause.saturating_sub(asked_at.elapsed());
            let latest = match inbox.recv_timeout(if pause < PERIOD { left } else { Duration::MAX })
            {
                Ok(next) => inbox.try_iter().last().unwrap_or(next),
                Err(RecvTimeoutError::Timeout) => running.clone(),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            // A container that is listed already may have been renamed before it was started.
            let is_new = !latest.is_subset(&running);
            running = latest;
            if running.is_empty()
                || (!is_new && was_stopped(self.runtime, &self.run) && self.knows(&running))
            {
                pause = PERIOD;
            } else if is_new || asked_at.elapsed() >= pause {
                if self.ask() {
                    on_change();
                }
                asked_at = Instant::now();
                pause = match (self.knows(&running), is_new) {
                    (true, _) => PERIOD,
                    (false, true) => FIRST_RETRY,
                    (false, false) => PERIOD.min(pause * 2),
                };
            }
        }
    }

    fn knows(&self, ids: &BTreeSet<String>) -> bool {
        let catalog = self.catalog.lock().clone();
        ids.iter().all(|id| catalog.get(self.runtime, id).is_some())
    }

    /// Returns whether the answer differs from the last.
    fn ask(&self) -> bool {
        let Self { runtime, run, catalog } = self;
        let socket = run.join(socket(*runtime));
        let before = catalog.lock().clone();
        let last = before.0.get(runtime);
        let answer = match client::list(&socket, TIMEOUT) {
            Ok(containers) => Answer { containers, problem: None },
            Err(error) => Answer {
                containers: last.map(|last| last.containers.clone()).unwrap_or_default(),
                problem: Some(format!(
                    "cannot ask {runtime:?} about its containers ({}: {error:#}), so container \
                     and label rules miss any that it has not listed before: {}",
                    socket.display(),
                    fix(*runtime)
                )),
            },
        };
        let differs = last != Some(&answer);
        drop(before);
        if differs {
            // Without it, the next agent only has to wait for the runtime.
            let _ = store::save(&last_list(*runtime, run), FORMAT, &answer.containers);
            Arc::make_mut(&mut catalog.lock()).0.insert(*runtime, answer);
        }
        differs
    }
}

#[cfg(test)]
mod tests;

fn socket(runtime: Runtime) -> &'static str {
    match runtime {
        Runtime::Docker => "docker.sock",
        Runtime::Podman => "podman/podman.sock",
    }
}

/// Where its last list is kept, so that a new agent knows each container's class at once.
fn last_list(runtime: Runtime, run: &Path) -> PathBuf {
    run.join(format!("colo/{runtime:?}.json").to_lowercase())
}

/// Under live-restore, containers outlast a dockerd that the operator stopped, and a mere
/// look for names must not start it again.
fn was_stopped(runtime: Runtime, run: &Path) -> bool {
    runtime == Runtime::Docker && !run.join("docker.pid").exists()
}

fn fix(runtime: Runtime) -> &'static str {
    match runtime {
        Runtime::Docker => "check that `docker ps` works through that socket",
        Runtime::Podman => "run `systemctl enable --now podman.socket`",
    }
}
