//! Many groups wait for too little room, while faults strike. How many are left partly bound?

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Case, Group, Refusal, STUCK, WHOLE_NODE, case::text, group::LABEL};
use crate::cluster::{
    Daemon,
    extender::{NODES, Pod, Rig},
};

const NAME: &str = "contention";
const SEED: u64 = 1;
const MILLICORES: u32 = 500;
const PODS_A_NODE: usize = (WHOLE_NODE / MILLICORES) as usize;
/// There is room for one pod in this many.
const CROWDING: usize = 4;
/// The groups that have a member whose bind is refused. They are old, so they get a turn.
const REFUSED: [usize; 2] = [5, 15];
/// How often each kind of fault strikes.
const ROUNDS: usize = 2;
/// How long a fault waits for its moment.
const AMBUSH: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// This many looks span more than the time that a commit has.
const LOOKS: usize = 4;
const LONGEST_WATCH: Duration = Duration::from_secs(480);

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub groups: usize,
    pub stock: bool,
    pub has_faults: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub pods: usize,
    /// For how many pods.
    pub room: usize,
    pub whole: usize,
    pub pods_of_whole: usize,
    pub partly_bound: usize,
    pub pods_of_partly_bound: usize,
    /// Whether binding had stopped, with no group in line, when the groups were counted.
    pub settled: bool,
    /// From the start of the extender to the first look that found all that were bound in the end.
    pub seconds_to_fill: f64,
}

struct Contest {
    /// Unless the scheduler is `colo`.
    stock: Option<Daemon>,
    rig: Rig,
    pods: Vec<Pod>,
    /// How many there have been.
    nodes: usize,
    random: Rng,
}

pub fn measure(run: Run) -> Result<Figures> {
    let mut random = Rng::with_seed(SEED);
    let sizes: Vec<_> = (0..run.groups).map(|at| group_size(at, &mut random)).collect();
    let rig = Rig::idle()?;
    let case = Case::open(&rig, NAME)?;
    let mut pods = populate(case, &sizes, &mut random)?;
    if run.stock {
        pods = pods.into_iter().map(Pod::for_stock_scheduler).collect();
    } else {
        pods = pods.into_iter().map(Pod::gated).collect();
    }
    let nodes = pods.len() / CROWDING / PODS_A_NODE;
    case.add_nodes(0..nodes)?;
    if run.has_faults {
        Refusal::AfterRehearsal.impose(case)?;
    }
    case.flood(pods.iter().cloned())?;

    let (mut contest, began) = (Contest { stock: None, rig, pods, nodes, random }, Instant::now());
    if run.stock {
        contest.stock = Some(contest.rig.start_stock_scheduler()?);
    } else {
        contest.rig.start_extender()?;
        contest.rig.start_scheduler()?;
    }
    for _ in (0..ROUNDS).filter(|_| run.has_faults) {
        contest.replace_member()?;
        contest.replace_node()?;
        contest.kill_scheduler()?;
        contest.kill_extender()?;
    }
    count(contest.case(), &sizes, nodes * PODS_A_NODE, began)
}
crate::scenario!(measure);

/// From 2 to 64, with each doubling as likely as the next. The first two are the extremes.
fn group_size(at: usize, random: &mut Rng) -> usize {
    let least = 2_usize << random.u32(0..5);
    [2, 64].get(at).copied().unwrap_or_else(|| random.usize(least..=2 * least))
}

fn group_name(at: usize) -> String {
    format!("group-{at:03}")
}

/// Creates the groups, and gives their members in random order, by name too.
fn populate(case: Case, sizes: &[usize], random: &mut Rng) -> Result<Vec<Pod>> {
    let mut pods = Vec::new();
    for (at, &size) in sizes.iter().enumerate() {
        let name = group_name(at);
        let group = Group::create(case, &name, size)?;
        for nth in 0..size {
            let is_stuck = nth == 0 && REFUSED.contains(&at);
            let prefix = if is_stuck { STUCK } else { "pod" };
            let name = format!("{prefix}-{:08x}-{at}-{nth}", random.u32(..));
            pods.push(group.member(&name, MILLICORES));
        }
    }
    random.shuffle(&mut pods);
    Ok(pods)
}

impl Contest {
    fn case(&self) -> Case<'_> {
        Case { rig: &self.rig, name: NAME }
    }

    /// The rest of the next line of the extender's log that has `words`, if one comes soon.
    fn next_line(&self, words: &str) -> Result<Option<String>> {
        if self.stock.is_some() {
            thread::sleep(AMBUSH / 3);
            return Ok(None);
        }
        let (seen, started) = (self.case().log()?.len(), Instant::now());
        while started.elapsed() < AMBUSH {
            let log = self.case().log()?;
            let found = log.get(seen..).and_then(|new| new.split_once(words)?.1.split_once('\n'));
            if let Some((rest, _)) = found {
                return Ok(Some(rest.to_owned()));
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(None)
    }

    /// The next pod to be parked and its node, or else any pod and any node.
    fn target(&mut self) -> Result<(Pod, String)> {
        let line = self.next_line(&self.case().parked())?.unwrap_or_default();
        let words: Vec<_> = line.split_whitespace().collect();
        let (any_pod, any_node) =
            (self.random.usize(..self.pods.len()), self.random.usize(..self.nodes));
        let parked = self.pods.iter().find(|pod| words.first() == Some(&pod.name()));
        let node = words.get(2).map_or_else(|| self.case().node(any_node), |it| (*it).to_owned());
        Ok((parked.unwrap_or(&self.pods[any_pod]).clone(), node))
    }

    /// Spares one that is bound, whose loss would split its group under any scheduler.
    fn replace_member(&mut self) -> Result<()> {
        let (pod, _) = self.target()?;
        let path = self.case().path(&format!("pods/{}", pod.name()));
        let Some(found) = self.rig.find(&path)?.filter(|it| it["spec"]["nodeName"].is_null())
        else {
            return Ok(());
        };
        let version = &found["metadata"]["resourceVersion"];
        let unchanged = json!({
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "preconditions": {"resourceVersion": version},
        });
        if self.rig.send("DELETE", &path, Some(&unchanged))?.0 < 300 {
            self.case().submit([pod])?;
        }
        Ok(())
    }

    /// The pods that were bound to it stay, and count as bound.
    fn replace_node(&mut self) -> Result<()> {
        let path = format!("{NODES}/{}", self.target()?.1);
        if self.rig.find(&path)?.is_some() {
            self.rig.delete(&path)?;
            self.case().add_nodes(self.nodes..self.nodes + 1)?;
            self.nodes += 1;
        }
        Ok(())
    }

    fn kill_scheduler(&mut self) -> Result<()> {
        self.next_line("committing the pod group")?;
        if self.stock.take().is_none() {
            return self.rig.start_scheduler();
        }
        self.stock = Some(self.rig.start_stock_scheduler()?);
        Ok(())
    }

    fn kill_extender(&mut self) -> Result<()> {
        self.next_line("committing the pod group")?;
        if self.stock.is_none() { self.rig.start_extender() } else { Ok(()) }
    }
}

/// How many members of each group are bound.
fn look(case: Case, groups: usize) -> Result<Vec<usize>> {
    let mut bound = BTreeMap::<String, usize>::new();
    for pod in case.rig.list(&case.path("pods?fieldSelector=spec.nodeName!="))? {
        if !text(&pod["metadata"]["name"]).starts_with("colo-bell-") {
            *bound.entry(text(&pod["metadata"]["labels"][LABEL]).to_owned()).or_default() += 1;
        }
    }
    Ok((0..groups).map(|at| bound.get(&group_name(at)).copied().unwrap_or(0)).collect())
}

/// A group is partly bound if it is at each of the last looks, so a commit under way is not.
fn count(case: Case, sizes: &[usize], room: usize, started: Instant) -> Result<Figures> {
    let mut looks = vec![look(case, sizes.len())?];
    let (mut settled, mut filled) = (false, started.elapsed());
    while looks.len() < LOOKS || (!settled && started.elapsed() < LONGEST_WATCH) {
        thread::sleep(LOOK_EVERY);
        if let Ok(extender) = case.rig.extender() {
            extender.check()?;
        }
        looks.insert(0, look(case, sizes.len())?);
        looks.truncate(LOOKS);
        if looks[0] != looks[1] {
            filled = started.elapsed();
        }
        settled = looks.iter().all(|it| *it == looks[0])
            && case.rig.list(&case.groups())?.iter().all(|it| it["status"]["reason"] != "Queued");
    }
    let mut figures = Figures {
        pods: sizes.iter().sum(),
        room,
        whole: 0,
        pods_of_whole: 0,
        partly_bound: 0,
        pods_of_partly_bound: 0,
        settled,
        seconds_to_fill: filled.as_secs_f64(),
    };
    for (at, &size) in sizes.iter().enumerate() {
        if looks[0][at] == size {
            figures.whole += 1;
            figures.pods_of_whole += size;
        } else if looks.iter().all(|it| (1..size).contains(&it[at])) {
            figures.partly_bound += 1;
            figures.pods_of_partly_bound += looks[0][at];
        }
    }
    Ok(figures)
}
