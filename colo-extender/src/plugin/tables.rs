//! The plugin's tables, from objects that have been read.

use std::{cmp::Reverse, collections::BTreeMap, io::Write};

use colo_common::{
    cluster::{Amounts, Node, NodeReport, Pod, Report, STALE_AFTER, names},
    units::format_bytes,
};
use jiff::Timestamp;
use kube::ResourceExt;
use tabwriter::TabWriter;

use super::why;
use crate::gang::{
    Namespace, PodGroup,
    quota::{Quota, ResourceQuota, UNLIMITED},
    weight_of,
};

/// Others' text must not drive the terminal, or break a line.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn table(header: &str, rows: impl IntoIterator<Item = Vec<String>>, if_empty: &str) -> String {
    let lines = Vec::from_iter(
        rows.into_iter()
            .map(|row| Vec::from_iter(row.iter().map(|cell| plain(cell))).join("\t") + "\n"),
    );
    if lines.is_empty() {
        return format!("{if_empty}\n");
    }
    let mut writer = TabWriter::new(Vec::new());
    // A vector takes any write.
    let _ = write!(writer, "{}\n{}", header.replace(' ', "\t"), lines.concat());
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

pub fn cores(millicores: u64) -> String {
    if millicores == UNLIMITED {
        "-".into()
    } else {
        (millicores.div_ceil(10) as f64 / 100.0).to_string()
    }
}

pub fn bytes(amount: u64) -> String {
    if amount == UNLIMITED { "-".into() } else { format_bytes(amount) }
}

/// CPU's three cells, and then memory's.
fn cells(amounts: [Amounts; 3]) -> impl Iterator<Item = String> {
    amounts
        .map(|amounts| cores(amounts.cpu))
        .into_iter()
        .chain(amounts.map(|amounts| bytes(amounts.memory)))
}

pub fn age(pod: &Pod, now: Timestamp) -> String {
    match pod
        .creation_timestamp()
        .map_or(0, |created| (now.as_second() - created.0.as_second()).max(0))
    {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}

fn fresh(report: &NodeReport, now: Timestamp) -> Option<&Report> {
    report
        .status
        .as_ref()
        .filter(|status| now.duration_since(status.heartbeat).unsigned_abs() < STALE_AFTER)
}

pub fn nodes(nodes: &[Node], reports: &[NodeReport], pods: &[Pod], now: Timestamp) -> String {
    let reports =
        BTreeMap::from_iter(reports.iter().map(|report| (report.name_any(), fresh(report, now))));
    let mut booked = BTreeMap::<&str, Amounts>::new();
    for (pod, node) in pods.iter().filter_map(|pod| Some((pod, pod.spec.node_name.as_deref()?))) {
        let sum = booked.entry(node).or_default();
        *sum = *sum + pod.batch_requests();
    }
    let mut rows = Vec::new();
    for node in nodes {
        let (name, lendable) = (node.name_any(), node.status.allocatable.batch());
        let report = reports.get(&name).copied();
        let (state, used) = match report.flatten() {
            Some(report) if report.interference.is_some() => ("Interference".into(), Some(report)),
            Some(report) => (format!("{:?}", report.state), Some(report)),
            None if report.is_none() && lendable.is_zero() => continue,
            None => ("NoReport".into(), None),
        };
        let used = used.map_or(Amounts { cpu: UNLIMITED, memory: UNLIMITED }, |report| Amounts {
            cpu: report.cpu.batch,
            memory: report.memory.batch,
        });
        let booked = booked.get(name.as_str()).copied().unwrap_or_default();
        rows.push((name, state, [lendable, booked, used]));
    }
    let known =
        |amounts: Amounts| if amounts.cpu == UNLIMITED { Amounts::default() } else { amounts };
    let total = [0, 1, 2].map(|at| rows.iter().map(|(.., amounts)| known(amounts[at])).sum());
    rows.extend((rows.len() > 1).then(|| ("(all)".into(), String::new(), total)));
    let rows = rows
        .into_iter()
        .map(|(name, state, amounts)| [name, state].into_iter().chain(cells(amounts)).collect());
    table(
        "NODE STATE CPU-LENT BOOKED USED MEMORY-LENT BOOKED USED",
        rows,
        "No node lends, and none has a NodeReport.",
    )
}

pub struct Borrowers<'a> {
    pub pods: &'a [Pod],
    pub reports: &'a [NodeReport],
    pub quotas: &'a [ResourceQuota],
    pub namespaces: &'a [Namespace],
}

impl Borrowers<'_> {
    pub fn table(&self, nodes: &[Node], only: Option<&str>, now: Timestamp) -> String {
        // By namespace: its quota, what it has booked and what it uses, and how many pods wait.
        let mut all = BTreeMap::<String, ([Amounts; 3], usize)>::new();
        let empty = (
            [Amounts { cpu: UNLIMITED, memory: UNLIMITED }, Amounts::default(), Amounts::default()],
            0,
        );
        for (object, quota) in
            self.quotas.iter().filter_map(|object| Some((object, Quota::of(object)?)))
        {
            let ([hard, ..], _) =
                all.entry(object.namespace().unwrap_or_default()).or_insert(empty);
            *hard = hard.zip(quota.hard, u64::min);
        }
        for pod in self.pods.iter().filter(|pod| !pod.batch_requests().is_zero()) {
            let ([_, booked, _], waiting) =
                all.entry(pod.namespace().unwrap_or_default()).or_insert(empty);
            match pod.spec.node_name {
                Some(_) => *booked = *booked + pod.batch_requests(),
                None => *waiting += 1,
            }
        }
        for part in self
            .reports
            .iter()
            .filter_map(|report| fresh(report, now))
            .flat_map(|report| &report.namespaces)
        {
            let ([.., used], _) = all.entry(part.name.clone()).or_insert(empty);
            *used = *used + Amounts { cpu: part.cpu, memory: part.memory };
        }
        let lent: Amounts = nodes.iter().map(|node| node.status.allocatable.batch()).sum();
        let weights =
            BTreeMap::from_iter(self.namespaces.iter().map(|namespace| {
                (namespace.name_any(), namespace.annotations().get(names::WEIGHT))
            }));
        let rows = all.into_iter().filter(|(name, _)| only.is_none_or(|only| only == name)).map(
            |(name, (amounts, waiting))| {
                let weight =
                    weights.get(&name).and_then(|written| weight_of((*written)?)).unwrap_or(1.0);
                let parts = [(amounts[1].cpu, lent.cpu), (amounts[1].memory, lent.memory)]
                    .into_iter()
                    .filter(|(_, lent)| *lent > 0);
                let share =
                    parts.map(|(booked, lent)| booked as f64 / lent as f64).fold(0.0, f64::max);
                [name, weight.to_string(), format!("{:.0}%", share * 100.0), waiting.to_string()]
                    .into_iter()
                    .chain(cells(amounts))
                    .collect()
            },
        );
        table(
            "NAMESPACE WEIGHT SHARE WAIT CPU-MAX BOOKED USED MEM-MAX BOOKED USED",
            rows,
            "No namespace has a batch pod or a batch quota.",
        )
    }
}

/// One row for each pod group, and for the pods of one controller that wait for the same reason.
pub fn queue(pods: &[Pod], groups: &[PodGroup], now: Timestamp) -> String {
    let reasons =
        BTreeMap::from_iter(groups.iter().filter_map(|group| {
            Some(((group.namespace(), group.name_any()), group.status.as_ref()?))
        }));
    let mut entries = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in
        pods.iter().filter(|pod| !pod.has_ended() && pod.metadata.deletion_timestamp.is_none())
    {
        let name = match (pod.group(), pod.controller()) {
            (Some(group), _) => format!("podgroup/{group}"),
            (_, Some(owner)) => format!("{}/{}", owner.kind.to_lowercase(), owner.name),
            _ => format!("pod/{}", pod.name_any()),
        };
        let status =
            pod.group().and_then(|group| reasons.get(&(pod.namespace(), group.into()))).copied();
        entries
            .entry((pod.namespace().unwrap_or_default(), name, why::reason(pod, status)))
            .or_default()
            .push(pod);
    }
    let mut entries = Vec::from_iter(entries);
    entries.iter_mut().for_each(|(_, pods)| pods.sort_by_key(|pod| pod.creation_timestamp()));
    entries.sort_by_key(|(_, pods)| (Reverse(pods[0].spec.priority), pods[0].creation_timestamp()));
    let rows = entries.into_iter().map(|((namespace, name, reason), pods)| {
        let Amounts { cpu, memory } = pods.iter().map(|pod| pod.batch_requests()).sum();
        vec![
            namespace,
            name,
            pods.len().to_string(),
            cores(cpu),
            bytes(memory),
            age(pods[0], now),
            reason,
        ]
    });
    table("NAMESPACE NAME PODS CPU MEMORY AGE REASON", rows, "No pod waits for the scheduler colo.")
}

#[test]
fn a_cell_cannot_drive_the_terminal_or_add_a_column() {
    assert_eq!(
        table("A B", [vec!["\u{1b}[2J\tx\n".into(), "1".into()]], ""),
        "A        B\n [2J x   1\n"
    );
    assert_eq!([0, 1, 250, 8000].map(cores), ["0", "0.01", "0.25", "8"]);
}
