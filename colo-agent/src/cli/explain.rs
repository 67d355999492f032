//! `colo explain`: what one service or job went through, from the agent and from the record.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::Path,
};

use colo_common::units::{Class, format_latency};
use colo_core::{
    model::{Kind, cgroup, names},
    policy::latency::history::{KEPT, Minute},
};
use jiff::{Timestamp, tz::TimeZone};
use serde::Serialize;

use super::{Failure, events, output::Output, page::Page};
use crate::api::{
    client::{self, NoAgent},
    events::Entry,
    protocol::{Recent, Request, Response, Status, WorkloadStatus},
};

const MAX_EVENTS: usize = 12;
const MAX_NAMED: usize = 3;

#[derive(clap::Args)]
pub(super) struct Options {
    /// A service or a job: its unit, container, pod, program or cgroup
    workload: String,

    /// From this time on, in any form that `colo events` takes
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = events::moment, allow_hyphen_values = true)]
    since: Timestamp,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Explanation {
    cgroup: String,
    since: Timestamp,
    sentences: Vec<String>,
    #[serde(flatten)]
    recent: Recent,
    /// The latest, oldest first.
    events: VecDeque<Entry>,
    earlier_events: usize,
}

/// How often each kind of measure was taken against each batch workload.
#[derive(Default)]
struct Measures(BTreeMap<String, BTreeMap<&'static str, u64>>);

impl Measures {
    /// How the events of measures begin, and what each is called here.
    const KINDS: [(&str, &str); 10] = [
        ("paused", "paused"),
        ("throttled", "throttled"),
        ("confined", "confined to fewer CPUs"),
        ("limited its IO", "limited on a disk"),
        ("capped", "capped in memory"),
        ("reclaimed", "made to give up memory"),
        ("evicting", "evicted"),
        ("killed", "killed"),
        ("boosted", "boosted to its floor"),
        ("released and boosted", "boosted to finish with a lock"),
    ];

    fn count(&mut self, Entry { event, repeats, .. }: &Entry) {
        let kind = Self::KINDS.iter().find(|(start, _)| event.message.starts_with(start));
        if let Some(((_, kind), job)) =
            kind.zip(event.workload.as_ref()).filter(|_| event.kind == Kind::Action)
        {
            *self.0.entry(job.clone()).or_default().entry(kind).or_default() +=
                repeats.map_or(1, |it| it.times);
        }
    }

    fn sentences(&self, path: &str) -> Vec<String> {
        let sentence = |(job, kinds): (&String, &BTreeMap<&str, u64>)| {
            let kinds = kinds.iter().map(|(kind, times)| match times {
                1 => format!("{kind} once"),
                _ => format!("{kind} {times} times"),
            });
            let kinds = listed(kinds.collect());
            match job {
                _ if job == path => format!("It was {kinds}."),
                _ if cgroup::is_within(path, job) => {
                    format!("With the rest of {job}, it was {kinds}.")
                }
                _ => format!("For its sake, {job} was {kinds}."),
            }
        };
        let more = self.0.len().checked_sub(2 * MAX_NAMED).filter(|more| *more > 0);
        let more = more.map(|more| format!("So were {more} more jobs."));
        self.0.iter().take(2 * MAX_NAMED).map(sentence).chain(more).collect()
    }
}

fn listed(mut parts: Vec<String>) -> String {
    let last = parts.pop().unwrap_or_default();
    if parts.is_empty() { last } else { format!("{} and {last}", parts.join(", ")) }
}

pub(super) fn run(
    (socket, state_dir): (&Path, &Path),
    Options { workload: wanted, since }: Options,
    output: Output,
) -> Result<(), Failure> {
    let status = match client::call(socket, &Request::Status) {
        Ok(Response::Status(status)) => Some(status),
        Ok(other) => return Err(super::refusal(other)),
        Err(error) if error.is::<NoAgent>() => None,
        Err(error) => return Err(error.into()),
    };
    let path = find(&wanted, status.as_ref(), state_dir)?;
    let mut recent = Recent::default();
    if status.is_some() {
        recent = match client::call(socket, &Request::Recent { cgroup: path.clone() })? {
            Response::Recent(recent) => recent,
            other => return Err(super::refusal(other)),
        };
    }
    let all = recent.victims.values_mut().chain([&mut recent.minutes]);
    all.for_each(|minutes| minutes.retain(|minute| minute.end >= since.as_second()));
    recent.victims.retain(|_, minutes| !minutes.is_empty());

    let workload = status.iter().flat_map(|status| &status.workloads).find(|it| it.cgroup == path);
    let is_online = workload.is_some_and(|workload| workload.class == Class::Online);
    let (mut measures, mut latest, mut earlier_events) = (Measures::default(), VecDeque::new(), 0);
    let mut victims = BTreeSet::new();
    events::for_each(state_dir, |entry| {
        let is_about =
            |about: &String| *about == path || (!is_online && cgroup::is_within(&path, about));
        let is_its = entry.event.workload.as_ref().is_some_and(is_about);
        if (is_its || entry.event.victims.contains(&path)) && entry.span().1 >= since {
            measures.count(&entry);
            victims.extend(entry.event.victims.iter().filter(|_| is_its).cloned());
            latest.push_back(entry);
            earlier_events +=
                usize::from(latest.len() > MAX_EVENTS && latest.pop_front().is_some());
        }
    })?;

    let mut sentences = vec![identity(&path, status.as_ref(), workload)];
    if let Some((status, workload)) = status.as_ref().zip(workload).filter(|_| is_online) {
        sentences.extend(requests(status, workload, &recent.minutes));
        sentences.extend(waits(workload, &recent.minutes));
    }
    sentences.extend(recent.victims.iter().take(MAX_NAMED).map(|(victim, minutes)| {
        let waited = format_latency(minutes.iter().map(|minute| minute.waited_ns).sum());
        format!("{victim} waited {waited} for a CPU, mostly behind it.")
    }));
    sentences.extend(measures.sentences(&path));
    if !victims.is_empty() {
        sentences.push(format!(
            "That was for the sake of {}.",
            listed(victims.into_iter().take(2 * MAX_NAMED).collect())
        ));
    }
    sentences.extend(match (is_online, measures.0.is_empty()) {
        (true, true) => Some("No measure against batch names it. Those for memory or a disk name nobody: see `colo events`.".into()),
        (false, true) => Some("Colo did not pause, throttle, limit or evict it.".into()),
        (_, false) => None,
    });
    let in_force = workload.map(|workload| workload.measures.clone()).filter(|all| !all.is_empty());
    sentences.extend(in_force.map(|all| format!("For the moment, Colo has {}.", listed(all))));
    if status.is_some()
        && since.as_second() < Timestamp::now().as_second() - KEPT.as_secs().cast_signed()
    {
        sentences.push("Latency and waits are kept for only 6 hours.".into());
    }
    let explanation =
        Explanation { cgroup: path, since, sentences, recent, events: latest, earlier_events };
    output.report(&explanation, view)
}

/// A workload that is there now outranks any that is only on the record.
fn find(wanted: &str, status: Option<&Status>, state_dir: &Path) -> Result<String, Failure> {
    let present = status.iter().flat_map(|status| &status.workloads);
    let present = present.map(|workload| (workload.cgroup.as_str(), workload.name.as_deref()));
    let wanted = wanted.trim_matches('/');
    if present.clone().any(|(path, name)| names::is_named(path, name, wanted)) {
        return names::find(wanted, present).map(Into::into).map_err(Failure::invalid);
    }
    // Of several jobs of one name, the last is meant.
    let (mut recorded, mut last) = (events::Known::default(), None);
    events::for_each(state_dir, |entry| {
        let mut subjects = events::subjects(&entry.event);
        last = subjects
            .find(|(path, name)| names::is_named(path, *name, wanted))
            .map(|it| it.0.into())
            .or(last.take());
        recorded.add(&entry.event);
    })?;
    last.ok_or_else(|| Failure::invalid(names::unknown(wanted, present.chain(recorded.iter()))))
}

fn identity(path: &str, status: Option<&Status>, workload: Option<&WorkloadStatus>) -> String {
    let Some(WorkloadStatus { level, source, .. }) = workload else {
        let why = if status.is_some() { "It has ended" } else { "No agent is running" };
        return format!("{why}, so this is from the record of {path}.");
    };
    let class = level.map_or("online".into(), |level| format!("batch at level {level}"));
    let source = source.as_ref().map(|source| format!(", by {source}")).unwrap_or_default();
    let safety = if level.is_none() { " Colo never pauses, throttles or evicts it." } else { "" };
    format!("{path} is {class}{source}.{safety}")
}

fn clock(minute: &Minute) -> String {
    let time = Timestamp::from_second(minute.end).unwrap_or_default();
    time.to_zoned_datetime(TimeZone::system()).strftime("%H:%M").to_string()
}

fn requests(status: &Status, workload: &WorkloadStatus, minutes: &[Minute]) -> Vec<String> {
    let mut timed: Vec<_> =
        minutes.iter().filter_map(|it| Some((it.p99_ns?, it.p50_ns?, it))).collect();
    timed.sort_by_key(|(p99, ..)| *p99);
    let served = match (timed.last(), workload.latency) {
        _ if status.hides_latency => "Its latency is shown only to root and the group colo.".into(),
        (Some((worst, _, minute)), _) => {
            let requests: u64 = minutes.iter().map(|minute| u64::from(minute.requests)).sum();
            let (p99, p50, _) = timed[(timed.len() - 1) / 2];
            let [p50, p99, worst] = [p50, p99, *worst].map(format_latency);
            let worst = (worst != p99).then(|| {
                format!(" Its worst p99 was {worst}, in the minute up to {}.", clock(minute))
            });
            let usual = format!("In a usual minute its p50 was {p50}, and its p99 {p99}.");
            format!("It served {requests} requests. {usual}{}", worst.unwrap_or_default())
        }
        (None, Some(latency)) => latency.not_measured.map_or_else(
            || "It had no requests on a TCP connection that it accepted.".into(),
            |why| format!("Its latency is not measured, since {why}."),
        ),
        (None, None) => "Its requests are not being timed: see `latency` in `colo status`.".into(),
    };
    let objective =
        workload.objective.map(|it| format!("Its objective ({}) is {}.", it.objective, it.state));
    [served].into_iter().chain(objective).collect()
}

fn waits(workload: &WorkloadStatus, minutes: &[Minute]) -> Vec<String> {
    let mut behind = BTreeMap::<&str, u64>::new();
    for (culprit, minute) in minutes.iter().filter_map(|it| Some((it.behind.as_deref()?, it))) {
        *behind.entry(culprit).or_default() += minute.waited_ns;
    }
    let (all, mut behind) = (behind.values().sum(), Vec::from_iter(behind));
    behind.sort_by_key(|(_, waited)| std::cmp::Reverse(*waited));
    let culprits = listed(behind.iter().take(MAX_NAMED).map(|(path, _)| (*path).into()).collect());
    let of_batch = match minutes.iter().filter(|it| it.waited_ns > 0).max_by_key(|it| it.waited_ns)
    {
        Some(worst) => format!(
            "It waited {} for a CPU behind batch, mostly behind {culprits}. The worst was {}, in the minute up to {}.",
            format_latency(all),
            format_latency(worst.waited_ns),
            clock(worst),
        ),
        None if workload.delay.is_some() && workload.latency.is_some() => {
            "It did not wait for a CPU behind batch.".into()
        }
        None => "No waits for a CPU behind batch are on record.".into(),
    };
    let others = workload.delay.as_ref().map(|delay| {
        let [online, quota] = [delay.online.total_ns, delay.quota.total_ns].map(format_latency);
        format!("Since its waits were first measured, other online work has cost it {online}, and its own CPU limit {quota}.")
    });
    [of_batch].into_iter().chain(others).collect()
}

fn view(explanation: &Explanation) -> Page {
    let (mut page, zone) = (Page::default(), TimeZone::system());
    page.line(&format!("Since {}:", events::local(explanation.since, &zone)));
    page.gap();
    explanation.sentences.iter().for_each(|sentence| page.line(sentence));
    let lines: Vec<_> = explanation.events.iter().map(|entry| events::line(entry, &zone)).collect();
    let title = match explanation.earlier_events {
        0 => "Events:".into(),
        earlier => format!("The latest events; `colo events --workload` has {earlier} more:"),
    };
    page.list(&title, &lines);
    page
}
