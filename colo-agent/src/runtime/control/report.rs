//! What the control loop tells the engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use colo_common::cluster::Load;
use colo_core::{
    model::{Feature, Health, HostKnob, Knob},
    policy::measures::ControlPlan,
};

use super::{ControlInput, Controller, Loop};
use crate::kernel::{
    delay::{Delays, Escaped},
    host,
};

#[derive(Clone, Default)]
pub(in crate::runtime) struct Report {
    pub delays: Option<Delays>,
    pub escaped: Option<Escaped>,
    /// The batch workloads that each online one has lately waited behind.
    pub behind: BTreeMap<String, Vec<String>>,
    pub features: Vec<Feature>,
    /// The health of the loop's part in these features of the engine.
    pub memory: Option<Health>,
    pub io: Option<Health>,
    /// Batch workloads that are proven to raise some workload's CPI.
    pub culprits: BTreeSet<String>,
    /// Whether a CPU peak is forecast.
    pub expects_peak: bool,
    /// What is being done to each workload, in words.
    pub measures: BTreeMap<String, Vec<String>>,
    pub problems: Vec<String>,
    /// Whether batch is made to give way at once where it runs ahead of online work.
    pub kicks: bool,
    /// On a Kubernetes node: of CPU and of memory, and the harm that is being answered.
    pub loads: Option<[Load; 2]>,
    pub interference: Option<String>,
    /// The share of online's CPU use that is on CPUs which batch may not use.
    pub pinned: f64,
    /// When the loop last ran.
    pub at: Option<Instant>,
}

impl Report {
    pub(super) fn add_feature(&mut self, name: &str, health: Health) {
        self.features.push(Feature { name: name.into(), health });
    }
}

impl Loop {
    pub(super) fn describe(
        &self,
        controllers: &[Box<dyn Controller>],
        input: &ControlInput,
        plan: ControlPlan,
    ) -> Report {
        let (mut measures, mut failures) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for ((_, knob), setting) in &self.plan.0 {
            let path = setting.workload.as_str();
            let Some(why) = self.failed.get(path) else {
                measures.entry(path.into()).or_default().push(setting.action.clone());
                continue;
            };
            let feature = match knob {
                Knob::High => "memory",
                Knob::IoMax(..) => "io",
                Knob::Weight | Knob::Shares => "interference",
                _ if input.members.get(path).is_some_and(|it| it.level.is_some()) => "interference",
                _ => "burst",
            };
            failures.insert((feature, path), why);
        }
        failures.extend(self.v1_trouble.iter().map(|(path, why)| (("interference", &**path), why)));
        measures.values_mut().for_each(Vec::dedup);
        let of_host = self.host_failed.iter().map(|(knob, cause)| match knob {
            HostKnob::SisUtil => host::without_idle_search(cause),
            _ => Health::degraded(
                format!("cannot set {}: {cause}", knob.name()),
                "remove that cause, or `confine_kernel_threads` from the config",
            ),
        });
        let with_failures = |name: &str, health: Health| {
            let own = failures.iter().filter(|((feature, _), _)| *feature == name);
            let worst = Health::of_parts(own.map(|((_, path), why)| (*path, *why)));
            let worst = worst.map(Health::into_degraded);
            worst.into_iter().fold(health, Health::or_worse)
        };
        let mut report = Report {
            culprits: plan.culprits,
            measures,
            problems: self.stuck.clone(),
            at: Some(Instant::now()),
            ..Report::default()
        };
        controllers.iter().for_each(|controller| controller.report(&mut report));
        for Feature { name, health } in &mut report.features {
            let of_host = of_host.clone().filter(|_| name == "interference");
            *health = with_failures(name, of_host.fold(health.clone(), Health::or_worse));
        }
        report.memory = report.memory.map(|health| with_failures("memory", health));
        report.io = report.io.map(|health| with_failures("io", health));
        report
    }
}
