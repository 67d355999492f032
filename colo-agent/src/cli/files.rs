//! Output files: written whole or not at all, and never over the trace.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, BufWriter, ErrorKind, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::{self, Path, PathBuf},
};

use anyhow::Context;
use tempfile::NamedTempFile;

use crate::replay::Input;

pub(super) struct Target {
    /// With links resolved, so that a link is written through and not replaced.
    path: PathBuf,
    /// A pipe, a device or the standard output, which must not be replaced.
    stream: Option<File>,
}

pub(super) struct Draft {
    file: Option<NamedTempFile>,
    path: PathBuf,
}

impl Target {
    /// Finds out now, and not after the work, whether it can be written.
    pub(super) fn new(path: &Path, inputs: &[Input]) -> Result<Self, String> {
        let refusal = |why: &str| format!("cannot write {}: {why}", path.display());
        let existing = fs::metadata(path).ok();
        let identity = |file: &Metadata| (file.dev(), file.ino());
        let mut traces = inputs.iter().filter_map(|input| fs::metadata(&input.path).ok());
        if traces.any(|trace| Some(identity(&trace)) == existing.as_ref().map(identity)) {
            return Err(refusal("it is the trace itself; name another file"));
        }
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(refusal("it is a directory; name a file in it"));
        }
        let probe = || {
            let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            let stream = match &existing {
                Some(file) if identity(file) == identity(&stdout.metadata()?) => Some(stdout),
                Some(file) if !file.is_file() => Some(File::options().write(true).open(path)?),
                _ => None,
            };
            if stream.is_some() {
                return Ok(Self { path: path.into(), stream });
            }
            let target = Self { path: resolve(path)?, stream };
            if target.path.exists() {
                File::options().write(true).open(&target.path)?;
            }
            target.temporary().map(|_| target)
        };
        // tempfile's own message would name the temporary file.
        probe().map_err(|error: io::Error| {
            refusal(&format!("{}; name a file in a directory that you can write", error.kind()))
        })
    }

    pub(super) fn is_same_file(&self, other: &Self) -> bool {
        self.stream.is_none() && self.path == other.path
    }

    fn temporary(&self) -> io::Result<NamedTempFile> {
        let mode = fs::metadata(&self.path).map_or(0o666, |file| file.mode() & 0o777);
        tempfile::Builder::new()
            .prefix(".colo-")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(self.path.parent().ok_or(ErrorKind::InvalidFilename)?)
    }

    pub(super) fn draft(
        self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<Draft> {
        let fill = |file: &File| {
            let mut out = BufWriter::new(file);
            write(&mut out).and_then(|()| out.flush())
        };
        let file = if let Some(stream) = &self.stream {
            match fill(stream) {
                // A reader such as `head` leaves once it has seen enough.
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
                _ => Ok(None),
            }
        } else {
            self.temporary().and_then(|file| {
                fill(file.as_file())?;
                file.as_file().sync_all().map(|()| Some(file))
            })
        };
        let file = file.with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(Draft { file, path: self.path })
    }
}

impl Draft {
    pub(super) fn publish(self) -> anyhow::Result<()> {
        let Some(file) = self.file else { return Ok(()) };
        let published = file.persist(&self.path).map(drop).map_err(|failure| failure.error);
        published.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// As `canonicalize`, but the file need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| {
        let path = path::absolute(path)?;
        match (path.parent(), path.file_name()) {
            (Some(directory), Some(name)) => Ok(directory.canonicalize()?.join(name)),
            _ => Err(error),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out");
        fs::write(&path, "old").unwrap();
        let failed = Target::new(&path, &[]).unwrap().draft(|out| {
            out.write_all(&[0; 1 << 16])?;
            Err(ErrorKind::StorageFull.into())
        });
        assert!(failed.is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
