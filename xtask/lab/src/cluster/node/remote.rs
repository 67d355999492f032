//! Plays roles in another machine or in a pod, over TCP.
//!
//! A connection opens with the role's name on a line. The server then gives it to a process of its
//! own as standard input and output, and the rest is as for an [`Actor`](crate::fixture::Actor).

use std::{
    io::{BufRead, BufReader, Read, Write},
    marker::PhantomData,
    net::{IpAddr, Ipv4Addr, Shutdown, TcpListener, TcpStream},
    os::fd::OwnedFd,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};

use crate::harness::name_of;

const PORT: u16 = 7000;
const PATIENCE: Duration = Duration::from_secs(90);

pub(super) fn listen() -> Result<TcpListener> {
    Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?)
}

pub(super) fn serve(listener: &TcpListener) -> Result<()> {
    for stream in listener.incoming() {
        let stream = stream?;
        thread::spawn(|| play(stream).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(())
}

fn play(stream: TcpStream) -> Result<()> {
    let mut role = String::new();
    // Unbuffered, since what follows is the role's.
    if BufReader::with_capacity(1, &stream).read_line(&mut role)? == 0 {
        return Ok(());
    }
    stream.set_nodelay(true)?;
    let socket = || stream.try_clone().map(OwnedFd::from);
    Command::new(std::env::current_exe()?)
        .args(["role", role.trim()])
        .stdin(socket()?)
        .stdout(socket()?)
        .stderr(socket()?)
        .status()?;
    Ok(stream.shutdown(Shutdown::Write)?)
}

/// A node or a pod that serves.
#[derive(Clone, Copy)]
pub struct Remote(pub IpAddr);

impl Remote {
    pub fn answers(self) -> bool {
        TcpStream::connect_timeout(&(self.0, PORT).into(), Duration::from_millis(300)).is_ok()
    }

    /// Starts `role`, which must be registered with [`role!`](crate::role).
    pub fn start<P: Serialize, R>(
        self,
        role: impl Fn(P) -> Result<R>,
        params: &P,
    ) -> Result<Playing<R>> {
        let role = name_of(&role);
        let mut stream = TcpStream::connect_timeout(&(self.0, PORT).into(), PATIENCE)
            .with_context(|| format!("cannot reach {} for {role}", self.0))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("{role}\n{}\n", serde_json::to_string(params)?).as_bytes())?;
        Ok(Playing { role, stream: BufReader::new(stream), result: PhantomData })
    }

    pub fn call<P: Serialize, R: DeserializeOwned>(
        self,
        role: impl Fn(P) -> Result<R>,
        params: &P,
    ) -> Result<R> {
        self.start(role, params)?.join()
    }
}

/// A running role that will return an `R`. Asked to stop when dropped.
pub struct Playing<R> {
    role: &'static str,
    stream: BufReader<TcpStream>,
    result: PhantomData<R>,
}

impl<R: DeserializeOwned> Playing<R> {
    /// Waits until the role calls [`ready`](crate::fixture::actor::ready).
    pub fn ready(mut self) -> Result<Self> {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        ensure!(line == "\n", "{} ended before it was ready: {line}", self.role);
        Ok(self)
    }

    pub fn join(mut self) -> Result<R> {
        let mut said = String::new();
        self.stream
            .read_to_string(&mut said)
            .with_context(|| format!("{} is silent", self.role))?;
        serde_json::from_str(&said).ok().with_context(|| format!("{} failed: {said}", self.role))
    }

    pub fn stop(self) -> Result<R> {
        self.stream.get_ref().shutdown(Shutdown::Write)?;
        self.join()
    }
}
