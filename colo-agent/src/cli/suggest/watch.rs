//! Watches the workloads that no rule names, and cron's jobs, for `colo suggest`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use colo_core::{
    config::Config,
    model::{
        BATCH_SLICE, Cgroup, cgroup,
        jobs::{JOB_DAEMON_PROGRAMS, JOB_DAEMONS, Job, user_of},
        names,
    },
    policy::{
        suggest::{Candidate, Use, is_client},
        whole,
    },
    profile::{application, intensity::REFERENCE, usage::Figure},
};
use procfs::process::Process;

use crate::{
    api::{
        client,
        profile::Profile,
        protocol::{Request, Response, WorkloadStatus},
    },
    cli::{Failure, output::Progress, refusal},
    discovery::{is_runner, script_of},
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        pressure::{Pressure, Resource},
        process,
        sockets::{Socket, Sockets},
        systemd::{Manager, Timer},
        usage::{Devices, Paced, Place, Reading},
    },
};

const STEP: Duration = Duration::from_secs(1);
/// Of each workload, in each step.
const MAX_PROCESSES: usize = 256;
/// Like interpreters and wrappers, these say nothing of which job they are.
const LAUNCHERS: [&str; 7] = ["", "cd", "test", "command", "run-parts", "flock", "anacron"];

#[derive(Default)]
struct Watched {
    candidate: Candidate,
    application: String,
    reading: Option<Reading>,
    /// Of its waits for a CPU and for a disk.
    stalled: Option<Duration>,
    /// Over the steps in which it was busy: their number, its use, and each service's waits.
    busy_steps: u32,
    sum: Use,
    waits: BTreeMap<String, f64>,
}

struct Watch<'a> {
    config: &'a Config,
    hierarchies: Hierarchies,
    devices: Devices,
    /// By path, each with what to call it, or with nothing if it is to get no rule.
    watched: BTreeMap<String, (String, Watched)>,
    /// By the pid and start time of the first process of a job of cron's: its totals so far.
    cron_totals: BTreeMap<(i32, u64), Use>,
}

pub(super) fn candidates(
    socket: &Path,
    config: &Config,
    length: Duration,
) -> Result<Vec<(String, Candidate)>, Failure> {
    let mut watch = Watch {
        config,
        hierarchies: Hierarchies::find()?,
        devices: Devices::find(),
        watched: <_>::default(),
        cron_totals: <_>::default(),
    };
    let (progress, begun, mut steps) = (Progress::new(), Instant::now(), 0);
    loop {
        match client::call(socket, &Request::Status)? {
            Response::Status(status) => watch.step(&status.workloads),
            other => return Err(refusal(other)),
        }
        if begun.elapsed() >= length {
            break;
        }
        progress.show(&format!(
            "watching: {} of {} s",
            begun.elapsed().as_secs(),
            length.as_secs()
        ));
        thread::sleep(STEP);
        steps += 1;
    }
    let timers = Manager::connect().map(|manager| manager.timers()).transpose()?;
    timers.into_iter().flatten().for_each(|timer| watch.add_timer(timer));
    let profiles = match client::call(socket, &Request::Profile { application: None })? {
        Response::Profiles(profiles) => profiles.applications,
        _ => Vec::new(),
    };
    let all = watch.watched.into_values().filter(|(name, _)| !name.is_empty());
    Ok(all.map(|(name, watched)| (name, watched.finish(steps, &profiles))).collect())
}

impl Watched {
    fn finish(self, steps: u32, profiles: &[Profile]) -> Candidate {
        let busy = f64::from(self.busy_steps);
        let mean = Use {
            cores: self.sum.cores / busy,
            disk_bytes_per_second: self.sum.disk_bytes_per_second / busy,
            ..self.sum
        };
        let profile =
            profiles.iter().find(|profile| profile.name == self.application).map(|profile| {
                let known = profile.intensity.known();
                Use {
                    cores: known.cpu * REFERENCE.cpu,
                    memory_bytes: whole(known.memory * REFERENCE.memory),
                    disk_bytes_per_second: known.disk * REFERENCE.disk,
                }
            });
        let victim = self
            .waits
            .into_iter()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(name, sum)| (name, (sum / busy).min(1.0)));
        // One busy step may be no more than its start.
        let seen = (self.busy_steps > 1).then(|| (mean, busy / f64::from(steps)));
        Candidate { seen, profile, victim, ..self.candidate }
    }

    fn note_processes(&mut self, pids: &[i32], sockets: &mut Sockets) {
        let stats = Vec::from_iter(pids.iter().filter_map(|pid| process::stat(*pid)));
        let candidate = &mut self.candidate;
        for stat in &stats {
            // Debian's psql is a wrapper in Perl at first.
            let names = [stat.comm.clone(), script_of(&process::command(stat.pid))];
            candidate.programs.extend(names.into_iter().filter(|name| is_client(name)));
            for socket in sockets.of(stat.pid) {
                match socket {
                    Socket::Listening(name) => drop(candidate.listens.get_or_insert(name)),
                    Socket::Connected => candidate.has_connections = true,
                }
            }
        }
        // A service may have one helper of low priority, so the process that has run most decides.
        let Some(main) = stats.iter().max_by_key(|stat| stat.utime + stat.stime) else { return };
        let is_batch =
            [libc::SCHED_BATCH, libc::SCHED_IDLE].contains(&main.policy.unwrap_or(0).cast_signed());
        candidate.low_priority = low_priority(main.nice, process::has_idle_io(main.pid), is_batch);
    }
}

fn low_priority(nice: i64, has_idle_io: bool, has_batch_policy: bool) -> BTreeSet<String> {
    let ways = [
        (nice > 0, format!("nice {nice}")),
        (has_idle_io, "the idle IO class".into()),
        (has_batch_policy, "a batch or idle scheduling policy".into()),
    ];
    ways.into_iter().filter_map(|(is_so, how)| is_so.then_some(how)).collect()
}

impl Watch<'_> {
    fn is_ruled(&self, path: &str) -> bool {
        self.config.workloads.iter().any(|rule| rule.selector.matches(path, None))
    }

    fn step(&mut self, workloads: &[WorkloadStatus]) {
        let (mut sockets, mut used, mut waits) =
            (Sockets::default(), BTreeMap::new(), BTreeMap::new());
        for WorkloadStatus { cgroup: path, name, source, level, .. } in workloads {
            let Some(own) = self
                .hierarchies
                .roots()
                .find_map(|root| Cgroup::at(root.join(path)))
                .filter(|_| level.is_none())
            else {
                continue;
            };
            let (pids, unit) = (
                Vec::from_iter(own.processes().into_iter().take(MAX_PROCESSES)),
                cgroup::name(path),
            );
            if JOB_DAEMONS.contains(&unit) {
                self.watch_cron(&pids, &mut sockets, &mut used);
                continue;
            }
            let (title, watched) = self.watched.entry(path.clone()).or_default();
            let short = names::short(path, name.as_deref());
            // One that has a class of its own, a pod and Colo itself are watched only as victims.
            let is_open = source.is_none()
                && !path.contains("kubepods")
                && !["init.scope", "colo-agent.service"].contains(&unit)
                && !pids.contains(&std::process::id().cast_signed());
            *title = if is_open { short.clone() } else { String::new() };
            watched.application = application::name(path, name.as_deref());
            watched.candidate.selector = match name {
                _ if user_of(path).is_some() => None,
                Some(name) => Some(("container", name.clone())),
                None if unit.ends_with(".service") => Some(("unit", unit.into())),
                None => Some(("cgroup", path.clone())),
            };
            watched.note_processes(&pids, &mut sockets);
            let reading = Place::find(&self.hierarchies, path)
                .and_then(|place| place.read(&self.devices, &Paced::default()));
            let stalled = [Resource::Cpu, Resource::Io]
                .into_iter()
                .map(|resource| Some(Pressure::read(&own, resource)?.some))
                .sum();
            let before = (
                std::mem::replace(&mut watched.reading, reading),
                std::mem::replace(&mut watched.stalled, stalled),
            );
            let Some((now, then)) = reading.zip(before.0) else { continue };
            let (usage, value) = (now.since(&then), |figure: Option<Figure>| {
                figure.map_or(0.0, |figure| figure.value)
            });
            used.insert(
                path.clone(),
                Use {
                    cores: value(usage.cpu),
                    memory_bytes: whole(value(usage.memory)),
                    disk_bytes_per_second: value(usage.disk),
                },
            );
            if let Some((stalled, before)) =
                stalled.zip(before.1).filter(|_| watched.candidate.listens.is_some())
            {
                waits.insert(
                    short,
                    stalled.saturating_sub(before).div_duration_f64(now.at - then.at),
                );
            }
        }
        for (key, used) in used.into_iter().filter(|(_, used)| used.is_busy()) {
            let (_, watched) = self.watched.entry(key).or_default();
            watched.busy_steps += 1;
            watched.sum = add(watched.sum, used, u64::max);
            waits
                .iter()
                .for_each(|(name, share)| *watched.waits.entry(name.clone()).or_default() += share);
        }
    }

    /// A job is a process and its descendants, named after the first that is no mere launcher.
    fn watch_cron(
        &mut self,
        pids: &[i32],
        sockets: &mut Sockets,
        used: &mut BTreeMap<String, Use>,
    ) {
        let stats =
            BTreeMap::from_iter(pids.iter().filter_map(|pid| Some((*pid, process::stat(*pid)?))));
        let program = |pid: i32| {
            Some(script_of(&process::command(pid))).filter(|name| {
                !LAUNCHERS.contains(&name.as_str())
                    && !is_runner(name)
                    && !JOB_DAEMON_PROGRAMS.contains(&&*stats[&pid].comm)
            })
        };
        let mut jobs = BTreeMap::<_, Vec<i32>>::new();
        for stat in stats.values() {
            let lineage = std::iter::successors(Some(stat), |child| stats.get(&child.ppid))
                .take(MAX_PROCESSES);
            let first = lineage
                .filter_map(|stat| Some((stat.pid, stat.starttime, program(stat.pid)?)))
                .last();
            first.into_iter().for_each(|first| jobs.entry(first).or_default().push(stat.pid));
        }
        for ((pid, start, program), pids) in jobs {
            let key = Job::of_cron(0, (0, 0), &program).path();
            if self.is_ruled(&key) {
                continue;
            }
            // A process's counts include those of the children that it has reaped.
            let total = |pid: &i32| {
                let (stat, io) = (&stats[pid], Process::new(*pid).and_then(|process| process.io()));
                let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
                let disk = io.map_or(0.0, |io| (io.read_bytes + io.write_bytes) as f64);
                Use {
                    cores: ticks / procfs::ticks_per_second() as f64,
                    memory_bytes: stat.rss * procfs::page_size(),
                    disk_bytes_per_second: disk,
                }
            };
            let now = pids
                .iter()
                .map(total)
                .fold(Use::default(), |sum, part| add(sum, part, u64::saturating_add));
            if let Some(then) = self.cron_totals.insert((pid, start), now) {
                let rate = |now: f64, then: f64| (now - then).max(0.0) / STEP.as_secs_f64();
                let rates = Use {
                    cores: rate(now.cores, then.cores),
                    disk_bytes_per_second: rate(
                        now.disk_bytes_per_second,
                        then.disk_bytes_per_second,
                    ),
                    ..now
                };
                used.insert(key.clone(), rates);
            }
            let (title, watched) = self.watched.entry(key).or_default();
            *title = format!("cron's {program}");
            watched.candidate.selector = Some(("cron", program));
            watched.note_processes(&pids, sockets);
        }
    }

    fn add_timer(&mut self, timer: Timer) {
        let running = self.watched.keys().find(|path| cgroup::name(path) == timer.service).cloned();
        let is_new = running.is_none();
        let path = running.unwrap_or(format!("{}/{}", timer.slice, timer.service));
        if timer.slice == BATCH_SLICE || self.is_ruled(&path) {
            return;
        }
        let (title, Watched { candidate, application, .. }) =
            self.watched.entry(path.clone()).or_default();
        if is_new {
            (*title, *application) = (timer.service.clone(), application::name(&path, None));
            candidate.selector = Some(("unit", timer.service));
        }
        (candidate.timer, candidate.is_local) =
            (Some((timer.name, timer.period_seconds)), timer.is_local);
        candidate.low_priority.extend(low_priority(
            timer.nice.into(),
            timer.has_idle_io,
            timer.has_batch_policy,
        ));
        let words = timer
            .words
            .iter()
            .flat_map(|word| word.split(|c: char| c.is_whitespace() || "/|;&".contains(c)));
        candidate.programs.extend(words.filter(|word| is_client(word)).map(Into::into));
    }
}

fn add(sum: Use, part: Use, memory: fn(u64, u64) -> u64) -> Use {
    Use {
        cores: sum.cores + part.cores,
        memory_bytes: memory(sum.memory_bytes, part.memory_bytes),
        disk_bytes_per_second: sum.disk_bytes_per_second + part.disk_bytes_per_second,
    }
}
