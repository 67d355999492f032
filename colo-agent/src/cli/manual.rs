//! Shell completions and man pages, generated from the grammar so that they cannot drift from it.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use clap::{Command, CommandFactory, ValueEnum};
use clap_mangen::Man;

use super::{Failure, args::Args, output};
use crate::runtime;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Shell {
    Bash,
    Zsh,
    Fish,
}

pub(super) fn completions(shell: Shell) -> Result<(), Failure> {
    let shell = match shell {
        Shell::Bash => clap_complete::Shell::Bash,
        Shell::Zsh => clap_complete::Shell::Zsh,
        Shell::Fish => clap_complete::Shell::Fish,
    };
    // The generators offer hidden commands too, so they are given a grammar without them.
    let colo = Args::command();
    let mut offered = Command::new("colo")
        .version(VERSION)
        .args(colo.get_arguments())
        .subcommands(visible(&colo).cloned());
    // They also panic if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut offered, "colo", &mut script);
    output::stream(|out| out.write_all(&script))
}

pub(super) fn write_pages(dir: &Path) -> Result<(), Failure> {
    let write = || {
        fs::create_dir_all(dir)?;
        commands().into_iter().try_for_each(|command| write_page(command, "1", dir))?;
        write_page(runtime::Options::command(), "8", dir)
    };
    write().map_err(|error| {
        let dir = dir.display();
        Failure::failed(format!("cannot write to {dir}: {error}; name a directory that you own"))
    })
}

fn write_page(command: Command, section: &str, dir: &Path) -> io::Result<()> {
    // No date, so that builds repeat. Unquoted, an empty one would shift the fields after it.
    let page = Man::new(command).section(section).date("\"\"");
    page.source(format!("Colo {VERSION}")).manual("Colo Manual").generate_to(dir).map(drop)
}

/// `colo` and every visible command below it, each knowing its full name and the global options.
fn commands() -> Vec<Command> {
    let mut colo = Args::command().disable_help_subcommand(true);
    colo.build();
    let (mut found, mut pending) = (Vec::new(), vec![&colo]);
    while let Some(command) = pending.pop() {
        found.push(command.clone());
        pending.extend(visible(command));
    }
    found
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(command: &Command, global: bool) -> impl Iterator<Item = String> {
        let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
        let names = shown.filter(move |flag| flag.is_global_set() == global);
        let names = names.filter_map(|flag| flag.get_long());
        names.filter(|name| !["help", "version"].contains(name)).map(|name| format!("--{name}"))
    }

    fn mentions(text: &str, flag: &str) -> bool {
        text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').any(|word| word == flag)
    }

    /// The commands that start no code span in a table's row, and the flags that it leaves out.
    fn missing_from(page: &str) -> Vec<String> {
        let rows = page.lines().filter(|line| line.starts_with("| `"));
        let usages: Vec<_> = rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect();
        let mut missing: Vec<_> = flags(&Args::command(), true).collect();
        missing.retain(|flag| !usages.iter().any(|usage| mentions(usage, flag)));
        for command in commands().iter().filter(|command| !command.has_subcommands()) {
            let name = command.get_bin_name().unwrap();
            let is_its = |usage: &&&str| format!("{usage} ").starts_with(&format!("{name} "));
            match usages.iter().find(is_its) {
                Some(usage) => missing.extend(
                    flags(command, false)
                        .filter(|flag| !mentions(usage, flag))
                        .map(|flag| format!("{name} {flag}")),
                ),
                None => missing.push(name.into()),
            }
        }
        missing
    }

    #[test]
    fn every_command_and_flag_is_in_the_reference() {
        let page = include_str!("../../../docs/cli.md");
        assert_eq!(missing_from(page), [""; 0], "add these to docs/cli.md");
        assert_eq!(missing_from(&page.replace("colo net show", "")), ["colo net show"]);
        assert_eq!(missing_from(&page.replace("--egress", "")), ["colo net limit --egress"]);
        assert_eq!(missing_from(&page.replace("--socket", "")), ["--socket"]);
    }

    #[test]
    fn every_flag_of_the_agent_is_in_its_table() {
        let page = include_str!("../../../docs/cli.md");
        for flag in flags(&runtime::Options::command(), false) {
            assert!(page.contains(&format!("| `{flag}` |")), "add {flag} to docs/cli.md");
        }
    }
}
