//! Samples the packet path's counters, and reports on links and workloads with their rates.

use std::time::Instant;

use colo_common::{
    kernel::{
        Congestion,
        Direction::{self, Egress, Ingress},
    },
    units::{Class, Rate},
};
use colo_core::model::Traffic;

use super::engine::Engine;
use crate::{
    api::protocol::{IngressReport, LinkReport, NetReport, WorkloadTraffic},
    kernel::{
        traffic::{Subject, Totals},
        usage::Paced,
    },
};

impl Engine {
    /// Returns each link's rates and the congestion, while a capacity is being learnt.
    pub(super) fn sample_traffic(&mut self) -> Option<(Totals, Congestion)> {
        let (now, totals) = (Instant::now(), self.actuator.traffic());
        self.profiler.set_traffic(Paced::of(&totals, now));
        let is_learning = self.slow.network.is_learning && !self.options.dry_run;
        let sample = is_learning.then(|| {
            (self.meter.rates(now, self.actuator.link_traffic()), self.actuator.congestion())
        });
        self.meter.sample(now, totals);
        sample
    }

    pub(super) fn link_reports(&self) -> Vec<LinkReport> {
        let totals = self.actuator.link_traffic();
        self.links_with(&self.meter.rates(Instant::now(), totals))
    }

    fn links_with(&self, totals: &Totals) -> Vec<LinkReport> {
        let of = |subject| traffic_of(totals, subject);
        let links = self.slow.network.links.iter().map(|(index, report)| {
            let online = |direction| of(index.map(|index| Subject::LinkOnline(index, direction)));
            let batch = |direction| of(index.map(|index| Subject::LinkBatch(index, direction)));
            LinkReport {
                health: self.in_this_mode(report.health.clone()),
                online: online(Egress),
                batch: batch(Egress),
                ingress: report.ingress.clone().map(|ingress| IngressReport {
                    health: self.in_this_mode(ingress.health),
                    online: online(Ingress),
                    batch: batch(Ingress),
                    ..ingress
                }),
                ..report.clone()
            }
        });
        links.collect()
    }

    pub(super) fn net_report(&mut self) -> NetReport {
        let totals = self.actuator.traffic();
        let totals = self.meter.rates(Instant::now(), totals);
        let of = |subject| traffic_of(&totals, subject);
        let workloads = self.tenants.iter().filter_map(|tenant| {
            let [egress, ingress] = Direction::BOTH
                .map(|direction| of(tenant.id.map(|id| Subject::Workload(id, direction))));
            (tenant.is_held() || egress.packets + ingress.packets > 0).then(|| WorkloadTraffic {
                cgroup: tenant.path.clone(),
                class: if tenant.level.is_some() { Class::Batch } else { Class::Online },
                level: tenant.level,
                egress,
                ingress,
                egress_limit_bps: tenant.rate(Egress).map(Rate::bps),
                ingress_limit_bps: tenant.rate(Ingress).map(Rate::bps),
            })
        });
        NetReport {
            health: self.health_of("network"),
            ingress: self.health_of("ingress"),
            links: self.links_with(&totals),
            workloads: workloads.collect(),
            seconds: self.started.elapsed().as_secs(),
        }
    }
}

fn traffic_of(totals: &Totals, subject: Option<Subject>) -> Traffic {
    subject.and_then(|subject| totals.get(&subject).copied()).unwrap_or_default()
}
