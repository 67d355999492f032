//! A Kubernetes node: batch pods' limits, and eviction at the watermarks.

mod limits;
mod watermarks;

pub(super) use self::{limits::PodLimits, watermarks::Watermarks};
