//! The manual's own commands, typed one by one.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};

use super::{
    Format, PACKAGES,
    lifecycle::{Site, remains},
};
use crate::{
    agent::{has_fq, is_idle, uplink},
    fixture::{
        Output,
        agent::{CONFIG_FILE, write_config},
        colo, sh, wait_until,
    },
    harness::NEWEST,
    host::systemd,
    test,
};

const HOME: &str = "/srv/colo";
/// A guest has no network and no compiler.
const NOT_TYPED: [&str; 3] = ["git ", "cargo ", "#"];

/// Types the commands under each heading that is `wanted`, and adds the TOML there to the config.
fn follow(page: &str, wanted: impl Fn(&str) -> bool) -> Result<()> {
    let text = fs::read_to_string(format!("{PACKAGES}/checkout/{page}"))?;
    let (parts, mut heading, mut typed) = (Vec::from_iter(text.split("```")), "", 0);
    for [prose, block] in parts.as_chunks().0 {
        heading = prose.lines().rfind(|line| line.starts_with('#')).unwrap_or(heading);
        match block.split_once('\n').filter(|_| wanted(heading)) {
            Some(("sh", commands)) => type_in(commands).map(|()| typed += 1)?,
            Some(("toml", lines)) => write_config(&(fs::read_to_string(CONFIG_FILE)? + lines))?,
            _ => {}
        }
    }
    ensure!(typed > 0, "{page} has no commands under the wanted headings");
    Ok(())
}

/// Types in a checkout that has been built. A line that does not start with `sudo` is typed by an
/// ordinary user.
fn type_in(block: &str) -> Result<()> {
    sh(format!(
        "mkdir -p {HOME}/target; cd {HOME}; ln -sfn {PACKAGES}/checkout/deploy deploy
         ln -sfn /run/share/bin target/release; ln -sfn {PACKAGES}/1 target/dist"
    ))?;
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

    let readme = fs::read_to_string(format!("{PACKAGES}/checkout/README.md"))?;
    let block = |index| {
        readme.split("```").nth(index).and_then(|block| block.strip_prefix("sh")).unwrap_or("")
    };
    type_in(block(1))?;
    let seen = fs::read_to_string("/tmp/job").context("the job did not run")?;
    ensure!(seen.starts_with("0::/colo.slice/") && seen.ends_with("\n1\n"), "the job saw {seen}");
    ensure!(has_fq()?, "the link is not paced");
    type_in(block(3))?;
    let left = remains("/etc /run /var/lib /usr/local /sys/fs")?;
    ensure!(left.is_empty() && !has_fq()?, "the removal left {left:?}");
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
    let (site, tarball) = (Site::new()?, |heading: &str| heading.contains("tarball"));
    follow("docs/guide/protect-a-service.md", tarball)?;
    site.protect()?;
    site.assert_hands_over("/usr/local/bin/colo-agent", || {
        follow("docs/guide/upgrade.md", tarball)
    })?;
    follow("docs/guide/remove.md", tarball)?;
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

fn the_guide_goes_from_install_to_removal_as_written() -> Result<()> {
    let _uplink = uplink()?;
    sh("ip route add default dev uplink; systemd-run --unit=backup.service sleep infinity")?;
    let backup = systemd::cgroup("backup.service")?;
    let pid = systemd::property("backup.service", "MainPID")?;
    // Which of the two it gets depends on whether its slice has the cpu controller.
    let yields = || anyhow::Ok(is_idle(&backup) || sh(format!("chrt -p {pid}"))?.contains("IDLE"));
    for page in ["protect-a-service", "run-batch", "incident", "upgrade", "remove"] {
        let is_for_a_package =
            |heading: &str| !heading.contains("tarball") && !heading.contains("Kubernetes");
        follow(&format!("docs/guide/{page}.md"), is_for_a_package)?;
        if page != "remove" {
            wait_until("the backup has the least priority", yields)?;
            ensure!(has_fq()?, "after {page}, the link is not paced");
        }
    }
    ensure!(!yields()? && !has_fq()?, "the removal left Colo's changes");
    sh("systemctl stop backup.service nightly.service").map(drop)
}
test!(
    the_guide_goes_from_install_to_removal_as_written,
    kernels(NEWEST),
    packages(&[Format::Deb]),
    long(),
    timeout(300)
);
