//! What the node can lend: its capacity, less the reserve, less the bound on online's peak.
//!
//! The allowance falls at once and rises slowly, so a lull does not invite work that the next
//! minutes would have to evict.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::whole;
use crate::{config, profile::forecast::Forecast};

/// Online's CPU use is taken as its mean over about this long.
pub const CPU_MEAN: Duration = Duration::from_secs(60);
/// How much of the capacity the allowance may gain in a second: 2% a minute.
const RISE: f64 = 0.02 / 60.0;

/// CPU is in cores, and memory in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Supply {
    pub capacity: f64,
    /// What each class uses now.
    pub online: f64,
    pub batch: f64,
    /// Of online's use.
    pub forecast: Forecast,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub supply: Supply,
    pub reserve: f64,
    /// For all of batch.
    pub allowance: f64,
    /// Beyond what batch holds.
    pub lendable: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outlook {
    pub cpu: Offer,
    pub memory: Offer,
}

#[derive(Default)]
pub struct Lender {
    last: Option<(Duration, Outlook)>,
}

impl Lender {
    /// `now` is on the monotonic clock.
    pub fn update(
        &mut self,
        now: Duration,
        config: &config::Forecast,
        cpu: Supply,
        memory: Supply,
    ) -> Outlook {
        let offer = |supply: Supply, reserve: f64, pick: fn(&Outlook) -> Offer| {
            let room = supply.capacity - reserve - supply.forecast.bound.max(supply.online);
            let most = self.last.as_ref().map_or(f64::INFINITY, |(at, last)| {
                pick(last).allowance
                    + supply.capacity * RISE * now.saturating_sub(*at).as_secs_f64()
            });
            let allowance = room.max(0.0).min(most);
            Offer { supply, reserve, allowance, lendable: (allowance - supply.batch).max(0.0) }
        };
        let outlook = Outlook {
            cpu: offer(cpu, cpu.capacity * config.cpu_reserve.fraction(), |it| it.cpu),
            memory: offer(memory, config.memory_reserve.of(whole(memory.capacity)) as f64, |it| {
                it.memory
            }),
        };
        self.last = Some((now, outlook));
        outlook
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::forecast::Method;

    fn supply(online: f64, bound: f64, batch: f64) -> Supply {
        let forecast = Forecast { bound, expected: bound, method: Method::Trees };
        Supply { capacity: 100.0, online, batch, forecast }
    }

    #[test]
    fn it_falls_at_once_and_rises_slowly() {
        let mut lender = Lender::default();
        let mut lendable = |minutes: u64, supply| {
            let outlook =
                lender.update(Duration::from_secs(minutes * 60), &<_>::default(), supply, supply);
            [outlook.cpu, outlook.memory].map(|offer| offer.lendable.round())
        };
        assert_eq!(lendable(0, supply(10.0, 30.0, 20.0)), [45.0, 40.0]);
        assert_eq!(
            lendable(1, supply(60.0, 30.0, 20.0)),
            [15.0, 10.0],
            "use outranks a stale bound"
        );
        assert_eq!(lendable(6, supply(10.0, 30.0, 20.0)), [25.0, 20.0]);
        assert_eq!(lendable(60, supply(10.0, 30.0, 20.0)), [45.0, 40.0]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nothing_is_lent_twice(steps in prop::collection::vec(prop::array::uniform3(0.0..120.0), 1..20)) {
            let mut lender = Lender::default();
            for ([online, bound, batch], minutes) in steps.into_iter().zip(0..) {
                let (now, it) = (Duration::from_secs(minutes * 600), supply(online, bound, batch));
                let Offer { lendable, reserve, .. } = lender.update(now, &<_>::default(), it, it).cpu;
                let taken = lendable + reserve + batch + f64::max(online, bound);
                prop_assert!(lendable == 0.0 || (lendable > 0.0 && taken <= 100.0 + 1e-9));
            }
        }
    }
}
