//! What the agent last knew of the cluster. It is stored, so that an agent that starts while the API
//! server is away goes on where the last one stopped.

use std::path::{Path, PathBuf};

use anyhow::Result;
use colo_common::cluster::{Mode, names};
use colo_core::{config::Labels, model::Pods};
use serde::{Deserialize, Serialize};

use crate::store;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Known {
    pub labels: Labels,
    /// `None` until the node has been seen.
    pub mode: Option<Mode>,
    /// The last text of the ConfigMap that was valid.
    pub config: Option<String>,
    pub uninstall: Option<String>,
    /// With those that the API server has forgotten, for as long as they run.
    pub pods: Pods,
    /// Whether the node's batch resources are Colo's. Other systems publish the same names.
    pub has_lent: bool,
}

impl Known {
    pub(super) fn load(state_dir: &Path) -> Result<Option<Self>> {
        Ok(store::load(&path(state_dir), FORMAT)?)
    }

    pub(super) fn save(&self, state_dir: &Path) -> Result<()> {
        store::save(&path(state_dir), FORMAT, self)
    }

    pub(super) fn is_restoring(&self) -> bool {
        self.uninstall.as_deref() == Some(names::RESTORE)
    }
}

pub(super) fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("cluster.json")
}

#[test]
fn a_file_of_format_1_opens_whole() {
    let (dir, stored) =
        (tempfile::tempdir().unwrap(), include_str!("../../../tests/stored/cluster-1.json"));
    std::fs::write(path(dir.path()), stored).unwrap();
    let now = serde_json::to_value(Known::load(dir.path()).unwrap().unwrap()).unwrap();
    let then: serde_json::Value = serde_json::from_str(stored).unwrap();
    assert!(store::keeps_all_of(&now, &then["data"]), "{now}");
}
