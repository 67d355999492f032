//! How a group stands: whole, free to go on pod by pod, barred, or fit for an attempt.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::info;

use super::{
    Moment,
    fold::MAX_MEMBERS,
    group::{Group, State, is_due},
    holds::Rooms,
    object::{Reason, Why, some_of},
    problem::{Problem, chosen},
    room::{self, Room},
    sites::{Changes, Sites},
    verdict::{self, Reach},
};

/// How long a standing may lag behind the cluster. It never lags behind the group.
pub const LAG: Duration = Duration::from_millis(250);
/// The same, for a group that waits for the turn. It is judged afresh when that comes.
const LAG_IN_LINE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub enum Standing {
    #[default]
    Whole,
    /// Any one member makes it whole, so they go as ordinary pods do.
    Free,
    Barred(Why),
    /// So many more members must be placed.
    Eligible(usize, Room),
}

#[derive(Default)]
pub struct Assessment {
    pub standing: Standing,
    /// The group's version and the cluster's changes that it was made from, and when.
    basis: Option<(u64, Changes, Instant)>,
    verdict: Option<Verdict>,
}

/// The early check's result, for one state of the group and of what its terms can see.
struct Verdict {
    version: u64,
    changes: Changes,
    result: Result<Reach, Why>,
}

/// The cluster, as an assessment needs it.
#[derive(Clone, Copy)]
pub struct AssessmentInput<'a> {
    pub sites: &'a Sites,
    pub at: Moment<'a>,
}

impl Group {
    /// Assesses it anew if it has changed, or if the cluster has and `lag` has passed.
    pub fn assess(&mut self, input: AssessmentInput, lag: Duration) -> &Standing {
        let (changes, now) = (input.sites.changes, input.at.now);
        let is_current = self.assessment.basis.is_some_and(|(version, then, made)| {
            let stands = match &self.assessment.standing {
                Standing::Whole | Standing::Free => then.layout == changes.layout,
                Standing::Barred(why) if why.reason == Reason::NoRoom && !self.has_terms() => {
                    then.gains == changes.gains && self.may_preempt(made) == self.may_preempt(now)
                }
                Standing::Barred(_) => then == changes,
                // A report that goes stale closes its node, and no event says so.
                Standing::Eligible(..) => false,
            };
            version == self.version && (stands || !is_due(Some(made), lag, now))
        });
        if !is_current {
            self.assessment.standing = self.judge(input).unwrap_or_else(Standing::Barred);
            self.assessment.basis = Some((self.version, changes, now));
        }
        &self.assessment.standing
    }

    pub fn glance(&mut self, input: AssessmentInput) -> &Standing {
        let is_in_line = matches!(self.assessment.standing, Standing::Eligible(..));
        self.assess(input, if is_in_line { LAG_IN_LINE } else { LAG })
    }

    /// How many more members it needs, or `None` if it does not say.
    pub fn need(&self, sites: &Sites) -> Option<usize> {
        let min_member = self.spec.as_ref()?.min_member.as_ref().ok()?;
        let of_roles = self.roles().map(|(_, least, placed)| least.saturating_sub(placed)).sum();
        Some(
            min_member
                .saturating_sub(self.placed(|node| sites.facts(node).is_some()))
                .max(of_roles),
        )
    }

    fn has_terms(&self) -> bool {
        self.shapes().any(|it| it.terms().next().is_some())
    }

    fn judge(&mut self, input: AssessmentInput) -> Result<Standing, Why> {
        let mut kept = self.assessment.verdict.take();
        self.chosen = None;
        let need = self.check_rules(input.sites)?;
        self.chosen = self.choose(need)?;
        self.check_claims(need)?;
        let awaits_minimum = self.awaited_minimum().is_some();
        if need == 0 {
            return Ok(Standing::Whole);
        } else if need == 1 && !self.commit.is_open() && !awaits_minimum {
            return Ok(Standing::Free);
        }
        self.check_quota(input.sites)?;
        if awaits_minimum {
            self.check_min_resources(input)?;
        }
        let room = self.find_room(need, input, &mut kept);
        self.assessment.verdict = kept;
        Ok(Standing::Eligible(need, room?))
    }

    /// Gives how many more members it needs.
    fn check_rules(&self, sites: &Sites) -> Result<usize, Why> {
        self.check_declaration()?;
        let Some(spec) = &self.spec else {
            return Err(Reason::GroupMissing.because(
                "has no PodGroup in this namespace; create one, or mend the pods' label",
            ));
        };
        let min_member = spec.min_member.as_ref().map_err(|written| {
            Reason::BadMinMember.because(format!("has {written}; set it to 1 to {MAX_MEMBERS}"))
        })?;
        let pending = self.pending().count();
        spec.min_roles
            .as_ref()
            .map_err(|fault| Reason::BadMinMember.because(format!("has {fault}")))?;
        let need = self.need(sites).unwrap_or_default();
        if pending < need {
            let min_member = need.max(*min_member);
            let have = min_member - need + pending;
            let mut message = format!("has {have} of the {min_member} members that it needs");
            let held = some_of(self.in_state(State::Held).map(|it| it.name.as_str()));
            if !held.is_empty() {
                message += &format!(", without {held} (gated, or not for the scheduler colo)");
            }
            return Err(Reason::TooFewMembers.because(message));
        }
        Ok(need)
    }

    fn find_room(
        &self,
        need: usize,
        input: AssessmentInput,
        kept: &mut Option<Verdict>,
    ) -> Result<Room, Why> {
        let Changes { layout, tenancy, .. } = input.sites.changes;
        let changes =
            Changes { layout, tenancy: if self.has_terms() { tenancy } else { 0 }, gains: 0 };
        let is_news = kept.as_ref().is_none_or(|it| it.version != self.version);
        kept.take_if(|it| is_news || it.changes != changes);
        if let Some(Verdict { result: Err(why), .. }) = kept {
            return Err(why.clone());
        }

        // Only for the log.
        let began = Instant::now();
        let Some(problem) = Problem::of(self, need, input.sites) else {
            return Ok(Room::default());
        };
        let check = || Verdict { version: self.version, changes, result: verdict::check(&problem) };
        let verdict = kept.get_or_insert_with(check);
        if is_news {
            let (took, pods) = (began.elapsed().as_micros(), self.pending().count());
            info!("checked the pod group {} of {pods} pods in {took} us", self.key);
        }

        let reach = among_open(&problem, verdict.result.clone()?, input.at);
        room::find(&problem, &reach, self.may_preempt(input.at.now), input.at.objection)
    }

    /// Where the members that it needs would go, once the other pods that Colo has placed have ended,
    /// and the nodes that they could use. `None` if not even then.
    pub fn plan_eventual_room(&self, input: AssessmentInput) -> Option<(Rooms, HashSet<Arc<str>>)> {
        let need = self.need(input.sites).filter(|_| self.fits_quota_alone(input.sites))?;
        let problem = Problem::of(self, need, input.sites)?;
        let reach = among_open(&problem, verdict::check(&problem).ok()?, input.at);
        let mut rooms = Rooms::new();
        for (uid, node) in room::eventually(&problem, &reach)?.iter() {
            rooms.entry(node.clone()).or_default().add(&self.members.get(uid)?.pod.shape.needs);
        }
        if let Some(minimum) = self.awaited_minimum() {
            rooms = self.spread_eventually(minimum, input)?;
        }
        let suited = reach
            .iter()
            .flat_map(|nodes| chosen(nodes))
            .map(|node| problem.nodes[node].name.clone());
        let suited = suited.chain(rooms.keys().cloned()).collect();
        Some((rooms, suited))
    }

    /// Makes the next assessment a fresh one.
    pub fn doubt(&mut self) {
        self.assessment.basis = None;
    }
}

/// Leaves out the nodes that are closed to batch members.
fn among_open(problem: &Problem, mut reach: Reach, at: Moment) -> Reach {
    for (_, nodes) in
        problem.classes.iter().zip(&mut reach).filter(|(class, _)| class.shape.is_batch)
    {
        for (may, node) in nodes.iter_mut().zip(&problem.nodes) {
            *may = *may && (at.objection)(node.name).is_none();
        }
    }
    reach
}
