//! Acts ahead of a forecast peak: holds batch to its allowance until the peak is over.
//!
//! The allowance goes to the highest level first and, within a level, to the largest. Those run on,
//! finish and make room, while the rest wait where they are. Waiting loses no work, as eviction does.

#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use colo_common::units::Level;

use super::lend::Offer;
use crate::profile::forecast::Method;

/// How often the limits are reviewed.
pub const REVIEW: Duration = Duration::from_secs(15);
const HOUR: Duration = Duration::from_secs(3600);
/// A peak that lasts longer is the new normal.
const LONGEST: Duration = Duration::from_secs(12 * 3600);
/// Batch is left alone while it uses less than this share of its allowance.
const NEAR: f64 = 0.8;
/// How much a workload may grow between two reviews.
const GROWTH: f64 = 1.25;
/// A limit moves only by more than this share, so that it is not rewritten at every review.
const SLACK: f64 = 0.15;

/// One batch workload's use of one resource.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub path: &'a str,
    pub level: Level,
    pub used: f64,
    /// The least that it can be held to.
    pub least: f64,
}

struct ResourceThrottle {
    since: Duration,
    /// Online's recent peak when the forecast first rose.
    base: f64,
    /// When a rise was last forecast.
    warned_at: Duration,
}

/// For one resource.
pub struct Ahead {
    /// The share of the capacity by which the forecast must pass online's recent peak.
    rise: f64,
    /// Online's peak in this half hour and in the two before, and when this one began. That covers
    /// the hour that the forecast remembers, so a spike that is over is not taken for a coming one.
    recent: ([f64; 3], Duration),
    /// Until it has watched for an hour, it does not know what a rise is.
    first_seen: Option<Duration>,
    brace: Option<ResourceThrottle>,
    limits: BTreeMap<String, f64>,
}

impl Ahead {
    /// The kernel takes the CPU back by itself, so only a steep rise is worth acting on.
    pub fn of_cpu() -> Self {
        Self::new(0.1)
    }

    pub fn of_memory() -> Self {
        Self::new(0.03)
    }

    fn new(rise: f64) -> Self {
        Self {
            rise,
            recent: <_>::default(),
            first_seen: None,
            brace: None,
            limits: BTreeMap::new(),
        }
    }

    /// Returns whether a peak is coming or under way.
    pub fn observe(&mut self, now: Duration, offer: &Offer) -> bool {
        let (supply, (peaks, began)) = (offer.supply, &mut self.recent);
        if now >= *began + HOUR / 2 {
            (*peaks, *began) = ([0.0, peaks[0], peaks[1]], now);
        }
        peaks[0] = peaks[0].max(supply.online);
        let (recent, rise) =
            (peaks.iter().copied().fold(0.0, f64::max), self.rise * supply.capacity);
        let has_watched = now >= *self.first_seen.get_or_insert(now) + HOUR;
        if has_watched
            && supply.forecast.method != Method::Cold
            && supply.forecast.expected >= recent + rise
        {
            self.brace
                .get_or_insert(ResourceThrottle { since: now, base: recent, warned_at: now })
                .warned_at = now;
        }
        let is_over = |brace: &mut ResourceThrottle| {
            let is_back = supply.online.max(supply.forecast.expected) < brace.base + rise;
            (is_back && now >= brace.warned_at + HOUR / 4) || now >= brace.since + LONGEST
        };
        if self.brace.take_if(is_over).is_some() {
            self.limits.clear();
        }
        self.brace.is_some()
    }

    /// Shares the allowance out afresh, if batch needs holding to it.
    pub fn review(&mut self, offer: &Offer, mut claims: Vec<Claim>) {
        let earlier = std::mem::take(&mut self.limits);
        let used: f64 = claims.iter().map(|claim| claim.used).sum();
        let near = if earlier.is_empty() { NEAR } else { NEAR / 2.0 };
        if self.brace.is_none() || used < near * offer.allowance {
            return;
        }
        claims.sort_by(|a, b| {
            Reverse(a.level).cmp(&Reverse(b.level)).then(b.used.total_cmp(&a.used))
        });
        let mut left = offer.allowance;
        let grants: Vec<_> = claims
            .iter()
            .map(|claim| {
                let grant = (claim.used * GROWTH).min(left).max(claim.least);
                left = (left - claim.used.min(grant)).max(0.0);
                grant
            })
            .collect();
        // What nobody uses yet goes to the first few, so that they finish rather than all begin.
        let mut spare = left;
        for (claim, grant) in claims.iter().zip(grants) {
            let extra = spare.min(offer.supply.capacity / 50.0).max(spare / claims.len() as f64);
            spare -= extra;
            let limit = grant + extra;
            let is_close =
                |old: &&f64| **old >= claim.least && (**old - limit).abs() <= SLACK * limit;
            let limit = earlier.get(claim.path).filter(is_close).unwrap_or(&limit);
            self.limits.insert(claim.path.into(), *limit);
        }
    }

    pub fn limits(&self) -> &BTreeMap<String, f64> {
        &self.limits
    }
}
