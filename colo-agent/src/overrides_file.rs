//! Stores the changes that were made at run time.

use std::path::{Path, PathBuf};

use anyhow::Result;
use colo_core::model::{FeatureName, Overrides};

use crate::store::{self, LoadError};

/// Format 3 adds disks' models and the feature `latency` to format 2, and is written only for those.
const FORMAT: u32 = 3;

pub(crate) fn load(state_dir: &Path) -> Result<Overrides> {
    match store::load(&path(state_dir), FORMAT) {
        Ok(overrides) => Ok(overrides.unwrap_or_default()),
        Err(error @ LoadError::Damaged { .. }) => anyhow::bail!(
            "{error}. It holds the changes made at run time: remove it to start from the \
                 config alone"
        ),
        Err(LoadError::Newer { path, found, .. }) => anyhow::bail!(
            "{} has format {found}, from a newer Colo; this one knows up to {FORMAT}, and has \
                 changed nothing. It holds the changes made at run time: run the newer Colo, or \
                 remove it to start from the config alone",
            path.display()
        ),
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn save(overrides: &Overrides, state_dir: &Path) -> Result<()> {
    if *overrides == Overrides::default() {
        store::remove(&path(state_dir))
    } else {
        store::save(
            &path(state_dir),
            if overrides.models.is_empty() && !overrides.names(FeatureName::Latency) {
                2
            } else {
                FORMAT
            },
            overrides,
        )
    }
}

pub(crate) fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("overrides.json")
}

#[test]
fn overrides_of_format_2_open_whole() {
    let stored = include_str!("../tests/stored/overrides-2.json");
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(path(dir.path()), stored).unwrap();
    let now = serde_json::to_value(load(dir.path()).unwrap()).unwrap();
    let then: serde_json::Value = serde_json::from_str(stored).unwrap();
    assert!(store::keeps_all_of(&now, &then["data"]), "{now}");
}
