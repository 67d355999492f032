//! `colo suggest`: prints rules for the work that looks like batch, and can write them.

mod watch;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use colo_common::units::Span;
use colo_core::{
    config::{Config, DEFAULT_PATH},
    policy::suggest::Suggestion,
    text::plain,
};
use serde::Serialize;

use super::{
    Failure,
    files::Target,
    output::Output,
    page::{Page, wrap},
    refusal,
};
use crate::{
    api::{
        client,
        protocol::{Request, Response},
    },
    config_file,
};

/// First in name order, so that every other file outranks it.
const FILE: &str = "00-suggested.toml";
const HEADER: &str =
    "# Written by `colo suggest --write`, which only adds to it. Edit it freely.\n";

#[derive(clap::Args)]
pub(super) struct Options {
    /// How long to watch, from 2s to 1d
    #[arg(long = "for", value_name = "TIME", default_value = "60s", value_parser = length)]
    length: Span,

    /// Also add the rules to /etc/colo/conf.d/00-suggested.toml, and reload
    #[arg(long)]
    write: bool,
}

fn length(text: &str) -> Result<Span, String> {
    let length = text.parse::<Span>().map_err(|error| error.to_string())?;
    (2..=86_400)
        .contains(&length.get().as_secs())
        .then_some(length)
        .ok_or("give from 2s to 1d".into())
}

#[derive(Default, Serialize)]
struct Report {
    rules: Vec<Rule>,
    skipped: Vec<Skipped>,
    #[serde(skip_serializing_if = "Option::is_none")]
    written: Option<PathBuf>,
}

#[derive(Serialize)]
struct Rule {
    name: String,
    #[serde(flatten)]
    suggestion: Suggestion,
    toml: String,
}

#[derive(Serialize)]
struct Skipped {
    name: String,
    reason: String,
}

impl Rule {
    fn with_comments(&self) -> String {
        let sentences = self.suggestion.sentences();
        let comments = sentences.iter().map(|sentence| wrap(&plain(sentence), 77, 2));
        let comments = Vec::from_iter(comments).join("\n");
        String::from_iter(comments.lines().map(|line| format!("# {line}\n"))) + &self.toml
    }
}

/// A guess must not kill, nor freeze. An error says why the config would not take the rule.
fn to_toml(key: &str, value: &str) -> Result<String, String> {
    if value.contains(['*', '?', '[', '{']) {
        return Err("its name would read as a glob".into());
    }
    let text = format!(
        "[[workload]]\n{key} = {}\nclass = \"batch\"\nevict = \"never\"\npause = false\n",
        toml::Value::from(value)
    );
    match Config::parse(&text) {
        Ok(config) if config.warnings.is_empty() => Ok(text),
        _ => Err("the machine depends on it, or no rule can name it".into()),
    }
}

pub(super) fn run(socket: &Path, options: &Options, output: Output) -> Result<(), Failure> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Failure::failed(
            "only root can see which processes listen on sockets: run this with sudo",
        ));
    }
    let config = config_file::load_default(None).map_err(Failure::invalid)?;
    let mut report = Report::default();
    for (name, candidate) in watch::candidates(socket, &config, options.length.get())? {
        let Some(verdict) = candidate.judge() else { continue };
        let (key, value) = candidate.selector.unwrap_or_default();
        match verdict.and_then(|suggestion| Ok((suggestion, to_toml(key, &value)?))) {
            Ok((suggestion, toml)) => report.rules.push(Rule { name, suggestion, toml }),
            Err(reason) => report.skipped.push(Skipped { name, reason }),
        }
    }
    if options.write && !report.rules.is_empty() {
        report.written = Some(write(socket, &report.rules)?);
    }
    output.report(&report, view)
}

/// If the agent refuses the result, the file is put back as it was.
fn write(socket: &Path, rules: &[Rule]) -> Result<PathBuf, Failure> {
    let dir = config_file::drop_in_dir(DEFAULT_PATH.as_ref()).unwrap_or_default();
    fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    let path = dir.join(FILE);
    let old = path
        .exists()
        .then(|| fs::read_to_string(&path))
        .transpose()
        .with_context(|| format!("cannot read {}", path.display()))?;
    let save = |text: &str| {
        Ok::<_, Failure>(
            Target::new(&path, &[])
                .map_err(Failure::failed)?
                .draft(|out| out.write_all(text.as_bytes()))?
                .publish()?,
        )
    };
    let added = String::from_iter(rules.iter().map(|rule| format!("\n{}", rule.with_comments())));
    save(&format!("{}{added}", old.as_deref().unwrap_or(HEADER)))?;
    let failure = match client::call(socket, &Request::Reload) {
        Ok(Response::Done { .. }) => return Ok(path),
        answer => answer.map_or_else(Into::into, refusal),
    };
    match old {
        Some(old) => save(&old)?,
        None => {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?
        }
    }
    Err(Failure::failed(format!("nothing was written, since {}", failure.message)))
}

/// It is valid TOML, so that it can be saved as it is.
fn view(report: &Report) -> Page {
    let mut page = Page::default();
    let comment = |page: &mut Page, text: &str| {
        wrap(&plain(text), 77, 2).lines().for_each(|line| page.line(&format!("# {line}")))
    };
    for rule in &report.rules {
        page.gap();
        rule.with_comments().lines().for_each(|line| page.line(line));
    }
    page.gap();
    report.skipped.iter().for_each(|Skipped { name, reason }| {
        comment(&mut page, &format!("No rule for {name}: {reason}."))
    });
    page.gap();
    comment(
        &mut page,
        &match &report.written {
            Some(path) => format!(
                "These rules are now in {}. See what batch costs with `colo verify`.",
                path.display()
            ),
            None if report.rules.is_empty() => {
                "Nothing more looks like batch. Watch again while the batch work runs.".into()
            }
            None => "Nothing was changed. `colo suggest --write` applies such rules.".into(),
        },
    );
    page
}

#[test]
fn a_rule_never_kills_and_never_names_what_the_machine_depends_on() {
    let path = "system.slice/a\\x2d\"b.service";
    let rules = Config::parse(&to_toml("unit", &path[13..]).unwrap()).unwrap().workloads;
    assert!(rules[0].selector.matches(path, None) && !rules[0].options.may_pause());
    assert_eq!(rules[0].options.evict(), colo_core::config::Evict::Never);
    for unit in ["ssh.service", "docker.service", "systemd-journald.service", "a*.service"] {
        assert!(to_toml("unit", unit).is_err(), "{unit}");
    }
}
