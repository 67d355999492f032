//! The names of `colo run`'s cgroups. They hold the level and the program, so a new agent needs no
//! record of either.

use std::{ffi::OsString, path::Path};

use colo_common::units::Level;

const PREFIX: &str = "colo-run-level";
const MAX_PROGRAM: usize = 64;
/// Programs that say less of a job than what they are given to run. Each has its flags that take
/// the next argument, and those after which comes no program, but code or a secret.
const RUNNERS: [Runner; 12] = [
    (&SHELLS, &["-o", "-O"], &[]),
    (&["env"], &["-u", "-C", "--unset", "--chdir"], &["-S", "--split-string"]),
    (&["ionice", "nice"], &["-c", "-n", "--class"], &[]),
    (&["java"], &["-cp", "-classpath", "--class-path", "-p", "--module-path"], &[]),
    (&["node"], &["-r", "--require"], &["-e", "-p", "--eval", "--print"]),
    (&["nohup"], &[], &[]),
    (&["perl", "ruby"], &["-I", "-r"], &["-e", "-E"]),
    (&["php"], &["-c", "-d"], &["-r"]),
    (&["python"], &["-W", "-X"], &["-c"]),
    (&["runuser", "sudo"], &["-u", "-g", "-G", "--user", "--group"], &["-c", "--command"]),
    (&["time"], &["-f", "-o", "--format", "--output"], &[]),
    (&["timeout"], &["-s", "-k", "--signal", "--kill-after"], &[]),
];
const SHELLS: [&str; 4] = ["bash", "dash", "sh", "zsh"];

type Words = &'static [&'static str];
type Runner = (Words, Words, Words);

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
    let mut words = command.iter().map(|word| word.to_string_lossy());
    let (mut names, mut runner) = (Vec::new(), None);
    while let Some(word) = words.next() {
        let (programs, valued, last): Runner = runner.unwrap_or_default();
        if last.iter().any(|flag| has_flag(&word, flag)) {
            break;
        } else if programs == SHELLS && has_flag(&word, "-c") {
            names.extend(words.next().and_then(|script| first_command(&script).map(file_name)));
            break;
        } else if valued.iter().any(|flag| has_flag(&word, flag)) {
            words.next();
        } else if !(word.starts_with('-') || word.contains('=') || is_amount(&word)) {
            let name = file_name(&word);
            let stem = name.trim_end_matches(|c: char| !c.is_alphabetic());
            runner = RUNNERS.into_iter().find(|(programs, ..)| programs.contains(&stem));
            names.push(name);
            if runner.is_none() {
                break;
            }
        }
    }
    names.join(":").chars().take(MAX_PROGRAM).collect()
}

/// A flag of one letter may end a short run of them, as in `-lc`.
fn has_flag(word: &str, flag: &str) -> bool {
    let is_run = word.starts_with('-') && !word.starts_with("--") && word.len() <= 4;
    word == flag || (flag.len() == 2 && is_run && word.ends_with(&flag[1..]))
}

/// Such as the argument of `timeout`.
fn is_amount(word: &str) -> bool {
    word.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok()
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// `None` if only a shell could tell where the assignments before it end.
fn first_command(script: &str) -> Option<&str> {
    let is_plain = |word: &&str| !word.contains(['"', '\'', '`', '\\', '(', '{']);
    script.split_whitespace().take_while(is_plain).find(|word| !word.contains('='))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_command_is_known_by_its_program_or_its_script() {
        let cases: [(&[&str], &str); 14] = [
            (&["/usr/bin/make", "-j32", "all"], "make"),
            (&["python3.12", "-u", "ml/train.py", "--seed", "7"], "python3.12:train.py"),
            (&["timeout", "2h", "env", "TOKEN=x", "./etl", "monday"], "timeout:env:etl"),
            (&["sh", "-c", "KEY=x gzip -9 /a/b"], "sh:gzip"),
            (&["7z", "a"], "7z"),
            (&["env", "PASS=correct horse", "./etl"], "env:etl"),
            (&["bash", "-lc", "PASS='correct horse' ./etl"], "bash"),
            (&["bash", "-eo", "pipefail", "-c", "./etl | gzip"], "bash:etl"),
            (&["timeout", "-s", "KILL", "1h", "./etl"], "timeout:etl"),
            (&["runuser", "-u", "app", "--", "./etl"], "runuser:etl"),
            (&["sudo", "-Eu", "app", "nice", "-n", "-5", "./etl"], "sudo:nice:etl"),
            (&["perl", "-ne", "login('horse')"], "perl"),
            (&["python3", "-m", "etl", "-c", "x"], "python3:etl"),
            (&["java", "-Xmx4g", "-cp", "lib", "Main"], "java:Main"),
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
