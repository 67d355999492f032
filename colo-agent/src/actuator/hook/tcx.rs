//! tcx links, pinned as `colo/v1/<side>-<ifindex>` in the BPF filesystem.

use std::path::PathBuf;

use anyhow::Result;
use aya::programs::{
    LinkOrder, SchedClassifier, TcAttachType,
    links::{FdLink, PinnedLink},
    tc::{SchedClassifierLink, TcAttachOptions},
};

use crate::{
    actuator::{
        journal::Journal,
        pins::{self, entries, pin_dir, prepare_pin_dir, unpin},
    },
    kernel::{links::Link, tc::Side},
};

pub(super) fn pin(side: Side, ifindex: u32) -> PathBuf {
    pin_dir().join(format!("{}-{ifindex}", describe(side).0))
}

fn describe(side: Side) -> (&'static str, TcAttachType) {
    match side {
        Side::Ingress => ("ingress", TcAttachType::Ingress),
        Side::Egress => ("egress", TcAttachType::Egress),
    }
}

/// The ids of the programs on one side of a device, in order.
pub(super) fn programs(device: &str, side: Side) -> Result<Vec<u32>> {
    let (_, programs) = SchedClassifier::query_tcx(device, describe(side).1)?;
    Ok(programs.iter().map(|program| program.id()).collect())
}

/// Returns whether anything had to change.
pub(super) fn attach(
    journal: &mut Journal,
    program: &mut SchedClassifier,
    link: &Link,
    side: Side,
) -> Result<bool> {
    let (pin, attach_type) = (pin(side, link.index), describe(side).1);
    let (ours, chain) = (program.info()?.id(), programs(&link.name, side)?);
    if chain.first() == Some(&ours) {
        return Ok(false);
    }
    prepare_pin_dir(journal)?;

    if let Ok(pinned) = PinnedLink::from_pin(&pin) {
        let pinned = FdLink::from(pinned);
        let pinned_program = pinned.info()?.program_id();
        if chain.first() == Some(&pinned_program) {
            let id = program.attach_to_link(SchedClassifierLink::try_from(pinned)?)?;
            // The pin holds the link.
            drop(program.take_link(id)?);
            return Ok(true);
        }
        // A program can be in a chain only once, so it must leave before it can go first.
        unpin(&pin)?;
    }
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let id = program.attach_with_options(&link.name, attach_type, first)?;
    FdLink::try_from(program.take_link(id)?)?.pin(&pin)?;
    Ok(true)
}

pub(super) fn detach_others(
    journal: &mut Journal,
    keep: impl Fn(u32, Side) -> bool,
) -> Vec<Result<(u32, Side)>> {
    let pins = entries(&pin_dir()).filter_map(|(name, path)| {
        let (side_name, ifindex) = name.split_once('-')?;
        let side = Side::BOTH.into_iter().find(|side| describe(*side).0 == side_name)?;
        Some((ifindex.parse().ok()?, side, path))
    });
    let unwanted = pins.filter(|(ifindex, side, _)| !keep(*ifindex, *side));
    let outcomes =
        unwanted.map(|(ifindex, side, path)| unpin(&path).map(|()| (ifindex, side))).collect();

    pins::tidy(journal);
    outcomes
}
