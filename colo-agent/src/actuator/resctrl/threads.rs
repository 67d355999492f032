//! Keeps batch's threads in their groups, and all others out.
//!
//! A pass asks the kernel only about threads that have come, gone or changed level. An audit, now
//! and then, replaces what is remembered with the groups' own lists. That finds what others have
//! moved, and threads that were born in a group and left batch before they were seen.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, ErrorKind},
};

use colo_common::units::Level;
use colo_core::model::{Event, Health};

use super::{Enforcer, refusal};
use crate::kernel::resctrl::{self, Filesystem, Job, Place, Tid, group_name};

/// Where batch's threads were last found.
#[derive(Default)]
pub(crate) struct TaskAssignments {
    threads: HashMap<Tid, Assignment>,
    /// The group of each workload, so that a move is told once and not for each new thread.
    told: HashMap<String, Level>,
    /// Threads were let go, and may have had children meanwhile.
    pub wants_audit: bool,
}

struct Assignment {
    /// Where it belongs.
    group: Level,
    /// Somebody else's group that it is in instead.
    foreign: Option<String>,
}

impl TaskAssignments {
    pub(crate) fn audit(&mut self, listed: HashMap<Tid, Level>) {
        let assignments =
            listed.into_iter().map(|(tid, group)| (tid, Assignment { group, foreign: None }));
        (self.threads, self.wants_audit) = (assignments.collect(), false);
    }

    pub(super) fn vacate(&mut self, group: Level) {
        self.threads.retain(|_, assignment| assignment.group != group);
    }
}

impl Enforcer {
    pub(super) fn follow_threads(
        &mut self,
        fs: &dyn Filesystem,
        jobs: &[Job],
        group_for: impl Fn(Level) -> Option<Level>,
        assignments: &mut TaskAssignments,
    ) -> BTreeMap<String, Health> {
        let mut former = std::mem::take(&mut assignments.threads);
        let told = std::mem::take(&mut assignments.told);
        let mut health = BTreeMap::new();
        for job in jobs {
            let Some(group) = group_for(job.level) else { continue };
            let name = group_name(group);
            let (mut moved, mut failure) = (false, None);
            for &thread in &job.threads {
                // A hybrid host lists it twice.
                if assignments.threads.contains_key(&thread) {
                    continue;
                }
                let assignment = match former.remove(&thread) {
                    Some(assignment) if assignment.group == group => Ok(assignment),
                    _ => take(fs, thread, group, &mut moved),
                };
                match assignment {
                    Ok(assignment) => drop(assignments.threads.insert(thread, assignment)),
                    Err(error) if is_gone(&error) || failure.is_some() => {}
                    Err(error) => {
                        failure = Some(refusal(fs, &format!("move a thread to {name}"), &error));
                    }
                }
            }
            let was_told = told.get(&job.path) == Some(&group);
            if moved && !was_told {
                let event = Event::action(format!("moved its threads to the resctrl group {name}"));
                self.log.record(event.about(&job.path));
            }
            if moved || was_told {
                assignments.told.insert(job.path.clone(), group);
            }
            let failure = failure.map(|error| Health::failed(&error));
            health.insert(job.path.clone(), failure.unwrap_or_else(|| coverage(job, assignments)));
        }
        let strays = former.into_iter().filter(|(_, assignment)| assignment.foreign.is_none());
        assignments.wants_audit |= self.let_go(fs, strays.map(|(thread, _)| thread));
        health
    }

    /// Returns whether any was still there.
    fn let_go(&mut self, fs: &dyn Filesystem, threads: impl Iterator<Item = Tid>) -> bool {
        let (mut count, mut failure) = (0, None);
        for thread in threads {
            let outcome = resctrl::place(fs, thread).and_then(|place| match place {
                Place::Own(_) => enter(fs, "tasks", thread).map(|()| count += 1),
                Place::Default | Place::Foreign(_) => Ok(()),
            });
            if let Err(error) = outcome
                && !is_gone(&error)
            {
                failure.get_or_insert_with(|| refusal(fs, "let a thread go", &error).to_string());
            }
        }
        if count > 0 {
            let event = Event::action("returned threads to resctrl's default group");
            self.log.record(event.because(format!("{count} no longer belong to batch")));
        }
        let any = count > 0 || failure.is_some();
        self.problems.extend(failure);
        any
    }
}

/// Moves a thread to `group`, unless it is there or somebody else has placed it.
fn take(
    fs: &dyn Filesystem,
    thread: Tid,
    group: Level,
    moved: &mut bool,
) -> io::Result<Assignment> {
    match resctrl::place(fs, thread)? {
        Place::Foreign(name) => return Ok(Assignment { group, foreign: Some(name) }),
        Place::Own(current) if current == group => {}
        Place::Own(_) | Place::Default => {
            enter(fs, &format!("{}/tasks", group_name(group)), thread)?;
            *moved = true;
        }
    }
    Ok(Assignment { group, foreign: None })
}

/// One a write: older kernels take no more, and newer ones stop at the first that has ended.
fn enter(fs: &dyn Filesystem, tasks: &str, thread: Tid) -> io::Result<()> {
    fs.write(tasks, &format!("{thread}\n"))
}

fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
}

fn coverage(job: &Job, assignments: &TaskAssignments) -> Health {
    let foreign =
        job.threads.iter().filter_map(|tid| assignments.threads.get(tid)?.foreign.as_ref());
    match foreign.min() {
        Some(group) => Health::degraded(
            format!("it has threads in somebody else's resctrl group, {group}, which stay there"),
            "move them to the default group, if Colo is to limit them",
        ),
        None if job.has_hidden => Health::unsupported(
            "it has threads outside the agent's PID namespace",
            "run the agent in the host's PID namespace",
        ),
        None => Health::ENFORCED,
    }
}
