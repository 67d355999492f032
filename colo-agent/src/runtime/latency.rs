//! Answers `colo verify` and `colo explain`, from what the latency controller shares.

use std::{path::Path, time::Instant};

use colo_common::units::Span;
use colo_core::{
    model::{Event, FeatureName, names},
    policy::latency::verify::{MAX_SERVICES, Verification},
};
use jiff::Timestamp;

use super::{
    commands::{Outcome, Refusal},
    engine::Engine,
};
use crate::{
    api::{
        metrics::Service,
        protocol::{Progress, Recent, Response, VERIFY_LENGTHS},
        server::Caller,
    },
    controllers::Verify,
};

impl Engine {
    pub(super) fn start_verify(
        &mut self,
        length: Span,
        wanted: &[String],
        caller: Caller,
    ) -> Outcome {
        if !VERIFY_LENGTHS.contains(&length) || wanted.len() > MAX_SERVICES {
            let (least, most) = VERIFY_LENGTHS.into_inner();
            return Err(format!(
                "give from {least} to {most}, and at most {MAX_SERVICES} workloads"
            )
            .into());
        }
        let services = wanted.iter().map(|name| self.find_service(name));
        let services = services.collect::<Result<Vec<_>, _>>()?;
        let refuse = |why: String| Refusal::Failed(anyhow::anyhow!(why));
        for feature in [FeatureName::Latency, FeatureName::Interference] {
            if let Some(off) = self.why_switched_off(feature) {
                return Err(refuse(format!("it needs `{feature}`, which is {off}")));
            }
        }
        if self.options.dry_run {
            return Err(refuse("a dry run holds no batch back: run it outside one".into()));
        }
        let mut shared = self.latency.lock();
        let is_alive = |pid: i32| Path::new("/proc").join(pid.to_string()).exists();
        if shared.verify.as_ref().is_some_and(|other| other.caller.is_none_or(is_alive)) {
            return Err(refuse("another `colo verify` is running: wait for it, or stop it".into()));
        }
        shared.verify = Some(Verify {
            verification: Verification::new(length.get(), services, fastrand::u64(..)),
            caller: caller.pid,
            asked: Instant::now(),
            failure: None,
        });
        drop(shared);
        self.log.record(Event::command(format!("colo verify --for {length}")).by(Some(caller)));
        let is_idle = self.members.batch().next().is_none();
        Ok(Vec::from_iter(is_idle.then(|| "nothing is batch, so nothing is held back".into())))
    }

    fn find_service(&self, name: &str) -> Result<String, String> {
        let all = self.inventory.workloads.iter();
        let path = names::find(name, all.map(|it| (it.path.as_str(), it.name.as_deref())))?;
        match self.members.get(path) {
            Some(member) if member.level.is_some() => Err(format!(
                "{path} is batch: name the online services to compare, or none for all"
            )),
            Some(member) if !member.options.is_timed() => {
                Err(format!("{path} has `slowdown = \"any\"`, so it is not timed: remove that"))
            }
            _ => Ok(path.into()),
        }
    }

    pub(super) fn verify_progress(&self, caller: Caller) -> Response {
        let mut shared = self.latency.lock();
        let Some(verify) = shared.verify.as_mut().filter(|verify| verify.caller == caller.pid)
        else {
            let message = "the agent restarted, or did not hear from this command for some \
                           seconds: run it again";
            return Response::Failed { message: message.into() };
        };
        verify.asked = Instant::now();
        let seconds = verify.verification.elapsed().as_secs_f64();
        let ended = shared.verify.take_if(|it| it.failure.is_some() || it.verification.is_over());
        drop(shared);
        match ended {
            Some(Verify { failure: Some(why), .. }) => {
                Response::Failed { message: format!("the experiment was stopped, since {why}") }
            }
            Some(Verify { verification, .. }) => {
                let mut report = verification.report(&self.members);
                for service in &mut report.services {
                    let mut all = self.inventory.workloads.iter();
                    service.name =
                        all.find(|it| it.path == service.cgroup).and_then(|it| it.name.clone());
                }
                Response::Verify(Progress::Done(report.into()))
            }
            None => Response::Verify(Progress::Running { seconds }),
        }
    }

    pub(super) fn recent(&self, path: &str, shows_latency: bool) -> Recent {
        let (shared, time) = (self.latency.lock(), Timestamp::now().as_second());
        let mut recent = Recent {
            minutes: shared.history.minutes(path, time),
            victims: shared.history.victims_of(path, time),
        };
        let minutes = recent.victims.values_mut().flatten().chain(&mut recent.minutes);
        for minute in minutes.filter(|_| !shows_latency) {
            (minute.requests, minute.p50_ns, minute.p99_ns) = (0, None, None);
        }
        recent
    }

    /// The workloads that have requests or an objective.
    pub(super) fn services(&self) -> Vec<Service> {
        let shared = self.latency.lock();
        let services = self.inventory.workloads.iter().filter_map(|workload| {
            let latency = shared.history.latest(&workload.path).filter(|it| it.requests > 0);
            let standing =
                self.report.objectives.get(&workload.path).map(|(_, standing)| *standing);
            let name = workload.name.as_ref().unwrap_or(&workload.path).clone();
            (latency.is_some() || standing.is_some()).then(|| Service {
                name,
                latency: latency.unwrap_or_default(),
                standing,
            })
        });
        services.collect()
    }
}
