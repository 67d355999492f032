//! The last step: whether somebody must be evicted, and how soon.
//!
//! A full node is no reason by itself. Below the line, online work must also keep growing or keep
//! waiting for memory. Otherwise only a job that has outgrown its cap again and again may go.

use std::{collections::BTreeMap, time::Duration};

use super::{Growth, Standing, Track, View, evidence, percent, whole};
use crate::policy::eviction::{Cause, Need};

/// From the decision to evict until the victim's memory is back, in seconds.
const KILL_LEAD: f64 = 0.3;
/// Victims are taken for the growth of this many seconds, by when the need has been measured again.
const ROUND: f64 = 0.5;
/// An eviction that can wait this many seconds is not urgent.
const LEISURE: f64 = 120.0;
/// For how long online must have stalled before swap is given up on.
const STALL_EVICTS: Duration = Duration::from_secs(3);
/// Reading processes is slow, so it is done this seldom, and for this many workloads a tick.
const RESIDENT_EVERY: Duration = Duration::from_secs(2);
const RESIDENT_PER_TICK: usize = 16;

pub(super) fn of(
    view: &View,
    standing: Standing,
    online: &Growth,
    tracks: &mut BTreeMap<String, Track>,
) -> Vec<Need> {
    // The kernel keeps about this much back, and stalls whoever would go below it.
    let (node, bottom) = (view.node, (3 * percent(view)).min(standing.line / 2));
    let fertile = tracks.values().filter(|track| view.now >= track.barren_until);
    let swappable: u64 = fertile.map(|track| track.own.swappable).sum();
    // Swap in memory gives back only a part of what it takes.
    let hope = swappable.min(node.swap_free) / 2;
    let left = node.available + if view.stalled_for >= Some(STALL_EVICTS) { 0 } else { hope };
    // Batch's own growth is for caps and freezes to stop.
    let growth: f64 = tracks.values().map(|track| track.growth).sum();
    let fall = (standing.fall - growth).max(0.0);
    let least = bottom + whole(fall * KILL_LEAD);
    let wanted = standing.line.max(least);
    // Other CPUs get at uncounted pages only by a stall, so those do not count towards the least.
    if left >= wanted || (left >= least && left + (view.uncounted)() >= wanted) {
        return Vec::new();
    }
    let room = left.saturating_sub(bottom);
    let is_stalled = view.stalled_for > Some(Duration::ZERO);
    // With no room left, slow growth is enough. Without PSI nothing else would show it.
    let rise = if room == 0 { (percent(view) / 50).max(4 << 20) } else { percent(view) / 2 };
    let is_running_out = is_stalled || online.has_reached(rise.max(room / 4));
    if !is_running_out && !tracks.values().any(|it| it.is_runaway(percent(view))) {
        return Vec::new();
    }
    let all = candidates(view, tracks);
    let runaways = all.iter().filter(|(path, _)| tracks[path].is_runaway(percent(view)));
    let seconds = if room == 0 || is_stalled { 0.0 } else { room as f64 / standing.fall };
    let need = |candidates: Vec<_>, remark: &str| {
        (!candidates.is_empty()).then(|| Need {
            cause: Cause::Memory,
            amount: wanted - left + whole(fall * ROUND),
            candidates,
            within: (seconds < LEISURE).then(|| Duration::from_secs_f64(seconds)),
            evidence: evidence(view, standing) + remark,
        })
    };
    let first = need(runaways.cloned().collect(), ", and it keeps outgrowing its cap");
    first.into_iter().chain(need(all, "").filter(|_| is_running_out)).collect()
}

/// Each with what its end would free. A level that holds too little to matter is left out.
fn candidates(view: &View, tracks: &mut BTreeMap<String, Track>) -> Vec<(String, u64)> {
    let mut batch: Vec<_> = view.members.batch().collect();
    batch.sort_by_key(|(_, level)| *level);
    let (mut reads, mut all) = (0, Vec::new());
    for level in batch.chunk_by(|a, b| a.1 == b.1) {
        let sizes = level.iter().filter_map(|(member, _)| {
            let track = tracks.get_mut(&member.path)?;
            let is_stale = track.resident.is_none_or(|(at, _)| view.now >= at + RESIDENT_EVERY);
            if is_stale && reads < RESIDENT_PER_TICK && !member.holds_others {
                (track.resident, reads) = (Some((view.now, (view.resident)(member))), reads + 1);
            }
            let own = track.own.charged.saturating_sub(track.own.cache + track.own.shared);
            Some((member.path.clone(), own.max(track.resident.unwrap_or_default().1)))
        });
        let sizes: Vec<_> = sizes.collect();
        if sizes.iter().map(|(_, frees)| frees).sum::<u64>() >= percent(view) / 5 {
            all.extend(sizes);
        }
    }
    all
}
