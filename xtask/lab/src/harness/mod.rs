//! How scenarios are registered, described to xtask, and run in a guest.
//!
//! A function takes part with one line: [`test!`](crate::test) for a kernel test,
//! [`scenario!`](crate::scenario) for one that a benchmark calls with parameters, and
//! [`role!`](crate::role) for one that an [`Actor`](crate::fixture::Actor) plays.

mod protocol;
mod registry;
mod runner;
mod spec;

pub use protocol::{EVENTS_FILE, Event, JOBS_FILE, Job, Outcome, Skip, progress};
pub use registry::{Entry, Test, call_with_json, name_of, tests};
pub use runner::{GUEST_MARK, main, tail};
pub(crate) use runner::{LOG_DIR, is_guest};
pub use spec::{Clock, Flavour, Kernel, NEWEST, SCHED_EXT, Spec};

#[doc(hidden)]
pub use inventory;
