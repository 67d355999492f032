//! One stream of traffic: a sender in its cgroup, and its receiver.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::load::{self, Load, Orders};
use super::sink::Sink;
use super::time::{Time, Window, ms};
use super::topology::{Family, Node};
use super::trace::Trace;
use crate::fixture::{Actor, Cgroup, Place};

/// Longer than any queue on the way: what has not arrived by then is lost.
const DRAIN: Duration = ms(200);

/// Where a flow goes.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    pub from: &'a Node,
    pub to: &'a Node,
    pub family: Family,
}

impl<'a> Path<'a> {
    /// Over IPv4.
    pub fn new(from: &'a Node, to: &'a Node) -> Self {
        Self { from, to, family: Family::V4 }
    }

    /// Has a process in `cgroup` send `load` during `window`, which must not have begun.
    pub fn send(self, cgroup: &Cgroup, load: Load, window: Window) -> Result<Flow> {
        let ip = self.to.ip(self.family);
        let sink = self.to.enter(|| Sink::open(ip, load))?;
        let to = sink.address;
        self.start(Some(cgroup), sink, Orders { load, to, window })
    }

    /// As [`Self::send`], but it is the receiving socket that is in `cgroup`. Behind NAT, that is
    /// reached by the address of `public`.
    pub fn deliver(
        self,
        cgroup: &Cgroup,
        public: Option<&Node>,
        load: Load,
        window: Window,
    ) -> Result<Flow> {
        let ip = self.to.ip(self.family);
        let sink = cgroup.within(|| self.to.enter(|| Sink::open(ip, load)))?;
        let to = (public.unwrap_or(self.to).ip(self.family), sink.address.port()).into();
        self.start(None, sink, Orders { load, to, window })
    }

    fn start(self, cgroup: Option<&Cgroup>, sink: Sink, orders: Orders) -> Result<Flow> {
        let (place, window) = (Place { cgroup, netns: self.from.netns() }, orders.window);
        let mut sender = Actor::spawn(load::send, &orders, place)?;
        sender.wait_ready()?;
        let late = Time::now() - window.start;
        ensure!(late.is_zero(), "a sender was ready {late:?} late: start its window later");
        Ok(Flow { sender, sink, window })
    }
}

/// Traffic that is scheduled or under way. Dropping it stops both ends.
pub struct Flow {
    sender: Actor<u64>,
    sink: Sink,
    window: Window,
}

impl Flow {
    /// Confines a sender of datagrams to one CPU.
    pub fn bind_to(self, cpu: usize) -> Result<Self> {
        let mut cpus = CpuSet::new();
        cpus.set(cpu)?;
        sched_setaffinity(Pid::from_raw(self.sender.pid().try_into()?), &cpus)?;
        Ok(self)
    }

    /// Waits for the end of the window. Fails if a connection broke before then.
    pub fn finish(self) -> Result<Trace> {
        let offered = self.sender.join()?;
        (self.window.end + DRAIN).wait();
        Ok(Trace::new(self.sink.close()?, offered))
    }
}
