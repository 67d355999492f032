//! Loads a BPF object as a `struct_ops`. aya cannot do that yet, and this module can go when it can.
//!
//! aya-obj parses and relocates the object. What is left is to name the kernel's functions by their
//! BTF ids, to load each program as a member of the struct, and to fill that struct in.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya_obj::{
    EbpfSectionKind, Function, Object,
    generated::{
        BPF_F_LINK, BPF_F_SLEEPABLE, BPF_PSEUDO_KFUNC_CALL, bpf_attach_type, bpf_attr, bpf_cmd,
        bpf_map_type, bpf_prog_type,
    },
};
use colo_common::btf::Types;

/// `BPF_JMP | BPF_CALL`.
const CALL: u8 = 0x85;
const LOG_BYTES: usize = 1 << 20;

pub(super) struct Spec<'a> {
    pub object: &'a [u8],
    /// The kernel's struct. A program named `prefix` and a member's name becomes that member.
    pub name: &'a str,
    pub prefix: &'a str,
    pub sleepable: &'a [&'a str],
    /// Left out on a kernel that has no such member.
    pub optional: &'a [&'a str],
    /// A call to the helper `.0 + n` is one to the kernel function `.1[n]`.
    pub kfuncs: (u32, &'a [&'a str]),
    /// The struct's other members, the object's read-only data, and the sizes of its maps.
    pub members: &'a [(&'a str, &'a [u8])],
    pub globals: &'a [(&'a str, &'a [u8])],
    pub max_entries: &'a [(&'a str, u32)],
}

/// An object that the kernel has verified, and that does not run yet.
pub(super) struct StructOps {
    maps: BTreeMap<String, MapData>,
    map: OwnedFd,
}

impl StructOps {
    pub(super) fn load(spec: &Spec, kernel: &Types) -> Result<Self> {
        let mut object = Object::parse(spec.object)?;
        object.patch_map_data(
            spec.globals.iter().map(|(name, data)| (*name, (*data, true))).collect(),
        )?;
        let features = aya::features().btf().context("the kernel takes no BTF")?;
        let btf =
            object.fixup_and_sanitize_btf(features)?.context("the object has no BTF")?.to_bytes();
        let btf = new_fd(bpf_cmd::BPF_BTF_LOAD, |attr| {
            (attr.__bindgen_anon_7.btf, attr.__bindgen_anon_7.btf_size) =
                (address(&btf), count(&btf));
        })
        .context("the kernel refused the object's BTF")?;
        let maps = create_maps(&mut object, spec, &btf)?;

        let lacks = |what: &str| format!("the kernel has no {what}");
        let value_name = format!("bpf_struct_ops_{}", spec.name);
        let (id, _) = kernel.structure(spec.name).with_context(|| lacks(spec.name))?;
        let (value_id, size) = kernel.structure(&value_name).with_context(|| lacks(&value_name))?;
        let kfuncs =
            spec.kfuncs.1.iter().map(|name| kernel.function(name).with_context(|| lacks(name)));
        let kfuncs = kfuncs.collect::<Result<Vec<_>>>()?;
        let mut value = vec![0; size as usize];
        let mut set = |member: &str, bytes: &[u8]| {
            let at = kernel.offset(&format!("{value_name}.data.{member}")).map(|at| at as usize);
            let place = at.and_then(|at| value.get_mut(at..at + bytes.len()));
            place.map(|place| place.copy_from_slice(bytes)).with_context(|| lacks(member))
        };
        spec.members.iter().try_for_each(|(member, bytes)| set(member, bytes))?;
        let mut programs = Vec::new();
        for (name, program) in &object.programs {
            let member = name.strip_prefix(spec.prefix).unwrap_or(name);
            let index = match kernel.member_index(id, member) {
                None if spec.optional.contains(&member) => continue,
                index => index.with_context(|| lacks(&format!("{}.{member}", spec.name)))?,
            };
            let mut function = object.functions[&program.function_key()].clone();
            for call in function
                .instructions
                .iter_mut()
                .filter(|call| call.code == CALL && call.src_reg() == 0)
            {
                if let Some(kfunc) = call.imm.cast_unsigned().checked_sub(spec.kfuncs.0) {
                    call.imm = kfuncs[kfunc as usize].cast_signed();
                    call.set_src_reg(BPF_PSEUDO_KFUNC_CALL.try_into()?);
                }
            }
            let flags = if spec.sleepable.contains(&member) { BPF_F_SLEEPABLE } else { 0 };
            let loaded =
                load_program(&function, (name, &program.license), (id, index), flags, &btf)?;
            set(member, &i64::from(loaded.as_raw_fd()).to_ne_bytes())?;
            programs.push(loaded);
        }

        let map = new_fd(bpf_cmd::BPF_MAP_CREATE, |attr| {
            // SAFETY: every member of the union is made of integers.
            let create = unsafe { &mut attr.__bindgen_anon_1 };
            (create.map_type, create.map_flags) =
                (bpf_map_type::BPF_MAP_TYPE_STRUCT_OPS as u32, BPF_F_LINK);
            (create.key_size, create.value_size, create.max_entries) = (4, size, 1);
            (create.btf_fd, create.btf_vmlinux_value_type_id) = (raw(&btf), value_id);
        });
        let map = map.with_context(|| format!("cannot create a {}", spec.name))?;
        write_first(&map, &value)
            .with_context(|| format!("the kernel refused the {}", spec.name))?;
        Ok(Self { maps, map })
    }

    pub(super) fn take_map(&mut self, name: &str) -> Result<MapData> {
        self.maps.remove(name).with_context(|| format!("the BPF object lacks {name}"))
    }

    /// Puts it in force for as long as the link that is returned is open or pinned.
    pub(super) fn attach(&self) -> io::Result<OwnedFd> {
        new_fd(bpf_cmd::BPF_LINK_CREATE, |attr| {
            attr.link_create.__bindgen_anon_1.map_fd = raw(&self.map);
            attr.link_create.attach_type = bpf_attach_type::BPF_STRUCT_OPS as u32;
        })
    }
}

fn create_maps(
    object: &mut Object,
    spec: &Spec,
    btf: &OwnedFd,
) -> Result<BTreeMap<String, MapData>> {
    let (mut definitions, mut maps) = (std::mem::take(&mut object.maps), BTreeMap::new());
    for (name, definition) in &mut definitions {
        if let Some((_, entries)) = spec.max_entries.iter().find(|(sized, _)| sized == name) {
            definition.set_max_entries(*entries);
        }
        let map = MapData::create(definition.clone(), name, Some(btf.as_fd()))?;
        if definition.section_kind() == EbpfSectionKind::Rodata {
            write_first(map.fd(), definition.data())?;
            // Only then does the verifier take its contents for constants.
            call(bpf_cmd::BPF_MAP_FREEZE, |attr| attr.__bindgen_anon_2.map_fd = raw(map.fd()))?;
        }
        maps.insert(name.clone(), map);
    }
    let code: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
    let fds = maps
        .iter()
        .map(|(name, map)| (name.as_str(), map.fd().as_fd().as_raw_fd(), &definitions[name]));
    object.relocate_maps(fds, &code)?;
    object.relocate_calls(&code)?;
    Ok(maps)
}

/// `member` is the struct's BTF id, and the member's index in it.
fn load_program(
    function: &Function,
    (name, license): (&str, &std::ffi::CStr),
    member: (u32, u32),
    flags: u32,
    btf: &OwnedFd,
) -> Result<OwnedFd> {
    let (functions, lines) =
        (function.func_info.func_info_bytes(), function.line_info.line_info_bytes());
    let load = |log: &mut [u8]| {
        new_fd(bpf_cmd::BPF_PROG_LOAD, |attr| {
            // SAFETY: every member of the union is made of integers.
            let load = unsafe { &mut attr.__bindgen_anon_3 };
            (load.prog_type, load.prog_flags) =
                (bpf_prog_type::BPF_PROG_TYPE_STRUCT_OPS as u32, flags);
            (load.attach_btf_id, load.expected_attach_type) = member;
            (load.insns, load.insn_cnt) =
                (address(&function.instructions), count(&function.instructions));
            (load.license, load.prog_btf_fd) = (address(license.to_bytes()), raw(btf));
            (load.func_info, load.func_info_cnt) =
                (address(&functions), count(&function.func_info.func_info));
            (load.line_info, load.line_info_cnt) =
                (address(&lines), count(&function.line_info.line_info));
            load.func_info_rec_size = function.func_info_rec_size.try_into().unwrap_or(0);
            load.line_info_rec_size = function.line_info_rec_size.try_into().unwrap_or(0);
            load.prog_name
                .iter_mut()
                .zip(name.bytes().take(15))
                .for_each(|(to, byte)| *to = libc::c_char::from_ne_bytes([byte]));
            if !log.is_empty() {
                (load.log_level, load.log_size, load.log_buf) =
                    (1, count(log), log.as_mut_ptr() as u64);
            }
        })
    };
    load(&mut []).or_else(|error| {
        let mut log = vec![0; LOG_BYTES];
        load(&mut log).map_err(|_| {
            let log = String::from_utf8_lossy(&log);
            let log = log.trim_end_matches('\0');
            // The last line is a count of what was verified.
            let why = log.lines().nth_back(1).unwrap_or_default();
            anyhow::Error::new(error).context(format!("the kernel refused {name} ({why})"))
        })
    })
}

fn write_first(map: &impl AsFd, value: &[u8]) -> io::Result<i32> {
    let key = [0u32];
    call(bpf_cmd::BPF_MAP_UPDATE_ELEM, |attr| {
        (attr.__bindgen_anon_2.map_fd, attr.__bindgen_anon_2.key) = (raw(map), address(&key));
        attr.__bindgen_anon_2.__bindgen_anon_1.value = address(value);
    })
}

fn address<T>(items: &[T]) -> u64 {
    items.as_ptr() as u64
}

fn count<T>(items: &[T]) -> u32 {
    items.len().try_into().unwrap_or(u32::MAX)
}

fn raw(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd().cast_unsigned()
}

fn call(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: it is all integers.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: the kernel keeps within the size that it is given, and each address in `attr` is that
    // of a slice which outlives the call.
    let code = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size_of::<bpf_attr>())
    };
    i32::try_from(code).ok().filter(|code| *code >= 0).ok_or_else(io::Error::last_os_error)
}

fn new_fd(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor, which nothing else owns.
    call(command, fill).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}
