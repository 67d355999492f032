//! Memory: protection and OOM scores that last, and escalation in a shortage.

mod escalation;
mod oom;
mod protection;
mod stalls;

pub(super) use self::{escalation::Memory, oom::OomScores, protection::Protection};
