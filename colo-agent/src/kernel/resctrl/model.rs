//! A model of resctrl, for tests. It refuses what the kernel refuses, and shares no code with what
//! it tests. Where kernels differ, it is the strictest that Colo supports.

use std::{
    cell::{RefCell, RefMut},
    collections::{BTreeMap, BTreeSet},
    io,
};

use super::{Filesystem, Tid, mount::MountOptions};

#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub caches: Vec<u32>,
    /// The lines of a schemata file.
    pub resources: Vec<&'static str>,
    pub ways: u32,
    pub min_bits: u32,
    pub shareable: u32,
    pub amd: bool,
    /// Intel's least bandwidth, which is also its step.
    pub step: u32,
    pub throttle_mode: &'static str,
    /// Those of the last resource. The others have 16.
    pub closids: usize,
    pub options: MountOptions,
}

impl Hardware {
    pub(crate) fn intel() -> Self {
        Self {
            caches: vec![0, 2],
            resources: vec!["L3", "MB"],
            ways: 11,
            min_bits: 1,
            shareable: 0x600,
            amd: false,
            step: 10,
            throttle_mode: "per-thread",
            closids: 8,
            options: MountOptions { mba_mbps: false, smt: true },
        }
    }

    pub(crate) fn amd() -> Self {
        let (amd, throttle_mode) = (true, "undefined");
        Self { ways: 16, min_bits: 0, shareable: 0, amd, step: 1, throttle_mode, ..Self::intel() }
    }

    pub(crate) fn all_ways(&self) -> u32 {
        u32::MAX >> (32 - self.ways)
    }

    fn unlimited(&self) -> u32 {
        match (self.amd, self.options.mba_mbps) {
            (true, _) => 2048,
            (false, true) => u32::MAX,
            (false, false) => 100,
        }
    }

    fn least(&self) -> u32 {
        if self.amd { 0 } else { self.step }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Group {
    pub mode: String,
    pub values: BTreeMap<(&'static str, u32), u32>,
}

#[derive(Default)]
pub(crate) struct Kernel {
    /// The default group is "".
    pub groups: BTreeMap<String, Group>,
    /// Each thread's control group and monitoring group.
    pub threads: BTreeMap<u32, (String, String)>,
    /// Threads that end just as they are moved.
    pub doomed: BTreeSet<u32>,
    pub out_of_rmids: bool,
    /// Every refusal but those for a thread that has ended.
    pub refused: Vec<String>,
    pub changes: usize,
    pub thread_reads: usize,
    pub list_reads: usize,
    status: String,
}

pub(crate) struct Model {
    pub hardware: Hardware,
    kernel: RefCell<Kernel>,
}

type Verdict<T = ()> = Result<T, (i32, &'static str)>;

fn require(holds: bool, otherwise: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err((libc::EINVAL, otherwise)) }
}

fn absent<T>() -> io::Result<T> {
    Err(io::Error::from_raw_os_error(libc::ENOENT))
}

fn lowest_run(mask: u32) -> u32 {
    mask & !mask.wrapping_add(mask & mask.wrapping_neg())
}

impl Kernel {
    /// The ways of one cache that other groups hold, as code or as data.
    fn held(&self, but: &str, resource: &str, cache: u32, only_exclusive: bool) -> u32 {
        let others = self
            .groups
            .iter()
            .filter(|(name, group)| *name != but && !(only_exclusive && group.mode == "shareable"));
        let values = others.flat_map(|(_, group)| &group.values);
        let same = values.filter(|((name, id), _)| name[..2] == resource[..2] && *id == cache);
        same.fold(0, |held, (_, mask)| held | mask)
    }
}

impl Model {
    pub(crate) fn new(hardware: Hardware) -> Self {
        let model = Self { hardware, kernel: <_>::default() };
        model.make("").unwrap();
        model
    }

    pub(crate) fn kernel(&self) -> RefMut<'_, Kernel> {
        self.kernel.borrow_mut()
    }

    fn command(&self, what: &str, run: impl FnOnce(&mut Kernel) -> Verdict) -> io::Result<()> {
        let mut kernel = self.kernel();
        let verdict = run(&mut kernel);
        kernel.changes += 1;
        kernel.status = verdict.err().map_or("ok", |(_, why)| why).into();
        verdict.map_err(|(number, why)| {
            if number != libc::ESRCH {
                kernel.refused.push(format!("{what}: {why}"));
            }
            io::Error::from_raw_os_error(number)
        })
    }

    fn info(&self, resource: &str, file: &str) -> Option<String> {
        let it = &self.hardware;
        it.resources.contains(&resource).then_some(())?;
        Some(match (resource.starts_with('L'), file) {
            (_, "num_closids") if it.resources.last() == Some(&resource) => it.closids.to_string(),
            (_, "num_closids") => "16".into(),
            (true, "cbm_mask") => format!("{:x}", it.all_ways()),
            (true, "min_cbm_bits") => it.min_bits.to_string(),
            (true, "shareable_bits") => format!("{:x}", it.shareable),
            (false, "min_bandwidth") => it.least().to_string(),
            (false, "bandwidth_gran") => it.step.to_string(),
            (false, "delay_linear") => u8::from(!it.amd).to_string(),
            (false, "thread_throttle_mode") => it.throttle_mode.into(),
            _ => return None,
        })
    }

    fn show(&self, group: &Group) -> String {
        let lines = self.hardware.resources.iter().map(|&name| {
            let values = self.hardware.caches.iter().map(|&id| match group.values[&(name, id)] {
                mask if name.starts_with('L') => format!("{id}={mask:04x}"),
                limit => format!("{id}={limit:4}"),
            });
            format!("{name:>6}:{}", values.collect::<Vec<_>>().join(";"))
        });
        lines.collect::<Vec<_>>().join("\n")
    }

    fn mask(&self, text: &str, taken: u32) -> Verdict<u32> {
        let it = &self.hardware;
        let mask = u32::from_str_radix(text, 16).or(Err((libc::EINVAL, "not hexadecimal")))?;
        require(mask <= it.all_ways(), "no such way")?;
        require(it.amd || lowest_run(mask) == mask, "the ways are not adjacent")?;
        require(lowest_run(mask).count_ones() >= it.min_bits, "too few ways")?;
        require(mask & taken == 0, "another group's ways")?;
        Ok(mask)
    }

    fn limit(&self, text: &str) -> Verdict<u32> {
        let it = &self.hardware;
        let limit: u32 = text.parse().or(Err((libc::EINVAL, "not decimal")))?;
        let in_range = (it.least()..=it.unlimited()).contains(&limit);
        require(it.options.mba_mbps || in_range, "bandwidth out of range")?;
        Ok(limit.div_ceil(it.step).wrapping_mul(it.step))
    }

    fn set_schemata(&self, kernel: &mut Kernel, group: &str, text: &str) -> Verdict {
        let text = text.strip_suffix('\n').ok_or((libc::EINVAL, "no last newline"))?;
        let mut staged = BTreeMap::new();
        for line in text.split('\n') {
            let (name, values) = line.split_once(':').ok_or((libc::EINVAL, "no colon"))?;
            let known = self.hardware.resources.iter().find(|it| **it == name.trim());
            let name = *known.ok_or((libc::EINVAL, "unknown resource"))?;
            require(!values.is_empty(), "no value")?;
            for entry in values.split_terminator(';') {
                let (id, value) = entry.split_once('=').ok_or((libc::EINVAL, "no equals sign"))?;
                let id = id.parse().ok().filter(|id| self.hardware.caches.contains(id));
                let id = id.ok_or((libc::EINVAL, "unknown cache"))?;
                let value = if name.starts_with('L') {
                    let shareable = kernel.groups[group].mode == "shareable";
                    self.mask(value.trim(), kernel.held(group, name, id, shareable))?
                } else {
                    self.limit(value.trim())?
                };
                require(staged.insert((name, id), value).is_none(), "a cache given twice")?;
            }
        }
        kernel.groups.get_mut(group).unwrap().values.extend(staged);
        Ok(())
    }

    /// Locking a region takes two writes in the kernel. Here it is one more mode.
    fn set_mode(&self, kernel: &mut Kernel, group: &str, mode: &str) -> Verdict {
        for (&(name, id), mask) in &kernel.groups[group].values {
            let taken = kernel.held(group, name, id, false) | self.hardware.shareable;
            require(!name.starts_with('L') || mask & taken == 0, "its ways are shared")?;
        }
        kernel.groups.get_mut(group).unwrap().mode = mode.trim().into();
        Ok(())
    }
}

impl Filesystem for Model {
    fn options(&self) -> MountOptions {
        self.hardware.options
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let mut kernel = self.kernel();
        let (folder, file) = path.rsplit_once('/').unwrap_or(("", path));
        let controls = !self.hardware.resources.is_empty();
        let text = match (kernel.groups.get(folder), file) {
            (None, "last_cmd_status") if folder == "info" => Some(kernel.status.clone()),
            (None, _) => folder.strip_prefix("info/").and_then(|it| self.info(it, file)),
            (Some(group), "mode") if controls => Some(group.mode.clone()),
            (Some(group), "schemata") if controls => Some(self.show(group)),
            (Some(_), "tasks") => {
                kernel.list_reads += 1;
                let threads = kernel.threads.iter().filter(|(_, (group, _))| group == folder);
                return Ok(threads.map(|(tid, _)| format!("{tid}\n")).collect());
            }
            _ => None,
        };
        text.map_or_else(absent, |text| Ok(text + "\n"))
    }

    fn folders(&self, path: &str) -> io::Result<Vec<String>> {
        let kernel = self.kernel();
        let groups = kernel.groups.keys().skip(1).map(String::as_str);
        let names: Vec<_> = match path {
            "" => groups.chain(["info", "mon_data", "mon_groups"]).collect(),
            "info" => self.hardware.resources.iter().copied().chain(["L3_MON"]).collect(),
            _ => return absent(),
        };
        Ok(names.into_iter().map(Into::into).collect())
    }

    fn groups_of(&self, thread: Tid) -> io::Result<String> {
        let mut kernel = self.kernel();
        kernel.thread_reads += 1;
        let Some((group, monitor)) = kernel.threads.get(&thread.get()) else { return absent() };
        Ok(format!("res:{}\nmon:{monitor}\n", if group.is_empty() { "/" } else { group }))
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        let (group, file) = path.rsplit_once('/').unwrap_or(("", path));
        self.command(&format!("{text:?} to {path}"), |kernel| {
            let mode = &kernel.groups.get(group).ok_or((libc::ENOENT, "no such group"))?.mode;
            require(mode != "pseudo-locked", "the group is locked")?;
            match file {
                "schemata" => self.set_schemata(kernel, group, text),
                "mode" => self.set_mode(kernel, group, text),
                "tasks" => {
                    let tid = text.trim().parse().or(Err((libc::EINVAL, "not one thread")))?;
                    require(tid != 0, "the writer would move itself")?;
                    if kernel.doomed.remove(&tid) {
                        kernel.threads.remove(&tid);
                    }
                    let place = kernel.threads.get_mut(&tid).ok_or((libc::ESRCH, "no thread"))?;
                    *place = (group.into(), String::new());
                    Ok(())
                }
                _ => Err((libc::EACCES, "no such file")),
            }
        })
    }

    fn make(&self, name: &str) -> io::Result<()> {
        self.command(&format!("mkdir {name}"), |kernel| {
            let it = &self.hardware;
            let used = kernel.groups.values().filter(|group| group.mode != "pseudo-locked").count();
            if kernel.groups.contains_key(name) {
                return Err((libc::EEXIST, "it exists"));
            } else if used >= it.closids {
                return Err((libc::ENOSPC, "no CLOSID is free"));
            } else if kernel.out_of_rmids {
                return Err((libc::EBUSY, "no RMID is free"));
            }
            let mut values = BTreeMap::new();
            for (&resource, &id) in
                it.resources.iter().flat_map(|r| it.caches.iter().map(move |id| (r, id)))
            {
                let mut value = it.unlimited();
                if resource.starts_with('L') {
                    value = lowest_run(it.all_ways() & !kernel.held(name, resource, id, true));
                    if value.count_ones() < it.min_bits {
                        return Err((libc::ENOSPC, "no ways are free"));
                    }
                }
                values.insert((resource, id), value);
            }
            kernel.groups.insert(name.into(), Group { mode: "shareable".into(), values });
            Ok(())
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.command(&format!("rmdir {name}"), |kernel| {
            kernel.groups.remove(name).ok_or((libc::ENOENT, "no such group"))?;
            let members = kernel.threads.values_mut().filter(|(group, _)| group == name);
            members.for_each(|place| *place = <_>::default());
            Ok(())
        })
    }
}

#[test]
fn the_model_refuses_what_the_kernel_does() {
    let model = Model::new(Hardware { min_bits: 2, closids: 3, ..Hardware::intel() });
    model.write("schemata", "L3:0=7fc;2=7fc\n").unwrap();
    model.make("theirs").unwrap();
    model.write("theirs/mode", "exclusive\n").unwrap_err();
    model.write("theirs/schemata", "L3:0=3;2=3\n").unwrap();
    model.write("theirs/mode", "exclusive\n").unwrap();
    model.make("ours").unwrap();
    let before = model.kernel().groups.clone();
    let bad = ["L3:0=6c", "L3:0=4", "L3:0=0", "L3:0=c00", "L3:0=f", "L3:1=c", "L3:0=c;0=c"];
    for line in bad.into_iter().chain(["MB:0=5", "L3:0=c\nMB:0=101", "L3DATA:0=c", "MB:", ""]) {
        assert!(model.write("ours/schemata", &format!("{line}\n")).is_err(), "{line}");
    }
    model.write("ours/schemata", "L3:0=c").unwrap_err();
    model.write("ours/tasks", "1,2\n").unwrap_err();
    model.make("third").unwrap_err();
    assert_eq!(model.kernel().groups, before);
    model.write("ours/schemata", "L3:0=c\nMB:2=11\n").unwrap();
    let shown = model.read("ours/schemata").unwrap();
    assert_eq!(shown, "    L3:0=000c;2=07fc\n    MB:0= 100;2=  20\n");
}
