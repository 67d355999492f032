//! The history's file. No trouble with it is more than a warning.

use std::{
    fs,
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use colo_core::profile::history::{FORMAT, History};

use crate::store::{self, LoadError};

const FIRST_SAVE: Duration = Duration::from_secs(15);
/// The pause between saves doubles up to this.
const PERIOD: Duration = Duration::from_secs(300);
/// A larger file is saved less often, so that no more than this is written on average.
const BYTES_A_SECOND: u64 = 1024;

pub(super) struct Archive {
    path: PathBuf,
    /// Why the file is not ours to replace.
    forbidden: Option<String>,
    /// Where a damaged file was put, and what to say while it is there.
    set_aside: Option<(PathBuf, String)>,
    failure: Option<String>,
    pause: Duration,
    due: Instant,
    saving: Option<JoinHandle<Result<()>>>,
}

pub(crate) fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("profiles.json")
}

impl Archive {
    pub(super) fn open(state_dir: &Path) -> (Self, History) {
        let mut archive = Self {
            path: path(state_dir),
            forbidden: None,
            set_aside: None,
            failure: None,
            pause: FIRST_SAVE,
            due: Instant::now(),
            saving: None,
        };
        let loaded = store::load(&archive.path, FORMAT).map_err(|error| archive.refuse(&error));
        let mut history: History = loaded.ok().flatten().unwrap_or_default();
        history.trim();
        archive.postpone(fs::metadata(&archive.path).map_or(0, |file| file.len()));
        (archive, history)
    }

    fn refuse(&mut self, error: &LoadError) {
        const MEANWHILE: &str =
            "It is left as it is, and profiles last only until this agent stops";
        let path = self.path.display();
        self.forbidden = match error {
            LoadError::Newer { found, .. } => Some(format!(
                "{path} has format {found}, from a newer Colo. {MEANWHILE}: run the newer Colo, or \
                 remove the file and restart"
            )),
            LoadError::Unreadable { .. } => {
                Some(format!("{error}. {MEANWHILE}: remove that cause, and restart"))
            }
            LoadError::Damaged { .. } => {
                let aside = self.path.with_extension("json.damaged");
                let moved = fs::rename(&self.path, &aside);
                let told = format!(
                    "{error}, so profiles start again. It is set aside as {}: remove that to clear \
                     this warning",
                    aside.display()
                );
                self.set_aside = moved.is_ok().then_some((aside, told));
                moved.err().map(|cause| {
                    format!(
                        "{error}, and cannot be set aside ({cause}). {MEANWHILE}: remove the file, \
                         and restart"
                    )
                })
            }
        };
    }

    /// Starts a save if one is due. Never waits for the disk.
    pub(super) fn tick(&mut self, history: &History) {
        if let Some(saving) = self.saving.take_if(|saving| saving.is_finished()) {
            self.failure = failure(saving.join().unwrap_or_else(|_| Err(anyhow!("it crashed"))));
        }
        if self.forbidden.is_none() && self.saving.is_none() && Instant::now() >= self.due {
            let text = serde_json::value::to_raw_value(history);
            self.postpone(text.as_ref().map_or(0, |text| text.get().len() as u64));
            let path = self.path.clone();
            let save = move || store::save_text(&path, FORMAT, &text?);
            match thread::Builder::new().name("profiles".into()).spawn(save) {
                Ok(saving) => self.saving = Some(saving),
                Err(error) => self.failure = failure(Err(error.into())),
            }
        }
    }

    fn postpone(&mut self, bytes: u64) {
        self.due = Instant::now() + self.pause.max(Duration::from_secs(bytes / BYTES_A_SECOND));
        self.pause = PERIOD.min(self.pause * 2);
    }

    /// Saves, and waits for the disk. Returns why that failed.
    pub(super) fn close(self, history: &History) -> Option<String> {
        drop(self.saving.map(JoinHandle::join));
        self.forbidden.is_none().then(|| failure(store::save(&self.path, FORMAT, history)))?
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let set_aside = self.set_aside.iter().filter(|(aside, _)| aside.exists());
        set_aside.map(|(_, told)| told).chain(&self.forbidden).chain(&self.failure).cloned()
    }
}

fn failure(outcome: Result<()>) -> Option<String> {
    let error = outcome.err()?;
    Some(format!("the latest profiles are not saved: {error:#}. Remove that cause to keep them"))
}

#[test]
fn profiles_of_format_1_open_whole() {
    use colo_core::profile::usage::Resource;

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/profiles-1.json");
    let history: History = store::load(path.as_ref(), FORMAT).unwrap().unwrap();
    let then: serde_json::Value = store::load(path.as_ref(), FORMAT).unwrap().unwrap();
    assert!(store::keeps_all_of(&serde_json::to_value(&history).unwrap(), &then));

    // The codes must go on meaning the same.
    let mean = history.applications["web.service"].series.mean();
    for (resource, truth) in Resource::ALL.into_iter().zip([2.0, 3e9, 4e6, 5e7]) {
        assert!((mean[resource].unwrap() / truth - 1.0).abs() < 0.003, "{mean:?}");
    }
}

#[cfg(test)]
mod tests {
    use colo_core::profile::usage::sample;

    use super::*;

    fn some_history() -> History {
        let mut history = History::default();
        history.add("a", &sample([Some(1.0); 4]), PERIOD, |_| false);
        history
    }

    fn holding(text: &str) -> (tempfile::TempDir, PathBuf) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("profiles.json");
        fs::write(&path, text).unwrap();
        (dir, path)
    }

    #[test]
    fn a_periodic_save_outlasts_a_kill_and_a_large_file_is_saved_seldom() {
        let dir = tempfile::tempdir().unwrap();
        let (mut archive, _) = Archive::open(dir.path());
        archive.tick(&some_history());
        assert!(archive.saving.is_none());
        archive.due = Instant::now();
        archive.tick(&some_history());
        archive.saving.take().unwrap().join().unwrap().unwrap();
        assert_eq!(Archive::open(dir.path()).1, some_history());

        archive.postpone(4 << 20);
        assert!(archive.due > Instant::now() + Duration::from_secs(4000));
    }

    #[test]
    fn a_damaged_file_is_set_aside_and_told_of_while_it_is_there() {
        let (dir, path) = holding(r#"{"format": 1, "crc"#);
        let (archive, history) = Archive::open(dir.path());
        assert_eq!(history, History::default());
        assert!(archive.warnings().any(|it| it.contains("profiles.json.damaged")));
        fs::remove_file(path.with_extension("json.damaged")).unwrap();
        assert_eq!(archive.warnings().count(), 0);
        assert_eq!(archive.close(&some_history()), None);
        assert_eq!(Archive::open(dir.path()).1, some_history());
    }

    #[test]
    fn a_newer_file_is_left_untouched() {
        let newer = r#"{"format": 999}"#;
        let (dir, path) = holding(newer);
        let (mut archive, _) = Archive::open(dir.path());
        assert!(archive.warnings().any(|it| it.contains("newer")));
        archive.due = Instant::now();
        archive.tick(&some_history());
        assert_eq!(archive.close(&some_history()), None);
        assert_eq!(fs::read_to_string(path).unwrap(), newer);
    }

    #[test]
    fn a_save_that_fails_says_why() {
        let (archive, _) = Archive::open("/dev/null/state".as_ref());
        assert!(archive.warnings().any(|it| it.contains("cannot read")));
        let dir = tempfile::tempdir().unwrap();
        let (archive, _) = Archive::open(&dir.path().join("missing"));
        assert!(archive.close(&some_history()).is_some_and(|it| it.contains("cannot write")));
    }
}
