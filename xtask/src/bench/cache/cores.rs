//! Where the service and the hog run: on one L3, but never on one core.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use serde::Serialize;

const MAX_HOG_THREADS: usize = 16;

#[derive(Serialize)]
pub struct Cores {
    pub service: usize,
    pub hog: Vec<usize>,
    pub l3_bytes: usize,
}

impl Cores {
    /// `cpus` is sysfs's folder of them.
    pub fn find(cpus: &Path) -> Result<Self> {
        let affinity = sched_getaffinity(Pid::from_raw(0))?;
        let allowed = (0..CpuSet::count()).filter(|&cpu| affinity.is_set(cpu) == Ok(true));
        Self::among(cpus, &allowed.collect::<Vec<_>>())
    }

    fn among(cpus: &Path, allowed: &[usize]) -> Result<Self> {
        let read = |cpu: usize, file: &str| {
            let path = cpus.join(format!("cpu{cpu}/{file}"));
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (l3, core) = ("cache/index3/shared_cpu_list", "topology/thread_siblings_list");
        let service = *allowed.last().context("no CPU is allowed")?;
        let (own_l3, own_core) = (read(service, l3)?, read(service, core)?);
        let mut hog = Vec::new();
        for &cpu in allowed {
            if hog.len() < MAX_HOG_THREADS
                && read(cpu, l3)? == own_l3
                && read(cpu, core)? != own_core
            {
                hog.push(cpu);
            }
        }
        ensure!(!hog.is_empty(), "the cache suite needs two cores that share an L3");
        let size = read(service, "cache/index3/size")?;
        let kib: usize = size.trim().trim_end_matches('K').parse().context("L3 has no size")?;
        Ok(Self { service, hog, l3_bytes: kib << 10 })
    }
}

pub fn stay_on(cpu: usize) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hog_shares_the_services_l3_and_not_its_core() {
        let dir = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            for (file, text) in [
                ("cache/index3/shared_cpu_list", if cpu < 4 { "0-3\n" } else { "4-7\n" }),
                ("cache/index3/size", "32768K\n"),
                ("topology/thread_siblings_list", &format!("{}-{}\n", cpu & !1, cpu | 1)),
            ] {
                let path = dir.path().join(format!("cpu{cpu}/{file}"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
        }
        let cores = Cores::among(dir.path(), &[0, 1, 2, 3, 4, 5, 6, 7]).unwrap();
        assert_eq!((cores.service, cores.hog, cores.l3_bytes), (7, vec![4, 5], 32 << 20));
        assert!(Cores::among(dir.path(), &[0, 6, 7]).is_err());
    }
}
