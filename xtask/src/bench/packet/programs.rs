//! The checked-in BPF object, loaded with one workload of each class and one link.

use anyhow::{Context, Result};
use aya::{
    Ebpf, Pod,
    maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray},
    programs::SchedClassifier,
};
use colo_common::kernel::{Counters, FlowEntry, LinkConfig, LinkState, Pacing, Tag};
use colo_lab::fixture::now;

use super::sandbox::Cgroups;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../colo-agent/bpf/colo.o");

pub const ON_VETH: &str = "colo_classify";
pub const ON_UPLINK: &str = "colo_egress";

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Flow(FlowEntry);

// SAFETY: it is one integer.
unsafe impl Pod for Flow {}

fn tag(batch: bool) -> Tag {
    if batch { Tag::batch(2, 3) } else { Tag::online(1) }
}

pub struct Programs {
    object: Ebpf,
    links: HashMap<MapData, u32, LinkConfig>,
    states: Array<MapData, LinkState>,
    flows: Array<MapData, Flow>,
    sent: PerCpuArray<MapData, Counters>,
}

impl Programs {
    pub fn load(cgroups: &Cgroups) -> Result<Self> {
        let mut object = Ebpf::load(OBJECT).context("cannot create the BPF maps")?;
        let mut workloads: HashMap<_, u64, Tag> = take(&mut object, "WORKLOADS")?;
        for batch in [false, true] {
            workloads.insert(cgroups.id(batch)?, tag(batch), 0)?;
        }
        let mut programs = Self {
            links: take(&mut object, "LINKS")?,
            states: take(&mut object, "LINK_STATE")?,
            flows: take(&mut object, "FLOWS")?,
            sent: take(&mut object, "SENT")?,
            object,
        };
        for name in [ON_VETH, ON_UPLINK] {
            programs.get(name)?.load().with_context(|| format!("the kernel refused {name}"))?;
        }
        Ok(programs)
    }

    pub fn get(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        let program = self.object.program_mut(name);
        Ok(program.with_context(|| format!("the BPF object lacks {name}"))?.try_into()?)
    }

    /// Paces a device with a fresh clock, the default floor and no ceiling.
    pub fn pace(&mut self, ifindex: u32, gbit: u64) -> Result<()> {
        let capacity = gbit * 1_000_000_000;
        let pacing = Pacing::new(Some(capacity), capacity / 10, capacity);
        self.states.set(0, LinkState::default(), 0)?;
        Ok(self.links.insert(ifindex, LinkConfig { slot: 0, stamps: 1, pacing }, 0)?)
    }

    /// Notes a flow's class, as the veth's program would.
    pub fn note(&mut self, hash: u32, batch: bool) -> Result<()> {
        let entry = FlowEntry::new(hash, now().as_nanos().try_into()?, tag(batch));
        Ok(self.flows.set(FlowEntry::index(hash), Flow(entry), 0)?)
    }

    /// How many flows the veth's program has noted, within the last second, for a class.
    pub fn noted(&self, batch: bool) -> Result<usize> {
        let now = now().as_nanos().try_into()?;
        let entries = self.flows.iter().collect::<Result<Vec<_>, _>>()?;
        let of_class = |Flow(entry): &&Flow| {
            // SAFETY: it is one integer, whose upper half has the hash's upper bits.
            let word: u64 = unsafe { std::mem::transmute(*entry) };
            entry.tag_of((word >> 32) as u32, now) == tag(batch)
        };
        Ok(entries.iter().filter(of_class).count())
    }

    /// How many packets the uplink's program has passed for a class's workload.
    pub fn passed(&self, batch: bool) -> Result<u64> {
        Ok(self.sent.get(&tag(batch).slot(), 0)?.iter().map(|cpu| cpu.packets).sum())
    }
}

fn take<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> Result<T> {
    Ok(object.take_map(name).with_context(|| format!("the BPF object lacks {name}"))?.try_into()?)
}
