//! Who goes first: the lowest level, in it those that break no pod group, and of those the heaviest
//! user. Taking the heaviest each time covers a need with the fewest victims that this order allows.
//!
//! For memory, a round takes from one level all that the need takes. Those that together would free
//! less than a tenth of it are left alone.

use std::{cmp::Reverse, time::Duration};

use colo_common::units::Level;

use super::{Cause, Evictor, Need, Victim, View};
use crate::{
    config::Evict,
    model::{Member, Pod},
};

/// How many of the candidates a reason names.
const MAX_NAMED: usize = 3;
const OFF: &str = "eviction is turned off";
const NEVER: &str = "has evict = \"never\"";
const ONLY_FOR_MEMORY: &str = "may be evicted only for memory";

/// Why a need has no victim. It reads the same for as long as it holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub reason: String,
    /// `None` where nothing is amiss: the config forbids the kill, or it would not help.
    pub fix: Option<&'static str>,
}

struct Candidate<'a> {
    member: &'a Member,
    level: Level,
    frees: u64,
}

impl Candidate<'_> {
    /// The pod group that its eviction would break.
    fn breaks(&self) -> Option<&str> {
        self.member.pod.as_ref()?.needed_by()
    }

    /// What pod groups had to do with choosing it, as the end of the evidence.
    fn among_groups(&self, ranked: &[Candidate]) -> String {
        let needed = ranked.iter().filter(|it| it.level == self.level && it.breaks().is_some());
        match (self.breaks(), needed.count()) {
            (Some(group), _) => {
                format!("; it breaks the pod group {group}, for want of a victim that breaks none")
            }
            (None, 0) => String::new(),
            (None, count) => format!("; it breaks no pod group, unlike {count} at that level"),
        }
    }
}

impl Evictor {
    pub(super) fn victims_for(&self, view: &View, need: &Need) -> Result<Vec<Victim>, Obstacle> {
        if view.off {
            return Err(Obstacle { reason: OFF.into(), fix: Some("turn it on") });
        }
        let (refused, willing): (Vec<_>, Vec<_>) = self
            .rank(view, need)?
            .into_iter()
            .partition(|it| self.refused.contains_key(&it.member.path));
        let (may_wait, is_forced) = (need.within.is_none(), willing.is_empty());
        if is_forced && may_wait {
            let pods = refused.iter().filter_map(|it| Some(it.member.pod.as_ref()?.title()));
            return Err(Obstacle {
                reason: format!("the API server does not evict {}", list(pods.collect())),
                fix: Some("see the pods' Events, and loosen their disruption budgets"),
            });
        }
        let ranked = if is_forced { refused } else { willing };
        let is_spared = |it: &Candidate| {
            // A pod that the API server evicts is not restarted here.
            let past = self.past.get(&it.member.path).filter(|_| it.member.pod.is_none());
            may_wait && past.is_some_and(|past| view.now < past.spared_until)
        };
        // A higher level does not die in the place of one that is only restarted.
        let lowest = ranked.iter().take_while(|it| it.level == ranked[0].level);
        let mut chosen: Vec<_> = lowest.filter(|it| !is_spared(it)).collect();
        if chosen.is_empty() {
            let paths = ranked.iter().filter(|it| is_spared(it)).map(|it| it.member.path.clone());
            return Err(Obstacle {
                reason: format!("evicting only gets it restarted: {}", list(paths.collect())),
                fix: Some("stop or move that workload, or lengthen its restart delay"),
            });
        }
        chosen.truncate(if need.cause == Cause::Memory { how_many(&chosen, need) } else { 1 });
        if may_wait && need.cause != Cause::Load {
            chosen.truncate(view.config.max_per_hour.saturating_sub(self.begun.len()));
        }
        if chosen.is_empty() {
            return Err(Obstacle {
                reason: format!("the limit of {} an hour is reached", view.config.max_per_hour),
                fix: Some("run less batch here, or raise `max_per_hour` under [eviction]"),
            });
        }
        if need.cause == Cause::Memory && !helps(chosen.iter().map(|it| it.frees).sum(), need) {
            return Err(Obstacle {
                reason: "what may go holds too little to help".into(),
                fix: None,
            });
        }
        let frees: u128 = chosen.iter().map(|it| u128::from(it.frees)).sum();
        let share = (frees * 100 / u128::from(need.amount)).min(100);
        let (place, verb) = match chosen.len() {
            1 => ("the first".into(), "frees"),
            count => (format!("among the first {count}"), "they free"),
        };
        let victim = |candidate @ Candidate { member, level, .. }: &Candidate| {
            let evidence = format!(
                "{}; at level {level} it is {place} of {} that may go, and {verb} {share}% of what \
                 is needed{}",
                need.evidence,
                ranked.len(),
                candidate.among_groups(&ranked),
            );
            let own = member.pod.as_deref().map(Pod::grace_period);
            let is_asked_for = own.is_some() && !is_forced;
            let is_unhurried = is_asked_for && may_wait;
            let most = if is_unhurried { view.config.max_pod_grace } else { view.config.grace };
            // A pod that is not being deleted, and exits cleanly on SIGTERM, would pass for a
            // success.
            let own = own.map_or(Duration::MAX, |own| if is_forced { Duration::ZERO } else { own });
            let grace = most.get().min(need.patience()).min(own);
            let (member, cause) = ((*member).clone(), need.cause);
            Victim { member, cause, grace, is_asked_for, is_unhurried, evidence }
        };
        Ok(chosen.into_iter().map(victim).collect())
    }

    /// Those that may go, in order. Never empty.
    fn rank<'a>(&self, view: &View<'a>, need: &Need) -> Result<Vec<Candidate<'a>>, Obstacle> {
        let (mut ranked, mut refusals, mut is_forbidden) = (Vec::new(), Vec::new(), false);
        for (path, frees) in &need.candidates {
            let candidate = permitted(view, path, need.cause).and_then(|(member, level)| {
                if self.stuck.iter().any(|stuck| stuck.cgroup == member.cgroup) {
                    Err("has outlived a kill")
                } else if *frees == 0 || !(view.is_populated)(member) {
                    Err("has nothing to free")
                } else {
                    Ok(Candidate { member, level, frees: *frees })
                }
            });
            match candidate {
                Ok(candidate) => ranked.push(candidate),
                Err(why) => {
                    is_forbidden |= [NEVER, ONLY_FOR_MEMORY].contains(&why);
                    refusals.push(format!("{path} {why}"));
                }
            }
        }
        if ranked.is_empty() {
            let none = refusals.is_empty();
            return Err(Obstacle {
                reason: if none { "no batch workload would help".into() } else { list(refusals) },
                fix: (!is_forbidden).then_some("move some work off this node"),
            });
        }
        ranked.sort_by_key(|it| {
            (it.level, it.breaks().is_some(), Reverse(it.frees), &it.member.path)
        });
        if need.cause == Cause::Memory {
            let levels = ranked.chunk_by(|a, b| a.level == b.level);
            let helping = levels.filter(|level| helps(level.iter().map(|it| it.frees).sum(), need));
            let helping: Vec<_> = helping.map(|level| level[0].level).collect();
            ranked.retain(|it| helping.contains(&it.level));
        }
        if ranked.is_empty() {
            return Err(Obstacle { reason: "batch holds too little to help".into(), fix: None });
        }
        Ok(ranked)
    }
}

fn helps(frees: u64, need: &Need) -> bool {
    frees >= need.amount.div_ceil(10)
}

/// The first is always taken, and each next one while the need is unmet and the rest would help.
fn how_many(ranked: &[&Candidate], need: &Need) -> usize {
    let all: u64 = ranked.iter().map(|it| it.frees).sum();
    let freed = ranked.iter().scan(0, |freed, it| {
        *freed += it.frees;
        Some(*freed)
    });
    let goes_on =
        |freed: &u64| *freed < need.amount && (helps(all - freed, need) || !helps(*freed, need));
    1 + freed.take_while(goes_on).count()
}

/// Why a victim in its grace period is not to be killed after all.
pub(super) fn reprieve(view: &View, Victim { member, cause, .. }: &Victim) -> Option<String> {
    let why = permitted(view, &member.path, *cause).err().map(|why| format!("it {why}"));
    why.or((view.off && *cause != Cause::Operator).then(|| OFF.into()))
}

pub(super) fn permitted<'a>(
    view: &View<'a>,
    path: &str,
    cause: Cause,
) -> Result<(&'a Member, Level), &'static str> {
    let batch = view.members.get(path).and_then(|member| Some((member, member.level?)));
    let (member, level) = batch.ok_or("is not batch")?;
    match member.options.evict() {
        _ if member.holds_others => Err("holds other workloads"),
        evict if cause.is_allowed_by(evict) => Ok((member, level)),
        Evict::Never => Err(NEVER),
        _ => Err(ONLY_FOR_MEMORY),
    }
}

fn list(mut items: Vec<String>) -> String {
    items.sort();
    if items.len() > MAX_NAMED {
        items.truncate(MAX_NAMED);
        items.push("and more".into());
    }
    items.join(", ")
}
