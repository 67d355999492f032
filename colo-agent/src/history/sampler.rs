//! When each workload and the node are read, and the last that is known of each.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::{Duration, Instant},
};

use colo_core::{
    model::{BATCH_SLICE, cgroup},
    profile::usage::{Classes, Each, Figure, Resource, Usage},
};

use crate::kernel::{
    cgroup::Hierarchies,
    usage::{Count, Devices, Node, Paced, Place, Reading, rate},
};

/// A workload is read again this soon after it is first seen. The pause then trebles up to `PERIOD`.
const FIRST_PAUSE: Duration = Duration::from_millis(900);
/// Each workload adds up to ten seconds of its own, so that they drift apart.
const PERIOD: Duration = Duration::from_secs(25);
/// The same with more workloads than this.
const CROWDED: (usize, Duration) = (100, Duration::from_secs(55));
const WHILE_EMPTY: Duration = Duration::from_secs(4);
const PER_PASS: usize = 64;
const NODE_PERIOD: Duration = Duration::from_millis(2500);
/// All batch is read with the node, so each workload of it makes that period longer.
const PER_BATCH: Duration = Duration::from_millis(40);
const MAX_NODE_PERIOD: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Subject {
    pub path: String,
    pub id: Option<u64>,
    pub application: String,
    pub container: Option<String>,
    pub is_batch: bool,
}

pub(super) struct Followed {
    pub subject: Subject,
    /// Without the workloads inside it. `None` until it is read twice, and while it has no process.
    pub usage: Option<Usage>,
    last: Option<Reading>,
    pause: Duration,
    due: Instant,
}

pub(super) struct Sample {
    pub application: String,
    pub is_batch: bool,
    pub usage: Usage,
    pub span: Duration,
}

pub(super) struct Sampler {
    hierarchies: Hierarchies,
    devices: (Instant, Devices),
    pub paced: Paced,
    /// By path.
    followed: BTreeMap<String, Followed>,
    /// The batch workloads that are inside no other, with their CPU time at the node's last reading.
    batch: BTreeMap<String, Option<Count>>,
    pub node: Option<Node>,
    pub usage: Classes<Usage>,
    node_due: Instant,
}

impl Sampler {
    pub(super) fn new(hierarchies: Hierarchies) -> Self {
        Self {
            hierarchies,
            devices: (Instant::now(), Devices::find()),
            paced: Paced::default(),
            followed: BTreeMap::new(),
            batch: BTreeMap::new(),
            node: None,
            usage: Classes::default(),
            node_due: Instant::now(),
        }
    }

    /// Returns the subjects that are new.
    pub(super) fn follow<'a>(&mut self, subjects: &'a [Subject], now: Instant) -> Vec<&'a Subject> {
        let (mut known, mut new) = (std::mem::take(&mut self.followed), Vec::new());
        for subject in subjects {
            let is_same = |it: &Followed| {
                (it.subject.id, &it.subject.application) == (subject.id, &subject.application)
            };
            let followed = match known.remove(&subject.path).filter(is_same) {
                Some(followed) => Followed { subject: subject.clone(), ..followed },
                None => {
                    new.push(subject);
                    self.batch.remove(&subject.path);
                    let (subject, pause) = (subject.clone(), FIRST_PAUSE);
                    Followed { subject, usage: None, last: None, pause, due: now }
                }
            };
            self.followed.insert(subject.path.clone(), followed);
        }
        let is_batch = |path: &str| self.followed.get(path).is_some_and(|it| it.subject.is_batch);
        let outermost = subjects.iter().map(|subject| &subject.path);
        let outermost = outermost.filter(|it| is_batch(it) && !cgroup::ancestors(it).any(is_batch));
        let batch = outermost.map(|path| {
            let first = || Place::find(&self.hierarchies, path)?.cpu();
            (path.clone(), self.batch.get(path).copied().unwrap_or_else(first))
        });
        self.batch = batch.collect();
        new
    }

    pub(super) fn get(&self, path: &str) -> Option<&Followed> {
        self.followed.get(path)
    }

    /// The workloads that have a profile, and processes. The batch slice only holds others.
    pub(super) fn running(&self) -> impl Iterator<Item = &Followed> {
        self.followed.values().filter(|it| it.usage.is_some() && it.subject.path != BATCH_SLICE)
    }

    pub(super) fn applications(&self) -> BTreeSet<&str> {
        self.running().map(|it| it.subject.application.as_str()).collect()
    }

    /// Reads the workloads that have waited longest.
    pub(super) fn workloads(&mut self, now: Instant) -> Vec<Sample> {
        let due = self.followed.iter().filter(|(_, it)| it.due <= now);
        let mut due: Vec<_> = due.map(|(path, it)| (it.due, path.clone())).collect();
        due.sort();
        due.truncate(PER_PASS);
        // Children first, as their parents' use is what they leave.
        due.sort_by(|a, b| b.1.cmp(&a.1));
        due.iter().filter_map(|(_, path)| self.workload(path, now)).collect()
    }

    fn workload(&mut self, path: &str, now: Instant) -> Option<Sample> {
        let place = Place::find(&self.hierarchies, path);
        let reading = place.and_then(|place| place.read(&self.devices.1, &self.paced));
        let inside = self.inside(path);
        let period = if self.followed.len() > CROWDED.0 { CROWDED.1 } else { PERIOD };
        let followed = self.followed.get_mut(path)?;
        let earlier = std::mem::replace(&mut followed.last, reading);
        // A cgroup is often seen a moment before its first process enters it.
        if earlier.is_some() != reading.is_some() {
            followed.pause = FIRST_PAUSE;
        }
        followed.due = now + followed.pause;
        let own = Duration::from_millis((crc32fast::hash(path.as_bytes()) % 10_000).into());
        let longest = if reading.is_some() { period + own } else { WHILE_EMPTY };
        followed.pause = (followed.pause * 3).min(longest);

        followed.usage = None;
        let (earlier, reading) = earlier.zip(reading)?;
        let gross = reading.since(&earlier);
        let usage = Each::from_fn(|resource| match inside {
            // Packets are counted by workload, and the rest by cgroup.
            Some(inside) if resource != Resource::Network => {
                Some(Figure::estimate(gross[resource]?.less(inside[resource]).value))
            }
            _ => gross[resource],
        });
        followed.usage = Some(usage);
        let (application, span) = (followed.subject.application.clone(), reading.at - earlier.at);
        let is_batch = followed.subject.is_batch;
        (path != BATCH_SLICE).then_some(Sample { application, is_batch, usage, span })
    }

    /// The use of the workloads inside this one, if any of them runs.
    fn inside(&self, path: &str) -> Option<Usage> {
        let below = format!("{path}/");
        let inner = self.followed.range::<str, _>((Bound::Included(&*below), Bound::Unbounded));
        let inner = inner.take_while(|(path, _)| path.starts_with(&below));
        let inner: Vec<_> = inner.filter_map(|(_, it)| it.usage).collect();
        (!inner.is_empty())
            .then(|| Each::from_fn(|it| Figure::sum(inner.iter().map(|inner| inner[it]))))
    }

    /// Renews `node` and `usage` if that is due, and returns the time that they cover.
    pub(super) fn read_node(&mut self, now: Instant) -> Option<Duration> {
        if now < self.node_due {
            return None;
        }
        if now >= self.devices.0 + Devices::RESCAN {
            self.devices = (now, Devices::find());
        }
        let longer = PER_BATCH.saturating_mul(self.batch.len().try_into().unwrap_or(u32::MAX));
        let period = MAX_NODE_PERIOD.min(NODE_PERIOD + longer);
        self.node_due = now + if self.node.is_some() { period } else { FIRST_PAUSE };

        let earlier = std::mem::replace(&mut self.node, Node::read(&self.devices.1));
        let span = self.node.zip(earlier).map(|(node, earlier)| node.at() - earlier.at());
        let batch = self.read_batch(span.unwrap_or_default());
        self.usage = Classes::split(self.node?.since(&earlier?), batch);
        span
    }

    /// CPU and memory are lent, so they are read with the node's. The rest is as last sampled.
    fn read_batch(&mut self, span: Duration) -> Usage {
        let (mut cpu, mut memory) = (Vec::new(), Vec::new());
        for (path, last) in &mut self.batch {
            let Some(place) = Place::find(&self.hierarchies, path) else { continue };
            let earlier = std::mem::replace(last, place.cpu());
            // One that is new has been counted for only a part of the span.
            let counted = earlier.zip(*last).map_or(span, |(earlier, last)| last.at - earlier.at);
            let share = counted.div_duration_f64(span).min(1.0);
            cpu.push(rate(earlier, *last).map(|it| Figure { value: it.value * share, ..it }));
            memory.push(place.memory());
        }
        let sampled = |resource: Resource| {
            let batch =
                self.followed.values().filter(|it| it.subject.is_batch && it.last.is_some());
            let batch = batch.filter(|it| it.subject.path != BATCH_SLICE);
            Figure::sum(batch.map(|it| Some(Figure::estimate(it.usage?[resource]?.value))))
        };
        Usage {
            cpu: Figure::sum(cpu),
            memory: Figure::sum(memory),
            disk: sampled(Resource::Disk),
            network: sampled(Resource::Network),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Each is a path, whether it is batch, and the bytes that its cgroup holds.
    fn following(root: &Path, workloads: &[(&str, bool, u64)], now: Instant) -> Sampler {
        let subjects = workloads.iter().map(|&(path, is_batch, bytes)| {
            let dir = root.join(path);
            fs::create_dir_all(&dir).unwrap();
            let files = [
                ("cgroup.events", "populated 1"),
                ("cpu.stat", "usage_usec 5"),
                ("memory.current", &bytes.to_string()),
                ("memory.stat", ""),
            ];
            files.iter().for_each(|(file, text)| fs::write(dir.join(file), text).unwrap());
            Subject {
                path: path.into(),
                id: None,
                application: path.into(),
                container: None,
                is_batch,
            }
        });
        let mut sampler =
            Sampler::new(Hierarchies { unified: Some(root.into()), ..<_>::default() });
        sampler.follow(&subjects.collect::<Vec<_>>(), now);
        sampler
    }

    #[test]
    fn what_is_inside_another_workload_counts_once() {
        let (root, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let workloads =
            [("user", false, 900), ("user/job", true, 300), ("user/job/low", true, 100)];
        let mut sampler = following(root.path(), &workloads, start);
        assert!(sampler.workloads(start).is_empty());
        let samples = sampler.workloads(start + SECOND);
        let memory: Vec<_> = samples.iter().map(|it| it.usage.memory.unwrap().value).collect();
        assert_eq!(memory, [100.0, 200.0, 600.0]);

        assert!(sampler.read_node(Instant::now()).is_none());
        assert!(sampler.read_node(Instant::now() + SECOND).is_some());
        let Classes { whole, online, batch } = sampler.usage;
        assert_eq!((batch.memory, batch.network), (Some(Figure::measured(300.0)), None));
        assert_eq!(online.memory, Some(Figure::measured(whole.memory.unwrap().value - 300.0)));
    }

    #[test]
    fn all_are_seen_within_seconds_and_then_once_a_minute_and_spread_out() {
        let (root, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let paths: Vec<_> = (0..250).map(|index| format!("w{index}")).collect();
        let workloads: Vec<_> = paths.iter().map(|path| (path.as_str(), false, 1)).collect();
        let mut sampler = following(root.path(), &workloads, start);
        let mut counts = Vec::new();
        for second in 0..420 {
            counts.push(sampler.workloads(start + SECOND * second).len());
            assert!(second < 10 || sampler.running().count() == 250);
        }
        let late = &counts[300..];
        assert!((425..575).contains(&late.iter().sum::<usize>()), "{late:?}");
        assert!(late.iter().all(|count| *count < 50), "{late:?}");
    }
}
