//! Stored files: JSON with a format version and a checksum, replaced atomically.

use std::{
    fs::{self, File},
    io::{self, BufWriter, ErrorKind, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error(
        "{} has format {found}, from a newer Colo; this one knows up to {known}, and has changed \
         nothing. Run the newer Colo, or use its `colo restore` before going back",
        path.display()
    )]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("{} is damaged ({cause})", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    crc32: u32,
    #[serde(borrow)]
    data: &'a RawValue,
}

/// All that a later format must keep, so that this one can recognise it.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// Reads a file of format `known` or earlier. `None` if there is no such file.
pub(crate) fn load<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>, LoadError> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => {}
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(LoadError::Unreadable { path: path.into(), cause }),
    }
    let damaged = |cause: String| LoadError::Damaged { path: path.into(), cause };
    let malformed = |error: serde_json::Error| damaged(error.to_string());
    let Version { format: found } = serde_json::from_slice(&bytes).map_err(malformed)?;
    if found > known {
        return Err(LoadError::Newer { path: path.into(), found, known });
    }
    let envelope: Envelope = serde_json::from_slice(&bytes).map_err(malformed)?;
    if crc32fast::hash(envelope.data.get().as_bytes()) != envelope.crc32 {
        return Err(damaged("its checksum is wrong".into()));
    }
    serde_json::from_str(envelope.data.get()).map(Some).map_err(malformed)
}

/// Replaces the file. On success the new content survives a power cut; on failure the old stands.
pub(crate) fn save<T: Serialize>(path: &Path, format: u32, value: &T) -> anyhow::Result<()> {
    save_text(path, format, &serde_json::value::to_raw_value(value)?)
}

/// The same for what is JSON already. It makes no copy, which counts for a file of megabytes.
pub(crate) fn save_text(path: &Path, format: u32, data: &RawValue) -> anyhow::Result<()> {
    let envelope = Envelope { format, crc32: crc32fast::hash(data.get().as_bytes()), data };
    let draft = draft_of(path);
    let write = || {
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut text = BufWriter::new(&file);
        serde_json::to_writer(&mut text, &envelope)?;
        text.write_all(b"\n")?;
        text.flush()?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        anyhow::Error::new(error).context(format!("cannot write {}", path.display()))
    })
}

/// Where [`save`] writes first. A writer that is killed leaves it behind.
pub(crate) fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("tmp")
}

/// Removes the file and its draft if they are there. Needs no free space.
pub(crate) fn remove(path: &Path) -> anyhow::Result<()> {
    let _ = fs::remove_file(draft_of(path));
    match fs::remove_file(path).and_then(|()| sync_parent(path)) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            anyhow::bail!("cannot remove {}: {error}", path.display())
        }
        _ => Ok(()),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// Whether `now` says all that `then` did. A later format may only add to an earlier one.
#[cfg(test)]
pub(crate) fn keeps_all_of(now: &serde_json::Value, then: &serde_json::Value) -> bool {
    match (now.as_object(), then.as_object()) {
        (Some(now), Some(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| keeps_all_of(now, then)))
        }
        _ => now == then,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_truncation_and_every_flipped_bit_is_noticed_or_harmless() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file.json");
        let value = vec!["a\nb".to_owned(), "100".to_owned()];
        save(&path, 1, &value).unwrap();
        let whole = fs::read(&path).unwrap();
        assert_eq!(load(&path, 1).unwrap(), Some(value.clone()));

        let cuts = (0..whole.len() - 1).map(|length| whole[..length].to_vec());
        let flips = (0..whole.len() * 8).map(|bit| {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            bytes
        });
        for bytes in cuts.chain(flips) {
            fs::write(&path, &bytes).unwrap();
            if let Ok(read) = load::<Vec<String>>(&path, 1) {
                assert_eq!(read.as_ref(), Some(&value), "{}", String::from_utf8_lossy(&bytes));
            }
        }
    }

    #[test]
    fn a_newer_format_is_told_apart_from_damage_whatever_else_it_holds() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file.json");
        assert!(matches!(load::<u8>(&path, 1), Ok(None)));
        fs::write(&path, r#"{"format": 2, "other": []}"#).unwrap();
        assert!(matches!(load::<u8>(&path, 1), Err(LoadError::Newer { found: 2, .. })));
    }
}
