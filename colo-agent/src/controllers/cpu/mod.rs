//! The CPU: batch's rank, its parents' weight, and burst for online work.

mod burst;
mod parents;
mod ranks;

pub(super) use self::{burst::Boosts, parents::Parents, ranks::Ranks};
