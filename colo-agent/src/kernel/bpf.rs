//! Loading a BPF object, and reaching into it.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader, Pod,
    maps::{HashMap, Map, MapData, MapError, PerCpuValues},
    programs::{Program, ProgramError},
};

pub(crate) const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// The one loader, since aya parses all the kernel's BTF for each that it makes. That takes 20 MiB
/// for a moment, and Colo's objects have no use for it. What is set for one object stays set, so it
/// must name nothing in another, and be optional.
pub(crate) fn loader() -> MutexGuard<'static, EbpfLoader<'static>> {
    static LOADER: LazyLock<Mutex<EbpfLoader>> = LazyLock::new(|| {
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        loader.into()
    });
    LOADER.lock().unwrap_or_else(PoisonError::into_inner)
}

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

/// A walk over a hash map starts again whenever its place is deleted, so it needs an end.
pub(crate) const MAX_WALK: usize = 8192;

/// Removes a map's entries, and returns them.
pub(crate) fn drain<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>) -> Vec<(K, V)> {
    let mut entries: Vec<_> = map.iter().map_while(Result::ok).take(MAX_WALK).collect();
    entries.retain(|(key, _)| map.remove(key).is_ok());
    entries
}

/// How many CPUs the machine could ever have.
pub(crate) fn cpus() -> Result<usize> {
    aya::util::nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")
}

pub(crate) fn zeroes<T: Pod + Default>(cpus: usize) -> Result<PerCpuValues<T>> {
    Ok(vec![T::default(); cpus].try_into()?)
}
