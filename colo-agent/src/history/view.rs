//! Answers `colo profile`. With 512 applications the answer is a few MiB at most.

use std::collections::BTreeMap;

use colo_common::cluster::{AppProfile, NamespaceUse};
use colo_core::{
    model::names,
    policy::whole,
    profile::{
        application,
        forecast::STEP,
        history::{APPLICATION_STEPS, Application, DAY, Series},
        usage::{Classes, Each, Figure, Usage},
    },
};
use jiff::Timestamp;

use super::{
    forecasts::RESOURCES,
    sampler::{Followed, Subject},
    worker::Live,
};
use crate::api::{
    profile::{MAX_WORKLOADS, Normal, POINTS, Profile, Profiles, Use},
    protocol::Response,
};

/// How many applications a `NodeReport` names.
const MAX_REPORTED: usize = 32;

impl Live {
    /// Of pods' applications: those that run first, and then the most intense. In order of name.
    pub(super) fn cluster_profiles(&self) -> Vec<AppProfile> {
        let running = self.sampler.applications();
        let all = self.history.applications.iter().filter_map(|(name, it)| {
            let (title, intensity) = (application::in_cluster(name)?, it.intensity());
            let seconds = whole(it.series.seconds());
            let profile = AppProfile { name: title.into(), intensity: intensity.known(), seconds };
            Some((running.contains(name.as_str()), intensity.size(), profile))
        });
        let mut all: Vec<_> = all.collect();
        all.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
        let mut kept: Vec<_> = all.into_iter().take(MAX_REPORTED).map(|it| it.2).collect();
        kept.sort_by(|a, b| a.name.cmp(&b.name));
        kept
    }

    pub(super) fn namespaces(&self) -> Vec<NamespaceUse> {
        let mut all = BTreeMap::<&str, NamespaceUse>::new();
        for Followed { subject, usage, .. } in
            self.sampler.running().filter(|followed| followed.subject.is_batch)
        {
            let Some((name, _)) =
                application::in_cluster(&subject.application).and_then(|name| name.split_once('/'))
            else {
                continue;
            };
            let used = |resource, unit: f64| {
                usage
                    .and_then(|usage| usage[resource])
                    .map_or(0, |figure| whole(figure.value * unit))
            };
            let sum = all.entry(name).or_insert_with(|| NamespaceUse {
                name: name.into(),
                cpu: 0,
                memory: 0,
            });
            (sum.cpu, sum.memory) =
                (sum.cpu + used(RESOURCES[0], 1e3), sum.memory + used(RESOURCES[1], 1.0));
        }
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by_key(|used| std::cmp::Reverse(used.cpu));
        all.truncate(MAX_REPORTED);
        all
    }

    pub(super) fn answer(&self, asked: Option<&str>) -> Response {
        let only = match asked.map(|asked| self.resolve(asked)).transpose() {
            Ok(only) => only,
            Err(message) => return Response::Invalid { message },
        };
        let (node, now) = (&self.history.node, self.sampler.usage);
        let reach = if only.is_some() { APPLICATION_STEPS } else { DAY };
        let width = (node.whole.age(self.history.step()) + 1).min(reach).div_ceil(POINTS);

        let mut running = BTreeMap::<&str, Vec<_>>::new();
        for followed in self.sampler.running() {
            running.entry(&followed.subject.application).or_default().push(followed);
        }
        let wanted = self.history.applications.iter();
        let wanted = wanted.filter(|(name, _)| only.is_none_or(|only| only == *name));
        let profiles = wanted.map(|(name, application)| {
            let instances = running.remove(name.as_str()).unwrap_or_default();
            let listed = instances.iter().take(if only.is_some() { MAX_WORKLOADS } else { 0 });
            let workloads = listed.map(|it| it.subject.path.clone()).collect();
            Profile { workloads, ..self.profile(name, application, &instances, width) }
        });
        let mut applications: Vec<_> = profiles.collect();
        applications.sort_by(|a, b| {
            let size = b.intensity.size().total_cmp(&a.intensity.size());
            (a.instances == 0).cmp(&(b.instances == 0)).then(size)
        });
        Response::Profiles(Box::new(Profiles {
            forecast: self.health(),
            time: Timestamp::now(),
            seconds_per_point: width as u64 * STEP.unsigned_abs(),
            node: Classes {
                whole: self.usage(&node.whole, now.whole, width),
                online: self.usage(&node.online, now.online, width),
                batch: self.usage(&node.batch, now.batch, width),
            },
            outlook: self.outlook,
            applications,
            warnings: self.warnings(),
        }))
    }

    /// The application of this name, or that of a workload by any of its names.
    fn resolve<'a>(&'a self, asked: &'a str) -> Result<&'a str, String> {
        let is_known = |name: &str| self.history.applications.contains_key(name);
        let is_meant = |subject: &&Subject| {
            names::is_named(&subject.path, subject.container.as_deref(), asked.trim_matches('/'))
        };
        let meant = self.input.subjects.iter().filter(is_meant).map(|it| it.application.as_str());
        let candidates: Vec<_> = [asked].into_iter().chain(meant).collect();
        if let Some(name) = candidates.iter().copied().find(|name| is_known(name)) {
            return Ok(name);
        }
        if candidates.len() > 1 {
            return Err(format!(
                "{asked} has no profile yet: it gets one once it has run for a second"
            ));
        }
        let likeness = |name: &&String| strsim::jaro_winkler(asked, name);
        let names = self.history.applications.keys();
        let nearest = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let hint = nearest.filter(|it| likeness(it) > 0.8).map(|it| format!("did you mean {it}? "));
        Err(format!(
            "{asked} has no profile: {}`colo profile` lists them",
            hint.unwrap_or_default()
        ))
    }

    fn profile(
        &self,
        name: &str,
        application @ Application { series, baselines, .. }: &Application,
        instances: &[&Followed],
        width: usize,
    ) -> Profile {
        let now = Each::from_fn(|resource| {
            let known = instances.iter().filter_map(|it| it.usage?[resource]);
            let count = known.clone().count();
            let sum = Figure::sum(known.map(Some)).filter(|_| count > 0)?;
            Some(Figure { value: sum.value / count as f64, ..sum })
        });
        let forecasts = self.forecasts.as_ref().filter(|_| !instances.is_empty());
        let [cpu_forecast, memory_forecast] = [0, 1].map(|index| {
            let (forecasts, resource) = (forecasts?, RESOURCES[index]);
            let so_far = series.so_far()[resource].or(now[resource].map(|it| it.value));
            forecasts.of(Some(name), series)[index]
                .or_else(|| forecasts.brief(series, resource))
                .or_else(|| Some(forecasts.cold(so_far?, 0.0)))
        });
        let baselines = baselines.iter().filter_map(|(&signal, baseline)| {
            let (line, learnt) = baseline.progress(signal)?;
            let learnt_seconds = learnt.as_secs();
            Some(Normal { signal, mean: line.mean, line: line.top(), learnt_seconds })
        });
        let intensity = application.intensity();
        Profile {
            name: name.into(),
            instances: instances.len(),
            workloads: Vec::new(),
            steps: series.len(),
            usage: self.usage(series, now, width),
            dominant: intensity.dominant(),
            intensity,
            cpu_forecast,
            memory_forecast,
            baselines: baselines.collect(),
        }
    }

    fn usage(&self, series: &Series, now: Usage, width: usize) -> Each<Use> {
        let round = |value: f64| (value * 1e4).round() / 1e4;
        Each::from_fn(|resource| {
            let peaks = series.peaks(resource, self.history.step(), POINTS, width);
            Use {
                now: now[resource].map(|it| round(it.value)),
                estimated: now[resource].map_or(series.is_estimated(resource), |it| it.estimated),
                history: peaks.into_iter().map(|peak| peak.map(round)).collect(),
            }
        })
    }
}
