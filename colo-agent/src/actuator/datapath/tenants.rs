//! The maps of workloads: their slots, classes, limits and counters.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, PerCpuArray},
};
use colo_common::{
    kernel::{Counters, Direction, Limit, MAX_WORKLOADS, Tag},
    units::Rate,
};
use colo_core::{
    model::Event,
    policy::limits::{self, Tenant},
};

use crate::{
    api::events::Log,
    kernel::{
        bpf::{self, take, zeroes},
        traffic::{Subject, Totals},
    },
};

/// How many slots with counters for each CPU stay free, so that none is reused at once.
const MIN_FREE_SLOTS: usize = 8;

/// What the maps hold for one cgroup, which nobody else can write.
#[derive(Clone, Copy)]
struct Entry {
    slot: u16,
    /// `Tag::NONE` until it has been written.
    tag: Tag,
    limits: [Limit; 2],
    /// The limits that the record has been told of.
    own: [Option<Rate>; 2],
}

pub(super) struct Tenants {
    tags: HashMap<MapData, u64, Tag>,
    limits: Array<MapData, Limit>,
    traffic: PerCpuArray<MapData, Counters>,
    /// For the slots past the end of `traffic`.
    shared_traffic: Array<MapData, Counters>,
    cpus: usize,
    /// By cgroup id.
    entries: BTreeMap<u64, Entry>,
    /// Oldest first, since a packet in flight may still carry a slot that was just freed.
    free_slots: VecDeque<u16>,
    /// Whether a tag has changed since this was last cleared.
    pub retagged: bool,
}

impl Tenants {
    pub(super) fn take_from(object: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            tags: take(object, "WORKLOADS")?,
            limits: take(object, "LIMITS")?,
            traffic: take(object, "TRAFFIC")?,
            shared_traffic: take(object, "SHARED_TRAFFIC")?,
            cpus: bpf::cpus()?,
            entries: BTreeMap::new(),
            free_slots: (1..u16::try_from(MAX_WORKLOADS)?).collect(),
            retagged: false,
        })
    }

    pub(super) fn set(&mut self, tenants: &[Tenant], log: &Log) -> Result<()> {
        // If they do not all fit, those that nothing holds go without: they lose only their counters.
        let (held, free): (Vec<_>, Vec<_>) = tenants.iter().partition(|tenant| tenant.is_held());
        let wanted = held.into_iter().chain(free).filter_map(|tenant| Some((tenant.id?, tenant)));
        let wanted: BTreeMap<_, _> = wanted.take(MAX_WORKLOADS as usize - 1).collect();

        let gone = self.entries.iter().filter(|(id, _)| !wanted.contains_key(id));
        for (id, entry) in gone.map(|(id, entry)| (*id, *entry)).collect::<Vec<_>>() {
            if entry.tag != Tag::NONE {
                self.tags.remove(&id)?;
                self.retagged = true;
            }
            self.entries.remove(&id);
            self.free_slots.push_back(entry.slot);
        }
        // Slots first, as a limit names the slot of its owner.
        for id in wanted.keys() {
            if !self.entries.contains_key(id) {
                self.give_slot(*id)?;
            }
        }
        wanted.into_iter().try_for_each(|(id, tenant)| self.write(id, tenant, log))
    }

    fn give_slot(&mut self, id: u64) -> Result<()> {
        // Counters for each CPU are faster, but the last few such slots may have just been freed.
        let has_own =
            |slot: &u16| Direction::Ingress.workload_index((*slot).into()) < self.traffic.len();
        let mut own = self.free_slots.iter().enumerate().filter(|(_, slot)| has_own(slot));
        let place = own.next().filter(|_| own.nth(MIN_FREE_SLOTS).is_some());
        let shared = || self.free_slots.iter().position(|slot| !has_own(slot));
        let place = place.map(|(place, _)| place).or_else(shared).unwrap_or(0);
        let slot = *self.free_slots.get(place).context("no slot is free")?;
        for index in Direction::BOTH.map(|it| it.workload_index(slot.into())) {
            if index < self.traffic.len() {
                self.traffic.set(index, zeroes(self.cpus)?, 0)?;
            } else {
                self.shared_traffic.set(index, Counters::default(), 0)?;
            }
        }
        self.free_slots.remove(place);
        let entry = Entry { slot, tag: Tag::NONE, limits: [Limit::NONE; 2], own: [None; 2] };
        self.entries.insert(id, entry);
        Ok(())
    }

    fn write(&mut self, id: u64, tenant: &Tenant, log: &Log) -> Result<()> {
        let before = self.entries[&id];
        let slot = before.slot;
        let limits = tenant.bounds.map(|bound| {
            let limit =
                || Some(Limit::new(bound?.rate.bps(), self.entries.get(&bound?.owner?)?.slot));
            limit().unwrap_or(Limit::NONE)
        });
        let mut tag = tenant.level.map_or(Tag::online(slot), |level| Tag::batch(slot, level.get()));
        for (direction, limit) in Direction::BOTH.into_iter().zip(limits) {
            if limit != before.limits[direction as usize] {
                self.limits.set(direction.workload_index(slot.into()), limit, 0)?;
            }
            if limit != Limit::NONE {
                tag = tag.limited(direction);
            }
        }
        if tag != before.tag {
            self.tags.insert(id, tag, 0)?;
            self.retagged = true;
        }
        let own = Direction::BOTH.map(|direction| tenant.own_rate(direction));
        self.entries.insert(id, Entry { slot, tag, limits, own });
        for (direction, rate) in Direction::BOTH.into_iter().zip(own) {
            let name = limits::name(direction);
            let message = match rate {
                _ if rate == before.own[direction as usize] => continue,
                Some(rate) => format!("set its {name} limit to {rate}"),
                None => format!("lifted its {name} limit"),
            };
            log.record(Event::action(message).about(&tenant.path));
        }
        Ok(())
    }

    pub(super) fn add_totals(&self, totals: &mut Totals) {
        for (&id, entry) in &self.entries {
            for direction in Direction::BOTH {
                let index = direction.workload_index(entry.slot.into());
                let cpus = self.traffic.get(&index, 0).ok();
                let shared = cpus.is_none().then(|| self.shared_traffic.get(&index, 0).ok());
                for counters in cpus.iter().flat_map(|cpus| cpus.iter()).chain(&shared.flatten()) {
                    *totals.entry(Subject::Workload(id, direction)).or_default() += *counters;
                }
            }
        }
    }
}
