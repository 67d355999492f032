//! Puts fq in place of a device's default qdisc, and the default back.

use std::{
    collections::BTreeMap,
    fs, io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcHandle, TcMessage, TcOption},
};

use super::journal::Journal;
use crate::kernel::{
    links::Link,
    netlink,
    tc::{self, OUR_HANDLE},
};

/// fq's options that differ from its defaults, as `TCA_FQ_*` and value.
const FQ_OPTIONS: [(u16, u32); 3] = [
    // PLIMIT and FLOW_PLIMIT. The defaults, 10,000 and 100 packets, are less than a fast link's
    // horizon, and a full fq drops online packets too.
    (1, 100_000),
    (2, 10_000),
    // ORPHAN_MASK. Packets without a socket share 1,024 queues by default, where an online flow
    // could wait behind a batch one.
    (10, 0xff_ffff),
];
/// RATE_ENABLE. With it, fq has every TCP socket pace itself, which costs a distant client a part
/// of a round trip. Departure times are honoured either way.
const SOCKET_PACING: u16 = 5;
const DEFAULT_QDISC: &str = "/proc/sys/net/core/default_qdisc";

/// Why the kernel refused fq, by interface index. Each try flushes the device's queues, so it is
/// repeated only after the time given, or a reload.
pub(super) type Refusals = BTreeMap<u32, (String, Option<Instant>)>;
const RETRY: Duration = Duration::from_secs(30);

/// Returns whether anything had to change.
pub(super) fn set_up(journal: &mut Journal, refusals: &mut Refusals, link: &Link) -> Result<bool> {
    refusals.retain(|_, (_, retry)| retry.is_none_or(|at| Instant::now() < at));
    if let Some((cause, _)) = refusals.get(&link.index) {
        anyhow::bail!("{cause}");
    }
    let qdiscs = &link.qdiscs;
    let paces = |journal: &Journal| replaced(journal, link.index) == Some("fq");
    if qdiscs.root_is_ours() && qdiscs.leaves().iter().all(|it| is_set_up(it, paces(journal))) {
        return Ok(false);
    }
    if !qdiscs.root_is_ours() {
        let kind = qdiscs.leaves().first().map(|leaf| leaf.kind.clone()).unwrap_or_default();
        journal.record(|originals| drop(originals.qdiscs.insert(link.index, kind)))?;
    }
    install(link, paces(journal)).map(|()| true).map_err(|error| {
        // Leave no mq without its fqs. There is none to delete if the first step failed.
        if !qdiscs.root_is_ours() {
            let _ = delete(link.index);
        }
        let cause = explain(&error);
        let retry = (error.kind() != io::ErrorKind::NotFound).then(|| Instant::now() + RETRY);
        refusals.insert(link.index, (cause.clone(), retry));
        anyhow::anyhow!(cause)
    })
}

/// An fq with no handle is the kernel's default, which lacks [`FQ_OPTIONS`].
fn is_set_up(leaf: &tc::Qdisc, paces_sockets: bool) -> bool {
    leaf.kind == "fq" && leaf.handle != 0 && leaf.paces_sockets == paces_sockets
}

/// The kind of the default qdisc that Colo's fq has taken the place of.
pub(super) fn replaced(journal: &Journal, ifindex: u32) -> Option<&str> {
    journal.originals().qdiscs.get(&ifindex).map(String::as_str)
}

pub(super) fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "this kernel has no sch_fq".into(),
        _ => format!("the kernel refused fq: {error}"),
    }
}

fn install(link: &Link, paces_sockets: bool) -> io::Result<()> {
    if link.tx_queues <= 1 {
        return add_fq(link.index, TcHandle::ROOT, OUR_HANDLE, paces_sockets);
    }
    // One fq over many queues would put every CPU behind one lock. The default mq has no handle,
    // so its children cannot be named; it takes an mq of our own.
    if !link.qdiscs.root_is_ours() {
        add(message(link.index, TcHandle::ROOT, OUR_HANDLE, "mq"))?;
    }
    // Each graft stops the device for a moment. The kernel could make all the fqs at once, as its
    // default, but it lets nobody change the options of those.
    let queues = tc::qdiscs()?.remove(&link.index).unwrap_or_default().children;
    let mut lacking = queues.iter().filter(|queue| !is_set_up(queue, paces_sockets));
    lacking.try_for_each(|leaf| {
        add_fq(link.index, TcHandle { major: OUR_HANDLE, minor: leaf.queue }, 0, paces_sockets)
    })
}

pub(super) fn add_fq(
    ifindex: u32,
    parent: TcHandle,
    handle: u16,
    paces_sockets: bool,
) -> io::Result<()> {
    let mut message = message(ifindex, parent, handle, "fq");
    let options = FQ_OPTIONS
        .into_iter()
        .chain([(SOCKET_PACING, paces_sockets.into())])
        .map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value.to_ne_bytes().into())));
    message.attributes.push(TcAttribute::Options(options.collect()));
    add(message)
}

/// Deletes Colo's root qdisc, whereupon the kernel attaches its default again.
pub(super) fn put_back(journal: &mut Journal, link: &Link) -> Result<()> {
    // The default may have been changed since the device came up. No other way gives back a
    // qdisc with no handle, so the old default is in force for the moment of the deletion.
    if let Some(kind) = journal.originals().qdiscs.get(&link.index).cloned()
        && let Ok(default) = fs::read_to_string(DEFAULT_QDISC)
        && !["noqueue", default.trim()].contains(&kind.as_str())
        && journal.record(|originals| _ = originals.default_qdisc.get_or_insert(default)).is_ok()
        && fs::write(DEFAULT_QDISC, kind).is_err()
    {
        journal.forget(|originals| originals.default_qdisc = None);
    }
    delete(link.index).with_context(|| format!("cannot remove the fq of {}", link.name))
}

/// Ends what [`put_back`] began, in this agent or in one that was killed.
pub(super) fn return_default(journal: &mut Journal) -> Result<()> {
    if let Some(default) = &journal.originals().default_qdisc {
        fs::write(DEFAULT_QDISC, default)
            .with_context(|| format!("cannot put {} back in {DEFAULT_QDISC}", default.trim()))?;
        journal.forget(|originals| originals.default_qdisc = None);
    }
    Ok(())
}

/// The kernel refuses this if the root has another handle than ours.
fn delete(ifindex: u32) -> io::Result<()> {
    let mut message = message(ifindex, TcHandle::ROOT, OUR_HANDLE, "");
    message.attributes.clear();
    netlink::request(Message::DelQueueDiscipline(message), 0)
}

fn add(message: TcMessage) -> io::Result<()> {
    netlink::request(Message::NewQueueDiscipline(message), NLM_F_CREATE | NLM_F_REPLACE)
}

pub(super) fn message(ifindex: u32, parent: TcHandle, handle: u16, kind: &str) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex.cast_signed());
    message.header.parent = parent;
    message.header.handle = TcHandle { major: handle, minor: 0 };
    message.attributes.push(TcAttribute::Kind(kind.into()));
    message
}
