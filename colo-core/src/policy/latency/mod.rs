//! What batch costs each service's requests, and the limits that keep its objective.
//!
//! Both rest on one experiment: batch runs and is held back in turn ([`windows`]), and the requests
//! of the two kinds of window are compared ([`comparison`]).
//!
//! The tests that need a model of a service are in `colo-sim`.

pub mod comparison;
pub mod history;
pub mod objective;
pub mod verify;
pub mod windows;
