//! Cycles per instruction of a cgroup, from perf counters.
//!
//! The two events are one group on each CPU, so the kernel counts them over the same moments even when
//! it has to share the PMU. Their ratio then needs no scaling.

mod survey;

use std::{fs::File, hint::black_box, io, time::Duration};

use colo_core::model::{Cgroup, CpuSet, Health};
use perf_event::{
    Builder, Counter, ReadFormat,
    events::{Hardware, Software},
};

pub(crate) use self::survey::{Orders, Survey};
use crate::kernel::cores::cpu_list;

/// Set to `software`, it lets tests run all of this where there is no PMU. Only a debug build reads it.
const EVENTS_VARIABLE: &str = "COLO_PERF_EVENTS";
/// A workload that ran for less than this has no CPI to speak of.
const MIN_RUNNING: Duration = Duration::from_millis(2);
const INSTEAD: &str = "run-queue delay and PSI raise the incidents";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Events {
    Hardware,
    /// Nanoseconds stand in for cycles, and page faults for instructions.
    Software,
}

impl Events {
    fn chosen() -> Self {
        let is_software = cfg!(debug_assertions)
            && std::env::var_os(EVENTS_VARIABLE).is_some_and(|it| it == "software");
        if is_software { Self::Software } else { Self::Hardware }
    }
}

/// Counts since the counters were opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    cycles: u64,
    instructions: u64,
    /// How long the cgroup has run.
    enabled: Duration,
    /// For how much of that it had the PMU.
    running: Duration,
}

/// Why two readings give no CPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gap {
    Idle,
    Multiplexed,
}

impl Totals {
    pub(crate) fn cpi_since(self, earlier: Self) -> Result<f64, Gap> {
        let enabled = self.enabled.saturating_sub(earlier.enabled);
        let cycles = self.cycles.saturating_sub(earlier.cycles);
        let instructions = self.instructions.saturating_sub(earlier.instructions);
        if enabled < MIN_RUNNING {
            Err(Gap::Idle)
        } else if self.running.saturating_sub(earlier.running) < enabled / 2 {
            Err(Gap::Multiplexed)
        } else if cycles == 0 || instructions == 0 {
            Err(Gap::Idle)
        } else {
            Ok(cycles as f64 / instructions as f64)
        }
    }
}

struct Group {
    cycles: Counter,
    instructions: Counter,
}

impl Group {
    /// Counts a cgroup on one CPU, or else the calling thread, once its leader is enabled.
    fn open(events: Events, place: Option<(&File, u32)>) -> io::Result<Self> {
        let (mut leader, mut member) = match events {
            Events::Hardware => {
                (Builder::new(Hardware::CPU_CYCLES), Builder::new(Hardware::INSTRUCTIONS))
            }
            Events::Software => {
                (Builder::new(Software::CPU_CLOCK), Builder::new(Software::PAGE_FAULTS))
            }
        };
        for builder in [&mut leader, &mut member] {
            // Some PMUs refuse any filter, and a service's time in the kernel suffers as much.
            builder.include_kernel().include_hv();
            if let Some((cgroup, cpu)) = place {
                builder.observe_cgroup(cgroup).one_cpu(cpu as usize);
            }
        }
        let times = ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
        let mut cycles = leader.read_format(ReadFormat::GROUP | ReadFormat::ID | times).build()?;
        let instructions = member.enabled(true).build_with_group(&mut cycles)?;
        Ok(Self { cycles, instructions })
    }

    /// `None` once its CPU has gone offline, which breaks the group up.
    fn add_to(&mut self, totals: Totals) -> Option<Totals> {
        let data = self.cycles.read_group().ok()?;
        Some(Totals {
            cycles: totals.cycles.wrapping_add(data.get(&self.cycles)?.value()),
            instructions: totals.instructions.wrapping_add(data.get(&self.instructions)?.value()),
            enabled: totals.enabled + data.time_enabled()?,
            running: totals.running + data.time_running()?,
        })
    }
}

/// A cgroup's counters. Starting, stopping and closing them interrupts each CPU.
struct Counters {
    groups: Vec<Group>,
    is_counting: bool,
}

impl Counters {
    fn open(events: Events, cgroup: &Cgroup, cpus: &CpuSet) -> io::Result<Self> {
        let directory = File::open(&cgroup.dir)?;
        let groups = cpus.iter().map(|&cpu| Group::open(events, Some((&directory, cpu))));
        Ok(Self { groups: groups.collect::<io::Result<_>>()?, is_counting: false })
    }

    /// While they are stopped, a context switch costs the workload nothing more than usual.
    fn set_counting(&mut self, is_counting: bool) -> io::Result<()> {
        let set = if is_counting { Counter::enable } else { Counter::disable };
        if self.is_counting != is_counting {
            self.groups.iter_mut().try_for_each(|group| set(&mut group.cycles))?;
            self.is_counting = is_counting;
        }
        Ok(())
    }

    fn read(&mut self) -> Option<Totals> {
        self.groups.iter_mut().try_fold(Totals::default(), |totals, group| group.add_to(totals))
    }
}

/// The CPUs that may be interrupted: not those of `nohz_full` or `isolcpus`.
fn counted_cpus() -> CpuSet {
    let [online, tickless, isolated] = ["online", "nohz_full", "isolated"].map(cpu_list);
    online.without(&tickless).without(&isolated)
}

/// Tries the counters. `root` is that of cgroup v2.
pub(crate) fn support(root: &Cgroup) -> Health {
    let events = Events::chosen();
    let lacking = |why: &str, fix| Health::unsupported(format!("{why}, so {INSTEAD}"), fix);
    let no_pmu = || {
        let fix = "use bare metal, or a virtual machine that is given the PMU";
        lacking("this machine has no PMU to count cycles and instructions", fix)
    };
    match Group::open(events, None).map(|group| events == Events::Hardware && is_dead(group)) {
        Ok(false) => {}
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let fix = "give the agent CAP_PERFMON, and allow it perf_event_open";
            return lacking("perf counters are forbidden", fix);
        }
        Ok(true) | Err(_) => return no_pmu(),
    }
    let one_cpu = counted_cpus().iter().take(1).copied().collect();
    if let Err(error) = Counters::open(events, root, &one_cpu) {
        let fix = "keep perf_event off cgroup v1: boot with cgroup_no_v1=perf_event";
        return lacking(&format!("perf cannot count by cgroup ({error})"), fix);
    }
    match events {
        Events::Hardware => Health::ENFORCED,
        Events::Software => Health::degraded(
            "software events stand in for cycles and instructions",
            format!("unset {EVENTS_VARIABLE}, which is for tests"),
        ),
    }
}

/// Some hypervisors offer counters that never move.
fn is_dead(mut group: Group) -> bool {
    if group.cycles.enable().is_err() {
        return true;
    }
    black_box((0..10_000u64).map(black_box).sum::<u64>());
    let totals = group.add_to(Totals::default());
    totals.is_none_or(|it| !it.running.is_zero() && (it.cycles == 0 || it.instructions == 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_or_mostly_multiplexed_time_gives_no_cpi_rather_than_zero() {
        let totals = |cycles, instructions, enabled, running| Totals {
            cycles,
            instructions,
            enabled: Duration::from_millis(enabled),
            running: Duration::from_millis(running),
        };
        let earlier = totals(100, 100, 1000, 1000);
        assert_eq!(totals(400, 300, 1100, 1050).cpi_since(earlier), Ok(1.5));
        assert_eq!(totals(400, 300, 1100, 1049).cpi_since(earlier), Err(Gap::Multiplexed));
        assert_eq!(totals(400, 300, 1001, 1001).cpi_since(earlier), Err(Gap::Idle));
        assert_eq!(totals(100, 300, 1100, 1100).cpi_since(earlier), Err(Gap::Idle));
        assert_eq!(Totals::default().cpi_since(earlier), Err(Gap::Idle));
    }
}
