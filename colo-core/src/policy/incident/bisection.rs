//! Who is suspected, and how the suspects are narrowed down.
//!
//! Once stopping them all is known to help, parts are let go, halves first, for as long as stopping
//! the rest still helps. Each one that is left is needed for the victim to recover. That holds
//! whether their harm adds up, or takes them all, or is as bad from any one.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use crate::model::{Members, cgroup};

/// Enough to find one in thousands. After that, all who are left are taken together.
const MAX_TESTS: u32 = 32;
const NAMED: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suspect {
    pub path: String,
    pub millicores: u64,
    pub may_pause: bool,
}

impl Suspect {
    /// Below this many millicores, a workload is idle.
    pub const BUSY: u64 = 5;

    /// The busy batch workloads, the first to blame first. `uses` are in millicores, by path.
    pub fn among(members: &Members, uses: &BTreeMap<String, u64>) -> Vec<Self> {
        // A workload that holds others is busy only if its own processes are.
        let mut own = uses.clone();
        for (path, millicores) in uses {
            let holder = cgroup::ancestors(path).find(|above| uses.contains_key(*above));
            if let Some(left) = holder.and_then(|holder| own.get_mut(holder)) {
                *left = left.saturating_sub(*millicores);
            }
        }
        let around_online: BTreeSet<_> =
            members.online().flat_map(|member| cgroup::ancestors(&member.path)).collect();
        let busy = members.batch().filter_map(|(member, level)| {
            let (total, own) = (*uses.get(&member.path)?, *own.get(&member.path)?);
            // The cgroups are read one after the other, so a large total leaves a small error.
            (own >= Self::BUSY.max(total / 50) && !around_online.contains(&*member.path))
                .then_some((member, level, total))
        });
        let mut busy: Vec<_> = busy.collect();
        busy.sort_by_key(|&(member, level, total)| (member.holds_others, level, Reverse(total)));
        let suspects = busy.into_iter().map(|(member, _, millicores)| Self {
            path: member.path.clone(),
            millicores,
            may_pause: member.may_pause,
        });
        suspects.collect()
    }
}

pub(in crate::policy) fn names(suspects: &[Suspect]) -> String {
    let named: Vec<_> = suspects.iter().take(NAMED).map(|suspect| &*suspect.path).collect();
    match suspects.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::policy) enum Stage {
    #[default]
    Everyone,
    Narrowing,
    /// Noise can let the guilty go, so those who are left are tested afresh.
    Confirming,
}

#[derive(Default)]
pub(in crate::policy) struct Bisection {
    pub stage: Stage,
    /// Those whom the present test stops.
    pub stopped: Vec<Suspect>,
    /// Those whom it leaves running, and lets go if the victim recovers even so.
    spared: Vec<Suspect>,
    held: Vec<Suspect>,
    to_spare: VecDeque<Vec<Suspect>>,
    has_appealed: bool,
    tests: u32,
}

impl Bisection {
    pub(in crate::policy) fn of(suspects: Vec<Suspect>) -> Self {
        Self { stopped: suspects.clone(), held: suspects, ..Self::default() }
    }

    /// Takes the result of the present test, and sets up the next.
    pub(in crate::policy) fn narrow(&mut self, recovered: bool) {
        let spared = std::mem::take(&mut self.spared);
        match self.stage {
            Stage::Everyone => self.to_spare.push_back(self.held.clone()),
            _ if recovered => self.held = std::mem::take(&mut self.stopped),
            _ => self.halve(spared),
        }
        self.tests += 1;
        while let Some(part) = self.next_part() {
            self.stopped = self.held.iter().filter(|it| !part.contains(it)).cloned().collect();
            if !self.stopped.is_empty() {
                (self.stage, self.spared) = (Stage::Narrowing, part);
                return;
            }
            self.halve(part);
        }
        (self.stage, self.stopped) = (Stage::Confirming, self.held.clone());
    }

    fn next_part(&mut self) -> Option<Vec<Suspect>> {
        // Noise can also keep an innocent one in, so each gets a second chance.
        if self.to_spare.is_empty() && !std::mem::replace(&mut self.has_appealed, true) {
            self.to_spare.extend(self.held.iter().rev().map(|suspect| vec![suspect.clone()]));
        }
        self.to_spare.pop_front().filter(|_| self.tests < MAX_TESTS)
    }

    fn halve(&mut self, mut part: Vec<Suspect>) {
        if part.len() > 1 {
            self.to_spare.extend([part.split_off(part.len() / 2), part]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Member;

    /// Who is left of `count`, when `recovers` says whether stopping some of them helps.
    fn narrowed(count: usize, recovers: impl Fn(&[usize]) -> bool) -> Vec<usize> {
        let suspect = |at: usize| Suspect { path: at.to_string(), millicores: 9, may_pause: true };
        let mut bisection = Bisection::of((0..count).map(suspect).collect());
        loop {
            let stopped: Vec<_> = bisection.stopped.iter().flat_map(|it| it.path.parse()).collect();
            if bisection.stage == Stage::Confirming {
                return stopped;
            }
            bisection.narrow(recovers(&stopped));
        }
    }

    #[test]
    fn idle_workloads_are_no_suspects_and_holders_come_last() {
        let all = [
            ("jobs", 3, 1500),
            ("jobs/big", 3, 1000),
            ("jobs/small", 3, 490),
            ("lowly", 1, 20),
            ("idle", 1, 2),
            ("shell", 1, 900),
            ("shell/inner", 3, 100),
            ("around", 1, 900),
            ("around/web", 0, 0),
        ];
        let members = all.iter().map(|(path, level, _)| Member::sample(path, *level)).collect();
        let uses = all.iter().filter(|it| it.1 > 0).map(|it| (it.0.into(), it.2)).collect();
        let suspects = Suspect::among(&members, &uses);
        assert_eq!(names(&suspects), "lowly, jobs/big, jobs/small, shell/inner, shell");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_culprit_is_found_among_many(count in 1..300usize, at: prop::sample::Index) {
            let guilty = at.index(count);
            prop_assert_eq!(narrowed(count, |stopped| stopped.contains(&guilty)), [guilty]);
        }

        #[test]
        fn of_two_culprits_only_those_needed_are_left(first in 0..8usize, gap in 1..8usize) {
            let pair = [first, first + gap];
            let both = narrowed(16, |stopped| pair.iter().all(|it| stopped.contains(it)));
            prop_assert_eq!(both, pair);
            let either = narrowed(16, |stopped| pair.iter().any(|it| stopped.contains(it)));
            prop_assert_eq!(either, [first]);
        }
    }
}
