//! The CPU: batch's rank, its parents' weight, burst for online work, and Colo's scheduler.

mod burst;
mod parents;
mod ranks;
mod scheduler;

pub(super) use self::{burst::Boosts, parents::Parents, ranks::Ranks, scheduler::SchedExt};
