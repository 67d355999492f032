//! What wakes the engine between its ticks.

use std::{io, os::fd::AsRawFd, sync::mpsc::Sender};

use colo_core::model::Pod;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
};

use crate::{
    api::{metrics::http::Reply, server::Call},
    discovery::Watcher,
    kernel::links::{Change, Monitor},
};

pub(super) enum Wake {
    Cgroups,
    Network(Change),
    Call(Call),
    Scrape(Reply),
    /// The runtime is starting this batch pod.
    Pod(Box<Pod>),
    Reload,
    Stop,
}

pub(super) fn on_signals(sender: &Sender<Wake>) -> io::Result<()> {
    for kind in [SignalKind::hangup(), SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                let _ = sender.send(if kind == SignalKind::hangup() {
                    Wake::Reload
                } else {
                    Wake::Stop
                });
            }
        });
    }
    Ok(())
}

pub(super) fn on_kernel_changes(watcher: Option<Watcher>, sender: &Sender<Wake>) -> io::Result<()> {
    if let Some(watcher) = watcher {
        forward(watcher, sender, |watcher| Ok(watcher.read()?.then_some(Wake::Cgroups)))?;
    }
    forward(Monitor::new()?, sender, |monitor| Ok(monitor.read()?.map(Wake::Network)))
}

/// If a source fails, the periodic passes still find what it would have told.
fn forward<T: AsRawFd + Send + Sync + 'static>(
    source: T,
    sender: &Sender<Wake>,
    read: fn(&T) -> io::Result<Option<Wake>>,
) -> io::Result<()> {
    // SAFETY: each source owns its descriptor, and keeps the same one until it is dropped.
    let source = unsafe { AsyncFd::register(source) }?;
    let sender = sender.clone();
    tokio::spawn(async move {
        loop {
            match source.async_io(Interest::READABLE | Interest::ERROR, read).await {
                Ok(Some(wake)) => drop(sender.send(wake)),
                Ok(None) => {}
                Err(error) => break tracing::warn!("changes will take seconds to notice: {error}"),
            }
        }
    });
    Ok(())
}
