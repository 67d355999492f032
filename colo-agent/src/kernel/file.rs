//! Reads the kernel's small text files. Most of the agent's time goes here.

use std::{
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    sync::LazyLock,
};

use memchr::memmem;
use nix::{
    fcntl::{self, AT_FDCWD, AtFlags, OFlag},
    sys::stat::{self, FileStat, Mode},
};

const CGROUPS: &str = "/sys/fs/cgroup/";

/// Each step through sysfs takes locks, so the walk to a cgroup's file starts halfway.
fn shorten(path: &Path) -> (BorrowedFd<'static>, &[u8]) {
    static TOP: LazyLock<Option<OwnedFd>> = LazyLock::new(|| {
        fcntl::open(CGROUPS, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()
    });
    let path = path.as_os_str().as_bytes();
    let below = path.strip_prefix(CGROUPS.as_bytes());
    let below = below.filter(|rest| rest.first().is_some_and(|first| *first != b'/'));
    below.and_then(|rest| Some((TOP.as_ref()?.as_fd(), rest))).unwrap_or((AT_FDCWD, path))
}

/// `None` if the file, its cgroup or its process is gone. No other error says that.
pub(crate) fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    #[cfg(test)]
    faults::inject()?;
    outcome.map(Some).or_else(|error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::ESRCH) => Ok(None),
        _ => Err(error),
    })
}

pub(crate) fn try_stat(path: &Path) -> io::Result<Option<FileStat>> {
    let (top, path) = shorten(path);
    unless_gone(stat::fstatat(top, path, AtFlags::empty()).map_err(Into::into))
}

pub(crate) fn stat(path: &Path) -> Option<FileStat> {
    try_stat(path).ok()?
}

/// Such a file has no size, which `fs::read_to_string` spends three calls to learn.
pub(crate) fn try_read(path: impl AsRef<Path>) -> io::Result<Option<String>> {
    let (top, path) = shorten(path.as_ref());
    let read = || {
        let file = fcntl::openat(top, path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
        let mut text = String::with_capacity(2000);
        File::from(file).take(u64::MAX).read_to_string(&mut text).map(|_| text)
    };
    unless_gone(read())
}

/// For measurements. Whatever decides that a change has been undone uses [`try_read`].
pub(crate) fn read(path: impl AsRef<Path>) -> Option<String> {
    try_read(path).ok()?
}

/// One counter of a text of `key value` lines.
pub(crate) fn counter(text: &str, key: &str) -> Option<u64> {
    lines_after(text, key).find_map(|rest| rest.strip_prefix(' '))?.parse().ok()
}

/// The rest of each line that starts with `key`. Splitting all the lines first takes several times as long.
pub(crate) fn lines_after<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let starts = memmem::find_iter(text.as_bytes(), key);
    let starts = starts.filter(|&start| start == 0 || text.as_bytes()[start - 1] == b'\n');
    starts.map(|start| text[start + key.len()..].lines().next().unwrap_or_default())
}

/// Makes a test's own reads and writes fail.
#[cfg(test)]
pub(crate) mod faults {
    use std::{cell::RefCell, io};

    thread_local!(static RANDOM: RefCell<Option<fastrand::Rng>> = const { RefCell::new(None) });

    /// One call in eight fails while `work` runs.
    pub(crate) fn during<T>(random: &mut fastrand::Rng, work: impl FnOnce() -> T) -> T {
        RANDOM.set(Some(random.fork()));
        let outcome = work();
        RANDOM.set(None);
        outcome
    }

    pub(crate) fn inject() -> io::Result<()> {
        let errors = [libc::EMFILE, libc::ENOMEM, libc::EACCES, libc::EIO];
        let error = RANDOM.with_borrow_mut(|it| errors.get(it.as_mut()?.usize(..32)));
        error.map_or(Ok(()), |error| Err(io::Error::from_raw_os_error(*error)))
    }
}

/// Treats "it is already gone" as success.
pub(crate) fn ignore_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_counter_is_found_by_its_whole_key() {
        let text = "inactive_file 1\nactive_files 2\nactive_file 3\nfile 4";
        let found = ["active_file", "inactive_file", "file", "active"].map(|it| counter(text, it));
        assert_eq!(found, [Some(3), Some(1), Some(4), None]);
    }

    #[test]
    fn a_shortened_path_leads_where_the_whole_one_does() {
        for rest in ["", "/", "/.", "/..", "//proc", "/cgroup.procs", "s", "/none"] {
            let path = format!("/sys/fs/cgroup{rest}");
            let whole = std::fs::metadata(&path).ok().map(|it| (it.dev(), it.ino()));
            assert_eq!(stat(path.as_ref()).map(|it| (it.st_dev, it.st_ino)), whole, "{path}");
        }
    }
}
