//! The loaded packet programs and their maps.
//!
//! An attached program keeps its maps alive, so they are not pinned. A new agent fills maps of its
//! own and then swaps the programs, which lets their layout change freely between versions.

mod tenants;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, PerCpuArray},
    programs::{CgroupSkb, SchedClassifier},
};
use aya_log::EbpfLogger;
use colo_common::kernel::{
    Clock, Congestion, Direction, LinkConfig, LinkLocal, LinkState, MAX_LINKS, Pacing,
};
use colo_core::policy::{limits::Tenant, network::Rates};

use self::tenants::Tenants;
use crate::{
    api::events::Log,
    kernel::{
        bpf::{self, take, zeroes},
        tc::Side,
        traffic::{Subject, Totals},
    },
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/colo.o");
const ON_SOCKETS: &str = "colo_receive";

/// The programs that go on devices.
#[derive(Clone, Copy)]
pub(super) enum Program {
    /// On each veth.
    Classify,
    /// On each tap or tun of a workload that is held back.
    Tap,
    Egress,
    Ingress,
}

impl Program {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Classify => "colo_classify",
            Self::Tap => "colo_tap",
            Self::Egress => "colo_egress",
            Self::Ingress => "colo_ingress",
        }
    }

    pub(super) fn side(self) -> Side {
        match self {
            Self::Classify | Self::Tap | Self::Ingress => Side::Ingress,
            Self::Egress => Side::Egress,
        }
    }
}

pub(super) struct Datapath {
    object: Ebpf,
    logger: EbpfLogger<&'static dyn log::Log>,
    generation: Array<MapData, u32>,
    tenants: Tenants,
    congestion: PerCpuArray<MapData, Congestion>,
    tap_owners: HashMap<MapData, u32, u64>,

    configs: HashMap<MapData, u32, LinkConfig>,
    states: Array<MapData, LinkState>,
    locals: PerCpuArray<MapData, LinkLocal>,
    /// What `configs` holds.
    links: BTreeMap<(u32, Direction), LinkConfig>,
}

impl Datapath {
    pub(super) fn load() -> Result<Self> {
        let slots = colo_common::kernel::per_cpu_slots(bpf::cpus()?.try_into()?);
        let mut object = bpf::loader()
            .map_max_entries("TRAFFIC", 2 * slots)
            .load(OBJECT)
            .context("cannot create the BPF maps")?;
        let mut datapath = Self {
            logger: EbpfLogger::init(&mut object).context("cannot open the BPF log")?,
            generation: take(&mut object, "GENERATION")?,
            tenants: Tenants::take_from(&mut object)?,
            congestion: take(&mut object, "CONGESTION")?,
            tap_owners: take(&mut object, "TAP_OWNERS")?,
            configs: take(&mut object, "LINKS")?,
            states: take(&mut object, "LINK_STATE")?,
            locals: take(&mut object, "LINK_LOCAL")?,
            links: BTreeMap::new(),
            object,
        };
        datapath.program(Program::Classify)?;
        datapath.program(Program::Egress)?;
        Ok(datapath)
    }

    /// Apart from the rest, so that egress works on a kernel that refuses these.
    pub(super) fn load_ingress(&mut self) -> Result<()> {
        self.program(Program::Ingress)?;
        self.on_sockets().map(drop)
    }

    pub(super) fn program(&mut self, which: Program) -> Result<&mut SchedClassifier> {
        let program: &mut SchedClassifier = bpf::program(&mut self.object, which.name())?;
        if program.fd().is_err() {
            program.load().with_context(|| format!("the kernel refused {}", which.name()))?;
        }
        Ok(program)
    }

    pub(super) fn on_sockets(&mut self) -> Result<&mut CgroupSkb> {
        let program: &mut CgroupSkb = bpf::program(&mut self.object, ON_SOCKETS)?;
        if program.fd().is_err() {
            program.load().with_context(|| format!("the kernel refused {ON_SOCKETS}"))?;
        }
        Ok(program)
    }

    /// `owners` has cgroup ids by interface index.
    pub(super) fn set_tap_owners(&mut self, owners: &BTreeMap<u32, u64>) -> Result<()> {
        let known: BTreeMap<_, _> = self.tap_owners.iter().collect::<Result<_, _>>()?;
        for index in known.keys().filter(|index| !owners.contains_key(index)) {
            self.tap_owners.remove(index)?;
        }
        let mut changed = owners.iter().filter(|(index, owner)| known.get(index) != Some(owner));
        changed
            .try_for_each(|(index, owner)| self.tap_owners.insert(index, owner, 0))
            .context("cannot note who owns a tap")
    }

    /// Passes the programs' diagnostics to the agent's log.
    pub(super) fn flush_log(&mut self) {
        self.logger.flush();
    }

    pub(super) fn set_tenants(&mut self, tenants: &[Tenant], log: &Log) -> Result<()> {
        let outcome = self.tenants.set(tenants, log);
        if self.tenants.retagged {
            self.empty_caches()?;
            self.tenants.retagged = false;
        }
        outcome.context("cannot update the BPF map of workloads")
    }

    /// Takes effect from the next packet. Returns whether anything has changed. `inherits` is
    /// whether an earlier agent's packets may still wait in the queue.
    pub(super) fn set_link(
        &mut self,
        ifindex: u32,
        direction: Direction,
        rates: Rates,
        stamps: bool,
        inherits: bool,
    ) -> Result<bool> {
        let known = self.links.get(&(ifindex, direction)).copied();
        let mut slots = (0..MAX_LINKS).map(|slot| direction as u32 * MAX_LINKS + slot);
        let taken = |slot: &u32| self.links.values().any(|link| link.slot == *slot);
        let slot = known.map(|link| link.slot).or_else(|| slots.find(|slot| !taken(slot)));
        let slot = slot.with_context(|| format!("at most {MAX_LINKS} devices can be paced"))?;
        let pacing = match direction {
            Direction::Egress => Pacing::new(rates.capacity, rates.floor, rates.ceiling),
            Direction::Ingress => Pacing::ingress(rates.capacity, rates.floor, rates.ceiling),
        };
        let config = LinkConfig { slot, stamps: stamps.into(), pacing };
        if known.is_none() {
            let mut state = LinkState::default();
            state.clock = Clock::new(inherits && direction == Direction::Egress);
            self.states.set(slot, state, 0)?;
            self.locals.set(slot, zeroes(bpf::cpus()?)?, 0)?;
        }
        if known != Some(config) {
            self.configs
                .insert(direction.link_key(ifindex), config, 0)
                .context("cannot update the BPF map of links")?;
            self.empty_caches()?;
            self.links.insert((ifindex, direction), config);
        }
        Ok(known != Some(config))
    }

    pub(super) fn retain_links(&mut self, keep: impl Fn(u32, Direction) -> bool) {
        let gone: Vec<_> = self.links.extract_if(.., |key, _| !keep(key.0, key.1)).collect();
        for ((ifindex, direction), _) in gone {
            // It fails only if the key is already gone.
            let _ = self.configs.remove(&direction.link_key(ifindex)).map(|()| self.empty_caches());
        }
    }

    /// Each CPU keeps copies of the tags and links that it has read.
    fn empty_caches(&mut self) -> Result<()> {
        Ok(self.generation.set(0, self.generation.get(&0, 0)?.wrapping_add(1), 0)?)
    }

    pub(super) fn congestion(&self) -> Congestion {
        let mut sum = Congestion::default();
        for cpu in self.congestion.get(&0, 0).iter().flat_map(|cpus| cpus.iter()) {
            sum.sampled += cpu.sampled;
            sum.queued += cpu.queued;
            sum.congested += cpu.congested;
            sum.retransmitted += cpu.retransmitted;
        }
        sum
    }

    pub(super) fn totals(&self) -> Totals {
        let mut totals = self.link_totals();
        self.tenants.add_totals(&mut totals);
        totals
    }

    pub(super) fn link_totals(&self) -> Totals {
        let mut totals = Totals::new();
        for (&(ifindex, direction), link) in &self.links {
            for local in self.locals.get(&link.slot, 0).iter().flat_map(|cpus| cpus.iter()) {
                *totals.entry(Subject::LinkOnline(ifindex, direction)).or_default() += local.online;
                *totals.entry(Subject::LinkBatch(ifindex, direction)).or_default() += local.batch;
            }
        }
        totals
    }
}
