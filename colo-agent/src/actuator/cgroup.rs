//! Writes to cgroup files. Nothing outside the actuator can name this.

use std::{fs::File, io::Write};

use anyhow::{Context, Result};
use colo_core::model::Cgroup;

pub(super) trait WriteCgroup {
    fn write(&self, file: &str, value: &str) -> Result<()>;
}

impl WriteCgroup for Cgroup {
    fn write(&self, file: &str, value: &str) -> Result<()> {
        let path = self.dir.join(file);
        #[cfg(test)]
        crate::kernel::file::faults::inject()?;
        let open = || File::options().write(true).truncate(true).open(&path);
        let write = || open()?.write_all(value.as_bytes());
        write().with_context(|| format!("cannot write {value} to {}", path.display()))
    }
}
