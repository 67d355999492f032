//! The loaded packet programs and their maps.
//!
//! An attached program keeps its maps alive, so they are not pinned. A new agent fills maps of its
//! own and then swaps the programs, which lets their layout change freely between versions.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, PerCpuArray},
    programs::SchedClassifier,
};
use aya_log::EbpfLogger;
use colo_common::kernel::{
    Counters, LinkConfig, LinkLocal, LinkState, MAX_LINKS, MAX_WORKLOADS, Pacing, Tag,
};

use crate::{
    bpf::{self, take, zeroes},
    policy::network::Rates,
    sense::{
        tc::Side,
        traffic::{Subject, Totals},
    },
    workload::Workload,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/colo.o");

pub(super) fn program_name(side: Side) -> &'static str {
    match side {
        Side::Ingress => "colo_classify",
        Side::Egress => "colo_egress",
    }
}

pub(super) struct Datapath {
    object: Ebpf,
    logger: EbpfLogger<&'static dyn log::Log>,
    cpus: usize,

    tags: HashMap<MapData, u64, Tag>,
    generation: Array<MapData, u32>,
    sent: PerCpuArray<MapData, Counters>,
    /// What `tags` holds, which nobody else can write.
    workloads: BTreeMap<u64, (u16, Tag)>,
    /// Oldest first, since a packet in flight may still carry a slot that was just freed.
    free_slots: VecDeque<u16>,

    configs: HashMap<MapData, u32, LinkConfig>,
    states: Array<MapData, LinkState>,
    locals: PerCpuArray<MapData, LinkLocal>,
    /// What `configs` holds.
    links: BTreeMap<u32, LinkConfig>,
}

impl Datapath {
    pub(super) fn load() -> Result<Self> {
        let mut object = Ebpf::load(OBJECT).context("cannot create the BPF maps")?;
        let logger = EbpfLogger::init(&mut object).context("cannot open the BPF log")?;
        for side in Side::BOTH {
            let loaded = classifier(&mut object, side)?.load();
            loaded.with_context(|| format!("the kernel refused {}", program_name(side)))?;
        }
        Ok(Self {
            logger,
            cpus: bpf::cpus()?,
            tags: take(&mut object, "WORKLOADS")?,
            generation: take(&mut object, "GENERATION")?,
            sent: take(&mut object, "SENT")?,
            workloads: BTreeMap::new(),
            free_slots: (1..u16::try_from(MAX_WORKLOADS)?).collect(),
            configs: take(&mut object, "LINKS")?,
            states: take(&mut object, "LINK_STATE")?,
            locals: take(&mut object, "LINK_LOCAL")?,
            links: BTreeMap::new(),
            object,
        })
    }

    pub(super) fn program(&mut self, side: Side) -> Result<&mut SchedClassifier> {
        classifier(&mut self.object, side)
    }

    /// Passes the programs' diagnostics to the agent's log.
    pub(super) fn flush_log(&mut self) {
        self.logger.flush();
    }

    pub(super) fn set_workloads(&mut self, workloads: &[Workload]) -> Result<()> {
        // If they do not all fit, online ones go without: they lose only their own counters.
        let (batch, online): (Vec<_>, Vec<_>) = workloads.iter().partition(|w| w.level.is_some());
        let wanted = batch.into_iter().chain(online).filter_map(|w| Some((w.id?, w.level)));
        let wanted: BTreeMap<_, _> = wanted.take(MAX_WORKLOADS as usize - 1).collect();

        let before = self.workloads.clone();
        let mut update = || -> Result<()> {
            for (id, (slot, _)) in before.iter().filter(|(id, _)| !wanted.contains_key(id)) {
                self.tags.remove(id)?;
                self.workloads.remove(id);
                self.free_slots.push_back(*slot);
            }
            for (&id, level) in &wanted {
                let known = before.get(&id);
                let slot = known.map(|(slot, _)| slot).or(self.free_slots.front());
                let slot = *slot.context("no slot is free")?;
                let tag = level.map_or(Tag::online(slot), |level| Tag::batch(slot, level.get()));
                if known == Some(&(slot, tag)) {
                    continue;
                }
                if known.is_none() {
                    self.sent.set(slot.into(), zeroes(self.cpus)?, 0)?;
                }
                self.tags.insert(id, tag, 0)?;
                if self.workloads.insert(id, (slot, tag)).is_none() {
                    self.free_slots.pop_front();
                }
            }
            Ok(())
        };
        let outcome = update();
        if self.workloads != before {
            self.empty_caches()?;
        }
        outcome.context("cannot update the BPF map of workloads")
    }

    /// Takes effect from the next packet. Returns whether anything has changed.
    pub(super) fn set_link(&mut self, ifindex: u32, rates: Rates, stamps: bool) -> Result<bool> {
        let known = self.links.get(&ifindex).copied();
        let taken = |slot: &u32| self.links.values().any(|link| link.slot == *slot);
        let slot = known.map(|link| link.slot).or_else(|| (0..MAX_LINKS).find(|slot| !taken(slot)));
        let slot = slot.with_context(|| format!("at most {MAX_LINKS} devices can be paced"))?;
        let pacing = Pacing::new(rates.capacity, rates.floor, rates.ceiling);
        let config = LinkConfig { slot, stamps: stamps.into(), pacing };
        if known.is_none() {
            self.states.set(slot, LinkState::default(), 0)?;
            self.locals.set(slot, zeroes(self.cpus)?, 0)?;
        }
        if known != Some(config) {
            self.configs
                .insert(ifindex, config, 0)
                .context("cannot update the BPF map of links")?;
            self.empty_caches()?;
            self.links.insert(ifindex, config);
        }
        Ok(known != Some(config))
    }

    pub(super) fn retain_links(&mut self, keep: impl Fn(u32) -> bool) {
        let gone: Vec<_> = self.links.extract_if(.., |ifindex, _| !keep(*ifindex)).collect();
        for (ifindex, _) in gone {
            // It fails only if the key is already gone.
            let _ = self.configs.remove(&ifindex).map(|()| self.empty_caches());
        }
    }

    /// Each CPU keeps copies of what it has read from `tags` and `configs`.
    fn empty_caches(&mut self) -> Result<()> {
        Ok(self.generation.set(0, self.generation.get(&0, 0)?.wrapping_add(1), 0)?)
    }

    pub(super) fn totals(&self) -> Totals {
        let mut totals = Totals::new();
        for (&ifindex, link) in &self.links {
            for local in self.locals.get(&link.slot, 0).iter().flat_map(|cpus| cpus.iter()) {
                *totals.entry(Subject::LinkOnline(ifindex)).or_default() += local.online;
                *totals.entry(Subject::LinkBatch(ifindex)).or_default() += local.batch;
            }
        }
        for (&id, &(slot, _)) in &self.workloads {
            for counters in self.sent.get(&slot.into(), 0).iter().flat_map(|cpus| cpus.iter()) {
                *totals.entry(Subject::Workload(id)).or_default() += *counters;
            }
        }
        totals
    }
}

fn classifier(object: &mut Ebpf, side: Side) -> Result<&mut SchedClassifier> {
    bpf::program(object, program_name(side))
}
