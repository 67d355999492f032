//! A plugin for the container runtime's Node Resource Interface, which holds each pod back until
//! the agent has prepared it.
//!
//! It only ever delays. Every call is answered with success and no change, and a runtime that
//! loses its plugin carries on without it.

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
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

pub(crate) use self::api::Sandbox;
use self::{
    api::Call,
    wire::{Channel, Decoder, Kind, Message},
};

/// By default, a runtime drops a plugin that takes 2 s over a call.
const LONGEST_HOLD: Duration = Duration::from_millis(1500);
/// Any call beyond these is answered at once.
const MOST_HELD: usize = 256;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// Serves the runtime at `socket` for ever, connecting again whenever it must.
///
/// `prepare` is awaited as a pod's sandbox starts, and before each of its containers is created.
/// It is dropped if it takes too long. `on_status` is told each change: that the runtime now
/// waits for `prepare`, or why it does not.
pub(crate) async fn serve<F: Future<Output = ()> + Send + 'static>(
    socket: PathBuf,
    prepare: impl Fn(Sandbox) -> F + Send + Sync + 'static,
    on_status: impl Fn(Result<(), String>) + Send + Sync + 'static,
) {
    let (mut retry, mut told) = (FIRST_RETRY, None);
    loop {
        let Err(error) = session(&socket, &prepare, || {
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

async fn session<F: Future<Output = ()> + Send + 'static>(
    path: &Path,
    prepare: &impl Fn(Sandbox) -> F,
    mut on_ready: impl FnMut(),
) -> Result<Infallible> {
    let socket = UnixStream::connect(path)
        .await
        .context("cannot connect (is NRI enabled in the container runtime?)")?;
    let mut session = Session { socket, held: JoinSet::new(), registered: false, synced: false };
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
                    session.receive(message, prepare).await?;
                }
            }
            Some(stream) = session.held.join_next() => {
                session.answer(stream.context("preparing a pod failed")?, api::proceed()).await?;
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
    /// Each gives the stream of a call that may now be answered.
    held: JoinSet<u32>,
    registered: bool,
    /// The runtime configures a plugin, then lists its pods, and only then sends it events.
    synced: bool,
}

impl Session {
    async fn receive<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        Message { channel, kind, stream, body }: Message,
        prepare: &impl Fn(Sandbox) -> F,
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
                Call::Start { pod, limit } if self.held.len() < MOST_HELD => {
                    let prepared = timeout(hold_within(limit), prepare(pod));
                    self.held.spawn(async move {
                        if prepared.await.is_err() {
                            tracing::warn!("a pod was let start before it had been prepared");
                        }
                        stream
                    });
                }
                Call::Start { .. } | Call::Other => self.answer(stream, api::proceed()).await?,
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

/// An operator may have given the runtime a shorter limit than its default.
fn hold_within(limit: Option<Duration>) -> Duration {
    limit.map_or(LONGEST_HOLD, |limit| LONGEST_HOLD.min(limit / 4 * 3))
}
