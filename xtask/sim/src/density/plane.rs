//! What the simulation needs of a control plane. Nodes are known by their place in the plan.

use std::time::Duration;

use anyhow::Result;
use colo_common::cluster::{Amounts, Report};
use colo_core::model::Pod;

use super::machine::Job;

pub trait Plane {
    /// One of the `waiting` jobs that has been given a node, if any has or will be. `fit` is the
    /// first that has room on an open node.
    fn next_placed(
        &mut self,
        waiting: &[Job],
        fit: Option<(usize, &Job)>,
    ) -> Result<Option<(usize, Pod)>>;

    fn submit(&mut self, _: &Job) -> Result<()> {
        Ok(())
    }

    /// As its kubelet does, once it has ended.
    fn remove(&mut self, _: &Pod) -> Result<()> {
        Ok(())
    }

    fn publish(&mut self, _node: usize, _: Amounts) -> Result<()> {
        Ok(())
    }

    fn report(&mut self, _node: usize, _: &Report) -> Result<()> {
        Ok(())
    }

    fn evict(&mut self, _node: usize, _: &Pod, _grace: Duration) -> Result<()> {
        Ok(())
    }
}

/// A stand-in that is fast enough for weeks of a trace.
pub struct FirstFit;

impl Plane for FirstFit {
    fn next_placed(
        &mut self,
        _: &[Job],
        fit: Option<(usize, &Job)>,
    ) -> Result<Option<(usize, Pod)>> {
        Ok(fit.map(|(node, Job { name, request, .. })| {
            let pod = Pod { name: name.clone(), is_batch: true, ..Pod::default() };
            (node, Pod { booked: *request, cpu_request: request.cpu, ..pod })
        }))
    }
}
