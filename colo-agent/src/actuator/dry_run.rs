//! What a dry run records in place of each change.

use std::collections::BTreeSet;

use colo_core::{
    model::{Event, Knob, Knobs, Setting},
    policy::{measures::HostPlan, network},
};

use super::plan::{Lasting, Pacing};
use crate::{
    api::events::Log,
    kernel::{links::Links, resctrl::group_name},
};

/// `done` is in the past tense.
pub(super) fn instead_of(done: Event) -> Event {
    Event { message: format!("would have {}", done.message), ..done }
}

fn of_setting(setting: &Setting) -> Event {
    instead_of(Event::action(&setting.action).about(&setting.workload).because(&setting.evidence))
}

/// What has changed between two plans of the fast loop.
pub(super) fn of_measures(earlier: (&Knobs, &HostPlan), now: (&Knobs, &HostPlan)) -> Vec<Event> {
    let knobs = now.0.iter().filter(|(key, setting)| {
        earlier.0.get(key).is_none_or(|old| old.value != setting.value && !key.1.is_restless())
    });
    let host = now.1.iter().filter(|(knob, setting)| earlier.1.get(knob) != Some(setting));
    let host = host.map(|(knob, (value, evidence))| {
        instead_of(Event::action(format!("set {} to {value}", knob.name())).because(evidence))
    });
    let mut events: Vec<_> = knobs.map(|(_, setting)| of_setting(setting)).chain(host).collect();
    // One measure can take several knobs.
    events.dedup();
    events
}

pub(super) fn of_limits(knobs: &Knobs) -> Vec<Event> {
    knobs.values().map(|setting| Event { evidence: None, ..of_setting(setting) }).collect()
}

/// `None` if it is the same as in the last plan.
pub(super) fn of_lasting(setting: &Lasting) -> Option<Vec<Event>> {
    let about = |message: &str, path: &String| Event::action(message).about(path);
    Some(match setting {
        Lasting::Ranks(plan) => {
            let cgroups =
                plan.ranks.iter().map(|(path, ranking)| (path, ranking.rank, &ranking.reason));
            let units =
                plan.units.iter().map(|(path, ranking)| (path, ranking.rank, &ranking.reason));
            let ranks = cgroups.chain(units).map(|(path, rank, reason)| {
                about(&format!("would make its CPU rank {rank}"), path).because(reason)
            });
            let threads =
                plan.threads.keys().map(|path| about("would give its threads SCHED_IDLE", path));
            ranks.chain(threads).collect()
        }
        Lasting::Scheduler(_) => vec![Event::action("would load Colo's CPU scheduler")],
        Lasting::OomVictims { cgroups, .. } => cgroups
            .keys()
            .map(|path| about("would make it the OOM killer's first choice", path))
            .collect(),
        Lasting::Files(files) => {
            // The amount that is protected moves every few seconds.
            let events = files.knobs.iter().map(|((_, knob), setting)| match knob {
                Knob::Low => about("would protect its memory", &setting.workload),
                _ => of_setting(setting),
            });
            events.collect()
        }
        Lasting::Cache { groups, .. } => of_cache(&groups.plan),
        Lasting::Pacing(Pacing { plan, links, limits, .. }) => {
            of_pacing(plan, links).chain(limits.iter().cloned()).collect()
        }
        Lasting::Tenants(_) | Lasting::Unchanged(_) => return None,
        Lasting::PodLimits(limits) if limits.are_binding => Vec::new(),
        Lasting::PodLimits(limits) => of_limits(&limits.knobs),
    })
}

pub(crate) fn of_cache(plan: &colo_core::policy::cache::Plan) -> Vec<Event> {
    let events = plan.groups.iter().map(|(&level, group)| {
        let (name, schemata) = (group_name(level), &group.schemata);
        Event::action(format!("would put batch in a resctrl group {name}, with {schemata}"))
            .because(&group.reason)
    });
    events.collect()
}

fn of_pacing(plan: &network::Plan, links: &Links) -> impl Iterator<Item = Event> {
    plan.ports.iter().flat_map(|(index, port)| {
        let ways = [("batch", port.rates), ("what batch receives", port.incoming)];
        ways.into_iter().filter_map(|(what, rates)| {
            let rates = rates?.bounded()?;
            Some(Event::action(format!("would pace {what} on {}: {rates}", links[index].name)))
        })
    })
}

/// Records each intention once, when it becomes true.
#[derive(Default)]
pub(super) struct Intentions(BTreeSet<Event>);

impl Intentions {
    pub(super) fn replace(&mut self, events: Vec<Event>, log: &Log) {
        let earlier = std::mem::take(&mut self.0);
        for event in events {
            if self.0.insert(event.clone()) && !earlier.contains(&event) {
                log.record(event);
            }
        }
    }
}
