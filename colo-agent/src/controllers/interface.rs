//! What a controller must provide, and what it gets for that: `colo off`, status and doctor.

use colo_core::{
    config::Config,
    model::{Feature, FeatureName, Health, Overrides},
};

use super::Cadence;
use crate::{controllers::Tick, kernel::cgroup::Hierarchies};

/// A controller reads the node and states all that it wants. It cannot write: the actuator applies
/// its plan, records it in a dry run, and undoes whatever is no longer asked for.
pub(super) trait Controller<C: Cadence>: Default {
    /// The names in `colo status` under which it reports. Controllers may share one.
    const FEATURES: &[&str];
    /// What turns it off, in the config and with `colo off`.
    const SWITCH: Option<FeatureName>;
    /// Whether it is also off while nothing is batch.
    const NEEDS_BATCH: bool = true;

    /// Its checks for `colo doctor`, which runs with no agent.
    fn probe(survey: &Survey) -> Vec<Feature>;

    /// Whether to make a new plan in this tick. Until then its last plan stands.
    fn is_due(&self, tick: &Tick<C>) -> bool {
        C::is_due(&tick.news)
    }

    fn plan(&mut self, tick: &mut Tick<C>, plan: &mut C::Plan);

    /// Takes the place of `plan` while it is off.
    fn stand_down(&mut self, _tick: &mut Tick<C>, _plan: &mut C::Plan) {
        *self = Self::default();
    }

    /// In the fast loop, changes the plan in the light of what all have asked for. It is called
    /// whether or not this controller is off.
    fn revise(&mut self, _tick: &mut Tick<C>, _plan: &mut C::Plan) {}

    /// Says how it stands once its plan has been applied, and passes on what other parts need.
    fn report(&mut self, outcome: &C::Outcome, report: &mut C::Report) -> Status;
}

#[derive(Clone, Default)]
pub(crate) struct Status {
    /// In the order of `FEATURES`. Empty if it has nothing to say.
    pub health: Vec<Health>,
    pub warnings: Vec<String>,
    /// What it was told to lift, and could not.
    pub not_undone: Vec<String>,
}

impl<T: Into<Option<Health>>> From<T> for Status {
    fn from(health: T) -> Self {
        Self { health: Vec::from_iter(health.into()), ..Self::default() }
    }
}

/// What `colo doctor` knows.
pub(crate) struct Survey {
    pub config: Config,
    pub overrides: Overrides,
    pub hierarchies: Hierarchies,
}

impl Survey {
    /// Makes a check that only root can make.
    pub(super) fn as_root(check: impl FnOnce() -> Health) -> Health {
        if nix::unistd::geteuid().is_root() { check() } else { Self::untried() }
    }

    pub(super) fn untried() -> Health {
        Health::off("only root can try it", "run `sudo colo doctor`")
    }
}

/// A controller as a loop runs it.
pub(crate) trait Registered<C: Cadence> {
    fn probe(&self, survey: &Survey) -> Vec<Feature>;
    /// Returns whether it has made a new plan.
    fn plan(&mut self, tick: &mut Tick<C>, plan: &mut C::Plan) -> bool;
    fn revise(&mut self, tick: &mut Tick<C>, plan: &mut C::Plan);
    fn report(&mut self, outcome: &C::Outcome, report: &mut C::Report);
    /// As of its last report, with the names of its features.
    fn status(&self) -> (&'static [&'static str], &Status);
}

#[derive(Default)]
struct Switched<T> {
    controller: T,
    off: Option<Health>,
    status: Status,
}

pub(super) fn register<C: Cadence, T: Controller<C> + 'static>() -> Box<dyn Registered<C>> {
    Box::new(Switched::<T>::default())
}

impl<C: Cadence, T: Controller<C>> Registered<C> for Switched<T> {
    fn probe(&self, survey: &Survey) -> Vec<Feature> {
        T::probe(survey)
    }

    fn plan(&mut self, tick: &mut Tick<C>, plan: &mut C::Plan) -> bool {
        let input = tick.input;
        let off = T::SWITCH.and_then(|switch| input.switched_off.get(&switch));
        let off = off.or(input.no_batch.as_ref().filter(|_| T::NEEDS_BATCH));
        if off != self.off.as_ref() {
            self.off = off.cloned();
        } else if !self.controller.is_due(tick) {
            return false;
        }
        match off {
            Some(_) => self.controller.stand_down(tick, plan),
            None => self.controller.plan(tick, plan),
        }
        true
    }

    fn revise(&mut self, tick: &mut Tick<C>, plan: &mut C::Plan) {
        self.controller.revise(tick, plan);
    }

    fn report(&mut self, outcome: &C::Outcome, report: &mut C::Report) {
        self.status = self.controller.report(outcome, report);
        if let Some(off) = &self.off {
            self.status.health = vec![off.clone(); T::FEATURES.len()];
        }
    }

    fn status(&self) -> (&'static [&'static str], &Status) {
        (T::FEATURES, &self.status)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use colo_core::model::{Feature, FeatureName, Health};

    use super::{
        super::{Fast, FastNews, FastReport},
        *,
    };
    use crate::{
        actuator::{FastActuator, FastOutcome, TransientPlan},
        api::events::Log,
        controllers::Tick,
        input::Input,
        kernel::NodeView,
    };

    /// Pauses `job` in every tick.
    #[derive(Default)]
    struct Pauser;

    impl Controller<Fast> for Pauser {
        const FEATURES: &[&str] = &["cpu"];
        const SWITCH: Option<FeatureName> = Some(FeatureName::Cpu);

        fn probe(_: &Survey) -> Vec<Feature> {
            Vec::new()
        }

        fn plan(&mut self, _: &mut Tick, plan: &mut TransientPlan) {
            plan.pause("job", "a test");
        }

        fn report(&mut self, _: &FastOutcome, _: &mut FastReport) -> Status {
            Health::ENFORCED.into()
        }
    }

    #[test]
    fn a_controller_that_is_off_asks_for_nothing_and_says_why() {
        let off = || Health::off("it is off", "turn it on");
        let inputs = [
            (Input::default(), 1, Health::ENFORCED),
            (
                Input { switched_off: [(FeatureName::Cpu, off())].into(), ..<_>::default() },
                0,
                off(),
            ),
            (
                Input { switched_off: [(FeatureName::Io, off())].into(), ..<_>::default() },
                1,
                Health::ENFORCED,
            ),
            (Input { no_batch: Some(off()), ..<_>::default() }, 0, off()),
        ];
        let (mut pauser, log, node) =
            (register::<Fast, Pauser>(), Log::default(), NodeView::default());
        let (actuator, news) = (FastActuator::open(true, &log, None).unwrap(), FastNews::default());
        for (input, pauses, health) in inputs {
            let mut plan = TransientPlan::default();
            pauser.plan(
                &mut Tick::new(Duration::ZERO, &input, &node, &actuator, &log, &news),
                &mut plan,
            );
            pauser.report(actuator.outcome(), &mut FastReport::default());
            assert_eq!((plan.pauses.len(), &pauser.status().1.health), (pauses, &vec![health]));
        }
    }
}
