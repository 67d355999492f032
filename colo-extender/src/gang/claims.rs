//! Members with volume claims or resource claims.
//!
//! The scheduler provisions a member's volumes and allocates its devices before it asks for the
//! bind, and a refusal undoes neither. So such members go last, and a group whose claims are slow
//! gives up the turn.

use std::time::{Duration, Instant};

use super::{
    Groups,
    group::{Group, Member},
    object::{Reason, Why, some_of},
    standing::Standing,
    turn::{STALL, Turn},
};

/// How long a group waits for a claim while another waits for the turn. It doubles, up to three
/// times, whenever the claim turns out to have been only slow.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(300);

impl Group {
    /// Fails if too few members are free of waiting claims.
    pub fn check_claims(&self, need: usize) -> Result<(), Why> {
        let (waiting, free): (Vec<_>, Vec<_>) = self.candidates().partition(|it| it.awaits_claim);
        if free.len() >= need {
            return Ok(());
        }
        Err(Reason::ClaimPending.because(format!(
            "waits for the claims of {}: {}",
            some_of(waiting.iter().map(|it| &*it.name)),
            some_of(waiting.iter().flat_map(|it| &it.pod.claims).map(String::as_str)),
        )))
    }

    /// The scheduler has asked about the member, and so holds it back no longer. Gives whether it did.
    pub fn stop_awaiting(&mut self, uid: &str) -> bool {
        let member = self.members.get_mut(uid);
        let was_waiting = member.is_some_and(|it| std::mem::take(&mut it.awaits_claim));
        self.version += u64::from(was_waiting);
        was_waiting
    }
}

impl Turn {
    /// Whether the members that have claims must wait, since the attempt may yet fail on another.
    pub fn defers_claims(&self, group: &Group) -> bool {
        let Standing::Eligible(need, _) = group.assessment.standing else { return false };
        // One with pod affinity may need a member that has a claim to go first.
        let is_plain = |it: &&Member| it.pod.claims.is_empty() && it.pod.shape.affinity.is_empty();
        let (plain, rest): (Vec<_>, Vec<_>) = self.outstanding(group).partition(is_plain);
        !plain.is_empty() && self.parked.len() + rest.len() < need
    }
}

impl Groups {
    /// Notes the members of the turn that passed the filter with claims, and are late for their binds.
    pub(super) fn note_late_claims(&mut self, now: Instant) {
        let Some(turn) = self.turn.as_mut().filter(|it| !it.provisioning.is_empty()) else {
            return;
        };
        let gains = self.sites.changes.gains;
        let is_in_line = |it: &Group| {
            matches!(it.assessment.standing, Standing::Eligible(..))
                && !it.is_backing_off(gains, now)
        };
        let is_wanted = self.all.values().any(|it| it.key != turn.key && is_in_line(it));
        let Some(group) = self.all.get_mut(&turn.key) else { return };
        let timeout =
            if is_wanted { CLAIM_TIMEOUT * (1 << group.late_claims.min(3)) } else { STALL };
        for (uid, _) in turn.provisioning.extract_if(|_, since| *since + timeout <= now) {
            group.members.entry(uid).and_modify(|member| member.awaits_claim = true);
            group.version += 1;
            turn.progress = now;
        }
    }
}
