//! Reads the config file.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::Path,
};

use colo_core::config::{Config, ConfigError, Labels, MAX_BYTES};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// `labels` are those of the Kubernetes node that it is for, if any.
pub(crate) fn load(path: &Path, labels: Option<&Labels>) -> Result<Config, ConfigError> {
    let config = read(path).and_then(|bytes| Config::decode(&bytes, labels));
    config.map_err(|error| error.in_file(path))
}

fn read(path: &Path) -> Result<Vec<u8>, ConfigError> {
    let kind = fs::metadata(path)?.file_type();
    if !kind.is_file() && !kind.is_fifo() {
        return Err(ConfigError::new("not a regular file or a pipe; name the TOML file itself"));
    }
    // A blocking open of a pipe that nobody writes to would never return.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty())).map_err(io::Error::from)?;

    let mut bytes = Vec::new();
    file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    // A pipe that was drained before must not pass for a file with every rule removed.
    if kind.is_fifo() && bytes.is_empty() {
        return Err(ConfigError::new("the pipe gave nothing; save the settings in a file"));
    }
    Ok(bytes)
}

#[test]
fn only_an_absent_file_is_missing() {
    let dir = tempfile::tempdir().unwrap();
    let pipe = dir.path().join("pipe");
    assert!(load(&pipe, None).unwrap_err().is_missing());
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (path, cause) in [(dir.path(), "not a regular file"), (&pipe, "gave nothing")] {
        let error = load(path, None).unwrap_err();
        assert!(!error.is_missing() && error.to_string().contains(cause), "{error}");
    }
}
