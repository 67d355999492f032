//! What this machine supports. Each check tries the feature, and leaves nothing behind.

use colo_core::{
    config::Config,
    model::{Feature, Health},
};

use crate::{
    api::protocol::Diagnosis,
    config_file,
    controllers::{self, Survey},
    kernel::cgroup::Hierarchies,
    overrides_file, paths,
};

/// Judges by the default config file and the run-time changes, where they can be read.
pub(crate) fn examine() -> Diagnosis {
    let mut checks = Vec::new();
    let config = config_file::load_default(None).unwrap_or_else(|error| {
        let health = Health::unsupported(error.to_string(), "mend it, and run `colo check`");
        checks.push(Feature::new("config", health));
        Config::default()
    });
    let overrides = overrides_file::load(paths::STATE_DIR.as_ref()).unwrap_or_default();
    let survey = Survey { config, overrides, hierarchies: Hierarchies::find().unwrap_or_default() };
    let controllers = controllers::all();
    checks.extend(controllers.slow.iter().flat_map(|controller| controller.probe(&survey)));
    checks.extend(controllers.fast.iter().flat_map(|controller| controller.probe(&survey)));
    Diagnosis { checks }
}
