//! Finds [`Offsets`], functions and constants in a kernel's BTF, since Rust's BPF target has no relocations for them.
//!
//! The kernel describes over 100,000 types. This skims them once and keeps only where each starts.

use crate::kernel::delay::Offsets;

const MAGIC: u32 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNCTION: u32 = 12;
const ENUM64: u32 = 19;
/// Structs nest less deeply than this.
const MAX_NESTING: u32 = 8;

/// Each place that `TIF_NEED_RESCHED` and its lazy twin have had. Neither is in BTF, so the probe
/// learns which is which.
const NEED_RESCHED: u32 = if cfg!(target_arch = "aarch64") { 0b110 } else { 0b11_1000 };

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BtfError {
    #[error("the kernel's BTF is malformed, or of a newer kind")]
    Malformed,
    #[error("the kernel has no {0}")]
    Missing(&'static str),
}

impl Offsets {
    /// `cpus` is how many the machine could ever have.
    pub fn from_btf(btf: &[u8], cpus: u32) -> Result<Self, BtfError> {
        let types = Types::skim(btf).ok_or(BtfError::Malformed)?;
        let find = |path| types.offset(path).ok_or(BtfError::Missing(path));
        Ok(Self {
            task_pid: find("task_struct.pid")?,
            task_flags: find("task_struct.thread_info.flags")?,
            task_prio: find("task_struct.prio")?,
            task_cpus_mask: find("task_struct.cpus_mask")?,
            task_throttled: find("task_struct.throttled").unwrap_or(0),
            task_delayed: find("task_struct.se.sched_delayed").unwrap_or(0),
            task_cgroups: find("task_struct.cgroups")?,
            task_cfs_rq: find("task_struct.se.cfs_rq")?,
            task_run_delay: find("task_struct.sched_info.run_delay")?,
            task_last_queued: find("task_struct.sched_info.last_queued")?,
            css_set_cgroup: find("css_set.dfl_cgrp")?,
            cgroup_node: find("cgroup.kn")?,
            cgroup_parent: find("cgroup.self.parent")?,
            css_cgroup: find("cgroup_subsys_state.cgroup")?,
            node_id: find("kernfs_node.id")?,
            cfs_rq_rq: find("cfs_rq.rq")?,
            cfs_rq_throttled: find("cfs_rq.throttled_clock_pelt_time").unwrap_or(0),
            rq_clock: find("rq.clock")?,
            rq_cpu: find("rq.cpu")?,
            rq_curr: find("rq.curr")?,
            inode_number: find("inode.i_ino")?,
            inode_super: find("inode.i_sb")?,
            super_device: find("super_block.s_dev")?,
            lock_type: find("file_lock.c.flc_type").or_else(|_| find("file_lock.fl_type"))?,
            lock_start: find("file_lock.fl_start")?,
            lock_end: find("file_lock.fl_end")?,
            need_resched: NEED_RESCHED,
            cpus,
        })
    }
}

/// Ends the list of types after the last that has one of these names. No type's id changes.
pub fn end_after(btf: &mut [u8], names: &[&str]) -> Result<(), BtfError> {
    let types = Types::skim(btf).ok_or(BtfError::Malformed)?;
    let is_wanted = |start: &u32| {
        word(types.types, *start).is_some_and(|at| names.iter().any(|it| types.is_named(at, it)))
    };
    let last = types.starts.iter().rposition(is_wanted);
    if let Some(&end) = last.and_then(|last| types.starts.get(last + 1)) {
        // The header's fourth word is the length of the list.
        btf[12..16].copy_from_slice(&(end * 4).to_ne_bytes());
    }
    Ok(())
}

/// The types of one BTF blob.
pub struct Types<'a> {
    types: &'a [u8],
    names: &'a [u8],
    /// Where each type starts in `types`, in words. The first has id 1.
    starts: Vec<u32>,
    /// The ids of the structs.
    structs: Vec<u32>,
}

fn word(bytes: &[u8], index: u32) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(index as usize * 4..)?.first_chunk()?))
}

fn kind_and_length(info: u32) -> (u32, u32) {
    ((info >> 24) & 0x1f, info & 0xffff)
}

impl<'a> Types<'a> {
    pub fn skim(btf: &'a [u8]) -> Option<Self> {
        let magic = u16::from_ne_bytes(*btf.first_chunk()?);
        let body = btf.get(word(btf, 1)? as usize..).filter(|_| u32::from(magic) == MAGIC)?;
        let section = |at| body.get(word(btf, at)? as usize..)?.get(..word(btf, at + 1)? as usize);
        let (types, names) = (section(2)?, section(4)?);
        let (mut starts, mut structs, mut at) = (Vec::new(), Vec::new(), 0);
        while let Some(info) = word(types, at + 1) {
            starts.push(at);
            let (kind, length) = kind_and_length(info);
            if kind == STRUCT {
                structs.push(u32::try_from(starts.len()).ok()?);
            }
            at += 3 + match kind {
                // Pointers, forward declarations, typedefs, qualifiers, functions, floats, type tags.
                2 | 7..=12 | 16 | 18 => 0,
                // Integers, variables, declaration tags.
                1 | 14 | 17 => 1,
                // Arrays.
                3 => 3,
                // Enums, prototypes.
                6 | 13 => 2 * length,
                // These, data sections and 64-bit enums.
                STRUCT | UNION | 15 | 19 => 3 * length,
                _ => return None,
            };
        }
        Some(Self { types, names, starts, structs })
    }

    /// Word `index` of the type `id`.
    fn field(&self, id: u32, index: u32) -> Option<u32> {
        word(self.types, self.starts.get(id.checked_sub(1)? as usize)? + index)
    }

    fn is_named(&self, at: u32, name: &str) -> bool {
        let rest = self.names.get(at as usize..).and_then(|it| it.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    /// In bytes, for a path such as `task_struct.se.cfs_rq`.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let (outer, members) = path.split_once('.')?;
        let is_it = |id: &&u32| self.field(**id, 0).is_some_and(|at| self.is_named(at, outer));
        self.structs.iter().filter(is_it).find_map(|&id| {
            let (_, bits) = members.split('.').try_fold((id, 0), |(id, bits), name| {
                self.member(id, name, MAX_NESTING).map(|(inner, more)| (inner, bits + more))
            })?;
            Some(bits / 8)
        })
    }

    fn ids(&self) -> impl Iterator<Item = (u32, (u32, u32))> {
        (1..)
            .zip(&self.starts)
            .filter_map(|(id, start)| Some((id, kind_and_length(word(self.types, start + 1)?))))
    }

    fn id_of(&self, wanted: u32, name: &str) -> Option<u32> {
        let mut ids = self.ids().filter(|(_, (kind, _))| *kind == wanted).map(|(id, _)| id);
        ids.find(|id| self.field(*id, 0).is_some_and(|at| self.is_named(at, name)))
    }

    pub fn function(&self, name: &str) -> Option<u32> {
        self.id_of(FUNCTION, name)
    }

    /// A struct's id, and its size in bytes.
    pub fn structure(&self, name: &str) -> Option<(u32, u32)> {
        let id = self.id_of(STRUCT, name)?;
        Some((id, self.field(id, 2)?))
    }

    /// A member's place among those of the struct `id`, from 0.
    pub fn member_index(&self, id: u32, name: &str) -> Option<u32> {
        let (_, length) = kind_and_length(self.field(id, 1)?);
        (0..length)
            .find(|index| self.field(id, 3 * index + 3).is_some_and(|at| self.is_named(at, name)))
    }

    /// The value of a constant of any enum.
    pub fn enumerator(&self, name: &str) -> Option<u64> {
        self.ids().filter(|(_, (kind, _))| [ENUM, ENUM64].contains(kind)).find_map(
            |(id, (kind, length))| {
                let words = if kind == ENUM { 2 } else { 3 };
                let mut places = (0..length).map(|index| 3 + index * words);
                let place = places.find(|place| {
                    self.field(id, *place).is_some_and(|at| self.is_named(at, name))
                })?;
                let high = if kind == ENUM { 0 } else { self.field(id, place + 2)? };
                Some(u64::from(high) << 32 | u64::from(self.field(id, place + 1)?))
            },
        )
    }

    /// A member's type and its offset in bits. It may be inside an unnamed struct or union.
    fn member(&self, id: u32, name: &str, nesting: u32) -> Option<(u32, u32)> {
        let (kind, length) = kind_and_length(self.field(id, 1)?);
        let nesting = nesting.checked_sub(1)?;
        match kind {
            STRUCT | UNION => (1..=length).find_map(|index| {
                let [at, inner, place] = [0, 1, 2].map(|part| self.field(id, 3 * index + part));
                // The top byte is a bitfield's width.
                let (inner, bits) = (inner?, place? & 0xff_ffff);
                match at? {
                    0 => self.member(inner, name, nesting).map(|(it, more)| (it, bits + more)),
                    at => self.is_named(at, name).then_some((inner, bits)),
                }
            }),
            // Typedefs and qualifiers.
            8..=11 | 18 => self.member(self.field(id, 2)?, name, nesting),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct rq { int cpu; union { int curr; }; }`, after the int and the union.
    fn sample() -> Vec<u8> {
        let names = b"\0rq\0cpu\0curr\0";
        let types = [
            &[0, 1 << 24, 4, 32][..],
            &[0, UNION << 24 | 1, 4, 8, 1, 0],
            &[1, STRUCT << 24 | 2, 12, 4, 1, 32, 0, 2, 64],
        ]
        .concat();
        let size = u32::try_from(types.len() * 4).unwrap();
        let words = [MAGIC | 1 << 16, 24, 0, size, size, 13].into_iter().chain(types);
        words.flat_map(u32::to_ne_bytes).chain(*names).collect()
    }

    #[test]
    fn members_are_found_inside_unnamed_unions_and_a_missing_one_is_named() {
        let btf = sample();
        let types = Types::skim(&btf).unwrap();
        assert_eq!(
            ["rq.cpu", "rq.curr", "rq.cur"].map(|it| types.offset(it)),
            [Some(4), Some(8), None]
        );
        assert_eq!(
            (types.structure("rq"), types.member_index(3, "cpu"), types.function("rq")),
            (Some((3, 12)), Some(0), None)
        );
        assert_eq!(Offsets::from_btf(&btf, 1).unwrap_err(), BtfError::Missing("task_struct.pid"));
    }

    #[test]
    fn types_end_after_the_last_that_is_wanted() {
        // The int and the union have the empty name.
        for (names, kept) in [(&[""][..], 2), (&["", "rq"], 3), (&["none"], 3)] {
            let mut btf = sample();
            end_after(&mut btf, names).unwrap();
            assert_eq!(Types::skim(&btf).unwrap().starts, [0, 4, 10][..kept], "{names:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::kernel::seeded())]

        #[test]
        fn damage_gives_an_error(at in 0..sample().len(), byte in any::<u8>(), cut in 0..40usize) {
            let mut btf = sample();
            btf[at] = byte;
            btf.truncate(btf.len() - cut / 20 * cut);
            let _ = Types::skim(&btf).and_then(|types| types.offset("rq.curr"));
            let _ = Types::skim(&btf).map(|types| (types.enumerator("cpu"), types.structure("rq"), types.member_index(3, "cpu")));
            let _ = end_after(&mut btf, &[""]);
            prop_assert!(Offsets::from_btf(&btf, 1).is_err());
        }
    }
}
