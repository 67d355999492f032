//! Attaches a program to a device so that it runs first, and outlives the agent.
//!
//! First matters: a program such as Cilium's ends the chain. Ours always passes the packet on.

mod clsact;
mod sockets;
mod tcx;

use std::sync::OnceLock;

use anyhow::Result;

pub(super) use self::sockets::{NO_DEVICE, attach_to_sockets};
use super::{
    datapath::{Datapath, Program},
    journal::Journal,
};
use crate::{
    api::protocol::Hook,
    kernel::{
        links::{Link, Links},
        tc::Side,
    },
};

pub(super) struct Attached {
    /// False if it was in place already.
    pub changed: bool,
    /// False if another program could not be got ahead of.
    pub first: bool,
}

/// Which hook this kernel offers.
pub(super) fn available() -> Hook {
    static HOOK: OnceLock<Hook> = OnceLock::new();
    // A query also fails if someone swaps a program at that very moment.
    let has_tcx = || (0..3).any(|_| tcx::programs("lo", Side::Egress).is_ok());
    *HOOK.get_or_init(|| if has_tcx() { Hook::Tcx } else { Hook::Clsact })
}

/// An earlier agent's program there is replaced with no gap.
pub(super) fn attach(
    journal: &mut Journal,
    datapath: &mut Datapath,
    which: Program,
    link: &Link,
) -> Result<Attached> {
    let (program, side) = (datapath.program(which)?, which.side());
    let (changed, first) = match available() {
        Hook::Tcx => (tcx::attach(journal, program, link, side)?, true),
        Hook::Clsact => clsact::attach(journal, program, which.name(), link, side)?,
    };
    Ok(Attached { changed, first })
}

/// Detaches each of Colo's programs that `keep` does not want, and says how each went.
pub(super) fn detach_others(
    journal: &mut Journal,
    links: &Links,
    keep: impl Fn(u32, Side) -> bool,
) -> Vec<Result<(u32, Side)>> {
    let mut outcomes = tcx::detach_others(journal, &keep);
    outcomes.extend(clsact::detach_others(journal, links, &keep));
    outcomes
}
