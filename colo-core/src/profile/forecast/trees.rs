//! Gradient-boosted trees for a quantile of the next hour's peak.
//!
//! forust grows each tree, by XGBoost's method. It has no quantile loss, so this supplies the
//! gradients and, as XGBoost does for that loss, sets each leaf to the quantile of its rows' errors.

use forust_ml::{
    Matrix,
    binning::{BinnedData, bin_matrix},
    gradientbooster::GrowPolicy,
    sampler::SampleMethod,
    splitter::MissingImputerSplitter,
    tree::Tree,
};

use super::history::{FEATURES, Features, History};

/// These bound the time that training takes, whatever the history holds.
const MAX_ROWS: usize = 1400;
const TREES: usize = 24;
const DEPTH: usize = 3;
const BINS: u16 = 32;
const MIN_LEAF: u8 = 30;
const LEARNING_RATE: f64 = 0.15;

/// The past, as rows to learn from.
pub(super) struct TrainingSet {
    features: Vec<Features>,
    peaks: Vec<f64>,
    binned: BinnedData<f64>,
}

impl TrainingSet {
    /// `None` if there are too few.
    pub(super) fn of(history: &History) -> Option<Self> {
        // Neighbouring steps say nearly the same, so a long past is thinned.
        let stride = history.len().div_ceil(MAX_ROWS).max(1);
        let rows = (0..history.len()).rev().step_by(stride);
        let rows = rows.filter_map(|at| Some((history.peak_after(at)?, history.features(at)?)));
        let (peaks, features): (Vec<_>, Vec<_>) = rows.unzip();
        if features.len() < 4 * usize::from(MIN_LEAF) {
            return None;
        }
        let mut columns = Vec::with_capacity(features.len() * FEATURES);
        for feature in 0..FEATURES {
            let is_known = features.iter().any(|row| !row.features[feature].is_nan());
            columns.extend(
                features.iter().map(|row| if is_known { row.features[feature] } else { 0.0 }),
            );
        }
        let (matrix, weights) =
            (Matrix::new(&columns, features.len(), FEATURES), vec![1.0; features.len()]);
        let binned = bin_matrix(&matrix, &weights, BINS, f64::NAN, false).ok()?;
        Some(Self { features, peaks, binned })
    }
}

pub(super) struct Model {
    offset: f64,
    trees: Vec<Tree>,
}

impl Model {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "trees hold f32")]
    pub(super) fn train(training_set: &TrainingSet, level: f64) -> Self {
        let TrainingSet { features, peaks, binned } = training_set;
        let mut errors: Vec<_> =
            features.iter().zip(peaks).map(|(row, peak)| peak - start(row)).collect();
        let offset = quantile(errors.clone(), level);
        errors.iter_mut().for_each(|error| *error -= offset);

        let matrix = Matrix::new(&binned.binned_data, features.len(), FEATURES);
        let (columns, hessians) = (Vec::from_iter(0..FEATURES), vec![1.0; features.len()]);
        let splitter = MissingImputerSplitter {
            l1: 0.0,
            l2: 1.0,
            max_delta_step: 0.0,
            gamma: 0.0,
            min_leaf_weight: MIN_LEAF.into(),
            learning_rate: 1.0,
            allow_missing_splits: false,
            constraints_map: <_>::default(),
        };

        let mut trees = Vec::new();
        for _ in 0..TREES {
            let gradient = |error: &f64| (if *error > 0.0 { -level } else { 1.0 - level }) as f32;
            let gradients: Vec<_> = errors.iter().map(gradient).collect();
            let mut tree = Tree::new();
            tree.fit(
                &matrix,
                (0..features.len()).collect(),
                &columns,
                &binned.cuts,
                &gradients,
                &hessians,
                &splitter,
                usize::MAX,
                DEPTH,
                false,
                &SampleMethod::None,
                &GrowPolicy::DepthWise,
            );

            let mut leaves = vec![Vec::new(); tree.nodes.len()];
            // For the moment a leaf's weight is its number, so a prediction finds a row's leaf.
            tree.nodes.iter_mut().for_each(|node| node.weight_value = node.num as f32);
            for (index, row) in features.iter().enumerate() {
                leaves[tree.predict_row_from_row_slice(&row.features, &f64::NAN) as usize]
                    .push(index);
            }
            for (node, rows) in tree.nodes.iter_mut().zip(leaves) {
                let weight =
                    LEARNING_RATE * quantile(rows.iter().map(|row| errors[*row]).collect(), level);
                node.weight_value = weight as f32;
                rows.into_iter().for_each(|row| errors[row] -= weight);
            }
            tree.nodes.shrink_to_fit();
            trees.push(tree);
        }
        Self { offset, trees }
    }

    pub(super) fn predict(&self, features: &Features) -> f64 {
        let parts = self
            .trees
            .iter()
            .map(|it| it.predict_row_from_row_slice(&features.features, &f64::NAN));
        start(features) + self.offset + parts.sum::<f64>()
    }
}

/// What the trees add to. They cannot extrapolate, and this follows a level shift at once.
fn start(features: &Features) -> f64 {
    features.now.midpoint(features.simple)
}

/// 0 of nothing.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is an index")]
fn quantile(mut values: Vec<f64>, level: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * level).round() as usize, f64::total_cmp).1
}
