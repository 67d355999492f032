//! Takes memory back from batch: reclaim, cap, freeze, evict.
//!
//! Two things are kept ahead of demand. *Available* memory is the headroom, and only swapping,
//! holding batch back or evicting it adds to that. *Free* memory spares online work from reclaiming
//! for itself, and batch's page cache pays for it. Each tick walks batch from the lowest level up,
//! and stops once the shortfall is covered. A step that cannot help a workload is skipped for it.

mod need;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_common::units::format_bytes;

use super::{
    MIB, REFAULTS, cache_floor,
    track::{Held, TRIM_REST, Track},
    trend::{Growth, Trend},
};
use crate::{
    config::Memory,
    model::{Member, Members, cgroup},
    policy::{measures::ControlPlan, whole},
    snapshot::memory::{Node, Usage},
};

/// How far ahead a fall is provided for, in seconds.
const HORIZON: f64 = 2.0;
/// The same for batch's own growth, which a cap stops within a tick or two.
const BATCH_HORIZON: f64 = 0.5;
/// How long a measure outlasts its cause.
const LINGER: Duration = Duration::from_secs(2);
/// How often the cap of a workload that is stalled under it is raised, even on a short node. So it
/// either finishes, or takes the node down to where it is evicted.
const CREEP: Duration = Duration::from_secs(5);
/// No freeze lasts longer, or follows another sooner.
const MAX_FREEZE: Duration = Duration::from_secs(30);
/// For how long online must have stalled before batch is frozen.
const STALL_FREEZES: Duration = Duration::from_secs(1);

const BARREN: Duration = Duration::from_secs(2);
/// How long batch keeps its cache after online has missed some.
const BACK_OFF: Duration = Duration::from_secs(10);
/// A large reclaim is made in parts, and decided afresh after each.
const LEAST_PART: u64 = 64 * MIB;
/// The most that one workload is trimmed at a time, which bounds the agent's CPU time.
const MAX_TRIM: u64 = 128 * MIB;

/// What the escalation sees in one tick.
pub struct View<'a> {
    pub now: Duration,
    pub config: &'a Memory,
    pub members: &'a Members,
    pub node: Node,
    /// For how long online work has been waiting for memory, on a node that has little free.
    pub stalled_for: Option<Duration>,
    /// These read the kernel, and are called only when they are needed.
    pub usage: &'a dyn Fn(&Member) -> Option<Usage>,
    pub resident: &'a dyn Fn(&Member) -> u64,
    /// Of the whole node's cache, in pages.
    pub refaults: &'a dyn Fn() -> u64,
    /// What is free, and missing from `node`.
    pub uncounted: &'a dyn Fn() -> u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reclaim {
    pub path: String,
    pub bytes: u64,
    pub is_trim: bool,
    pub evidence: String,
}

/// Where the node stands, in bytes.
#[derive(Clone, Copy)]
struct Standing {
    /// A second's fall of available memory.
    fall: f64,
    /// The eviction line.
    line: u64,
    /// What would be missing at the horizon, of available and of free memory.
    short: [u64; 2],
    /// What there is beyond both.
    spare: u64,
    /// Whether the line would be crossed within the horizon.
    is_dire: bool,
}

#[derive(Default)]
pub struct Escalation {
    trend: Trend,
    growth: Growth,
    tracks: BTreeMap<String, Track>,
    /// As of the last tick.
    members: Members,
    /// When batch was last read, and what the node had then.
    read: Option<(Duration, Node)>,
    /// The node's refaults at that reading, and when online last had some.
    refaults: Option<u64>,
    missed_at: Option<Duration>,
    /// Free memory at the last tick, and twice its fall since the one before. A streaming read can
    /// fill the node in a few ticks, and the trend does not count cache.
    free: u64,
    filling: u64,
    is_pressed: bool,
    is_racing: bool,
}

impl Escalation {
    /// States its measures, and returns what is to be reclaimed, the lowest level first.
    pub fn tick(&mut self, view: &View, measures: &mut ControlPlan) -> Vec<Reclaim> {
        // Freed pages wait unseen on per-CPU lists, so by `available` a reclaim would pass for a
        // fall.
        self.trend.observe(view.now, view.node.total.saturating_sub(view.node.committed));
        let free = std::mem::replace(&mut self.free, view.node.free);
        self.filling = 2 * free.saturating_sub(view.node.free);
        let is_fresh = self.read_batch(view);
        let standing = self.standing(view);
        let mut reclaims = Vec::new();
        if is_fresh {
            let batch = self.tracks.values().map(|it| it.own.charged.saturating_sub(it.own.cache));
            // The two accounts differ a little, and only changes count.
            let known = batch.sum::<u64>() + view.node.agent;
            let others = (view.node.total + view.node.committed).saturating_sub(known);
            self.growth.observe(view.now, others);
            reclaims = self.climb(view, standing);
            self.descend(view, standing);
            if reclaims.is_empty() && view.config.trim && !self.has_missed(view.now, TRIM_REST) {
                reclaims = self.trim(view);
            }
        }
        for (path, track) in &self.tracks {
            if let Some((cap, held)) = &track.cap {
                measures.cap(path, *cap, &held.evidence);
            }
            if let Some((_, held)) = &track.freeze {
                measures.pause(path, &held.evidence);
            }
        }
        measures.needs.extend(need::of(view, standing, &self.growth, &mut self.tracks));
        let is_holding = self.tracks.values().any(|it| it.cap.is_some() || it.freeze.is_some());
        self.is_pressed = is_holding || standing.short != [0; 2];
        self.is_racing = standing.is_dire && standing.fall * HORIZON > percent(view) as f64;
        reclaims
    }

    /// Whether memory falls so fast that the next look should come early.
    pub fn is_racing(&self) -> bool {
        self.is_racing
    }

    /// Notes that the kernel could not take all that was asked of a workload, or not in time.
    pub fn found_barren(&mut self, now: Duration, path: &str) {
        if let Some(track) = self.tracks.get_mut(path) {
            (track.barren_until, track.trim_at) = (now + BARREN, now + TRIM_REST);
        }
    }

    /// Reads batch as often as the node's state calls for. Returns whether it did.
    fn read_batch(&mut self, view: &View) -> bool {
        let is_due = |(at, then): (Duration, Node)| {
            let (node, (headroom, _)) = (view.node, view.config.lines(view.node.total));
            let moved = then.free.abs_diff(node.free).max(then.available.abs_diff(node.available));
            let is_near =
                node.free < headroom + whole(self.trend.fall() * HORIZON).max(self.filling);
            let is_changing = (is_near && moved > percent(view) / 2) || view.stalled_for.is_some();
            let pause = if is_changing {
                Duration::from_millis(80)
            } else if self.is_pressed {
                Duration::from_secs(1)
            } else {
                view.members.stretch(Duration::from_secs(5))
            };
            view.now >= at + pause
        };
        let is_same = |(member, _): (&Member, _)| {
            self.tracks.get(&member.path).is_some_and(|track| track.id == member.cgroup.id)
        };
        let is_known = std::mem::replace(&mut self.members, view.members.clone()) == *view.members
            || view.members.batch().all(is_same)
                && view.members.batch().count() == self.tracks.len();
        if is_known && !self.read.is_none_or(is_due) {
            return false;
        }
        self.read = Some((view.now, view.node));

        let read = |(member, _)| (member, (view.usage)(member).unwrap_or_default());
        let whole: Vec<_> = view.members.batch().map(read).collect();
        let mut own: BTreeMap<_, _> = whole.iter().map(|(it, usage)| (&*it.path, *usage)).collect();
        for (member, inner) in &whole {
            let above = cgroup::ancestors(&member.path).find(|above| own.contains_key(above));
            if let Some(outer) = above.and_then(|above| own.get_mut(above)) {
                outer.charged = outer.charged.saturating_sub(inner.charged);
                outer.cache = outer.cache.saturating_sub(inner.cache);
                outer.swappable = outer.swappable.saturating_sub(inner.swappable);
                outer.inactive = outer.inactive.saturating_sub(inner.inactive);
                outer.shared = outer.shared.saturating_sub(inner.shared);
                outer.swapped = outer.swapped.saturating_sub(inner.swapped);
            }
        }
        self.follow_refaults(view, &whole);
        let mut earlier = std::mem::take(&mut self.tracks);
        for (Member { path, cgroup, .. }, usage) in whole {
            let track = earlier.remove(path).filter(|track| track.id == cgroup.id);
            let mut track = track.unwrap_or_else(|| Track::new(cgroup.id, view.now));
            track.observe(view.now, usage, own[path.as_str()]);
            self.tracks.insert(path.clone(), track);
        }
        true
    }

    /// Cache is charged to its first reader, so what a backup read may be a service's hot pages.
    /// On a full node the kernel is reclaiming too, and online's refaults say nothing of Colo's.
    fn follow_refaults(&mut self, view: &View, batch: &[(&Member, Usage)]) {
        let outermost: BTreeSet<_> = view.members.outermost_batch().map(|it| &it.path).collect();
        let of_batch =
            batch.iter().filter(|(it, _)| outermost.contains(&it.path)).map(|(it, now)| {
                now.refaults
                    .saturating_sub(self.tracks.get(&it.path).map_or(0, |it| it.whole.refaults))
            });
        let (all, (_, line)) = ((view.refaults)(), view.config.lines(view.node.total));
        let new = all.saturating_sub(self.refaults.replace(all).unwrap_or(all));
        // The two counts are not taken at one moment.
        if new > of_batch.sum::<u64>() * 2 + REFAULTS && view.node.free >= line {
            self.missed_at = Some(view.now);
        }
    }

    fn has_missed(&self, now: Duration, within: Duration) -> bool {
        self.missed_at.is_some_and(|at| now < at + within)
    }

    fn standing(&self, view: &View) -> Standing {
        let (node, fall) = (view.node, self.trend.fall());
        let (headroom, line) = view.config.lines(node.total);
        let is_dire = node.available < line + whole(fall * HORIZON);
        // A fall of unknown cause can wait for the next reading, which is a tick away if it is steep.
        let taking: Option<f64> = self.tracks.values().map(|track| track.taking).sum();
        let by_batch = taking.unwrap_or(if is_dire { 0.0 } else { fall }).min(fall);
        let coming = whole((fall - by_batch) * HORIZON + by_batch * BATCH_HORIZON);
        let cache: u64 = self.tracks.values().map(|track| track.own.cache).sum();
        let floor = cache_floor(node.total);
        // Stalls show that the kernel's figures flatter, so they count as a shortfall.
        let least = if view.stalled_for.is_some() { percent(view) } else { 0 };
        // The cache that online is using is not to be had, whatever the kernel says.
        let in_use = self.tracks.values().map(|it| it.own.cache.saturating_sub(it.own.inactive));
        let available =
            node.available.saturating_sub(node.active_cache.saturating_sub(in_use.sum()));
        let of_available = (headroom + coming).saturating_sub(available);
        let of_free = (headroom + coming.max(self.filling)).saturating_sub(node.free).max(least);
        let spare_free =
            node.free.saturating_sub(headroom + coming).max(floor.saturating_sub(cache));
        Standing {
            fall,
            line,
            short: [of_available.max(least), of_free.min(cache.saturating_sub(floor))],
            spare: available.saturating_sub(headroom + coming).min(spare_free),
            is_dire,
        }
    }

    fn climb(&mut self, view: &View, standing: Standing) -> Vec<Reclaim> {
        let (now, [mut of_available, mut of_free]) = (view.now, standing.short);
        let mut order: Vec<_> = view.members.batch().collect();
        // What is done to one that holds others is done to them all.
        order.sort_by_key(|(it, level)| {
            (it.holds_others, *level, Reverse(self.tracks[&it.path].own.charged))
        });
        let slack = (percent(view) / order.len().max(1) as u64).max(MIB);
        let part = LEAST_PART.max(percent(view) / 10);
        let is_severe = standing.is_dire || view.stalled_for >= Some(STALL_FREEZES);
        let spares_cache = !is_severe && self.has_missed(now, BACK_OFF);
        let (mut swap_free, mut reclaims) = (view.node.swap_free, Vec::new());
        let held = || Held { at: now, evidence: evidence(view, standing) };
        for (member, _) in order {
            if of_available == 0 && of_free == 0 {
                break;
            }
            let Some(track) = self.tracks.get_mut(&member.path) else { continue };
            // Taking what it needs back at once would only load the disk.
            let yields = now >= track.barren_until && (is_severe || !track.is_hot());
            let swapped =
                if yields { of_available.min(track.own.swappable).min(swap_free) } else { 0 };
            let dropped = if yields && !spares_cache { of_free.min(track.own.cache) } else { 0 };
            let taken = swapped.max(dropped);
            if taken >= MIB {
                let (path, evidence) = (member.path.clone(), held().evidence);
                reclaims.push(Reclaim { path, bytes: taken.min(part), is_trim: false, evidence });
            }

            // Free memory alone is no reason to stop one that has no cache to reuse.
            let would_help = of_available > 0 || taken >= MIB;
            let has_own = track.own.charged.saturating_sub(track.own.cache) >= percent(view);
            let is_growing = track.growth > 0.0 && would_help && (has_own || !member.holds_others);
            let cap = (track.whole.charged + slack) / MIB * MIB;
            let is_churning = track.cap.is_some() && (is_growing || track.is_hot());
            // Left where it is, a cap would let it refill what is taken, and the agent would go on
            // reclaiming at online's rank. Under a lower one it reclaims on its own time.
            let refilled = dropped.min(part).min(track.own.cache.saturating_sub(slack));
            let lower = track.whole.charged.saturating_sub(refilled) / MIB * MIB;
            match &mut track.cap {
                Some((old, _)) if refilled >= MIB && is_growing && lower < *old => {
                    track.cap = Some((lower, held()));
                }
                Some((old, _)) if cap + 2 * percent(view) < *old => track.cap = Some((cap, held())),
                Some((_, held)) if is_churning || taken >= MIB => held.at = now,
                None if is_growing => (track.cap, track.raised_at) = (Some((cap, held())), now),
                _ => {}
            }
            if is_severe && is_churning && member.may_pause && now >= track.unfrozen_until {
                track.freeze.get_or_insert_with(|| (now, held()));
            }
            if let Some((_, held)) = track.freeze.as_mut().filter(|_| is_severe) {
                held.at = now;
            }

            let prevented = whole(track.growth * HORIZON);
            swap_free -= swapped;
            of_available = of_available.saturating_sub(swapped + prevented);
            of_free = of_free.saturating_sub(taken);
        }
        reclaims
    }

    fn descend(&mut self, view: &View, standing: Standing) {
        let (now, is_calm) = (view.now, view.stalled_for.is_none());
        let stalled =
            self.tracks.values().filter(|track| track.is_over_cap()).count().max(1) as u64;
        for track in self.tracks.values_mut() {
            if track.freeze.take_if(|(since, _)| now >= *since + MAX_FREEZE).is_some() {
                track.unfrozen_until = now + MAX_FREEZE;
            }
            track.freeze.take_if(|(_, held)| now >= held.at + LINGER);
            let is_held = view.node.available < standing.line && track.is_runaway(percent(view));
            let (is_over, charged) = (track.is_over_cap(), track.whole.charged);
            let Some((cap, held)) = &mut track.cap else { continue };
            // A cap that only makes it reuse its own cache costs it little, and stays.
            let is_pressing = track.stall_share > 0.0 && charged + percent(view) >= *cap;
            let has_room = standing.spare > cache_floor(view.node.total) / 2;
            // A moment's room is no reason to lift it, only to reclaim it all again.
            if is_pressing && !has_room && track.own.cache >= percent(view) {
                held.at = now;
            }
            let may_creep = now >= track.raised_at + if is_calm { CREEP } else { MAX_FREEZE };
            if now >= held.at + LINGER && (has_room || !(is_pressing || is_over)) {
                (track.cap, track.raised_by) = (None, 0);
            } else if is_over
                && !is_held
                && track.own.cache < percent(view)
                && track.freeze.is_none()
                && (standing.spare >= MIB || may_creep)
            {
                let step = standing.spare.max(percent(view)) / stalled;
                *cap = (charged + step).next_multiple_of(MIB);
                (track.raised_at, track.raised_by) = (now, track.raised_by + step);
            }
        }
    }

    /// Gently while the node has plenty free.
    fn trim(&mut self, view: &View) -> Vec<Reclaim> {
        let (node, (headroom, _)) = (view.node, view.config.lines(view.node.total));
        let one_in = if node.free < 2 * headroom { 8 } else { 32 };
        let trims = self.tracks.iter_mut().filter_map(|(path, track)| {
            let bytes = track.trim(view.now, node.swap_free > 0, one_in)?.min(MAX_TRIM);
            let evidence = "it hardly waits for memory, so some of what it holds is cold".into();
            Some(Reclaim { path: path.clone(), bytes, is_trim: true, evidence })
        });
        let mut trims: Vec<_> = trims.collect();
        trims.sort_by_key(|it| (Reverse(it.bytes), view.members.get(&it.path).map(|it| it.level)));
        trims
    }
}

/// A hundredth of the node's memory.
fn percent(view: &View) -> u64 {
    view.node.total / 100
}

fn evidence(view: &View, standing: Standing) -> String {
    let Node { total, free, available, .. } = view.node;
    let mut text = format!(
        "{} is available ({:.1}%) and {} free",
        format_bytes(available),
        available as f64 * 100.0 / total as f64,
        format_bytes(free),
    );
    if standing.fall >= MIB as f64 {
        text += &format!(", falling by {}/s", format_bytes(whole(standing.fall)));
    }
    if view.stalled_for.is_some() {
        text += ", and online work waits for memory";
    }
    text
}
