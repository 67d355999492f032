//! What single threads are doing.

use std::fmt::Display;

use colo_core::model::{Members, cgroup};

use crate::kernel::file::{self, lines_after};

/// `/proc/ID/stat` would add up all the threads of its process.
fn read(thread: i32, file: &str) -> Option<String> {
    file::read(format!("/proc/{thread}/task/{thread}/{file}"))
}

/// Its state's letter, and the CPU that it last ran on or is queued on.
fn state(thread: i32) -> Option<(char, usize)> {
    parse_stat(&read(thread, "stat")?)
}

fn parse_stat(text: &str) -> Option<(char, usize)> {
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.nth(35)?.parse().ok()?))
}

/// The CPU that it runs on or waits for. `None` if it sleeps.
pub(crate) fn runnable_on(thread: i32) -> Option<usize> {
    state(thread).filter(|(state, _)| *state == 'R').map(|(_, cpu)| cpu)
}

/// What a thread in an uninterruptible sleep has done so far.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    /// Read from disks, or dirtied.
    pub bytes: u64,
    /// How often it has been given a CPU.
    pub runs: u64,
}

/// `None` unless it is in such a sleep.
pub(crate) fn blocked_after(thread: i32) -> Option<Progress> {
    state(thread).filter(|(state, _)| *state == 'D')?;
    let text = read(thread, "io")?;
    let bytes = |key| lines_after(&text, key).next()?.parse::<u64>().ok();
    Some(Progress {
        bytes: bytes("read_bytes: ")? + bytes("write_bytes: ")?,
        runs: read(thread, "schedstat")?.split_whitespace().nth(2)?.parse().ok()?,
    })
}

/// Whether it sleeps in a call that takes a file lock.
pub(crate) fn waits_for_lock(thread: i32) -> bool {
    let call = read(thread, "syscall").and_then(|it| it.split(' ').next()?.parse().ok());
    matches!(call, Some(libc::SYS_flock | libc::SYS_fcntl))
}

#[test]
fn a_name_cannot_pass_for_a_state() {
    let fields: Vec<_> = (4..=52).map(|field| field.to_string()).collect();
    assert_eq!(parse_stat(&format!("7 (a) R (b) D {}", fields.join(" "))), Some(('D', 39)));
    assert!(runnable_on(nix::unistd::gettid().as_raw()).is_some());
}

/// The path of the workload that holds a thread, or a process by its name under `/proc`.
pub(crate) fn workload_of(task: impl Display, members: &Members) -> Option<String> {
    let membership = file::read(format!("/proc/{task}/cgroup"))?;
    let own = file::lines_after(&membership, "0::/").next()?;
    let mut around = [own].into_iter().chain(cgroup::ancestors(own));
    around.find(|path| members.get(path).is_some()).map(Into::into)
}
