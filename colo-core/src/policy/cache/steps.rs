//! How far each level is from its share towards the floor.
//!
//! While one of its workloads is a culprit, a level takes a step at once, and another every two
//! seconds. Afterwards it takes one back every ten.

use std::{collections::BTreeMap, time::Duration};

use colo_common::units::Level;

pub(super) const STEPS: u64 = 4;
const TIGHTEN: Duration = Duration::from_secs(2);
const RELAX: Duration = Duration::from_secs(10);
/// How long a level outlasts its last thread, so that short jobs do not each make a group, and a
/// culprit gains nothing by restarting.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Steps {
    levels: BTreeMap<Level, State>,
    /// Whether a peak is forecast, for which every level goes halfway.
    pub expects_peak: bool,
}

#[derive(Debug, Default)]
struct State {
    taken: u64,
    culprit: String,
    tighten_at: Duration,
    relax_at: Duration,
    is_busy: bool,
    forget_at: Duration,
}

impl Steps {
    /// `busy` are the levels that have threads. `culprits` names one for each level that has any.
    pub fn advance(
        &mut self,
        now: Duration,
        busy: impl Iterator<Item = Level>,
        culprits: &BTreeMap<Level, &str>,
    ) {
        self.levels.values_mut().for_each(|state| state.is_busy = false);
        for level in busy {
            let state = self.levels.entry(level).or_default();
            (state.is_busy, state.forget_at) = (true, now + LINGER);
        }
        self.levels.retain(|_, state| now < state.forget_at);
        for (level, state) in &mut self.levels {
            if let Some(&culprit) = culprits.get(level) {
                if now >= state.tighten_at {
                    (state.taken, state.tighten_at) = (STEPS.min(state.taken + 1), now + TIGHTEN);
                }
                (state.culprit, state.relax_at) = (culprit.into(), now + RELAX);
            } else if now >= state.relax_at {
                (state.taken, state.relax_at) = (state.taken.saturating_sub(1), now + RELAX);
            }
        }
    }

    /// In order: the busy levels, and as many that linger as there is `room` for.
    pub(super) fn levels(&self, room: usize) -> Vec<Level> {
        let (busy, idle): (Vec<_>, Vec<_>) = self.levels.iter().partition(|(_, it)| it.is_busy);
        let spare = room.saturating_sub(busy.len());
        let levels = busy.into_iter().chain(idle.into_iter().take(spare));
        let mut levels: Vec<_> = levels.map(|(level, _)| *level).collect();
        levels.sort();
        levels
    }

    /// How many steps the level has taken, and for whose harm, unless it is for a peak.
    pub(super) fn taken(&self, level: Level) -> (u64, &str) {
        let own = self.levels.get(&level).map_or((0, ""), |state| (state.taken, &state.culprit));
        own.max((if self.expects_peak { STEPS / 2 } else { 0 }, ""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forecast_peak_takes_every_level_halfway() {
        let taken =
            |expects_peak| Steps { expects_peak, ..Steps::default() }.taken(Level::default()).0;
        assert_eq!([taken(false), taken(true)], [0, STEPS / 2]);
    }

    #[test]
    fn the_pace_is_the_clocks_however_often_it_is_asked() {
        let (level, mut steps) = (Level::default(), Steps::default());
        let mut changes = vec![(0, 0)];
        for tenths in 0..1000 {
            let culprits = (100..=300).contains(&tenths).then_some((level, "hog"));
            let now = Duration::from_millis(tenths * 100);
            steps.advance(now, [level].into_iter(), &culprits.into_iter().collect());
            changes.push((now.as_secs(), steps.taken(level).0));
        }
        changes.dedup_by_key(|(_, taken)| *taken);
        let expected = [(10, 1), (12, 2), (14, 3), (16, 4), (40, 3), (50, 2), (60, 1), (70, 0)];
        assert_eq!(changes[1..], expected);
    }

    #[test]
    fn an_idle_level_lingers_but_never_crowds_a_busy_one() {
        let [one, two] = [1, 2].map(|level| Level::new(level).unwrap());
        let mut steps = Steps::default();
        steps.advance(Duration::ZERO, [one].into_iter(), &BTreeMap::new());
        steps.advance(LINGER / 2, [two].into_iter(), &BTreeMap::new());
        assert_eq!((steps.levels(2), steps.levels(1)), (vec![one, two], vec![two]));
        steps.advance(LINGER, [two].into_iter(), &BTreeMap::new());
        assert_eq!(steps.levels(2), [two]);
    }
}
