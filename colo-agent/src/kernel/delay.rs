//! The run-queue probe. It is not pinned, so it ends with the agent.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use anyhow::{Context, Result};
use aya::{
    Btf, Ebpf, Endianness,
    maps::{Array, ArrayOfMaps, HashMap, MapData, PerCpuArray},
    programs::BtfTracePoint,
};
use colo_common::kernel::{
    MAX_WORKLOADS,
    delay::{
        Blame, CpuTime, Delay, EXTRA_PROGRAMS, History, LockWait, MAX_SHARDS, Offsets, PROGRAMS,
        THROTTLES_PER_CPU, WorkloadId,
    },
};
use colo_core::model::{self, Health};

use crate::kernel::{
    bpf::{self, KERNEL_BTF},
    file,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/sched.o");
const ON_WAKE_UP: &str = PROGRAMS[2].0;

/// By CPU: the ring on which the probe reports that batch runs ahead of online work there.
pub(crate) type KickRings = ArrayOfMaps<MapData, MapData>;

pub(crate) struct Probe {
    object: Ebpf,
    workloads: HashMap<MapData, u64, WorkloadId>,
    generation: Array<MapData, u64>,
    pub delays: Delays,
    blame: HashMap<MapData, Blame, u64>,
    blamed: Array<MapData, u32>,
    floor_cost: Array<MapData, u64>,
    cpu_times: PerCpuArray<MapData, CpuTime>,
    /// By victim's cgroup id: its spilled blame that has been taken.
    spilled: BTreeMap<u64, u64>,
    kick_rings: Option<Arc<Mutex<KickRings>>>,
    lock_waits: HashMap<MapData, u32, LockWait>,
    pub escaped: Escaped,
    /// Why file locks or forks are not followed.
    pub blind_spot: Option<String>,
    /// What `workloads` holds.
    known: BTreeMap<u64, WorkloadId>,
}

impl Probe {
    /// Keeps a core busy for some tens of milliseconds.
    ///
    /// Unless it `measures_delay`, it follows only file locks and forks, and costs a switch nothing.
    pub(crate) fn load(measures_delay: bool) -> Result<Self, Health> {
        Self::attach(measures_delay).map_err(|error| {
            Health::unsupported(
                format!("run-queue delay cannot be measured: {error:#}"),
                "use a kernel with CONFIG_DEBUG_INFO_BTF, CONFIG_BPF_EVENTS and CONFIG_SCHED_INFO, \
                 and give the agent CAP_BPF and CAP_PERFMON",
            )
        })
    }

    fn attach(measures_delay: bool) -> Result<Self> {
        static OFFSETS: OnceLock<Offsets> = OnceLock::new();
        let count = u32::try_from(bpf::cpus()?)?;
        let (offsets, btf) = read_btf(count)?;
        let mut object = bpf::loader()
            .override_global("OFFSETS", OFFSETS.get_or_init(|| offsets), false)
            .map_max_entries("HISTORIES", count)
            .map_max_entries("KICK_RINGS", count)
            .map_max_entries("THROTTLES", count * THROTTLES_PER_CPU)
            .load(OBJECT)
            .context("cannot create the BPF maps")?;
        let mut start = |(name, tracepoint)| {
            let program: &mut BtfTracePoint = bpf::program(&mut object, name)?;
            program.load(tracepoint, &btf).with_context(|| format!("the kernel refused {name}"))?;
            if name != ON_WAKE_UP {
                program.attach().with_context(|| format!("cannot attach to {tracepoint}"))?;
            }
            anyhow::Ok(())
        };
        PROGRAMS.into_iter().filter(|_| measures_delay).try_for_each(&mut start)?;
        let blind_spot = if has_host_pids() {
            EXTRA_PROGRAMS.into_iter().try_for_each(start).err().map(|error| {
                tracing::debug!("{error:#}");
                // The rest is the verifier's whole log.
                error.to_string()
            })
        } else {
            Some("the agent is not in the host's pid namespace".into())
        };
        Ok(Self {
            blind_spot,
            lock_waits: bpf::take(&mut object, "LOCK_WAITS")?,
            escaped: Escaped(Arc::new(Mutex::new(bpf::take(&mut object, "ESCAPED")?))),
            workloads: bpf::take(&mut object, "WORKLOADS")?,
            generation: bpf::take(&mut object, "GENERATION")?,
            delays: Delays {
                map: Arc::new(Mutex::new(bpf::take(&mut object, "DELAYS")?)),
                shards: count.min(MAX_SHARDS),
                since: std::time::Instant::now(),
            },
            floor_cost: bpf::take(&mut object, "FLOOR_COST")?,
            cpu_times: bpf::take(&mut object, "CPU_TIMES")?,
            spilled: BTreeMap::new(),
            blame: bpf::take(&mut object, "BLAME")?,
            blamed: bpf::take(&mut object, "BLAMED")?,
            kick_rings: None,
            known: BTreeMap::new(),
            object,
        })
    }

    /// From the first call on, wake-ups are watched too.
    pub(crate) fn kick_rings(&mut self) -> Result<Arc<Mutex<KickRings>>> {
        if let Some(kick_rings) = &self.kick_rings {
            return Ok(Arc::clone(kick_rings));
        }
        bpf::program::<BtfTracePoint>(&mut self.object, ON_WAKE_UP)?.attach()?;
        let kick_rings: KickRings = bpf::take(&mut self.object, "KICK_RINGS")?;
        Ok(Arc::clone(self.kick_rings.insert(Arc::new(kick_rings.into()))))
    }

    /// If they do not all fit, those that come first are measured.
    pub(crate) fn set_workloads(
        &mut self,
        workloads: impl Iterator<Item = WorkloadId>,
    ) -> Result<()> {
        let wanted = workloads.take(MAX_WORKLOADS as usize).map(|who| (who.cgroup(), who));
        let wanted: BTreeMap<_, _> = wanted.collect();
        if wanted == self.known {
            return Ok(());
        }
        for (id, _) in self.known.extract_if(.., |id, _| !wanted.contains_key(id)) {
            // These fail only if the key is already gone.
            let _ = (self.workloads.remove(&id), self.spilled.remove(&id));
            self.delays.keys(id).for_each(|key| _ = self.delays.map().remove(&key));
        }
        let added = wanted.into_iter().try_for_each(|(id, who)| {
            if !self.known.contains_key(&id) {
                for key in self.delays.keys(id) {
                    self.delays.map().insert(key, Delay::default(), 0)?;
                }
            }
            if self.known.get(&id) != Some(&who) {
                self.workloads.insert(id, who, 0)?;
                self.known.insert(id, who);
            }
            anyhow::Ok(())
        });
        self.generation.set(0, self.generation.get(&0, 0)? + 1, 0)?;
        added.context("cannot update the BPF map of workloads")
    }

    /// Batch that uses no more than this of a CPU is not blamed for waits on other CPUs.
    pub(crate) fn set_floor(&mut self, millicores: u64) -> Result<()> {
        Ok(self.floor_cost.set(0, History::floor_cost(millicores), 0)?)
    }

    /// Each CPU's nanoseconds so far, by [`Activity`](colo_common::kernel::delay::Activity).
    pub(crate) fn cpu_times(&self) -> Option<Vec<[u64; 4]>> {
        let cpus = self.cpu_times.get(&0, 0).ok()?;
        // The run queues' clock cannot be read from here, but this thread has just been switched in.
        let now = cpus.iter().map(|cpu| cpu.switched_at).max()?;
        Some(cpus.iter().map(|cpu| cpu.at(now)).collect())
    }

    /// Clears one of the `BLAMED` flags, and returns whether it was set. That is done before the
    /// reading, so that what is blamed meanwhile is not missed.
    fn take_flag(&mut self, index: u32) -> bool {
        let is_set = !self.blamed.get(&index, 0).is_ok_and(|flag| flag == 0);
        if is_set {
            let _ = self.blamed.set(index, 0, 0);
        }
        is_set
    }

    /// By victim's cgroup id: the nanoseconds since the last call whose culprit found no room in
    /// the map of blame.
    pub(crate) fn take_spilled(&mut self) -> BTreeMap<u64, u64> {
        if !self.take_flag(1) {
            return BTreeMap::new();
        }
        let victims = self.known.values().filter(|who| who.is_protected()).map(|who| who.cgroup());
        let spilled = victims.filter_map(|id| {
            let total: u64 = self.delays.shards(id)?.iter().map(|it| it.spilled_ns).sum();
            let new = total.saturating_sub(self.spilled.insert(id, total).unwrap_or(0));
            (new > 0).then_some((id, new))
        });
        spilled.collect()
    }

    /// How long online work has waited behind batch since the last call, in nanoseconds.
    pub(crate) fn take_blame(&mut self) -> Vec<(Blame, u64)> {
        if !self.take_flag(0) {
            return Vec::new();
        }
        bpf::drain(&mut self.blame)
    }

    /// By thread id: the file locks that online work has been refused since the last call.
    pub(crate) fn take_lock_waits(&mut self) -> Vec<(u32, LockWait)> {
        bpf::drain(&mut self.lock_waits)
    }
}

/// The programs see thread ids as the first pid namespace does.
fn has_host_pids() -> bool {
    const PROC_PID_INIT_INO: u64 = 0xefff_fffc;
    file::stat("/proc/self/ns/pid".as_ref()).is_some_and(|it| it.st_ino == PROC_PID_INIT_INO)
}

/// The tasks that batch forked and that are now outside it.
#[derive(Clone)]
pub(crate) struct Escaped(Arc<Mutex<HashMap<MapData, u32, u64>>>);

impl Escaped {
    /// Calls `release` with each thread id, and the cgroup id of the workload that it came from.
    /// What a task forks is noted too, until `release` has succeeded.
    pub(crate) fn for_each(&self, mut release: impl FnMut(i32, u64) -> bool) {
        let mut map = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (thread, origin) in map.iter().flatten().take(bpf::MAX_WALK).collect::<Vec<_>>() {
            if release(thread.cast_signed(), origin) {
                let _ = map.remove(&thread);
            }
        }
    }
}

/// aya needs only the tracepoints' ids, and would take 20 MiB to parse the whole.
fn read_btf(cpus: u32) -> Result<(Offsets, Btf)> {
    let mut btf = std::fs::read(KERNEL_BTF).with_context(|| format!("cannot read {KERNEL_BTF}"))?;
    let offsets = Offsets::from_btf(&btf, cpus)?;
    let programs = PROGRAMS.iter().chain(&EXTRA_PROGRAMS);
    let types: Vec<_> = programs.map(|(_, tracepoint)| format!("btf_trace_{tracepoint}")).collect();
    colo_common::btf::end_after(&mut btf, &Vec::from_iter(types.iter().map(String::as_str)))?;
    Ok((offsets, Btf::parse(&btf, Endianness::default())?))
}

/// The histograms. Reading them all takes long on a big machine, so any thread may do it.
#[derive(Clone)]
pub(crate) struct Delays {
    map: Arc<Mutex<HashMap<MapData, u64, Delay>>>,
    shards: u32,
    /// When the counting began.
    pub since: std::time::Instant,
}

impl Delays {
    fn map(&self) -> MutexGuard<'_, HashMap<MapData, u64, Delay>> {
        self.map.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keys(&self, cgroup: u64) -> impl Iterator<Item = u64> {
        (0..self.shards).map(move |shard| Delay::key(cgroup, shard))
    }

    fn shards(&self, cgroup: u64) -> Option<Vec<Delay>> {
        let map = self.map();
        self.keys(cgroup).map(|key| map.get(&key, 0).ok()).collect()
    }

    pub(crate) fn of(&self, cgroup: u64) -> Option<model::Delay> {
        let mut sum = model::Delay::default();
        for shard in self.shards(cgroup)? {
            sum.batch += shard.batch;
            sum.online += shard.online;
            sum.quota += shard.quota;
            sum.migrations += shard.migrations;
        }
        Some(sum)
    }
}
