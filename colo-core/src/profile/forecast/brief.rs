//! The simple forecast in one pass over a stored series, for one that is only looked at now and then.
//!
//! A [`Forecaster`] holds over 50 KiB, and takes ten times as long to catch up. This keeps no account
//! of its misses: its margin is the quantile of all the simple forecast's past errors.

use super::{DAY, Forecast, Forecaster, Method, conformal::Errors, history::usual, publish};

/// `samples` are times and amounts, as for [`Forecaster::observe`]. `None` if there are none.
#[expect(clippy::cast_possible_truncation, reason = "errors are kept in single precision")]
pub fn brief(samples: impl Iterator<Item = (i64, f64)>, miss_rate: f64) -> Option<Forecast> {
    let (mut clock, mut last, mut seen) = (Forecaster::without_trees(miss_rate), None, 0);
    for (time, used) in samples {
        (0..clock.steps_skipped(time)).for_each(|_| clock.history.push(None));
        clock.history.push(Some(used));
        (last, seen) = (Some(used), seen + 1);
    }
    let (history, used) = (clock.history, last?);
    let peaks: Vec<_> = (0..history.len()).map(|at| history.peak_after(at)).collect();
    let simple = |at: usize| {
        let days = (1..=7).filter_map(|days| peaks[at.checked_sub(days * DAY)?]);
        Some(history.last_hours_peak(at)?.max(usual(&mut days.collect::<Vec<_>>()).unwrap_or(0.0)))
    };
    let errors = (0..peaks.len()).filter_map(|at| Some((peaks[at]? - simple(at)?) as f32));
    let margin = Errors::of(errors.collect(), miss_rate).quantile(miss_rate);
    let expected = simple(history.len() - 1)?;
    let method = if seen < DAY { Method::Cold } else { Method::Simple };
    let warm = (expected + margin.unwrap_or(0.0)).max(used);
    Some(publish(Forecast { bound: warm, expected, method }, seen, 0.0))
}
