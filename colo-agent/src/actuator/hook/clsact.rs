//! BPF filters on a clsact qdisc, for kernels without tcx. A filter holds its program by itself.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};
use aya::programs::SchedClassifier;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use crate::{
    actuator::journal::Journal,
    kernel::{
        links::{Link, Links},
        netlink,
        tc::{self, Filter, Side},
    },
};

/// Two, so that a filter can be added at the front before the old one is removed.
const HANDLES: [u32; 2] = [0xc010, 0xc011];

fn is_ours(filter: &Filter) -> bool {
    HANDLES.contains(&filter.handle)
        && filter.program.as_ref().is_some_and(|(name, _)| name.starts_with("colo_"))
}

/// Returns whether anything had to change, and whether the program now runs first.
pub(super) fn attach(
    journal: &mut Journal,
    program: &SchedClassifier,
    name: &str,
    link: &Link,
    side: Side,
) -> Result<(bool, bool)> {
    match link.qdiscs.filter_hook.as_deref() {
        None => {
            let is_added = journal.originals().clsacts.contains(&link.index);
            journal.record(|originals| originals.clsacts.extend([link.index]))?;
            let add = Message::NewQueueDiscipline(qdisc_message(link.index));
            match netlink::request(add, NLM_F_CREATE | NLM_F_EXCL) {
                // The other direction has added it since `link` was read.
                Err(error) if is_added && error.kind() == std::io::ErrorKind::AlreadyExists => {}
                outcome => outcome.context("cannot add a clsact qdisc")?,
            }
        }
        Some("ingress") if side == Side::Egress => {
            bail!("its ingress qdisc has no egress hook, and clsact must take its place")
        }
        Some(_) => {}
    }
    let filters = tc::filters(link.index, side).context("cannot list its filters")?;
    // The lowest priority that is free or can be shared. Within one, the newest filter runs first.
    let blocked =
        |priority: &u16| filters.iter().any(|f| f.priority == *priority && !f.shares_priority);
    let priority =
        (1..=u16::MAX).find(|priority| !blocked(priority)).context("no priority is free")?;
    let first = filters.iter().all(|filter| filter.priority >= priority);

    let in_place = filters.iter().find(|filter| filter.priority == priority).filter(|f| is_ours(f));
    let id = program.info()?.id();
    let current = in_place
        .is_some_and(|filter| filter.program.as_ref().is_some_and(|(_, theirs)| *theirs == id));
    if !current {
        let used = filters.iter().any(|f| f.priority == priority && f.handle == HANDLES[0]);
        let handle = in_place.map_or(HANDLES[usize::from(used)], |filter| filter.handle);
        let mut message = filter_message(link.index, side, priority, handle);
        let options = [
            TcFilterBpfOption::ProgFd(program.fd()?.as_fd().as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName(name.into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        netlink::request(Message::NewTrafficFilter(message), NLM_F_CREATE | NLM_F_REPLACE)
            .context("cannot add a BPF filter")?;
    }
    for displaced in filters.iter().filter(|filter| is_ours(filter) && Some(*filter) != in_place) {
        delete(link, side, displaced)?;
    }
    Ok((!current, first))
}

pub(super) fn detach_others(
    journal: &mut Journal,
    links: &Links,
    keep: impl Fn(u32, Side) -> bool,
) -> Vec<Result<(u32, Side)>> {
    let mut outcomes = Vec::new();
    for link in links.values().filter(|link| link.qdiscs.filter_hook.is_some()) {
        // The older ingress qdisc answers for either side with its one list.
        let sides = if link.qdiscs.filter_hook.as_deref() == Some("ingress") { 1 } else { 2 };
        for &side in Side::BOTH[..sides].iter().filter(|side| !keep(link.index, **side)) {
            match tc::filters(link.index, side) {
                Ok(filters) => outcomes.extend(
                    filters
                        .iter()
                        .filter(|filter| is_ours(filter))
                        .map(|filter| delete(link, side, filter).map(|()| (link.index, side))),
                ),
                Err(error) => outcomes
                    .push(Err(error).context(format!("cannot list the filters of {}", link.name))),
            }
        }
    }
    let added = journal.originals().clsacts.iter().copied();
    let unwanted: Vec<u32> =
        added.filter(|ifindex| !Side::BOTH.iter().any(|side| keep(*ifindex, *side))).collect();
    for ifindex in unwanted {
        match links.get(&ifindex).map_or(Ok(()), remove_if_unused) {
            Ok(()) => journal.forget(|originals| _ = originals.clsacts.remove(&ifindex)),
            Err(error) => outcomes.push(Err(error)),
        }
    }
    outcomes
}

/// Someone may have put filters of their own on the clsact since. Then it is theirs.
fn remove_if_unused(link: &Link) -> Result<()> {
    let unused = |side| tc::filters(link.index, side).is_ok_and(|filters| filters.is_empty());
    if link.qdiscs.filter_hook.as_deref() == Some("clsact") && Side::BOTH.into_iter().all(unused) {
        netlink::request(Message::DelQueueDiscipline(qdisc_message(link.index)), 0)
            .with_context(|| format!("cannot remove the clsact qdisc of {}", link.name))?;
    }
    Ok(())
}

fn delete(link: &Link, side: Side, filter: &Filter) -> Result<()> {
    let message = filter_message(link.index, side, filter.priority, filter.handle);
    netlink::request(Message::DelTrafficFilter(message), 0)
        .with_context(|| format!("cannot remove a filter from {}", link.name))
}

fn filter_message(ifindex: u32, side: Side, priority: u16, handle: u32) -> TcMessage {
    let mut message = side.message(ifindex);
    message.header.info = tc::filter_info(priority);
    message.header.handle = handle.into();
    message.attributes.push(TcAttribute::Kind("bpf".into()));
    message
}

fn qdisc_message(ifindex: u32) -> TcMessage {
    crate::actuator::qdisc::message(ifindex, TcHandle::CLSACT, u16::MAX, "clsact")
}
