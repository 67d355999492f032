//! Reads the config file, and the drop-ins beside it.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use colo_core::config::{self, Config, ConfigError, Labels, MAX_BYTES, Selector};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    unistd::{User, geteuid},
};

const MAX_DROP_INS: usize = 256;

/// `labels` are those of the Kubernetes node that it is for, if any.
pub(crate) fn load(path: &Path, labels: Option<&Labels>) -> Result<Config, ConfigError> {
    with_drop_ins(path, &read(path).map_err(|error| error.in_file(path))?, labels)
}

/// The default file need not exist.
pub(crate) fn load_default(labels: Option<&Labels>) -> Result<Config, ConfigError> {
    let path = Path::new(config::DEFAULT_PATH);
    match read(path) {
        Err(error) if !error.is_missing() => Err(error.in_file(path)),
        bytes => with_drop_ins(path, &bytes.unwrap_or_default(), labels),
    }
}

/// Only a file that is called as the default one is has drop-ins.
pub(crate) fn drop_in_dir(path: &Path) -> Option<PathBuf> {
    (path.file_name() == Path::new(config::DEFAULT_PATH).file_name())
        .then(|| path.with_file_name("conf.d"))
}

/// In name order.
pub(crate) fn drop_ins(path: &Path) -> Result<Vec<PathBuf>, ConfigError> {
    let Some(dir) = drop_in_dir(path) else { return Ok(Vec::new()) };
    let list = || {
        if ![0, geteuid().as_raw()].contains(&fs::metadata(&dir)?.uid()) {
            return Err(ConfigError::new(
                "it belongs to another user; give it to root, or remove it",
            ));
        }
        let mut files = Vec::new();
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            // Editors keep their locks and drafts under hidden names.
            let name = entry.file_name().to_string_lossy().to_lowercase();
            files.extend((name.ends_with(".toml") && !name.starts_with('.')).then(|| entry.path()));
            if files.len() > MAX_DROP_INS {
                return Err(ConfigError::new(format!(
                    "more than the limit of {MAX_DROP_INS} files; merge some"
                )));
            }
        }
        files.sort();
        Ok(files)
    };
    list()
        .or_else(|error| if error.is_missing() { Ok(Vec::new()) } else { Err(error.in_file(&dir)) })
}

fn with_drop_ins(
    path: &Path,
    bytes: &[u8],
    labels: Option<&Labels>,
) -> Result<Config, ConfigError> {
    let (mut contents, mut total) = (Vec::new(), 0);
    for path in drop_ins(path)? {
        let bytes = read(&path).map_err(|error| error.in_file(&path))?;
        total += bytes.len();
        if total > MAX_BYTES {
            let problem = "the drop-ins are together larger than the limit of 1 MiB; use globs to merge rules";
            return Err(ConfigError::new(problem).in_file(&path));
        }
        contents.push((path, bytes));
    }
    let drop_ins =
        Vec::from_iter(contents.iter().map(|(path, bytes)| config::File { path, bytes }));
    let mut config = Config::merge(&config::File { path, bytes }, &drop_ins, labels)?;
    look_up_users(&mut config);
    Ok(config)
}

fn look_up_users(config: &mut Config) {
    for rule in &mut config.workloads {
        let by = rule.describe();
        let Selector::User(user) = &mut rule.selector else { continue };
        let by_name = || Some(User::from_name(&user.name).ok()??.uid.as_raw());
        user.uid = user.uid.or_else(by_name).filter(|uid| *uid != 0);
        if user.uid.is_none() {
            config.warnings.push(format!(
                "{by} is not applied: there is no ordinary user {}. Give the uid, or make the user and reload",
                user.name
            ));
        }
    }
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

#[test]
fn only_toml_files_beside_colo_toml_are_drop_ins() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("conf.d")).unwrap();
    let rule = |user| format!("[[workload]]\nuser = '{user}'\nlevel = 1");
    for (name, text) in [
        ("colo.toml", String::new()),
        ("other.toml", String::new()),
        ("conf.d/a.toml", rule("nobody")),
        ("conf.d/b.TOML", rule("no-such-user")),
        ("conf.d/a.toml.dpkg-old", "[".into()),
        ("conf.d/.#a.toml", "[".into()),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let Config { workloads, warnings, .. } = load(&dir.path().join("colo.toml"), None).unwrap();
    assert!(
        workloads.len() == 2 && workloads[1].selector.matches("user.slice/user-65534.slice", None)
    );
    assert!(matches!(&warnings[..], [only] if only.contains("conf.d/b.TOML")), "{warnings:?}");
    assert_eq!(load(&dir.path().join("other.toml"), None).unwrap(), Config::default());
}
