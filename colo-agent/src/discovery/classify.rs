//! Walks the cgroup tree and gives each workload its class.
//!
//! A cgroup takes its class from `colo class set`, else the first rule that matches it, else from its
//! pod, else from being in the batch slice, a user's job or a session that batch has opened. Where nothing names one, each unit, container or
//! top-level cgroup is an online workload. The walk goes no deeper than some rule could match,
//! though a container may be anywhere.
//!
//! What is done to a cgroup is done to all below it. So one that holds online work is never batch:
//! it is *split*, and its other children are batch in its place.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use colo_common::{
    kernel::{MAX_DEPTH, MAX_WORKLOADS},
    units::Level,
};
use colo_core::{
    config::{self, Container, Evict, Rule, Selector, WorkloadOptions, is_user_manager},
    model::{
        BATCH_SLICE, Inventory, Pod, Pods, Runtime, Source, Workload, cgroup,
        jobs::{Job, Place, USERS},
        pod,
    },
};

use super::{Vitals, containers::Catalog};

/// Cgroups, other than slices, that only hold containers.
const GROUPS: [&str; 5] =
    ["docker", "libpod_parent", "kubepods", "kubepods/besteffort", "kubepods/burstable"];

const ROOTS_LOGINS: &str = "user.slice/user-0.slice";

/// Everything that decides a class.
pub(crate) struct Rules<'a> {
    pub overrides: &'a BTreeMap<String, Option<Level>>,
    pub config: &'a [Rule],
    pub vitals: &'a Vitals,
    pub containers: &'a Catalog,
    pub kubelet: Option<Kubelet<'a>>,
    /// By the path of a login session: its cgroup's id, and the batch workload that opened it.
    pub sessions: &'a BTreeMap<String, (u64, String)>,
    /// How many jobs are adopted from each user's own systemd.
    pub jobs_per_user: usize,
    /// Whether systemd has a file for the unit of this name.
    pub is_installed: fn(&str) -> bool,
}

/// What is known of a Kubernetes node.
#[derive(Clone, Copy)]
pub(crate) struct Kubelet<'a> {
    /// The path of `kubepods`.
    pub root: &'a str,
    pub pods: &'a Pods,
    /// `None` while pods are only to be named, whatever they ask for.
    pub config: Option<&'a config::Kubernetes>,
    /// Those in which a pod's annotations may set an objective.
    pub namespaces: &'a BTreeSet<String>,
}

impl Kubelet<'_> {
    fn holds_pods(&self, path: &str) -> bool {
        cgroup::is_within(self.root, path) || pod::is_kubelets(path)
    }
}

/// `list` gives the children of a path by name, each with its v2 id.
pub(crate) fn classify(
    rules: &Rules,
    list: impl FnMut(&str) -> BTreeMap<String, Option<u64>>,
) -> Inventory {
    let seeks_containers = rules.config.iter().any(|rule| rule.selector.needs_containers());
    let matched = vec![false; rules.config.len()];
    let has_online = rules.overrides.values().any(Option::is_none)
        || rules.config.iter().any(|rule| rule.batch_level().is_none());
    let mut walk =
        Walk { rules, list, seeks_containers, has_online, matched, found: <_>::default() };
    walk.descend("", 1, None, None);
    let Walk { matched, mut found, .. } = walk;
    let unasked = found.containers.keys().filter_map(|runtime| rules.containers.problem(*runtime));
    found.warnings.extend(unasked);
    // A user is mostly logged out, and a scheduled job is mostly not running.
    let is_expected = |rule: &Rule| match &rule.selector {
        Selector::Unit(name) => !(rules.is_installed)(&name.to_string()),
        selector => !selector.takes_cron_jobs(),
    };
    for (rule, _) in
        rules.config.iter().zip(matched).filter(|(rule, matched)| !matched && is_expected(rule))
    {
        found.warnings.push(format!(
            "{} ({}) matches nothing yet: check its spelling, unless that workload is simply not \
             running",
            rule.describe(),
            rule.selector
        ));
    }
    if found.workloads.len() >= MAX_WORKLOADS as usize {
        found.warnings.push(format!(
            "there are {} workloads, and the packet path tells {} apart, batch first: use rules \
             that name their parents",
            found.workloads.len(),
            MAX_WORKLOADS - 1
        ));
    }
    found
}

struct Walk<'a, F> {
    rules: &'a Rules<'a>,
    list: F,
    seeks_containers: bool,
    /// Whether any rule or override asks for the online class.
    has_online: bool,
    matched: Vec<bool>,
    found: Inventory,
}

impl<'a, F: FnMut(&str) -> BTreeMap<String, Option<u64>>> Walk<'a, F> {
    /// If `parent` is split, `split` is the batch workload that it would have been.
    fn descend(
        &mut self,
        parent: &str,
        depth: u32,
        outer: Option<&Workload>,
        split: Option<&Workload>,
    ) {
        for (name, id) in (self.list)(parent) {
            let path = if parent.is_empty() { name } else { format!("{parent}/{name}") };
            let kubelet = self.rules.kubelet;
            let uid = kubelet.and_then(|_| pod::uid_at(&path));
            let pod = kubelet.zip(uid.as_ref()).and_then(|(kubelet, uid)| kubelet.pods.get(uid));
            let is_group = (path.ends_with(".slice") && uid.is_none())
                || GROUPS.contains(&path.as_str())
                || kubelet.is_some_and(|kubelet| kubelet.holds_pods(&path));
            let container = self.container_at(&path);
            let asked = self.asked_for(&path, container);
            let asked = match split {
                Some(split)
                    if !asked
                        .is_some_and(|it| it.0.is_some() || self.is_exception(it.1, parent)) =>
                {
                    (path != ROOTS_LOGINS).then_some((split.level, split.source))
                }
                _ => asked,
            };
            let mut options = self.options_of(&path, container, pod, outer);
            if let Some(split) = split.filter(|it| asked == Some((it.level, it.source))) {
                options = split.options;
            }
            let is_whole = cgroup::is_within(&path, BATCH_SLICE)
                || uid.is_some()
                || outer.is_some_and(|it| it.level.is_some())
                || kubelet.is_some_and(|kubelet| kubelet.holds_pods(&path));
            let job = self.job_at(&path, id, outer);
            let asked = match job {
                Some((level, source, own)) => {
                    options = own.or(options);
                    // Only `colo class set` outranks what its own user or job has asked for.
                    asked
                        .filter(|(_, source)| *source == Source::Override)
                        .or(Some((Some(level), source)))
                }
                None => asked,
            };
            if let Some(job) = Job::at(&path).filter(|job| job.place == Place::BatchSlice) {
                options.evict = job.evict.or(options.evict);
            }
            if let Some((level @ Some(_), source)) = asked.filter(|_| !is_whole && job.is_none())
                && let Some(online) = self.online_below(&path, &path, depth)
            {
                let whole = Workload { path, id, name: None, pod: None, level, source, options };
                self.split(&whole, &online, depth);
                continue;
            }
            let class = self.class_of(&path, asked, pod, outer);
            // What cannot be split off keeps batch's rank, but is never paused or killed.
            if class.is_some_and(|(level, _)| level.is_some()) && path != BATCH_SLICE {
                let is_online = |(level, source): (Option<Level>, _)| {
                    level.is_none() && self.is_exception(source, parent)
                };
                if asked.is_some_and(is_online) || self.online_below(&path, &path, depth).is_some()
                {
                    (options.evict, options.pause) = (Some(Evict::Never), Some(false));
                }
            }
            // Until it has a sandbox the kubelet may be writing its weight, which an idle cgroup
            // would refuse. And until it is known, it could be one that is never batch.
            if uid.is_some()
                && class.is_some_and(|(level, _)| level.is_some())
                && ((self.list)(&path).is_empty() || pod.is_none())
            {
                continue;
            }
            let class = class.or((outer.is_none() && !is_group).then_some((None, Source::Default)));
            let name = self.rules.containers.name_of(&path).filter(|_| may_hold_containers(parent));
            let name = name.map(Into::into).or(pod.map(Pod::title));
            let asking = pod.zip(kubelet.and_then(|kubelet| kubelet.config));
            self.found
                .warnings
                .extend(asking.iter().flat_map(|(pod, config)| pod.warnings(config)));
            let objectives =
                asking.zip(kubelet).map(|((pod, _), it)| pod.objectives(it.namespaces));
            match objectives.filter(|_| class.is_some_and(|(level, _)| level.is_none())) {
                Some(Ok((slowdown, latency))) => {
                    (options.slowdown, options.latency) =
                        (options.slowdown.or(slowdown), options.latency.or(latency));
                }
                Some(Err(why)) => self.found.warnings.push(why),
                None => {}
            }
            let workload = class.map(|(level, source)| Workload {
                path: path.clone(),
                id,
                name,
                pod: pod.cloned().map(Arc::new),
                level,
                source,
                options,
            });
            self.found.workloads.extend(workload.clone());
            let inner = workload.as_ref().or(outer);
            if depth < MAX_DEPTH
                && (inner.is_none() || Place::is_at_or_below(&path) || self.may_match_below(&path))
            {
                self.descend(&path, depth + 1, inner, None);
            }
        }
    }

    /// What `path` gets from being a user's job, or a session that batch work has opened.
    fn job_at(
        &mut self,
        path: &str,
        id: Option<u64>,
        outer: Option<&Workload>,
    ) -> Option<(Level, Source, WorkloadOptions)> {
        if let Some((_, origin)) = self.rules.sessions.get(path).filter(|(own, _)| id == Some(*own))
        {
            if let Some(origin) =
                self.found.workloads.iter().find(|workload| workload.path == *origin)
            {
                return Some((
                    origin.level?,
                    Source::Session,
                    WorkloadOptions::default().or(origin.options),
                ));
            }
            return self.session_of(origin);
        }
        let job = Job::at(path).filter(|job| job.place != Place::BatchSlice)?;
        let siblings = self.found.workloads.iter().rev();
        let siblings =
            siblings.take_while(|other| cgroup::is_within(&other.path, cgroup::parent(path)));
        if matches!(job.place, Place::UserManager(_))
            && siblings.filter(|other| other.source == Source::Job).count()
                >= self.rules.jobs_per_user
        {
            return None;
        }
        // A user gains nothing over what a rule gives all of their work.
        let outer = outer.and_then(|outer| Some((outer.level?, outer.options.evict())));
        let level = outer.map_or(job.level, |(level, _)| job.level.min(level));
        let evict = job.evict.map(|evict| outer.map_or(evict, |(_, least)| evict.max(least)));
        Some((level, Source::Job, WorkloadOptions { evict, ..WorkloadOptions::default() }))
    }

    /// What a session gets from an origin that the walk has yet to reach, or whose cgroup has gone
    /// with the process that opened the session.
    fn session_of(&mut self, origin: &str) -> Option<(Level, Source, WorkloadOptions)> {
        let options = cgroup::ancestors(origin)
            .fold(self.options_of(origin, None, None, None), |inner, path| {
                inner.or(self.options_of(path, None, None, None))
            });
        let mut options = WorkloadOptions::default().or(options);
        let own = self.asked_for(origin, None).and_then(|(level, _)| level);
        let outer = cgroup::ancestors(origin).find_map(|path| self.asked_for(path, None));
        let outer = outer.and_then(|(level, _)| level);
        let Some(job) = Job::at(origin) else {
            return Some((own.or(outer)?, Source::Session, options));
        };
        // As for the job itself, a user gains nothing over a rule.
        let bound = outer.filter(|_| job.place != Place::BatchSlice);
        let evict = job.evict.map(|evict| bound.map_or(evict, |_| evict.max(options.evict())));
        options.evict = evict.or(options.evict);
        let level = own.unwrap_or(bound.map_or(job.level, |bound| job.level.min(bound)));
        Some((level, Source::Session, options))
    }

    /// `whole` was to be batch, but holds `online`.
    fn split(&mut self, whole: &Workload, online: &str, depth: u32) {
        let (source, options) = (Source::Default, WorkloadOptions::default());
        let rest = Workload { level: None, source, options, ..whole.clone() };
        self.found.workloads.push(rest.clone());
        let (by, path) =
            (whole.source.describe(self.rules.config).unwrap_or_default(), &whole.path);
        let note = format!(
            "{by} makes {path} batch, but {online} is online: so only the other cgroups in it are \
             batch, and not its own processes"
        );
        self.found.split.push((path.clone(), note));
        self.descend(path, depth + 1, Some(&rest), Some(whole));
    }

    /// A cgroup below `path` that is asked to be online, as an exception to `top`.
    fn online_below(&mut self, top: &str, path: &str, depth: u32) -> Option<String> {
        // Root must be able to log in, and that cgroup is made only then.
        if path == USERS {
            return Some(ROOTS_LOGINS.into());
        }
        if !self.has_online || depth >= MAX_DEPTH || !self.may_match_below(path) {
            return None;
        }
        (self.list)(path).into_keys().find_map(|name| {
            let child = format!("{path}/{name}");
            let container = self.container_at(&child);
            match self.asked_for(&child, container) {
                Some((None, source)) if self.is_exception(source, top) => Some(child),
                _ => self.online_below(top, &child, depth + 1),
            }
        })
    }

    /// A rule that matches `above` too, as `**` does, makes no exception to it.
    fn is_exception(&self, source: Source, above: &str) -> bool {
        !matches!(source, Source::Rule { index } if self.rules.config[index].selector.matches(above, None))
    }

    /// Notes the container whose own cgroup `path` is, and gives what is known of it.
    fn container_at(&mut self, path: &str) -> Option<&'a Container> {
        let (runtime, id) = Runtime::of_cgroup(cgroup::name(path))
            .filter(|_| self.seeks_containers && may_hold_containers(cgroup::parent(path)))?;
        self.found.containers.entry(runtime).or_default().insert(id.into());
        self.rules.containers.get(runtime, id)
    }

    /// The class that `path` gets in its own right, if any.
    fn class_of(
        &mut self,
        path: &str,
        asked: Option<(Option<Level>, Source)>,
        pod: Option<&Pod>,
        outer: Option<&Workload>,
    ) -> Option<(Option<Level>, Source)> {
        let in_slice = (path == BATCH_SLICE || cgroup::parent(path) == BATCH_SLICE).then(|| {
            (Some(Job::at(path).map(|job| job.level).unwrap_or_default()), Source::BatchSlice)
        });
        let kubelet = self.rules.kubelet;
        let of_pod = pod.zip(kubelet.and_then(|it| it.config));
        let of_pod =
            of_pod.and_then(|(pod, config)| Some((Some(pod.batch_level(config)?), Source::Pod)));
        let (level, source) = asked.or(of_pod).or(in_slice)?;
        let pod = pod.or(outer.and_then(|outer| outer.pod.as_deref()));
        let by = source.describe(self.rules.config).unwrap_or_default();
        let is_job = matches!(source, Source::Job | Source::Session);
        let refusal = match (level, outer) {
            // A `**` goes on matching below a workload, and that is still one workload.
            (_, Some(outer)) if matches!(source, Source::Rule { .. }) && source == outer.source => {
                return in_slice;
            }
            // An exception made for a cgroup covers what is below it.
            (Some(_), Some(outer)) if outer.level.is_none() && outer.source < source && !is_job => {
                return None;
            }
            // One warning is enough for a rule that covers the slice and its jobs.
            (None, _)
                if path != BATCH_SLICE
                    && cgroup::is_within(path, BATCH_SLICE)
                    && self.asked_for(BATCH_SLICE, None) == Some((level, source)) =>
            {
                return in_slice;
            }
            (None, _) if path == BATCH_SLICE => format!(
                "{by} makes {path} online, but it is always batch: move the work out of it, or \
                 use `colo off`"
            ),
            (None, Some(outer)) if outer.level.is_some() => format!(
                "{by} makes {path} online, but it is inside the batch workload {} and shares its \
                 rank: move it out",
                outer.path
            ),
            (Some(_), _)
                if !is_job && (path == ROOTS_LOGINS || cgroup::parent(path) == ROOTS_LOGINS) =>
            {
                format!(
                    "{by} would make {path} batch, but root's logins must never be slowed: start the \
                 work with `colo run`"
                )
            }
            (Some(_), _) if let Some(vital) = self.rules.vitals.within(path) => format!(
                "{by} would make {path} batch, but it holds {vital}, which must never be \
                 slowed: name the batch work's own cgroup"
            ),
            (Some(_), _) if let Some(why) = pod.and_then(|pod| pod.exemption.as_ref()) => {
                format!("{by} would make {path} batch, but {why}: leave it out")
            }
            (Some(_), _) if kubelet.is_some_and(|kubelet| kubelet.holds_pods(path)) => format!(
                "{by} would make {path} batch, and with it every pod that comes to run there: \
                 label the pods instead"
            ),
            _ => return Some((level, source)),
        };
        self.found.refused.push((path.into(), refusal));
        in_slice.filter(|_| level.is_none())
    }

    fn asked_for(
        &mut self,
        path: &str,
        container: Option<&Container>,
    ) -> Option<(Option<Level>, Source)> {
        let mut first = self.rules.overrides.get(path).map(|level| (*level, Source::Override));
        for (index, rule) in self.rules.config.iter().enumerate() {
            if rule.selector.matches(path, container) {
                self.matched[index] = true;
                let level = rule.batch_level();
                first.get_or_insert((level, Source::Rule { index }));
            }
        }
        first
    }

    /// A rule's `evict = "never"` holds even where `colo class set` has given the class.
    fn options_of(
        &self,
        path: &str,
        container: Option<&Container>,
        pod: Option<&Pod>,
        outer: Option<&Workload>,
    ) -> WorkloadOptions {
        let rule = self.rules.config.iter().find(|rule| rule.selector.matches(path, container));
        let mut own = rule.map(|rule| rule.options).unwrap_or_default();
        if let Some((pod, config)) = pod.zip(self.rules.kubelet.and_then(|it| it.config)) {
            let asked = pod.options(config);
            let (egress, ingress) = (own.egress.or(asked.egress), own.ingress.or(asked.ingress));
            own = WorkloadOptions { egress, ingress, ..own.or(asked) };
        }
        outer.map_or(own, |outer| own.or(outer.options))
    }

    fn may_match_below(&self, path: &str) -> bool {
        let below = format!("{path}/");
        let mut overrides = self.rules.overrides.range(below.clone()..);
        overrides.next().is_some_and(|(cgroup, _)| cgroup.starts_with(&below))
            || self.rules.config.iter().any(|rule| rule.selector.may_match_below(path))
            || (self.seeks_containers && may_hold_containers(path))
    }
}

/// The host's runtimes know nothing of nested or rootless containers, or of the kubelet's.
fn may_hold_containers(path: &str) -> bool {
    !path.split('/').any(|name| {
        Runtime::of_cgroup(name).is_some() || is_user_manager(name) || name.contains("kubepods")
    })
}

#[cfg(test)]
pub(super) mod tests;
