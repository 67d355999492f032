//! Loads Colo's sched_ext scheduler, tells it of the workloads, and unloads it.
//!
//! Its link is pinned, so it runs on if the agent is killed. A new agent cannot know its maps'
//! layouts, so it unloads that one and loads its own. `cpu.idle` covers the gap.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData};
use colo_common::{
    btf::{BtfError, Types},
    kernel::sched_ext::{
        self as layout, BATCH_GROUP, Class, Constants, ENUMS, Global, KFUNC_BASE, KFUNCS, NAME,
        SCX_OPS_ENQ_EXITING, SCX_OPS_ENQ_LAST,
    },
};
use colo_core::{
    model::{CpuSet, Event, Health},
    policy::scheduler::{self, Domain},
};

use super::{
    Enforcer,
    journal::Journal,
    pins,
    plan::SchedulerPlan,
    struct_ops::{Spec, StructOps},
};
use crate::kernel::{
    bpf::{self, KERNEL_BTF},
    cores::{self, cpu_list},
    sched_ext::{self, Maps, Scheduler},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/sched_ext.o");
/// The names of the pins.
const LINK: &str = "scheduler";
const TIMERS: &str = "scheduler_timers";
const EXIT: &str = "scheduler_exit";
const KERNEL_FIX: &str = "use Linux 6.18 or later, with CONFIG_SCHED_CLASS_EXT, CONFIG_CFS_BANDWIDTH and CONFIG_DEBUG_INFO_BTF";

#[derive(Default)]
pub(super) enum Status {
    /// An earlier agent's may be running.
    #[default]
    Unloaded,
    Loaded(Box<Loaded>),
    /// It is not tried again until the operator asks.
    Failed(Health),
}

pub(super) struct Loaded {
    scheduler: Scheduler,
    classes: HashMap<MapData, u64, Class>,
    global: Array<MapData, Global>,
    /// The CPUs that were offline at the load, so that their cores and caches are not known.
    unplaced: CpuSet,
    /// What those two hold.
    known: BTreeMap<u64, Class>,
    settings: Global,
}

impl Enforcer {
    pub(super) fn apply_scheduler(&mut self, plan: &SchedulerPlan) -> Result<Scheduler, Health> {
        if let Status::Loaded(loaded) = &self.scheduler
            && !loaded.scheduler.is_running()
        {
            let why = sched_ext::ejection(&loaded.scheduler.maps().exit)
                .unwrap_or("its link was detached".into());
            self.unload_scheduler();
            self.scheduler = Status::Failed(Health::degraded(
                format!("the kernel unloaded it ({why}), and the stock means have taken over"),
                "run `colo reload` to load it again; a stall can come of a real-time thread that never sleeps",
            ));
        }
        let mut loaded = match std::mem::take(&mut self.scheduler) {
            Status::Loaded(loaded)
                if loaded.unplaced.is_empty()
                    || loaded.unplaced.is_disjoint(&cpu_list("online")) =>
            {
                loaded
            }
            Status::Loaded(_) | Status::Unloaded => self.load_scheduler(plan)?.into(),
            Status::Failed(health) => {
                self.scheduler = Status::Failed(health.clone());
                return Err(health);
            }
        };
        let outcome = loaded.follow(plan).map(|()| loaded.scheduler.clone());
        self.scheduler = Status::Loaded(loaded);
        outcome.map_err(|error| Health::failed(&error))
    }

    fn load_scheduler(&mut self, plan: &SchedulerPlan) -> Result<Loaded, Health> {
        self.unload_scheduler();
        let loaded = load(&mut self.journal, plan).map_err(|error| {
            self.unload_scheduler();
            // Another is still on its way out, or has just come.
            if error.downcast_ref().and_then(std::io::Error::raw_os_error) == Some(libc::EBUSY) {
                return Health::failed(&error);
            }
            let health = Health::unsupported(
                format!("{error:#}"),
                format!("{KERNEL_FIX}; `colo reload` tries again"),
            );
            self.scheduler = Status::Failed(health.clone());
            health
        })?;
        self.log
            .record(Event::action("loaded Colo's CPU scheduler").because("the config asks for it"));
        Ok(loaded)
    }

    /// Needs no record of it but the pins, so it works for an earlier agent's too.
    pub(super) fn unload_scheduler(&mut self) {
        if let Status::Loaded(_) = self.scheduler {
            self.scheduler = Status::Unloaded;
        }
        let [link, timers, exit] = [LINK, TIMERS, EXIT].map(|name| pins::pin_dir().join(name));
        if link.exists() {
            let pinned =
                MapData::from_pin(&exit).ok().and_then(|map| Map::Array(map).try_into().ok());
            let ejection = pinned.as_ref().and_then(sched_ext::ejection);
            if self.note(pins::unpin(&link)).is_none() {
                return;
            }
            self.log.record(match ejection {
                Some(why) => {
                    Event::warning("the kernel unloaded Colo's CPU scheduler").because(why)
                }
                None => Event::action("unloaded Colo's CPU scheduler"),
            });
        }
        for pin in [timers, exit].iter().filter(|pin| pin.exists()) {
            self.note(
                fs::remove_file(pin).with_context(|| format!("cannot remove {}", pin.display())),
            );
        }
        pins::tidy(&mut self.journal);
    }
}

impl Loaded {
    fn follow(&mut self, plan: &SchedulerPlan) -> Result<()> {
        if (&self.known, self.settings.floor_millicores) == (&plan.classes, plan.floor_millicores) {
            return Ok(());
        }
        for id in self.known.keys().filter(|id| !plan.classes.contains_key(id)) {
            // Either may be gone already.
            let _ =
                (self.classes.remove(id), self.scheduler.maps().groups.remove(&(id | BATCH_GROUP)));
        }
        let mut changed =
            plan.classes.iter().filter(|(id, class)| self.known.get(id) != Some(class));
        let told = changed.try_for_each(|(id, class)| self.classes.insert(id, class, 0));
        self.settings = Global {
            generation: self.settings.generation + 1,
            floor_millicores: plan.floor_millicores,
        };
        told.and(self.global.set(0, self.settings, 0))
            .context("cannot tell the scheduler of the workloads")?;
        self.known.clone_from(&plan.classes);
        Ok(())
    }
}

/// Whether this machine could run it, without loading anything.
pub(crate) fn probe_scheduler() -> Health {
    if !sched_ext::is_in_kernel() {
        return Health::unsupported("this kernel has no sched_ext", KERNEL_FIX);
    }
    if !cpu_list("isolated").is_empty() {
        return Health::unsupported(
            "the kernel loads no sched_ext scheduler under isolcpus=",
            "boot without it, and isolate CPUs with a cpuset partition",
        );
    }
    let checked = with_kernel_types(|types| constants(types, 0).and(topology()));
    checked.map_or_else(
        |error| Health::unsupported(format!("{error:#}"), KERNEL_FIX),
        |_| Health::ENFORCED,
    )
}

fn with_kernel_types<T>(look: impl FnOnce(&Types) -> Result<T>) -> Result<T> {
    let btf = fs::read(KERNEL_BTF).with_context(|| format!("cannot read {KERNEL_BTF}"))?;
    look(&Types::skim(&btf).ok_or(BtfError::Malformed)?)
}

fn constants(types: &Types, domains: u32) -> Result<Constants> {
    for (name, value) in ENUMS {
        anyhow::ensure!(
            types.enumerator(name) == Some(*value),
            "the kernel has no {name}, or gives it another value"
        );
    }
    KFUNCS
        .iter()
        .try_for_each(|name| types.function(name).map(drop).ok_or(BtfError::Missing(name)))?;
    Ok(Constants::new(domains, |path| types.offset(path).ok_or(BtfError::Missing(path)))?)
}

fn topology() -> Result<Vec<Domain>> {
    let online = cpu_list("online");
    let domains = scheduler::domains(&cores::read(&online), &cpu_list("possible").without(&online));
    domains.with_context(|| {
        format!(
            "the machine has more than {} groups of cores that share a cache",
            layout::MAX_DOMAINS
        )
    })
}

fn load(journal: &mut Journal, plan: &SchedulerPlan) -> Result<Loaded> {
    let (unplaced, domains) = (cpu_list("possible").without(&cpu_list("online")), topology()?);
    let mut ops = with_kernel_types(|types| {
        let constants = constants(types, domains.len().try_into()?)?;
        // SAFETY: it is all integers of one size, and so has no padding.
        let constants = unsafe {
            std::slice::from_raw_parts((&raw const constants).cast(), size_of::<Constants>())
        };
        let spec = Spec {
            object: OBJECT,
            name: "sched_ext_ops",
            prefix: "colo_",
            sleepable: &["init", "init_task"],
            optional: &["cpu_release"],
            kfuncs: (KFUNC_BASE, KFUNCS),
            members: &[
                ("name", NAME.as_bytes()),
                ("flags", &(SCX_OPS_ENQ_LAST | SCX_OPS_ENQ_EXITING).to_ne_bytes()),
            ],
            globals: &[("CONSTANTS", constants)],
            max_entries: &[("CPUS", bpf::cpus()?.try_into()?)],
        };
        StructOps::load(&spec, types)
    })?;
    pins::prepare_pin_dir(journal)?;
    let (timers, exit) = (ops.take_map("TIMERS")?, ops.take_map("EXIT")?);
    pins::pin(timers.fd(), &pins::pin_dir().join(TIMERS))?;
    pins::pin(exit.fd(), &pins::pin_dir().join(EXIT))?;
    let maps = Maps {
        exit: Map::Array(exit).try_into()?,
        groups: Map::HashMap(ops.take_map("GROUPS")?).try_into()?,
    };
    let mut loaded = Loaded {
        scheduler: Scheduler::new(maps),
        classes: Map::HashMap(ops.take_map("CLASSES")?).try_into()?,
        global: Map::Array(ops.take_map("GLOBAL")?).try_into()?,
        unplaced,
        known: BTreeMap::new(),
        settings: Global::default(),
    };
    loaded.follow(plan)?;
    describe_machine(&mut ops, &domains)?;
    let link = ops.attach().context("the kernel did not take the scheduler")?;
    pins::pin(&link, &pins::pin_dir().join(LINK))?;
    Ok(loaded)
}

fn describe_machine(ops: &mut StructOps, domains: &[Domain]) -> Result<()> {
    let mut cpus: Array<_, layout::Cpu> = Map::Array(ops.take_map("CPUS")?).try_into()?;
    let mut map: Array<_, layout::Domain> = Map::Array(ops.take_map("DOMAINS")?).try_into()?;
    let online = cpu_list("online");
    for (index, Domain { cores, nearest }) in (0..).zip(domains) {
        let mut domain = layout::Domain::default();
        for (slot, &cpu) in
            (0..).step_by(2).zip(cores).flat_map(|(first, threads)| (first..).zip(threads))
        {
            domain.cpus[slot as usize] = cpu.try_into()?;
            domain.online |= u64::from(online.contains(&cpu)) << slot;
            cpus.set(cpu, layout::Cpu::at(index, slot), 0)?;
        }
        for (rank, other) in domain.nearest.iter_mut().zip(nearest) {
            *rank = (*other).try_into()?;
        }
        map.set(index, domain, 0)?;
    }
    Ok(())
}
