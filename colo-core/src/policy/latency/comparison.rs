//! A quantile of a service's latency with batch and without, and how sure their ratio is.
//!
//! Requests that come close together are alike, so the unit of evidence is a pair of windows and not
//! a request. The scatter between windows gives the error of the share of requests above the
//! quantile. The histogram turns that into an interval of latency (Woodruff, 1952). The two
//! intervals are then joined, less what the windows of a pair have in common (the method of variance
//! estimates recovery: Zou and Donner, 2008). Neither step assumes a shape for the latencies.

use serde::{Deserialize, Serialize};

use super::windows::Arms;
use crate::model::latency::Requests;

/// With this many blocks, neighbours are merged. So a long experiment takes no more memory.
const MAX_BLOCKS: usize = 32;
const MIN_BLOCKS: usize = 3;
/// A quantile is given once each arm has this many requests beyond it.
const MIN_BEYOND: f64 = 10.0;
/// Student's t at 97.5%, for 1 to 10 degrees of freedom.
const STUDENT: [f64; 10] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];

/// A best guess, and its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// `of` must not change the order of values.
    pub fn map(self, of: impl Fn(f64) -> f64) -> Self {
        Self { estimate: of(self.estimate), low: of(self.low), high: of(self.high) }
    }

    /// With each side this many times as far from the estimate.
    pub fn widened(self, times: f64) -> Self {
        self.map(|value| self.estimate + (value - self.estimate) * times)
    }
}

/// All in natural logarithms: of nanoseconds, and of the ratio of running to held.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub latency: Arms<Interval>,
    pub ratio: Interval,
}

/// One service's requests, by pair of windows.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    blocks: Vec<Arms<Requests>>,
    pairs: usize,
    /// How often the blocks have been merged. Each holds 2 to this power of pairs.
    merges: u32,
}

/// How many requests each arm needs for this quantile.
pub fn needed(share: f64) -> f64 {
    (MIN_BEYOND / (1.0 - share)).round()
}

impl Comparison {
    pub fn add(&mut self, pair: Arms<Requests>) {
        let join = |block: &mut Arms<Requests>, more: &Arms<Requests>| {
            block.running += &more.running;
            block.held += &more.held;
        };
        if self.pairs == MAX_BLOCKS << self.merges {
            let mut blocks = std::mem::take(&mut self.blocks).into_iter();
            while let Some((mut first, second)) = blocks.next().zip(blocks.next()) {
                join(&mut first, &second);
                self.blocks.push(first);
            }
            self.merges += 1;
        }
        match self.blocks.get_mut(self.pairs >> self.merges) {
            Some(last) => join(last, &pair),
            None => self.blocks.push(pair),
        }
        self.pairs += 1;
    }

    pub fn pairs(&self) -> usize {
        self.pairs
    }

    /// In order of time.
    pub fn blocks(&self) -> &[Arms<Requests>] {
        &self.blocks
    }

    pub fn pooled(&self) -> Arms<Requests> {
        Arms {
            running: Requests::sum(self.blocks.iter().map(|block| &block.running)),
            held: Requests::sum(self.blocks.iter().map(|block| &block.held)),
        }
    }

    /// `None` with too few requests or windows, or where they are not request and reply.
    pub fn estimate(&self, share: f64) -> Option<Estimate> {
        let pooled = self.pooled();
        let running = self.arm(&pooled.running, share, |block| &block.running)?;
        let held = self.arm(&pooled.held, share, |block| &block.held)?;
        let ((running, of_running), (held, of_held)) = (running, held);
        let scale = (dot(&of_running, &of_running) * dot(&of_held, &of_held)).sqrt();
        // A few blocks can agree by chance, so what they share is believed only in part.
        let belief = 1.0 - 2.0 / self.blocks.len() as f64;
        let correlation =
            if scale > 0.0 { belief * dot(&of_running, &of_held) / scale } else { 0.0 };
        let reach = |a: f64, b: f64| (a * a + b * b - 2.0 * correlation * a * b).max(0.0).sqrt();
        let estimate = running.estimate - held.estimate;
        let ratio = Interval {
            estimate,
            low: estimate - reach(running.estimate - running.low, held.high - held.estimate),
            high: estimate + reach(running.high - running.estimate, held.estimate - held.low),
        };
        Some(Estimate { latency: Arms { running, held }, ratio })
    }

    /// The quantile of one arm, and how many more slow requests each block had than its due.
    fn arm(
        &self,
        pooled: &Requests,
        share: f64,
        of: impl Fn(&Arms<Requests>) -> &Requests,
    ) -> Option<(Interval, Vec<f64>)> {
        let (blocks, requests) = (self.blocks.len(), pooled.timed() as f64);
        if blocks < MIN_BLOCKS || requests < needed(share) || pooled.why_unmeasured().is_some() {
            return None;
        }
        let quantile = pooled.quantile(share)?;
        let excess =
            |block: &Requests| block.slower_than(quantile) - (1.0 - share) * block.timed() as f64;
        let excesses: Vec<_> = self.blocks.iter().map(of).map(excess).collect();
        let scatter = dot(&excesses, &excesses) * blocks as f64 / (blocks - 1) as f64;
        let student = STUDENT.get(blocks - 2).copied().unwrap_or(1.96 + 2.7 / (blocks - 1) as f64);
        // It is never taken to be surer than independent requests would make it.
        let chance = 1.96 * (requests * share * (1.0 - share)).sqrt();
        let reach = (student * scatter.sqrt()).max(chance) / requests;
        let (low, high) = (pooled.quantile(share - reach)?, pooled.quantile(share + reach)?);
        Some((Interval { estimate: quantile, low, high }.map(f64::ln), excesses))
    }
}

fn dot(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(a, b)| a * b).sum()
}

#[test]
fn a_long_comparison_keeps_every_request_in_few_blocks() {
    let (mut comparison, mut one) = (Comparison::default(), Requests::default());
    one.record(1_000_000);
    for pairs in 1..=1000 {
        comparison.add(Arms { running: one.clone(), held: Requests::default() });
        assert_eq!(comparison.pooled().running.timed(), pairs);
        assert!(comparison.blocks.len() <= MAX_BLOCKS);
    }
    assert_eq!(comparison.blocks[0].running.timed(), 32);
    assert!(comparison.estimate(0.5).is_none());
}
