//! `colo off`, which must work when no agent does.

use std::path::Path;

use colo_core::model::{BATCH_SLICE, FeatureName};

use super::{Failure, Output, present};
use crate::{
    actuator,
    api::{
        client::{self, NoAgent},
        protocol::Request,
    },
    lock::NodeLock,
    overrides_file,
};

pub(super) fn run(
    (socket, state_dir): (&Path, &Path),
    feature: Option<FeatureName>,
    evict_batch: bool,
    output: Output,
) -> Result<(), Failure> {
    let request =
        if evict_batch { Request::OffAndEvict { feature } } else { Request::Off { feature } };
    match client::call(socket, &request) {
        // Without that directory, no agent has run here.
        Err(error) if error.is::<NoAgent>() && state_dir.is_dir() => {}
        answer => return present(answer?, output),
    }
    // The switch is stored first, so that an agent that starts meanwhile finds it.
    let unsaved = store_switch(&NodeLock::take("colo off")?, state_dir, feature).err();
    let problems = actuator::restore(state_dir, false)?.problems;
    if !problems.is_empty() {
        return Err(Failure::failed(format!("not everything was lifted: {}", problems.join("; "))));
    }
    let lifted = format!(
        "no agent is running, so all of Colo's changes are undone; where systemd makes \
         {BATCH_SLICE} idle, it stays so until an agent starts"
    );
    let unsaved = unsaved.map(|error| format!("it is off only until an agent starts: {error:#}"));
    output.done(&[lifted].into_iter().chain(unsaved).collect::<Vec<_>>())?;
    if evict_batch {
        return Err(Failure::failed("nothing was evicted: start colo-agent, and run this again"));
    }
    Ok(())
}

fn store_switch(
    _: &NodeLock,
    state_dir: &Path,
    feature: Option<FeatureName>,
) -> anyhow::Result<()> {
    let mut overrides = overrides_file::load(state_dir)?;
    overrides.switch(feature, true);
    overrides_file::save(&overrides, state_dir)
}
