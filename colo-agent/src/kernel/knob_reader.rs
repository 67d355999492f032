//! Reads knobs.

use anyhow::Result;
use colo_core::model::{Cgroup, Knob};

use super::cgroup::ReadCgroup;

/// Reads a file once for all its knobs that are asked for in a row. `io.max` has four a device.
#[derive(Default)]
pub(crate) struct Reader {
    file: (u64, &'static str),
    text: Option<String>,
}

impl Reader {
    pub(crate) fn try_read(&mut self, cgroup: &Cgroup, knob: Knob) -> Result<Option<String>> {
        let file = (cgroup.id, knob.file());
        if self.file != file {
            *self = Self { file, text: cgroup.try_read(knob.file())?.filter(|_| cgroup.exists()) };
        }
        Ok(self.text.clone().map(|text| knob.value_in(text)))
    }
}

#[cfg(test)]
mod tests {
    use colo_core::model::{Device, IoLimit};

    use super::*;

    #[test]
    fn knobs_in_a_row_cost_one_read_of_their_own_cgroups_file() {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [one, other] = dirs.each_ref().map(|dir| Cgroup::at(dir.path().into()).unwrap());
        let (mut reader, max) = (Reader::default(), |limit| Knob::IoMax(Device(8, 0), limit));
        std::fs::write(one.dir.join("io.max"), "8:0 rbps=5 wbps=6\n").unwrap();
        assert_eq!(reader.try_read(&one, max(IoLimit::Rbps)).unwrap().unwrap(), "5");
        std::fs::write(one.dir.join("io.max"), "").unwrap();
        assert_eq!(reader.try_read(&one, max(IoLimit::Wbps)).unwrap().unwrap(), "6");
        assert_eq!(reader.try_read(&other, max(IoLimit::Wbps)).unwrap(), None);
        assert_eq!(reader.try_read(&one, max(IoLimit::Wbps)).unwrap().unwrap(), "max");
        assert_eq!(reader.try_read(&one, Knob::Freeze).unwrap(), None);
    }
}
