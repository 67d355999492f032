//! A plugin for the container runtime's Node Resource Interface. It gives each batch container its
//! limits, and holds it back briefly if the agent has not yet given its pod a class.
//!
//! Every call is answered with success, and a runtime that loses its plugin carries on without it.

mod api;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use colo_common::cluster::Amounts;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{Instant, sleep, sleep_until},
};

pub(crate) use self::api::Sandbox;
use self::{
    api::Call,
    wire::{Channel, Decoder, Kind, Message},
};

/// The runtime makes one call at a time, so an online pod waits for every hold that is ahead of it.
/// All holds together therefore take no more than this in one window. A pod makes two calls.
const HOLD_BUDGET: Duration = Duration::from_millis(45);
const HOLD_WINDOW: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// What the plugin asks of the agent. No method may block.
pub(crate) trait Agent: Send + Sync + 'static {
    /// The pod's sandbox or one of its containers is starting.
    fn announce(&self, pod: &Sandbox);
    /// Whether the pod's containers may start.
    fn is_ready(&self, pod: &Sandbox) -> bool;
    fn limits(&self, pod: &Sandbox, container: &str) -> Amounts;
}

/// Serves the runtime at `socket` for ever, connecting again whenever it must.
///
/// `on_status` is told each change: that the runtime now calls the plugin, or why it does not.
pub(crate) async fn serve(
    socket: PathBuf,
    agent: impl Agent,
    on_status: impl Fn(Result<(), String>) + Send + Sync + 'static,
) {
    let (mut retry, mut told) = (FIRST_RETRY, None);
    loop {
        let Err(error) = session(&socket, &agent, || {
            (retry, told) = (FIRST_RETRY, None);
            on_status(Ok(()));
        })
        .await;
        let why = format!("{}: {error:#}", socket.display());
        if told.as_ref() != Some(&why) {
            on_status(Err(why.clone()));
            told = Some(why);
        }
        sleep(retry).await;
        retry = LAST_RETRY.min(retry * 2);
    }
}

async fn session(
    path: &Path,
    agent: &impl Agent,
    mut on_ready: impl FnMut(),
) -> Result<Infallible> {
    let socket = UnixStream::connect(path)
        .await
        .context("cannot connect (is NRI enabled in the container runtime?)")?;
    let mut session = Session { socket, holds: Holds::default(), registered: false, synced: false };
    session.send(Channel::Runtime, Kind::Request, 1, api::registration()).await?;

    let deadline = Instant::now() + HANDSHAKE_TIME;
    let (mut decoder, mut buffer) = (Decoder::default(), vec![0; 8192]);
    let mut ready = false;
    loop {
        tokio::select! {
            count = session.socket.read(&mut buffer) => {
                let count = count.context("cannot read from the runtime")?;
                ensure!(count > 0, "the runtime closed the connection; its log may say why");
                for message in decoder.feed(&buffer[..count])? {
                    session.receive(message, agent).await?;
                }
            }
            () = sleep_until(deadline), if !ready => {
                bail!("the runtime did not take the plugin on within {HANDSHAKE_TIME:?}");
            }
        }
        if !ready && session.registered && session.synced {
            ready = true;
            on_ready();
        }
    }
}

struct Session {
    socket: UnixStream,
    holds: Holds,
    registered: bool,
    /// The runtime configures a plugin, then lists its pods, and only then sends it events.
    synced: bool,
}

impl Session {
    async fn receive(
        &mut self,
        Message { channel, kind, stream, body }: Message,
        agent: &impl Agent,
    ) -> Result<()> {
        match (channel, kind) {
            (Channel::Runtime, Kind::Response) => {
                api::check_response(&body).context("the runtime refused the plugin")?;
                self.registered = true;
            }
            (Channel::Plugin, Kind::Request) => match Call::parse(&body) {
                Call::Configure => self.answer(stream, api::subscription()).await?,
                Call::Synchronize { more } => {
                    self.answer(stream, api::synchronized(more)).await?;
                    self.synced = !more;
                }
                Call::Start { pod, container } => {
                    agent.announce(&pod);
                    let mut limits = Amounts::default();
                    // The sandbox only sleeps, and its start leaves the agent time to prepare.
                    if let Some(container) = container {
                        self.holds.until(|| agent.is_ready(&pod)).await;
                        limits = agent.limits(&pod, &container);
                    }
                    self.answer(stream, api::limit(limits)).await?;
                }
                Call::Other => self.answer(stream, api::proceed()).await?,
                Call::Shutdown => {
                    self.answer(stream, api::proceed()).await?;
                    bail!("the runtime is shutting down");
                }
            },
            _ => {}
        }
        Ok(())
    }

    async fn answer(&mut self, stream: u32, body: Vec<u8>) -> Result<()> {
        self.send(Channel::Plugin, Kind::Response, stream, body).await
    }

    async fn send(
        &mut self,
        channel: Channel,
        kind: Kind,
        stream: u32,
        body: Vec<u8>,
    ) -> Result<()> {
        let frame = Message { channel, kind, stream, body }.encode()?;
        self.socket.write_all(&frame).await.context("cannot write to the runtime")
    }
}

/// The holds of the last window: when each ended, and how long it lasted.
#[derive(Default)]
struct Holds(Vec<(Instant, Duration)>);

impl Holds {
    fn budget_left(&mut self, now: Instant) -> Duration {
        self.0.retain(|(ended, _)| now < *ended + HOLD_WINDOW);
        HOLD_BUDGET.saturating_sub(self.0.iter().map(|it| it.1).sum())
    }

    /// Waits until `is_ready`, or until the budget is spent.
    async fn until(&mut self, is_ready: impl Fn() -> bool) {
        if is_ready() {
            return;
        }
        let start = Instant::now();
        let deadline = start + self.budget_left(start);
        while !is_ready() && Instant::now() < deadline {
            sleep_until(deadline.min(Instant::now() + POLL)).await;
        }
        self.0.extend((deadline > start).then(|| (Instant::now(), start.elapsed())));
    }
}
