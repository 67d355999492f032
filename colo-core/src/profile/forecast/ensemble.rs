//! Several predictors, each with a correction of its own, weighed by how well they have done lately.
//!
//! Two need no model. So while the trees do worse than those, the bound is a simple one.

use super::{DAY, MEMORY, conformal::Errors, history::Features};

/// Those that need no model come first.
const SIMPLE: usize = 2;
const PREDICTORS: usize = 5;
/// The margin is partly that of the last days, so that it follows a change of regime.
const LATELY: usize = 4 * DAY;
const LATELY_WEIGHT: f64 = 0.6;

/// How many steps a predictor's record covers, and how much a slightly better one counts for.
const RECORD: f64 = 1.5 * DAY as f64;
const SHARPNESS: i32 = 25;
/// How strongly a restless spell widens the margin.
const UNREST: f64 = 0.25;

/// A level, and the unit in which its errors are reckoned.
#[derive(Clone, Copy)]
struct Guess {
    level: f64,
    unit: f64,
}

/// What each predictor said at one step.
#[derive(Clone, Default)]
pub(super) struct Predictions {
    guesses: Vec<Guess>,
    /// Empty for those that had made no errors yet.
    bounds: Vec<f64>,
}

struct Predictor {
    errors: Errors,
    lately: Errors,
    loss: f64,
}

/// A mean over the last days.
#[derive(Default)]
struct Usual {
    mean: f64,
    count: usize,
}

impl Usual {
    fn with(&mut self, value: f64) -> f64 {
        self.count = (self.count + 1).min(3 * DAY);
        self.mean += (value - self.mean) / self.count as f64;
        self.mean
    }
}

pub(super) struct Ensemble {
    miss_rate: f64,
    predictors: [Predictor; PREDICTORS],
    unrest: Usual,
}

impl Ensemble {
    pub(super) fn new(miss_rate: f64) -> Self {
        let predictors = std::array::from_fn(|_| Predictor {
            errors: Errors::new(MEMORY, miss_rate),
            lately: Errors::new(LATELY, miss_rate),
            loss: 0.0,
        });
        Self { miss_rate, predictors, unrest: Usual::default() }
    }

    /// `trees` is a middling and a high quantile. `level` is the share of errors to leave uncovered.
    pub(super) fn ask(
        &mut self,
        features: &Features,
        trees: Option<[f64; 2]>,
        level: f64,
    ) -> Predictions {
        // No unit may be 0, even for a series that has never moved.
        let least = features.simple * 1e-4 + 1e-9;
        let unrest =
            (features.unrest + 0.02 * self.unrest.with(features.unrest) + least).powf(UNREST);
        let mut guesses = vec![(features.now, 1.0), (features.simple, unrest)];
        if let Some([low, high]) = trees {
            let middle = low.midpoint(high);
            guesses.extend([
                (high, 1.0),
                (middle, unrest),
                (middle, features.simple.max(low) + least),
            ]);
        }
        let guesses: Vec<_> =
            guesses.into_iter().map(|(level, unit)| Guess { level, unit }).collect();
        let bounds = guesses.iter().zip(&self.predictors).map_while(|(guess, predictor)| {
            let margin = (1.0 - LATELY_WEIGHT) * predictor.errors.quantile(level)?
                + LATELY_WEIGHT * predictor.lately.quantile(level)?;
            Some(guess.level + guess.unit * margin)
        });
        Predictions { bounds: bounds.collect(), guesses }
    }

    /// The bound, and the share of it that rests on the trees. `None` before there are any errors.
    pub(super) fn verdict(&self, predictions: &Predictions) -> Option<(f64, f64)> {
        let losses = self.predictors.iter().map(|it| it.loss).take(predictions.bounds.len());
        let best = losses.clone().reduce(f64::min)?;
        let weights =
            losses.map(|loss| if loss > best { (best / loss).powi(SHARPNESS) } else { 1.0 });
        let total: f64 = weights.clone().sum();
        let bound: f64 =
            weights.clone().zip(&predictions.bounds).map(|(weight, it)| weight * it).sum();
        Some((bound / total, weights.skip(SIMPLE).sum::<f64>() / total))
    }

    /// Tells them the peak that followed their predictions.
    #[expect(clippy::cast_possible_truncation, reason = "errors are kept in single precision")]
    pub(super) fn learn(&mut self, predictions: &Predictions, peak: f64) {
        for (predictor, guess) in self.predictors.iter_mut().zip(&predictions.guesses) {
            let error = ((peak - guess.level) / guess.unit) as f32;
            let error = error.clamp(f32::MIN, f32::MAX);
            predictor.errors.push(error);
            predictor.lately.push(error);
        }
        // Pinball loss, by which the true quantile does best.
        let cost = self.miss_rate;
        for (predictor, bound) in self.predictors.iter_mut().zip(&predictions.bounds) {
            let loss = ((peak - bound) * (1.0 - cost)).max((bound - peak) * cost);
            predictor.loss += (loss - predictor.loss) / RECORD;
        }
        // One that has not spoken yet starts level with the worst that has.
        let (spoken, silent) = self.predictors.split_at_mut(predictions.bounds.len());
        let worst = spoken.iter().map(|it| it.loss).fold(0.0, f64::max);
        silent.iter_mut().for_each(|predictor| predictor.loss = worst);
    }
}
