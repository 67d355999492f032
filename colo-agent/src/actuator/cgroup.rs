//! Writes to cgroup files: through cgroups-rs where it knows the file, and otherwise directly.
//! Nothing outside the actuator can name this.

use std::{
    error::Error,
    fs::File,
    io::{self, Write},
};

use anyhow::{Context, Result};
use cgroups_rs::fs::{
    MaxValue,
    cpu::CpuController,
    cpuset::CpuSetController,
    freezer::FreezerController,
    memory::{MemController, SetMemory},
};
use colo_core::model::{Cgroup, Knob, Quota};

pub(super) trait WriteCgroup {
    fn write(&self, file: &str, value: &str) -> Result<()>;
    /// `value` is as the kernel shows it.
    fn set(&self, knob: Knob, value: &str) -> Result<()>;
}

impl WriteCgroup for Cgroup {
    fn write(&self, file: &str, value: &str) -> Result<()> {
        let open = || File::options().write(true).truncate(true).open(self.dir.join(file));
        attempt(self, file, value, || Ok(open()?.write_all(value.as_bytes())?))
    }

    fn set(&self, knob: Knob, value: &str) -> Result<()> {
        let (dir, is_v2) = (|| self.dir.clone(), !matches!(knob, Knob::Shares | Knob::CfsQuota));
        let (cpu, freezer) =
            (CpuController::new(dir(), dir(), is_v2), FreezerController::new(dir(), dir(), is_v2));
        let memory = |limits| MemController::new(dir(), dir(), is_v2).set_mem(limits);
        let bytes = || {
            anyhow::Ok(Some(if value == "max" {
                MaxValue::Max
            } else {
                MaxValue::Value(value.parse()?)
            }))
        };
        if matches!(
            knob,
            Knob::Burst | Knob::IoWeight | Knob::IoMax(..) | Knob::CostModel(_) | Knob::CostQos(_)
        ) {
            return self.write(knob.file(), &knob.command(value));
        }
        attempt(self, knob.file(), value, || {
            let outcome = match knob {
                Knob::Freeze if value == "1" => freezer.freeze(),
                Knob::Freeze => freezer.thaw(),
                Knob::Cpus => CpuSetController::new(dir(), dir(), is_v2).set_cpus(value),
                Knob::Quota | Knob::CpuLimit => {
                    let Quota { micros, period } = value.parse()?;
                    cpu.set_cfs_quota_and_period(
                        Some(micros.map_or(-1, u64::cast_signed)),
                        Some(period),
                    )
                }
                Knob::CfsQuota => cpu.set_cfs_quota(value.parse()?),
                Knob::Low => memory(SetMemory { low: bytes()?, ..SetMemory::default() }),
                Knob::High => memory(SetMemory { high: bytes()?, ..SetMemory::default() }),
                Knob::MemoryLimit => memory(SetMemory { max: bytes()?, ..SetMemory::default() }),
                _ => cpu.set_shares(value.parse()?),
            };
            // Callers go by the kernel's error number, which the crate's own message buries.
            outcome.map_err(|error| {
                let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
                let code = cause.and_then(io::Error::raw_os_error);
                code.map_or(error.into(), |code| io::Error::from_raw_os_error(code).into())
            })
        })
    }
}

fn attempt(
    cgroup: &Cgroup,
    file: &str,
    value: &str,
    write: impl FnOnce() -> Result<()>,
) -> Result<()> {
    #[cfg(test)]
    crate::kernel::file::faults::inject()?;
    write().with_context(|| format!("cannot write {value} to {}", cgroup.dir.join(file).display()))
}

#[test]
fn each_knob_reaches_its_file_and_a_refusal_keeps_its_error_number() {
    use crate::kernel::cgroup::ReadCgroup;

    let dir = tempfile::tempdir().unwrap();
    let cgroup = Cgroup::at(dir.path().into()).unwrap();
    for (knob, values) in [
        (Knob::Freeze, ["1", "0"]),
        (Knob::Cpus, ["0-3", "1,5"]),
        (Knob::Quota, ["1000 50000", "max 100000"]),
        (Knob::CfsQuota, ["1000", "-1"]),
        (Knob::Burst, ["500", "0"]),
        (Knob::Weight, ["1", "100"]),
        (Knob::Shares, ["2", "1024"]),
        (Knob::Low, ["max", "0"]),
        (Knob::High, ["4096", "max"]),
        (Knob::MemoryLimit, ["8192", "max"]),
    ] {
        let file = cgroup.dir.join(knob.file());
        std::fs::write(&file, values[1]).unwrap();
        for value in values {
            cgroup.set(knob, value).unwrap();
            assert_eq!(cgroup.knob(knob).unwrap(), value, "{knob:?}");
        }
        std::fs::remove_file(&file).unwrap();
        std::fs::create_dir(&file).unwrap();
        let error = cgroup.set(knob, values[0]).unwrap_err();
        assert!(
            error.downcast_ref().and_then(io::Error::raw_os_error).is_some(),
            "{knob:?}: {error:#}"
        );
    }
}
