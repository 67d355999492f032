//! The agent's end of the control socket. Anyone may ask; only root may change anything
//! but their own jobs.

use std::{
    collections::VecDeque,
    fs::{self, Permissions},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{FileTypeExt, PermissionsExt},
    },
    path::Path,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::{Group, User},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::oneshot,
    task::{AbortHandle, yield_now},
    time::{sleep, timeout},
};

use super::protocol::{Request, Response};

const MAX_REQUEST: u64 = 256 << 10;
const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// Users other than root get this many calls at once, each followed by a pause, so that they can
/// neither keep root out nor keep the agent busy.
const UNPRIVILEGED_CALLS: usize = 16;
/// So that one of them cannot keep the others' jobs from starting.
const CALLS_PER_USER: usize = 8;
const UNPRIVILEGED_PAUSE: Duration = Duration::from_millis(250);
/// Past this many of root's connections, the oldest that has sent no request is closed.
const MAX_CONNECTIONS: usize = 128;
const LATENCY_GROUP: &str = "colo";
/// The kernel's `NGROUPS_MAX`.
const MAX_GROUPS: u32 = 65_536;

/// Who is asking, as the kernel vouches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub uid: u32,
    /// `None` if it is outside the agent's pid namespace.
    pub pid: Option<i32>,
}

impl Caller {
    pub(crate) fn this_process() -> Self {
        Self { uid: nix::unistd::getuid().as_raw(), pid: Some(nix::unistd::getpid().as_raw()) }
    }

    /// Names the person, where the kernel knows one: the login uid survives `sudo` and `su`.
    pub(crate) fn describe(self) -> String {
        let name = |uid: u32| match User::from_uid(uid.into()) {
            Ok(Some(user)) => user.name,
            _ => format!("uid {uid}"),
        };
        let Some(pid) = self.pid else { return name(self.uid) };
        let login = procfs::process::Process::new(pid).and_then(|process| process.loginuid());
        match login.ok().filter(|login| ![self.uid, u32::MAX].contains(login)) {
            Some(login) => format!("{} as {} (pid {pid})", name(login), name(self.uid)),
            None => format!("{} (pid {pid})", name(self.uid)),
        }
    }
}

impl From<Caller> for String {
    fn from(caller: Caller) -> Self {
        caller.describe()
    }
}

pub(crate) struct Call {
    pub request: Request,
    pub caller: Caller,
    pub reply: oneshot::Sender<Response>,
    connection: OwnedFd,
}

impl Call {
    /// Whether the caller is root, or was in the group `colo` when it connected.
    pub(crate) fn may_see_latency(&self) -> bool {
        let group = || Group::from_name(LATENCY_GROUP).ok().flatten();
        self.caller.uid == 0
            || group().is_some_and(|group| self.groups().contains(&group.gid.as_raw()))
    }

    fn groups(&self) -> Vec<u32> {
        let (mut groups, mut bytes) = (vec![0_u32; MAX_GROUPS as usize], MAX_GROUPS * 4);
        let (socket, to) = (self.connection.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: `to` has room for `bytes`, and both outlive the call. nix lacks this option.
        let failed = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, to, &raw mut bytes)
        };
        groups.truncate(if failed == 0 { bytes as usize / 4 } else { 0 });
        groups.extend(getsockopt(&self.connection, PeerCredentials).map(|peer| peer.gid()));
        groups
    }

    /// Whether the caller has given up, and so takes the call to have failed.
    pub(crate) fn is_abandoned(&self) -> bool {
        // With no event asked for, only a hang-up or an error is reported.
        let mut polled = [PollFd::new(self.connection.as_fd(), PollFlags::empty())];
        poll(&mut polled, PollTimeout::ZERO) == Ok(1)
    }
}

/// The caller must hold the node's lock, which is what makes an old socket there stale.
pub(crate) fn bind(path: &Path) -> Result<UnixListener> {
    let bind = || {
        if let Ok(metadata) = fs::symlink_metadata(path) {
            ensure!(metadata.file_type().is_socket(), "something that is not a socket is there");
            ensure!(
                std::os::unix::net::UnixStream::connect(path).is_err(),
                "another program listens there"
            );
            fs::remove_file(path)?;
        }
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}; choose another --socket", path.display()))
}

pub(crate) async fn serve(listener: UnixListener, submit: impl Fn(Call) + Clone + Send + 'static) {
    // The uid of each call by a user other than root, for as long as it counts.
    let mut users = Vec::<Weak<u32>>::new();
    // The oldest first, each with whether it has sent its request.
    let mut connections = VecDeque::<(AbortHandle, Arc<AtomicBool>)>::new();
    loop {
        // Those that are to be closed get their turn first.
        yield_now().await;
        let Ok((mut stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(UNPRIVILEGED_PAUSE).await;
            continue;
        };
        let Ok(peer) = stream.peer_cred() else { continue };
        let caller = Caller { uid: peer.uid(), pid: peer.pid().filter(|pid| *pid > 0) };
        users.retain(|user| user.strong_count() > 0);
        let own = users.iter().filter_map(Weak::upgrade).filter(|uid| **uid == caller.uid).count();
        let is_busy =
            caller.uid != 0 && (own >= CALLS_PER_USER || users.len() >= UNPRIVILEGED_CALLS);
        let permit = (caller.uid != 0 && !is_busy).then(|| Arc::new(caller.uid));
        users.extend(permit.as_ref().map(Arc::downgrade));
        connections.retain(|(task, _)| !task.is_finished());
        if caller.uid == 0 && connections.len() >= MAX_CONNECTIONS {
            let idle = connections.iter().position(|(_, asked)| !asked.load(Ordering::Relaxed));
            let Some((task, _)) = idle.and_then(|idle| connections.remove(idle)) else { continue };
            task.abort();
        }
        let (submit, has_asked) = (submit.clone(), Arc::new(AtomicBool::new(false)));
        let asked = Arc::clone(&has_asked);
        let submit = move |call| {
            asked.store(true, Ordering::Relaxed);
            submit(call);
        };
        let task = tokio::spawn(async move {
            let response =
                if is_busy { Response::Busy } else { answer(&mut stream, caller, submit).await };
            if let Ok(line) = serde_json::to_string(&response) {
                let _ = timeout(IO_TIMEOUT, stream.write_all((line + "\n").as_bytes())).await;
            }
            drop(stream);
            if let Some(_held) = permit {
                sleep(UNPRIVILEGED_PAUSE).await;
            }
        });
        connections.extend((caller.uid == 0).then(|| (task.abort_handle(), has_asked)));
    }
}

async fn answer(stream: &mut UnixStream, caller: Caller, submit: impl Fn(Call)) -> Response {
    let mut line = String::new();
    let read =
        timeout(IO_TIMEOUT, BufReader::new(stream.take(MAX_REQUEST)).read_line(&mut line)).await;
    let request: Request = match serde_json::from_str(&line) {
        Ok(request) => request,
        Err(_) if read.is_err() => return failed("no request came in time"),
        Err(error) => {
            let message = format!(
                "the agent ({}) cannot read the request, of {MAX_REQUEST} bytes at most: {error}",
                env!("CARGO_PKG_VERSION")
            );
            return Response::Invalid { message };
        }
    };
    if caller.uid != 0 && !request.is_for_anyone() {
        return failed("only root may change what the agent does: run this with sudo");
    }
    let Ok(connection) = stream.as_fd().try_clone_to_owned() else {
        return failed("the agent is out of file descriptors: raise its limit");
    };
    let (reply, response) = oneshot::channel();
    submit(Call { request, caller, reply, connection });
    response.await.unwrap_or_else(|_| failed("the agent is stopping"))
}

fn failed(message: &str) -> Response {
    Response::Failed { message: message.into() }
}
