//! Which members a group's minimum needs, where it has a minimum for each role or mixes priorities.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use colo_common::cluster::names;

use super::{
    fold::MAX_MEMBERS,
    group::{Group, Member, State},
    object::{Reason, Why, some_of},
};

const MAX_ROLES: usize = 32;

/// By role, in lower case.
pub type Minimums = BTreeMap<String, usize>;

/// Reads `master=1,worker=2`.
pub fn parse(text: &str) -> Result<Minimums, String> {
    let mut minimums = Minimums::new();
    for entry in text.split([',', ';', '\n']).map(str::trim).filter(|entry| !entry.is_empty()) {
        let (role, count) = entry.split_once(['=', ':']).unwrap_or_default();
        let (role, count) = (
            role.trim().to_ascii_lowercase(),
            count.trim().parse().ok().filter(|count| *count <= MAX_MEMBERS),
        );
        let is_name = (1..=63).contains(&role.len())
            && role.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if count
            .filter(|_| is_name && minimums.len() < MAX_ROLES)
            .is_none_or(|count| minimums.insert(role, count).is_some())
        {
            return Err(format!(
                "a bad {}; name up to {MAX_ROLES} roles once each, as in master=1,worker=2",
                names::MIN_ROLES
            ));
        }
    }
    Ok(minimums)
}

pub fn write(minimums: &Minimums) -> String {
    Vec::from_iter(minimums.iter().map(|(role, count)| format!("{role}={count}"))).join(",")
}

impl Group {
    /// Each role that has a minimum, with that and with how many of it have or have had a node.
    pub fn roles(&self) -> impl Iterator<Item = (&str, usize, usize)> {
        let minimums = self.spec.iter().flat_map(|spec| spec.min_roles.iter().flatten());
        minimums.map(|(role, least)| {
            let has_role = |own: Option<&str>| own == Some(role);
            let bound = self.in_state(State::Bound).filter(|it| has_role(it.pod.role.as_deref()));
            (role.as_str(), *least, bound.count() + self.succeeded(has_role))
        })
    }

    /// The pending members that an attempt may place.
    pub fn candidates(&self) -> impl Iterator<Item = &Member> {
        self.pending().filter(|member| self.is_candidate(&member.uid))
    }

    pub fn is_candidate(&self, uid: &str) -> bool {
        self.chosen.as_ref().is_none_or(|chosen| chosen.contains(uid))
    }

    /// The `need` pending members to place: those that roles lack, and then the highest in priority.
    /// `None` if any will do.
    pub fn choose(&self, need: usize) -> Result<Option<HashSet<Arc<str>>>, Why> {
        let preempts = |member: &&Member| !member.pod.shape.never_preempts;
        let priority = |member: &Member| member.pod.shape.priority;
        let is_mixed = |members: &[&Member]| {
            members.iter().any(|member| priority(member) != priority(members[0]))
        };
        let is_plain = self.roles().all(|(_, least, placed)| placed >= least)
            && !is_mixed(&Vec::from_iter(self.live().filter(preempts)));
        if need == 0 || is_plain {
            return Ok(None);
        }
        let (mut pending, mut chosen) = (Vec::from_iter(self.pending()), Vec::new());
        pending.sort_by_key(|member| (Reverse(priority(member)), member.born));
        for (role, least, placed) in self.roles().filter(|(_, least, placed)| placed < least) {
            let own = Vec::from_iter(
                pending
                    .extract_if(.., |member| member.pod.role.as_deref() == Some(role))
                    .take(least - placed),
            );
            if placed + own.len() < least {
                let have = placed + own.len();
                return Err(Reason::TooFewMembers.because(format!(
                    "has {have} of the {least} members with the role {role} that it needs"
                )));
            }
            chosen.extend(own);
        }
        chosen.extend(pending.into_iter().take(need.saturating_sub(chosen.len())));
        // A member that has a node is past preempting.
        let preemptors = Vec::from_iter(chosen.iter().copied().filter(preempts));
        let (low, high) = (
            preemptors.iter().copied().map(priority).min(),
            preemptors.iter().copied().map(priority).max(),
        );
        if let Some((low, high)) = low.zip(high).filter(|_| is_mixed(&preemptors)) {
            let with = |value| {
                some_of(
                    preemptors
                        .iter()
                        .filter(|member| priority(member) == value)
                        .map(|member| &*member.name),
                )
            };
            return Err(Reason::MixedPriority.because(format!(
                "mixes the priorities {high} ({}) and {low} ({}) among the members that it needs; only one whose preemptionPolicy is Never may differ",
                with(high),
                with(low),
            )));
        }
        Ok(Some(chosen.into_iter().map(|member| member.uid.clone()).collect()))
    }
}

#[test]
fn minimums_read_as_people_write_them_and_back() {
    let expected = Minimums::from([("master".into(), 1), ("worker".into(), 2)]);
    for text in ["master=1,worker=2", " Master: 1; WORKER = 2,\r\n", &write(&expected)] {
        assert_eq!(parse(text).as_ref(), Ok(&expected), "{text}");
    }
    assert!(
        ["master", "a=1,A=2", "a=-1", "=1", "a b=1", "a=5000"]
            .iter()
            .all(|text| parse(text).is_err())
    );
}
