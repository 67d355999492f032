//! The request probe. It is not pinned, so it ends with the agent.

use std::{collections::BTreeMap, fs::File};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
    programs::{CgroupAttachMode, CgroupSkb, CgroupSkbAttachType},
};
use colo_common::kernel::{
    MAX_WORKLOADS,
    latency::{COUNTERS, Counts, MAX_SERVICES, SHARDS},
};
use colo_core::model::{Cgroup, Health, latency::Requests};

use super::bpf;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/latency.o");
const PROGRAMS: [(&str, CgroupSkbAttachType); 2] =
    [("colo_request", CgroupSkbAttachType::Ingress), ("colo_reply", CgroupSkbAttachType::Egress)];

pub(crate) struct Probe {
    _object: Ebpf,
    services: HashMap<MapData, u64, u8>,
    generation: Array<MapData, u32>,
    requests: HashMap<MapData, u64, Counts>,
    /// What `services` holds.
    known: BTreeMap<u64, bool>,
    /// By cgroup id: how much of each counter has been taken.
    taken: BTreeMap<u64, Box<[u32; COUNTERS]>>,
    /// Whether `requests` has no room for a further service.
    pub is_full: bool,
}

impl Probe {
    pub(crate) fn load(root: &Cgroup) -> Result<Self, Health> {
        Self::attach(root).map_err(|error| {
            tracing::debug!("{error:#}");
            // The rest may be the verifier's whole log.
            let cause = error.root_cause().to_string();
            Health::unsupported(
                format!(
                    "requests cannot be timed: {error}: {}",
                    cause.lines().next().unwrap_or("")
                ),
                "use a kernel with CONFIG_CGROUP_BPF, and give the agent CAP_BPF, CAP_PERFMON and \
                 CAP_NET_ADMIN",
            )
        })
    }

    fn attach(root: &Cgroup) -> Result<Self> {
        let mut object = bpf::loader().load(OBJECT).context("cannot create the BPF maps")?;
        let root = File::open(&root.dir).context("cannot open the root cgroup")?;
        for (name, hook) in PROGRAMS {
            let program: &mut CgroupSkb = bpf::program(&mut object, name)?;
            program.load().with_context(|| format!("the kernel refused {name}"))?;
            // Links coexist with others' programs, whatever the mode says.
            program.attach(&root, hook, CgroupAttachMode::Single).context(
                "cannot attach to the root cgroup, where another program may be exclusive",
            )?;
        }
        Ok(Self {
            services: bpf::take(&mut object, "SERVICES")?,
            generation: bpf::take(&mut object, "GENERATION")?,
            requests: bpf::take(&mut object, "REQUESTS")?,
            known: BTreeMap::new(),
            taken: BTreeMap::new(),
            is_full: false,
            _object: object,
        })
    }

    /// Takes each workload's cgroup id, and whether it is measured. If they do not all fit, those
    /// that come first do.
    pub(crate) fn set_workloads(&mut self, all: impl Iterator<Item = (u64, bool)>) -> Result<()> {
        let wanted: BTreeMap<_, _> = all.take(MAX_WORKLOADS as usize).collect();
        if wanted == self.known {
            return Ok(());
        }
        for (id, _) in self.known.extract_if(.., |id, _| !wanted.contains_key(id)) {
            // It fails only if the key is already gone.
            let _ = self.services.remove(&id);
        }
        let added = wanted.into_iter().try_for_each(|(id, is_measured)| {
            if self.known.get(&id) != Some(&is_measured) {
                self.services.insert(id, u8::from(is_measured), 0)?;
                self.known.insert(id, is_measured);
            }
            anyhow::Ok(())
        });
        self.generation.set(0, self.generation.get(&0, 0)?.wrapping_add(1), 0)?;
        added.context("cannot update the BPF map of services")
    }

    /// By cgroup id: the requests since the last call.
    pub(crate) fn take(&mut self) -> BTreeMap<u64, Requests> {
        let mut keys: Vec<_> = self.requests.keys().flatten().take(bpf::MAX_WALK).collect();
        self.is_full = keys.len() >= (MAX_SERVICES * SHARDS) as usize;
        let is_measured = |id: u64| self.known.get(&id) == Some(&true);
        for key in keys.extract_if(.., |key| !is_measured(Counts::cgroup_of(*key))) {
            let _ = self.requests.remove(&key);
        }
        self.taken.retain(|id, _| is_measured(*id));
        keys.sort_unstable();

        let mut found = BTreeMap::new();
        for keys in keys.chunk_by(|a, b| Counts::cgroup_of(*a) == Counts::cgroup_of(*b)) {
            let mut totals = [0_u32; COUNTERS];
            for Counts(shard) in keys.iter().flat_map(|key| self.requests.get(key, 0)) {
                totals
                    .iter_mut()
                    .zip(shard)
                    .for_each(|(sum, count)| *sum = sum.wrapping_add(count));
            }
            let id = Counts::cgroup_of(keys[0]);
            let taken = self.taken.entry(id).or_insert_with(|| Box::new([0; COUNTERS]));
            let new = (0..).zip(taken.iter_mut().zip(totals)).map(|(counter, (taken, total))| {
                // A counter that has fallen gives nothing until it has made that up.
                let more = total.wrapping_sub(*taken).cast_signed().max(0).cast_unsigned();
                *taken = taken.wrapping_add(more);
                (counter, more)
            });
            found.extend(Some((id, Requests::from_iter(new))).filter(|(_, new)| !new.is_empty()));
        }
        found
    }
}
