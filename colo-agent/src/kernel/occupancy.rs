//! How much of the L3 cache each class holds, where resctrl monitors that.

use std::{fs, path::Path};

use colo_common::units::Level;
use colo_core::model::ByClass;

use super::resctrl::group_name;

pub(crate) const ROOT: &str = "/sys/fs/resctrl";

/// In bytes. Online is the default group.
pub(crate) fn read(root: &Path) -> Option<ByClass<u64>> {
    let online = of_group(root)?;
    let groups = (1..=5).filter_map(Level::new).map(|level| root.join(group_name(level)));
    Some(ByClass { online, batch: groups.filter_map(|group| of_group(&group)).sum() })
}

/// Over all caches. One that cannot tell says `Unavailable`.
fn of_group(group: &Path) -> Option<u64> {
    let caches = fs::read_dir(group.join("mon_data")).ok()?.flatten();
    let texts = caches.filter_map(|it| fs::read_to_string(it.path().join("llc_occupancy")).ok());
    texts.filter_map(|text| text.trim().parse().ok()).reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn caches_and_levels_add_up_and_no_monitor_is_no_reading() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(read(root.path()), None);
        for (cache, text) in [
            ("mon_data/mon_L3_00", "100\n"),
            ("mon_data/mon_L3_02", "20\n"),
            ("colo-level1/mon_data/mon_L3_00", "3\n"),
            ("colo-level1/mon_data/mon_L3_02", "Unavailable\n"),
            ("colo-level4/mon_data/mon_L3_00", "4\n"),
            ("theirs/mon_data/mon_L3_00", "5000\n"),
        ] {
            fs::create_dir_all(root.path().join(cache)).unwrap();
            fs::write(root.path().join(cache).join("llc_occupancy"), text).unwrap();
        }
        assert_eq!(read(root.path()), Some(ByClass { online: 120, batch: 7 }));
    }
}
