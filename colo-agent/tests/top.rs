//! The real `colo top` on a pseudo-terminal, with a stand-in for the agent.

// Lets helper functions unwrap, as tests may.
#![cfg(test)]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::null_mut;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(30);
const RESTORED: &str = "\x1b[?25h\x1b[?1049l";

/// Listens in `dir`, as an agent under which batch uses one and a half cores.
fn start_agent(dir: &TempDir, pid: u32) {
    let listener = UnixListener::bind(dir.path().join("agent.sock")).unwrap();
    let start = Instant::now();
    let answer = move |request: &str| {
        let (seconds, none) = (start.elapsed().as_secs_f64(), json!({"online": 0, "batch": 0}));
        if request.contains("usage") {
            return json!({"usage": {
                "pid": pid, "seconds": seconds, "cpus": 2, "memory_capacity_bytes": 0, "links": [],
                "cpu_seconds": {"online": 0, "batch": 1.5 * seconds}, "workloads": none,
                "memory_bytes": none, "disk_read_bytes": none, "disk_written_bytes": none,
            }});
        }
        json!({"status": {
            "version": "1", "pid": pid, "mode": "enforcing",
            "features": [], "workloads": [], "overrides": [], "warnings": [],
        }})
    };
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = BufReader::new(&stream).lines().next().and_then(Result::ok);
            let _ = writeln!(stream, "{}", answer(&request.unwrap_or_default()));
        }
    });
}

fn top(dir: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_colo"));
    command.current_dir(dir).args(["top", "--socket", "agent.sock", "--state-dir", "."]);
    command.env("TERM", "xterm");
    command
}

struct Terminal {
    top: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
}

impl Terminal {
    fn open(mut command: Command) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: the last three may be null, and on success both descriptors are new.
        let (keyboard, theirs) = unsafe {
            assert_eq!(
                libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()),
                0
            );
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        resize(&keyboard, 80);
        command.stdin(theirs.try_clone().unwrap()).stdout(theirs);
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(|| match (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)) {
                (0.., 0) => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        }
        let (sender, screen) = mpsc::channel();
        let (mut output, mut chunk) = (keyboard.try_clone().unwrap(), [0; 4096]);
        thread::spawn(move || {
            while let Ok(length @ 1..) = output.read(&mut chunk) {
                let _ = sender.send(chunk[..length].to_vec());
            }
        });
        Self { top: command.spawn().unwrap(), keyboard, screen }
    }

    /// Only changed cells are sent, so this suits single words on new rows.
    #[track_caller]
    fn wait_for(&self, text: &str) {
        let (mut seen, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        while !String::from_utf8_lossy(&seen).contains(text) {
            match self.screen.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(chunk) => seen.extend(chunk),
                Err(_) => panic!("no {text:?} in {:?}", String::from_utf8_lossy(&seen)),
            }
        }
    }

    fn echoes(&self) -> bool {
        // SAFETY: all zeroes are a valid `termios`, and the call only fills it in.
        unsafe {
            let mut modes = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(self.keyboard.as_raw_fd(), &mut modes), 0);
            modes.c_lflag & libc::ECHO != 0
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = (self.top.kill(), self.top.wait());
    }
}

fn resize(terminal: &File, columns: u16) {
    let size = libc::winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request only reads a `winsize`.
    assert_eq!(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) }, 0);
}

#[test]
fn every_way_out_restores_the_terminal() {
    let dir = TempDir::new().unwrap();
    start_agent(&dir, 7);
    for way in [Ok("q"), Ok("\x1b"), Ok("\x03"), Err(Signal::SIGTERM), Err(Signal::SIGHUP)] {
        let mut terminal = Terminal::open(top(&dir));
        terminal.wait_for("RESOURCE");
        assert!(!terminal.echoes());
        match way {
            Ok(key) => terminal.keyboard.write_all(key.as_bytes()).unwrap(),
            Err(signal) => kill(Pid::from_raw(terminal.top.id().cast_signed()), signal).unwrap(),
        }
        terminal.wait_for(RESTORED);
        assert!(terminal.top.wait().unwrap().success() && terminal.echoes(), "after {way:?}");
    }
}

#[test]
fn it_follows_a_resize_and_outlives_its_agent() {
    let dir = TempDir::new().unwrap();
    start_agent(&dir, 7);
    let terminal = Terminal::open(top(&dir));
    terminal.wait_for("RESOURCE");
    resize(&terminal.keyboard, 160);
    terminal.wait_for("LATELY");
    fs::remove_file(dir.path().join("agent.sock")).unwrap();
    terminal.wait_for("Stale");
    start_agent(&dir, 8);
    terminal.wait_for("restarted");
}

#[test]
fn a_pipe_gets_one_frame_or_json_and_no_agent_is_an_error() {
    let dir = TempDir::new().unwrap();
    let alone = top(&dir).output().unwrap();
    assert_eq!((alone.status.code(), alone.stdout.len()), (Some(1), 0));
    assert!(String::from_utf8_lossy(&alone.stderr).contains("no agent is running"));

    start_agent(&dir, 7);
    let frame = String::from_utf8(top(&dir).output().unwrap().stdout).unwrap();
    assert!(frame.contains("1.50 cores") && frame.contains("no record"), "{frame}");
    assert!(!frame.contains('\x1b') && !frame.contains("quits"), "{frame}");
    let report: Value =
        serde_json::from_slice(&top(&dir).arg("--json").output().unwrap().stdout).unwrap();
    assert!((report["resources"][0]["batch"].as_f64().unwrap() - 1.5).abs() < 1e-6, "{report}");
}
