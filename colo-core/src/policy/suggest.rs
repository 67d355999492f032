//! Which work looks like batch, for `colo suggest`.
//!
//! Work is batch if it is scheduled, or its owner has lowered its priority, or it is busy with nobody
//! to answer. Whatever listens on a socket never is.

use std::collections::BTreeSet;

use colo_common::units::format_bytes;
use serde::Serialize;

use super::whole;

/// From this much CPU, or this many bytes a second of disk, work is worth a rule.
const BUSY: (f64, f64) = (0.1, 2e6);
/// A timer that fires more often than this may be a health check, which must not be late.
const RARE_SECONDS: u64 = 1800;
/// A service's wait below this share of the time is not worth telling.
const NOTABLE_WAIT: f64 = 0.02;
/// Programs that have a server do their work.
const CLIENTS: [(&str, &str); 5] = [
    ("psql pg_dump pg_dumpall pg_restore pg_basebackup vacuumdb reindexdb", "PostgreSQL"),
    ("mysql mysqldump mariadb mariadb-dump mysqlcheck", "the MySQL or MariaDB server"),
    ("mongodump mongosh mongorestore", "MongoDB"),
    ("redis-cli valkey-cli", "Redis"),
    ("docker podman docker-compose", "a container, which needs a rule of its own"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Use {
    pub cores: f64,
    pub memory_bytes: u64,
    pub disk_bytes_per_second: f64,
}

impl Use {
    pub fn is_busy(&self) -> bool {
        self.cores >= BUSY.0 || self.disk_bytes_per_second >= BUSY.1
    }

    fn describe(&self) -> String {
        let disk = whole(self.disk_bytes_per_second);
        let disk =
            String::from_iter((disk > 0).then(|| format!(", {}/s of disk", format_bytes(disk))));
        format!("{:.2} cores{disk} and {} of memory", self.cores, format_bytes(self.memory_bytes))
    }
}

/// What was seen of one unit, container, login or job of cron's.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    /// The key and the value that would select it. `None` for a login.
    pub selector: Option<(&'static str, String)>,
    /// The timer that starts it, and the seconds between its runs.
    pub timer: Option<(String, Option<u64>)>,
    /// Whether the operator wrote its unit.
    pub is_local: bool,
    /// Each way in which its owner has lowered its priority.
    pub low_priority: BTreeSet<String>,
    /// One socket on which it listens.
    pub listens: Option<String>,
    pub has_connections: bool,
    pub programs: BTreeSet<String>,
    /// Its mean use in the seconds in which it was busy, and their share of all.
    pub seen: Option<(Use, f64)>,
    /// Its mean use over its last day of running.
    pub profile: Option<Use>,
    /// The service that waited most in those seconds, and for what share of them.
    pub victim: Option<(String, f64)>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Suggestion {
    pub evidence: Vec<String>,
    /// `None` if it has not been seen to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frees: Option<Use>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Suggestion {
    pub fn sentences(&self) -> Vec<String> {
        let frees =
            self.frees.map_or("not known, since it has not been seen to run".into(), |used| {
                format!("up to {}", used.describe())
            });
        let notes = self.notes.iter().map(|note| format!("Note: {note}."));
        [format!("Evidence: {}.", self.evidence.join("; ")), format!("It would free: {frees}.")]
            .into_iter()
            .chain(notes)
            .collect()
    }
}

impl Candidate {
    /// `None` if it is of no interest. An error says why busy or scheduled work gets no rule.
    pub fn judge(&self) -> Option<Result<Suggestion, String>> {
        let used = self.seen.map(|(used, _)| used).or(self.profile.filter(Use::is_busy));
        let is_cron = self.selector.as_ref().is_some_and(|(key, _)| *key == "cron");
        let is_low = !self.low_priority.is_empty();
        let is_nightly = self
            .timer
            .as_ref()
            .is_some_and(|(_, period)| period.is_none_or(|seconds| seconds >= RARE_SECONDS));
        if used.is_none() && !(is_nightly && (self.is_local || is_low)) {
            return None;
        }
        let is_scheduled = is_cron || self.timer.is_some();
        let refusal = match &self.listens {
            _ if self.selector.is_none() => {
                Some("it is a login; run its work with `colo run`, or write a `user` rule".into())
            }
            Some(socket) => Some(format!("it listens on {socket}")),
            None if is_scheduled || is_low => None,
            None if self.has_connections => Some(
                "it keeps connections open, and may be a worker that somebody waits for".into(),
            ),
            None => self
                .seen
                .is_none_or(|(_, share)| share < 0.8)
                .then(|| "it is busy only at times, and nothing marks it as batch".into()),
        };
        if let Some(why) = refusal {
            return Some(Err(why));
        }
        let mut evidence =
            Vec::from_iter(self.timer.iter().map(|(timer, _)| format!("{timer} starts it")));
        evidence.extend(is_cron.then(|| "cron starts it".into()));
        evidence.extend(self.low_priority.iter().map(|how| format!("it runs at {how}")));
        evidence.extend(match self.seen {
            Some((_, share)) => Some(format!(
                "it was busy {:.0}% of the time, and listens on no socket",
                share * 100.0
            )),
            None => used.map(|_| "its profile shows it busy when it runs".into()),
        });
        let victim = self.victim.iter().filter(|(_, share)| *share >= NOTABLE_WAIT);
        evidence.extend(victim.map(|(name, share)| {
            format!("meanwhile {name} waited for a CPU or a disk {:.0}% of the time", share * 100.0)
        }));
        Some(Ok(Suggestion { evidence, frees: used, notes: self.work_elsewhere() }))
    }

    fn work_elsewhere(&self) -> Vec<String> {
        let note = |(programs, server): (&str, &str)| {
            let program = programs.split(' ').find(|program| self.programs.contains(*program))?;
            Some(format!(
                "it runs {program}, whose real work happens in {server}. This rule does not hold that back"
            ))
        };
        CLIENTS.into_iter().filter_map(note).collect()
    }
}

/// Whether the program has a server do its work.
pub fn is_client(program: &str) -> bool {
    CLIENTS.iter().any(|(programs, _)| programs.split(' ').any(|client| client == program))
}

#[test]
fn only_work_that_nobody_waits_for_gets_a_rule() {
    let unit = Candidate { selector: Some(("unit", "a.service".into())), ..<_>::default() };
    let busy =
        Candidate { seen: Some((Use { cores: 1.0, ..Use::default() }, 1.0)), ..unit.clone() };
    let timer = |seconds, is_local| Candidate {
        timer: Some(("a.timer".into(), Some(seconds))),
        is_local,
        ..unit.clone()
    };
    let nice = BTreeSet::from(["nice 10".to_owned()]);
    for (candidate, expected) in [
        (unit.clone(), None),
        (busy.clone(), Some(true)),
        (timer(86_400, true), Some(true)),
        (timer(86_400, false), None),
        (timer(60, true), None),
        (Candidate { low_priority: nice.clone(), ..unit.clone() }, None),
        (Candidate { has_connections: true, ..busy.clone() }, Some(false)),
        (
            Candidate { has_connections: true, low_priority: nice.clone(), ..busy.clone() },
            Some(true),
        ),
        (
            Candidate { listens: Some("port 80".into()), low_priority: nice, ..busy.clone() },
            Some(false),
        ),
        (Candidate { listens: Some("port 80".into()), ..timer(86_400, true) }, Some(false)),
        (Candidate { selector: None, ..busy.clone() }, Some(false)),
    ] {
        assert_eq!(candidate.judge().map(|verdict| verdict.is_ok()), expected, "{candidate:?}");
    }
    let report = Candidate { programs: ["psql".into()].into(), ..timer(86_400, true) };
    assert!(report.judge().unwrap().unwrap().notes[0].contains("happens in PostgreSQL"));
}
