//! Reaching into a loaded BPF object.

use anyhow::{Context, Result};
use aya::{
    Ebpf, Pod,
    maps::{Map, MapError, PerCpuValues},
    programs::{Program, ProgramError},
};

pub(crate) fn take<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> Result<T> {
    Ok(object.take_map(name).with_context(|| format!("the BPF object lacks {name}"))?.try_into()?)
}

pub(crate) fn program<'a, T>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let program = object.program_mut(name);
    Ok(program.with_context(|| format!("the BPF object lacks {name}"))?.try_into()?)
}

/// How many CPUs the machine could ever have.
pub(crate) fn cpus() -> Result<usize> {
    aya::util::nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")
}

pub(crate) fn zeroes<T: Pod + Default>(cpus: usize) -> Result<PerCpuValues<T>> {
    Ok(vec![T::default(); cpus].try_into()?)
}
