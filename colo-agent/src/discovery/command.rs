//! What tells one command from others: its program and, for an interpreter or a wrapper, what that
//! runs. Other arguments differ between runs and may be secret, so the name ends at the first word
//! that is not understood.

use std::{ffi::OsString, path::Path};

const SHELLS: &str = "bash dash sh zsh";
/// Programs that say less of a job than what they are given to run. Each has the letters of the
/// flags that stand alone, and of those that take a value.
const RUNNERS: [(&str, &str, &str); 13] = [
    (SHELLS, "celuvx", "oO"),
    ("env", "i", "uC"),
    ("ionice nice", "t", "cn"),
    // These spell -jar and -cp.
    ("java", "acjr", "pDX"),
    ("node", "", "r"),
    ("nohup", "", ""),
    ("perl ruby", "w", "I"),
    ("php", "f", "cd"),
    ("python", "bBEImOsSu", "WX"),
    ("runuser", "mp", "gGu"),
    ("sudo", "EHn", "gu"),
    ("time", "pv", "fo"),
    ("timeout", "v", "ks"),
];
/// After one of these, the next word is an argument.
const WITH_CODE: [&str; 4] = ["--command", "--eval", "--print", "--split-string"];

pub(crate) fn program_of(command: &[OsString]) -> String {
    let mut words = command.iter().map(|word| word.to_string_lossy());
    let mut names = Vec::from_iter(words.next().map(|program| file_name(&program)));
    while let Some(inner) = names.last().and_then(|runner| what_runs(runner, &mut words)) {
        names.push(inner);
    }
    names.join(":").chars().take(colo_core::model::jobs::MAX_PROGRAM).collect()
}

/// The innermost of those names, as a `cron` rule gives it.
pub(crate) fn script_of(command: &[OsString]) -> String {
    colo_core::model::jobs::as_name(program_of(command).rsplit(':').next().unwrap_or_default())
}

/// Whether it is an interpreter or a wrapper, such as `python3.12` or `nice`.
pub(crate) fn is_runner(program: &str) -> bool {
    runner_of(program).is_some()
}

/// Its name without a version, and its entry in [`RUNNERS`].
fn runner_of(program: &str) -> Option<(&str, (&str, &str, &str))> {
    let runner = program.trim_end_matches(|c: char| !c.is_alphabetic());
    let entry = RUNNERS.into_iter().find(|(family, ..)| family.split(' ').any(|it| it == runner));
    Some((runner, entry?))
}

fn what_runs(program: &str, words: &mut impl Iterator<Item: AsRef<str>>) -> Option<String> {
    let (runner, (family, alone, valued)) = runner_of(program)?;
    let mut has_script = false;
    loop {
        let word = words.next()?;
        let word = word.as_ref();
        let is_amount = word.trim_end_matches(['s', 'm', 'h', 'd']).parse::<f64>().is_ok();
        if word == "--" || (is_amount && ["nice", "timeout"].contains(&runner)) {
            continue;
        }
        if word.starts_with("--") {
            word.split_once('=').filter(|(flag, _)| !WITH_CODE.contains(flag))?;
        } else if let Some(letters) = word.strip_prefix('-') {
            let rest = letters.trim_start_matches(|it| alone.contains(it));
            has_script |= family == SHELLS && letters[..letters.len() - rest.len()].contains('c');
            match rest.strip_prefix(|it| valued.contains(it)) {
                Some("") => drop(words.next()),
                None if letters.is_empty() || !rest.is_empty() => return None,
                _ => {}
            }
        } else if has_script {
            // What follows the script are its arguments.
            words.for_each(drop);
            return first_command(word).map(file_name);
        } else if !(word.contains('=') && ["env", "sudo"].contains(&runner)) {
            return Some(file_name(word));
        }
    }
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// `None` if only a shell could tell where it begins.
fn first_command(script: &str) -> Option<&str> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./+:,=".contains(c);
    let is_assignment = |word: &str| word.split_once('=').is_some_and(|it| !it.0.contains('/'));
    let mut words = script.split_whitespace().take_while(|word| word.chars().all(is_plain));
    words.find(|word| !is_assignment(word))
}

#[test]
fn a_command_is_known_by_its_program_or_its_script_and_by_no_argument() {
    // Words are parted by `|`.
    let cases = [
        ("/usr/bin/make|-j32|all", "make"),
        ("7z|a", "7z"),
        ("./out/date=1/etl|secret", "etl"),
        ("python3.12|-u|ml/train.py|--seed|7", "python3.12:train.py"),
        ("python3|jobs/date=1/etl.py|secret", "python3:etl.py"),
        ("python3|-m|etl|-c|secret", "python3:etl"),
        ("python3|-metl|secret", "python3"),
        ("python3|-|secret", "python3"),
        ("perl|-lane|login('secret')", "perl"),
        ("node|--max-old-space-size=99|app.js", "node:app.js"),
        ("node|--eval=run()|secret", "node"),
        ("java|-Xmx4g|-cp|lib|Main", "java:Main"),
        ("java|-Dkey=secret|-jar|etl.jar", "java:etl.jar"),
        ("timeout|2h|env|TOKEN=a secret|./etl|monday", "timeout:env:etl"),
        ("timeout|-s|KILL|1h|./etl", "timeout:etl"),
        ("runuser|-u|app|--|./etl", "runuser:etl"),
        ("sudo|-Eu|app|nice|-n|-5|./etl", "sudo:nice:etl"),
        ("sudo|-upg|./etl|secret", "sudo:etl"),
        ("sudo|-s|mysql -psecret", "sudo"),
        ("sh|-c|KEY=secret gzip -9 /a/b", "sh:gzip"),
        ("sh|-c|python3 etl.py|secret", "sh:python3"),
        ("sh|-c|A=1;./etl secret", "sh"),
        ("sh|-s|--|secret", "sh"),
        ("bash|-lc|PASS='a secret' ./etl", "bash"),
        ("bash|-ceux|mysql -psecret", "bash:mysql"),
        ("bash|-euxo|pipefail|-c|./etl", "bash:etl"),
    ];
    for (command, program) in cases {
        assert_eq!(program_of(&Vec::from_iter(command.split('|').map(Into::into))), program);
    }
    assert_eq!(["python3.12", "nice", "etl.py"].map(is_runner), [true, true, false]);
}
