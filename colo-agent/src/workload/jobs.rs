//! The names of `colo run`'s cgroups. They hold the level and the program, so a new agent needs no
//! record of either.

use std::{ffi::OsString, path::Path};

use colo_common::units::Level;

const PREFIX: &str = "colo-run-level";
const MAX_PROGRAM: usize = 64;
/// Programs that say less of a job than what they are given to run.
const RUNNERS: [&str; 16] = [
    "bash", "dash", "env", "ionice", "java", "nice", "node", "nohup", "perl", "php", "python",
    "ruby", "sh", "time", "timeout", "zsh",
];

/// `unique` is two numbers and a dash. Of `program` only what systemd allows in a name is kept.
pub(crate) fn job_name(level: Level, unique: &str, program: Option<&str>) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "-_.:".contains(c) { c } else { '_' };
    let program = program.filter(|program| !program.is_empty()).map(|program| {
        format!("-{}", program.chars().take(MAX_PROGRAM).map(allowed).collect::<String>())
    });
    format!("{PREFIX}{level}-{unique}{}.scope", program.unwrap_or_default())
}

pub(super) fn job_level(name: &str) -> Option<Level> {
    name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()
}

pub(crate) fn job_program(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)?.strip_suffix(".scope")?.splitn(4, '-').nth(3)
}

/// What tells this command from others: its program and, for an interpreter or a wrapper, what that
/// runs. Other arguments are left out, as they differ between runs and may be secret.
pub(crate) fn program_of(command: &[OsString]) -> String {
    let words = command.iter().map(|word| word.to_string_lossy());
    let mut names = Vec::new();
    for word in words.filter(|word| !word.starts_with('-')) {
        let first = word.split_whitespace().find(|it| !it.contains('=')).unwrap_or_default();
        let name = Path::new(first).file_name().unwrap_or_default().to_string_lossy().into_owned();
        // Such as the argument of `nice -n` or `timeout`.
        if name.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok() || name.is_empty() {
            continue;
        }
        let is_runner = RUNNERS.contains(&name.trim_end_matches(|c: char| !c.is_alphabetic()));
        names.push(name);
        if !is_runner {
            break;
        }
    }
    names.join(":").chars().take(MAX_PROGRAM).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_command_is_known_by_its_program_or_its_script() {
        let cases: [(&[&str], &str); 5] = [
            (&["/usr/bin/make", "-j32", "all"], "make"),
            (&["python3.12", "-u", "ml/train.py", "--seed", "7"], "python3.12:train.py"),
            (&["timeout", "2h", "env", "TOKEN=x", "./etl", "monday"], "timeout:env:etl"),
            (&["sh", "-c", "KEY=x gzip -9 /a/b"], "sh:gzip"),
            (&["7z", "a"], "7z"),
        ];
        for (command, program) in cases {
            assert_eq!(program_of(&command.iter().map(Into::into).collect::<Vec<_>>()), program);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_program_gives_one_valid_name(program in "(?s).{1,300}", plain in "[a-z:.-]{1,20}") {
            let name = |program| job_name(Level::default(), "7-99", program);
            let odd = name(Some(&program));
            prop_assert!(odd.len() < 100 && odd.is_ascii() && !odd.contains(['/', '@', ' ', '\n']));
            prop_assert_eq!(job_level(&odd), Some(Level::default()));
            let (with, without) = (name(Some(&plain)), name(None));
            prop_assert_eq!((job_program(&with), job_program(&without)), (Some(&*plain), None));
        }
    }
}
