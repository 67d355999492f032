//! The record on disk: JSON lines in numbered files.
//!
//! Order comes from the numbers and never from the clock. A segment ends at a size or with its day,
//! and the oldest are removed whole. The node lock keeps it to one writer.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::Entry;

const FORMAT: u32 = 1;
const SEGMENT_BYTES: u64 = 1 << 20;
pub(super) const TOTAL_BYTES: u64 = 32 << 20;
const MAX_LINE_BYTES: u64 = 256 << 10;
const DAY_SECONDS: u64 = 24 * 60 * 60;
const WEEK: Duration = Duration::from_secs(7 * DAY_SECONDS);
/// Age never removes this many of the newest, so a clock that leaps ahead cannot empty the record.
const ALWAYS_KEPT: usize = 8;

#[derive(Serialize)]
struct Line<'a> {
    format: u32,
    #[serde(flatten)]
    entry: &'a Entry,
}

/// All that a later format must keep, so that this one can recognise it.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

pub(crate) fn dir(state_dir: &Path) -> PathBuf {
    state_dir.join("events")
}

/// The segments by number, oldest first.
fn list(dir: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl"));
        if let Some(number) = stem.and_then(|stem| stem.parse().ok()) {
            found.push((number, path));
        }
    }
    found.sort();
    Ok(found)
}

fn day(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs() / DAY_SECONDS)
}

pub(super) struct Appender {
    dir: PathBuf,
    /// Dropped after any failure, so that the next line starts from what is really there.
    file: Option<File>,
}

impl Appender {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir, file: None }
    }

    pub(super) fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let mut line = serde_json::to_vec(&Line { format: FORMAT, entry })?;
        line.push(b'\n');
        let mut file = match self.file.take() {
            Some(file) if has_room(&file, line.len()) => file,
            _ => self.open(line.len())?,
        };
        file.write_all(&line)?;
        self.file = Some(file);
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), File::sync_data)
    }

    fn open(&self, needed: usize) -> io::Result<File> {
        fs::create_dir_all(&self.dir)?;
        let segments = list(&self.dir)?;
        let mut options = File::options();
        options.read(true).append(true);
        if let Some((_, path)) = segments.last()
            && let Ok(mut file) = options.open(path)
            && has_room(&file, needed + 1)
        {
            end_torn_line(&mut file)?;
            return Ok(file);
        }
        prune(&segments)?;
        let number = segments.last().map_or(1, |(number, _)| number.saturating_add(1));
        options.create_new(true).open(self.dir.join(format!("{number:08}.jsonl")))
    }
}

fn has_room(file: &File, needed: usize) -> bool {
    file.metadata().is_ok_and(|metadata| {
        let is_todays = metadata.modified().is_ok_and(|at| day(at) == day(SystemTime::now()));
        metadata.nlink() > 0
            && metadata.len() + needed as u64 <= SEGMENT_BYTES
            && (is_todays || metadata.len() == 0)
    })
}

fn end_torn_line(file: &mut File) -> io::Result<()> {
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last == [b'\n'] { Ok(()) } else { file.write_all(b"\n") }
}

/// Makes room for one more segment.
fn prune(segments: &[(u64, PathBuf)]) -> io::Result<()> {
    let mut total = SEGMENT_BYTES;
    for (newer, (_, path)) in segments.iter().rev().enumerate() {
        let metadata = fs::symlink_metadata(path)?;
        total = total.saturating_add(metadata.len());
        let is_old = metadata.modified()?.elapsed().is_ok_and(|age| age > WEEK);
        if total > TOTAL_BYTES || (is_old && newer >= ALWAYS_KEPT) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Yields the record's entries in the order they were written, holding one line at a time.
pub(crate) struct Reader {
    segments: std::vec::IntoIter<(u64, PathBuf)>,
    current: Option<BufReader<File>>,
    damaged: u64,
    newer: u64,
}

impl Reader {
    /// `None` if nothing was ever recorded there.
    pub(crate) fn open(state_dir: &Path) -> io::Result<Option<Self>> {
        Ok(unless_missing(list(&dir(state_dir)))?.map(|segments| Self {
            segments: segments.into_iter(),
            current: None,
            damaged: 0,
            newer: 0,
        }))
    }

    /// Leaves only the record's last `bytes` to be read. A line that this cuts counts as damaged.
    pub(crate) fn skip_to_last(&mut self, mut bytes: u64) -> io::Result<()> {
        let mut whole = Vec::new();
        while let Some(segment) = self.segments.next_back() {
            let Some(mut file) = unless_missing(File::open(&segment.1))? else { break };
            let length = file.metadata()?.len();
            if length >= bytes {
                file.seek(SeekFrom::Start(length - bytes))?;
                self.current = Some(BufReader::new(file));
                break;
            }
            bytes -= length;
            whole.insert(0, segment);
        }
        self.segments = whole.into_iter();
        Ok(())
    }

    /// What has been skipped so far.
    pub(crate) fn notes(&self) -> Vec<String> {
        let kinds = [
            (self.damaged, "damaged, as by a crash or a full disk"),
            (self.newer, "in a newer format; read them with the newer Colo"),
        ];
        let seen = kinds.into_iter().filter(|(count, _)| *count > 0);
        seen.map(|(count, why)| format!("skipped {count} of the record's lines: {why}")).collect()
    }

    pub(crate) fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        while let Some(line) = self.next_line()? {
            match serde_json::from_slice(&line) {
                Ok(Version { format }) if format > FORMAT => self.newer += 1,
                _ => match serde_json::from_slice(&line) {
                    Ok(entry) => return Ok(Some(entry)),
                    Err(_) => self.damaged += 1,
                },
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(file) = &mut self.current {
                let mut line = Vec::new();
                let length = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
                if length as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n") {
                    file.skip_until(b'\n')?;
                }
                if length > 0 {
                    return Ok(Some(line));
                }
            }
            let Some((_, path)) = self.segments.next() else { return Ok(None) };
            // The agent may have pruned it since it was listed.
            self.current = unless_missing(File::open(path))?.map(BufReader::new);
        }
    }
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
