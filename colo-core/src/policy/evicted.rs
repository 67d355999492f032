//! The members of pod groups that were evicted here lately. The node's report lists them, so that the
//! extender can tell Colo's evictions from other ends, and release what is left of a broken group.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::model::Pod;

const REMEMBERED: Duration = Duration::from_secs(300);
const MOST: usize = 256;

/// Each one's UID and time, oldest first.
#[derive(Default)]
pub struct Evicted(VecDeque<(String, Instant)>);

impl Evicted {
    /// A spare member counts too: its group may have shrunk since it was marked.
    pub fn note(&mut self, pod: &Pod, now: Instant) {
        if pod.group.is_none() {
            return;
        }
        self.0.retain(|(uid, _)| *uid != pod.uid);
        if self.0.len() == MOST {
            self.0.pop_front();
        }
        self.0.push_back((pod.uid.clone(), now));
    }

    pub fn uids(&self, now: Instant) -> Vec<String> {
        let recent = self.0.iter().filter(|(_, at)| now < *at + REMEMBERED);
        recent.map(|(uid, _)| uid.clone()).collect()
    }
}

#[cfg(test)]
#[expect(
    clippy::disallowed_methods,
    reason = "only the clock can make an `Instant`, and any will do"
)]
mod tests {
    use super::*;

    fn member(uid: &str) -> Pod {
        Pod { uid: uid.into(), group: Some("train".into()), ..Pod::default() }
    }

    #[test]
    fn only_members_are_listed_once_each_for_five_minutes() {
        let (mut evicted, start) = (Evicted::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        evicted.note(&Pod { group: None, ..member("alone") }, at(0));
        evicted.note(&member("killed later"), at(0));
        evicted.note(&member("evicted"), at(0));
        evicted.note(&member("killed later"), at(30));
        assert_eq!(evicted.uids(at(299)), ["evicted", "killed later"]);
        assert_eq!(evicted.uids(at(300)), ["killed later"]);
        assert!(evicted.uids(at(330)).is_empty());
    }

    #[test]
    fn the_oldest_make_room() {
        let (mut evicted, now) = (Evicted::default(), Instant::now());
        (0..300).for_each(|uid| evicted.note(&member(&uid.to_string()), now));
        assert_eq!(evicted.uids(now), (44..300).map(|uid| uid.to_string()).collect::<Vec<_>>());
    }
}
