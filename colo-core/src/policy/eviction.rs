//! Whom to evict, and when.
//!
//! A victim gets SIGTERM, a grace period, and the kill. A round has one victim or, for memory, as
//! many as the need takes. Once they are gone there is a cool-down,
//! in which the need is measured again, and there are only so many victims an hour. A workload that
//! comes back soon after is left alone for longer each time.
//!
//! An urgent need spends at most half of its time on waiting, which leaves the rest for the victim
//! to die in. Neither the rate limit nor a back-off holds it up.
//!
//! A pod goes through the API server. One whose eviction is refused is passed over for a while, and
//! the next is tried. Only an urgent need that has no other victim kills it all the same.
//!
//! Unless the need is urgent, a pod keeps its own grace period, which can be minutes. Other evictions
//! go on meanwhile, for whatever part of a need its end will not meet.

mod choice;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    time::Duration,
};

pub use self::choice::Obstacle;
use crate::{
    config::{Evict, Eviction},
    model::{Member, Members},
};

const HOUR: Duration = Duration::from_secs(3600);
/// A shorter grace period is of no use to anybody.
const MIN_GRACE: Duration = Duration::from_millis(200);
/// The least cool-down: a need that was measured before the last victim went is stale.
const SETTLE: Duration = Duration::from_millis(100);
/// A process in uninterruptible sleep outlives any kill, and must not end eviction for good.
const DYING: Duration = Duration::from_secs(60);
const DYING_IN_HASTE: Duration = Duration::from_secs(1);
/// A victim that has processes again within this time was only restarted.
const SOON: Duration = Duration::from_secs(120);
const FIRST_BACK_OFF: Duration = Duration::from_secs(600);
const LAST_BACK_OFF: Duration = Duration::from_secs(6 * 3600);
/// How much longer than its grace period the API server and the kubelet have to end a pod.
const KUBELET: Duration = Duration::from_secs(20);
/// How long a pod whose eviction was refused is passed over.
const REFUSED: Duration = Duration::from_secs(30);
/// The cool-down for a watermark: by then the load has been sampled without the last victim.
const RESAMPLED: Duration = Duration::from_millis(2200);
/// How long a victim is remembered.
const DAY: Duration = Duration::from_secs(86_400);

/// Why something must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Interference,
    Memory,
    /// A Kubernetes node is over an eviction mark.
    Load,
    /// `colo off --evict-batch`.
    Operator,
}

impl Cause {
    fn is_allowed_by(self, evict: Evict) -> bool {
        match self {
            Self::Interference | Self::Load => evict == Evict::Always,
            Self::Memory | Self::Operator => evict != Evict::Never,
        }
    }

    /// Whether such an eviction counts towards the hourly limit.
    fn is_rate_limited(self) -> bool {
        matches!(self, Self::Interference | Self::Memory)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Interference => "interference",
            Self::Memory => "memory",
            Self::Load => "load",
            Self::Operator => "the operator",
        })
    }
}

/// A policy's request for an eviction. It repeats the request in every tick in which it holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub cause: Cause,
    /// How much must be freed, in the unit of `candidates`.
    pub amount: u64,
    /// Batch workloads by path, each with how much its eviction would free.
    pub candidates: Vec<(String, u64)>,
    /// How soon it must be freed, where waiting does harm that cannot be undone.
    pub within: Option<Duration>,
    pub evidence: String,
}

impl Need {
    /// How much waiting it can afford.
    fn patience(&self) -> Duration {
        match self.within {
            Some(within) if within / 2 < MIN_GRACE => Duration::ZERO,
            Some(within) => within / 2,
            None => Duration::MAX,
        }
    }
}

/// What the policy sees in one tick.
pub struct View<'a> {
    pub now: Duration,
    pub config: &'a Eviction,
    pub members: &'a Members,
    pub needs: &'a [Need],
    /// Whether the operator has turned eviction off.
    pub off: bool,
    pub is_populated: &'a dyn Fn(&Member) -> bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Victim {
    pub member: Member,
    pub cause: Cause,
    /// Zero if it is to be killed with no warning.
    pub grace: Duration,
    /// Whether it is a pod that the API server is to evict.
    pub is_asked_for: bool,
    /// Whether it is such a pod, and keeps its own grace period.
    pub is_unhurried: bool,
    pub evidence: String,
}

/// What has become of the victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Alive,
    Gone,
    /// One session or job of it has gone, and the rest is to stay.
    PartGone,
    /// The kernel refused the kill.
    Unkillable,
    /// The API server did not evict the pod.
    Refused,
}

/// A turn in an eviction. All but `Kill` end it.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// With the evidence of the need that cut its grace period short, if one did.
    Kill(Option<String>),
    Gone {
        killed: bool,
    },
    Spared(String),
    Refused,
    Stuck,
}

struct Current {
    victim: Victim,
    began: Duration,
    kill_at: Duration,
    hurried_by: Option<String>,
    killed: bool,
}

impl Current {
    fn is_terminating(&self) -> bool {
        self.victim.is_unhurried && !self.killed
    }
}

/// A path's last eviction.
#[derive(Default)]
struct Past {
    gone_at: Duration,
    /// Whether it has yet to be seen if it comes back.
    watched: bool,
    back_off: Duration,
    spared_until: Duration,
}

#[derive(Default)]
pub struct Evictor {
    /// By path.
    round: BTreeMap<String, Current>,
    last_ended: Option<Duration>,
    /// When each eviction of the last hour began.
    begun: VecDeque<Duration>,
    past: BTreeMap<String, Past>,
    /// Victims that outlived the kill.
    stuck: Vec<Member>,
    /// By path: until when a pod is passed over.
    refused: BTreeMap<String, Duration>,
    /// Whether the operator's own evictions may go on. `colo on` calls them off.
    pub is_draining: bool,
}

impl Evictor {
    pub fn victims(&self) -> impl Iterator<Item = &Victim> {
        self.round.values().map(|current| &current.victim)
    }

    /// When the first grace period that is in progress ends.
    pub fn deadline(&self) -> Option<Duration> {
        self.round.values().filter(|current| !current.killed).map(|current| current.kill_at).min()
    }

    /// Whether the victim at this path is a pod in its own grace period.
    pub fn is_terminating(&self, path: &str) -> bool {
        self.round.get(path).is_some_and(Current::is_terminating)
    }

    pub fn cause_of(&self, path: &str) -> Option<Cause> {
        self.round.get(path).map(|current| current.victim.cause)
    }

    pub fn stuck(&self) -> &[Member] {
        &self.stuck
    }

    /// The pods whose eviction has lately been refused, by path.
    pub fn refused(&self) -> impl Iterator<Item = &str> {
        self.refused.keys().map(String::as_str)
    }

    /// The next round of victims, if one is due, and the needs that were found to have none.
    pub fn choose<'a>(&self, view: &View<'a>) -> (Vec<Victim>, Vec<(&'a Need, Obstacle)>) {
        let mut needs: Vec<_> = view.needs.iter().filter(|need| need.amount > 0).collect();
        needs.sort_by_key(|need| need.within.unwrap_or(Duration::MAX));
        let mut unmet = Vec::new();
        for need in needs.into_iter().filter(|need| !self.must_wait(view, need)) {
            let Some(rest) = self.without_terminating(need) else { continue };
            match self.victims_for(view, &rest) {
                Ok(victims) => return (victims, unmet),
                Err(obstacle) => unmet.push((need, obstacle)),
            }
        }
        (Vec::new(), unmet)
    }

    /// What is left of a need once the terminating pods are gone, if anything more could meet it.
    fn without_terminating(&self, need: &Need) -> Option<Need> {
        let (leaving, candidates): (Vec<_>, Vec<_>) =
            need.candidates.iter().cloned().partition(|(path, _)| self.is_terminating(path));
        let amount = leaving.iter().fold(need.amount, |left, it| left.saturating_sub(it.1));
        let is_left = amount > 0 && (leaving.is_empty() || !candidates.is_empty());
        is_left.then(|| Need { amount, candidates, evidence: need.evidence.clone(), ..*need })
    }

    fn must_wait(&self, view: &View, need: &Need) -> bool {
        let is_cooling = |ended: Duration| {
            let cool_down =
                if need.cause == Cause::Load { RESAMPLED } else { view.config.cool_down.get() };
            let left = (ended + cool_down).saturating_sub(view.now);
            let can_afford = left + view.config.grace.get() <= need.patience();
            view.now < ended + SETTLE || (!left.is_zero() && can_afford)
        };
        let latest = self.round.values().map(|current| current.began).max().max(self.last_ended);
        !self.round.values().all(Current::is_terminating) || latest.is_some_and(is_cooling)
    }

    /// The victim for a workload that the operator has asked to evict. There is no order, cool-down
    /// or hourly limit for that, but `evict = "never"` and disruption budgets still hold.
    pub fn drained(&self, view: &View, path: &str, evidence: &str) -> Option<Victim> {
        let (member, _) = choice::permitted(view, path, Cause::Operator).ok()?;
        let own =
            member.pod.as_ref().map(|pod| pod.grace_period().min(view.config.max_pod_grace.get()));
        Some(Victim {
            member: member.clone(),
            cause: Cause::Operator,
            grace: own.unwrap_or(view.config.grace.get()),
            is_asked_for: own.is_some(),
            is_unhurried: own.is_some(),
            evidence: evidence.into(),
        })
    }

    pub fn begin(&mut self, now: Duration, victim: Victim) {
        self.begun.extend(victim.cause.is_rate_limited().then_some(now));
        let kill_at =
            now + victim.grace + if victim.is_asked_for { KUBELET } else { Duration::ZERO };
        let path = victim.member.path.clone();
        self.round
            .insert(path, Current { victim, began: now, kill_at, hurried_by: None, killed: false });
    }

    /// Takes one victim's eviction a step further, if one is due.
    pub fn advance(&mut self, view: &View, path: &str, fate: Fate) -> Option<Step> {
        let (now, current) = (view.now, self.round.get_mut(path)?);
        let is_drained = current.victim.cause == Cause::Operator;
        let step = if fate == Fate::Gone && !is_drained {
            let past = self.past.entry(current.victim.member.path.clone()).or_default();
            (past.gone_at, past.watched) = (now, true);
            Step::Gone { killed: current.killed }
        } else if fate == Fate::Gone || fate == Fate::PartGone {
            Step::Gone { killed: current.killed }
        } else if current.killed {
            let is_pressing = |need: &Need| need.amount > 0 && need.patience().is_zero();
            let dying = if view.needs.iter().any(is_pressing) { DYING_IN_HASTE } else { DYING };
            if fate != Fate::Unkillable && now < current.kill_at + dying {
                return None;
            }
            self.stuck.push(current.victim.member.clone());
            Step::Stuck
        } else if fate == Fate::Refused {
            self.refused.extend((!is_drained).then(|| (path.into(), now + REFUSED)));
            self.begun.pop_back_if(|_| current.victim.cause.is_rate_limited());
            self.round.remove(path);
            return Some(Step::Refused);
        } else if is_drained && !self.is_draining {
            Step::Spared("`colo on` was run".into())
        } else if let Some(why) = choice::reprieve(view, &current.victim) {
            Step::Spared(why)
        } else if is_drained {
            // No need cuts its grace short, and only the API server may end a pod.
            if now < current.kill_at {
                return None;
            } else if !current.victim.is_asked_for {
                current.killed = true;
                return Some(Step::Kill(None));
            }
            Step::Spared("its grace period is over".into())
        } else {
            // A terminating pod delays nobody, so only a need that its end would help cuts its time short.
            let is_unhurried = current.victim.is_unhurried;
            let concerns = |need: &Need| {
                let helps = |(it, frees): &(String, u64)| it == path && *frees >= need.amount / 100;
                !is_unhurried || need.candidates.iter().any(helps)
            };
            for need in view.needs.iter().filter(|need| need.amount > 0 && concerns(need)) {
                let latest = now.saturating_add(need.patience());
                if latest < current.kill_at {
                    (current.kill_at, current.hurried_by) = (latest, Some(need.evidence.clone()));
                }
            }
            current.killed = now >= current.kill_at;
            return current.killed.then(|| Step::Kill(current.hurried_by.take()));
        };
        self.round.remove(path);
        self.last_ended = Some(now);
        Some(step)
    }

    /// Forgets what is old. Returns the victims that have just come back, each with its back-off.
    pub fn review(&mut self, view: &View) -> Vec<(String, Duration)> {
        let now = view.now;
        self.begun.retain(|begun| now < *begun + HOUR);
        self.stuck.retain(view.is_populated);
        self.refused.retain(|_, until| now < *until);
        let mut restarted = Vec::new();
        self.past.retain(|path, past| {
            if past.watched && now > past.gone_at + SOON {
                return false;
            }
            if past.watched && view.members.get(path).is_some_and(view.is_populated) {
                past.back_off = (past.back_off * 2).clamp(FIRST_BACK_OFF, LAST_BACK_OFF);
                (past.watched, past.spared_until) = (false, now + past.back_off);
                restarted.push((path.clone(), past.back_off));
            }
            now < past.gone_at + DAY
        });
        restarted
    }
}
