//! The manual's own commands, typed one by one.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};

use super::{
    Format, PACKAGES,
    lifecycle::{Site, remains},
};
use crate::{
    agent::{has_fq, uplink},
    fixture::{Output, colo, sh},
    harness::NEWEST,
    test,
};

const HOME: &str = "/srv/colo";
/// A guest has no network and no compiler.
const NOT_TYPED: [&str; 3] = ["git ", "cargo ", "#"];

/// Types the first block of commands under a heading, in a checkout that has been built. A line
/// that does not start with `sudo` is typed by an ordinary user.
fn follow(page: &str, heading: &str) -> Result<()> {
    sh(format!(
        "mkdir -p {HOME}/target; cd {HOME}; ln -sfn {PACKAGES}/checkout/deploy deploy
         ln -sfn /run/share/bin target/release; ln -sfn {PACKAGES}/1 target/dist"
    ))?;
    let text = fs::read_to_string(format!("{PACKAGES}/checkout/{page}"))?;
    let block =
        text.split_once(&format!("{heading}\n")).and_then(|(_, it)| it.split_once("```sh\n"));
    let block = block.and_then(|(_, rest)| rest.split_once("```"));
    let (block, _) = block.with_context(|| format!("{page} has no commands under `{heading}`"))?;
    for line in block.lines().map(str::trim) {
        if line.is_empty() || NOT_TYPED.iter().any(|start| line.starts_with(start)) {
            continue;
        }
        let user = if line.starts_with("sudo ") { "0" } else { "65534" };
        let mut shell = Command::new("setpriv");
        shell.args(["--reuid", user, "--regid", user, "--clear-groups", "sh", "-ec"]);
        let script = format!("sudo() {{ \"$@\"; }}\n{line}");
        let output = Output::of(shell.arg(script).current_dir(HOME))?;
        println!("$ {line}\n{}{}", output.stdout, output.stderr);
        output.success()?;
    }
    Ok(())
}

fn the_readme_gets_a_new_user_to_a_protected_machine() -> Result<()> {
    let _uplink = uplink()?;
    // The job notes what it finds while it runs.
    let job = "#!/bin/sh\ncat /proc/self/cgroup /sys/fs/cgroup/colo.slice/cpu.idle > /tmp/job\n";
    fs::write("/usr/bin/some-job", job)?;
    sh("chmod +x /usr/bin/some-job; ip route add default dev uplink")?;
    ensure!(colo("--version").is_err() && !has_fq()?, "the guest is not clean");

    follow("README.md", "# Colo")?;
    let seen = fs::read_to_string("/tmp/job").context("the job did not run")?;
    ensure!(seen.starts_with("0::/colo.slice/") && seen.ends_with("\n1\n"), "the job saw {seen}");
    ensure!(has_fq()?, "the link is not paced");
    Ok(())
}
test!(
    the_readme_gets_a_new_user_to_a_protected_machine,
    kernels(NEWEST),
    packages(&[Format::Tarball, Format::Deb]),
    long(),
    timeout(240)
);

fn the_tarball_installs_upgrades_and_goes_as_the_manual_says() -> Result<()> {
    let (site, page) = (Site::new()?, "docs/systemd.md");
    follow(page, "### Install the tarball")?;
    site.protect()?;
    site.assert_hands_over("/usr/local/bin/colo-agent", || {
        follow(page, "### Upgrade the tarball")
    })?;
    follow(page, "### Remove the tarball")?;
    site.assert_restored()?;
    let left = remains("/etc /run /var/lib /usr/local")?;
    ensure!(left.is_empty(), "the removal left {left:?}");
    Ok(())
}
test!(
    the_tarball_installs_upgrades_and_goes_as_the_manual_says,
    kernels(NEWEST),
    packages(&[Format::Tarball]),
    long(),
    timeout(240)
);
