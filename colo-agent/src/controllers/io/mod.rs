//! Disks: weights that last, and limits while batch does harm.

mod blocked;
mod limits;
mod weights;

pub(super) use self::{limits::Limits, weights::Weights};
