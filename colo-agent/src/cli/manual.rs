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
        pending.extend(Vec::from_iter(visible(command)).into_iter().rev());
    }
    found
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set())
}

#[cfg(test)]
mod tests {
    use clap::Arg;
    use colo_manual::{check, table};

    use super::*;

    fn shown(command: &Command) -> impl Iterator<Item = &Arg> {
        let is_own = |arg: &Arg| !["help", "version"].contains(&arg.get_id().as_str());
        command.get_arguments().filter(move |arg| is_own(arg) && !arg.is_hide_set())
    }

    fn usage(command: &Command) -> [String; 2] {
        let mut args = Vec::from_iter(shown(command).filter(|arg| !arg.is_global_set()));
        args.sort_by_key(|arg| (arg.is_trailing_var_arg_set(), !arg.is_positional()));
        let words = args.into_iter().map(|arg| {
            let values =
                Vec::from_iter(arg.get_possible_values().iter().map(|it| it.get_name().to_owned()));
            let word = arg.to_string().replace(['<', '>', '[', ']'], "");
            let word = match values.join("|") {
                _ if arg.is_trailing_var_arg_set() => format!("-- {word}"),
                values if values.is_empty() => word,
                values => {
                    arg.get_long().map_or(values.clone(), |flag| format!("--{flag} {values}"))
                }
            };
            if arg.is_required_set() { format!(" {word}") } else { format!(" [{word}]") }
        });
        let (name, about) = (command.get_bin_name().unwrap(), command.get_about().unwrap());
        // The prose around the table has the details that follow a semicolon.
        let about = about.to_string().split(';').take(1).collect();
        [format!("`{name}{}`", String::from_iter(words)), about]
    }

    fn flag(arg: &Arg) -> [String; 2] {
        let defaults = arg.get_default_values().iter().filter(|_| arg.get_action().takes_values());
        let default = String::from_iter(defaults.map(|it| format!(" [default: {}]", it.display())));
        let usage = arg.to_string().replace(['<', '>'], "");
        [format!("`{usage}`"), format!("{}{default}", arg.get_help().unwrap())]
    }

    #[test]
    fn the_manual_is_current() {
        let (commands, mut agent) = (commands(), runtime::Options::command());
        agent.build();
        let leaves = commands.iter().filter(|command| !command.has_subcommands());
        let rows = leaves.map(usage).chain(shown(&commands[0]).map(flag));
        let colo = table(["Command or global flag", "Does"], rows);
        let agent = table(["Flag of `colo-agent`", "Meaning"], shown(&agent).map(flag));
        check("cli.md", &[("colo", colo), ("colo-agent", agent)]);
    }
}
