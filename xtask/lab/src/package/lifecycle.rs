//! The packages' scripts: install, upgrade and removal under systemd, and in a chroot.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use super::{
    Format, PACKAGES,
    manager::Manager::{self, Dpkg, Rpm},
};
use crate::{
    agent::{
        NETWORK, assert_competes, assert_yields, has_fq, is_idle, start_job, throughout, uplink,
        wait_until_idle,
    },
    fixture::{
        Cgroup, Machine, Undo,
        agent::{CONFIG_FILE, STATE_DIR, write_config},
        sh, wait_until,
    },
    harness::NEWEST,
    host::systemd::{self, AGENT, is_paced, property, rule, systemctl},
    test,
};

const BATCH: &str = "report.service";

/// A machine in use, before Colo comes to it.
pub struct Site {
    batch: Cgroup,
    online: Cgroup,
    before: Machine,
    settings: String,
    _uplink: Undo,
}

impl Site {
    pub fn new() -> Result<Self> {
        let _uplink = uplink()?;
        sh(format!(
            "systemd-run --unit={BATCH} --property=CPUWeight=250 sleep infinity
             systemd-run --unit=web.service sleep infinity"
        ))?;
        let (batch, online) = (systemd::cgroup(BATCH)?, systemd::cgroup("web.service")?);
        let (before, settings) = (Machine::snapshot()?, systemd::settings(BATCH)?);
        Ok(Self { batch, online, before, settings, _uplink })
    }

    fn config() -> String {
        // See `start_ranking` for why interference is off.
        format!("{NETWORK}{}[interference]\nenabled = false\n", rule("unit", BATCH))
    }

    /// Edits the config of the running service.
    pub fn protect(&self) -> Result<()> {
        write_config(&Self::config())?;
        systemctl(&format!("reload {AGENT}"))?;
        wait_until_idle(&self.batch)?;
        ensure!(has_fq()? && is_paced(), "the link is not paced");
        Ok(())
    }

    fn protected_throughout(&self, action: impl FnOnce() -> Result<()>) -> Result<()> {
        throughout("batch is idle and paced", || is_idle(&self.batch) && is_paced(), action)
    }

    /// Checks that `upgrade` leaves no gap, and that `program` is then what runs.
    pub fn assert_hands_over(
        &self,
        program: &str,
        upgrade: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let old = agent_pid()?;
        self.protected_throughout(upgrade)?;
        let new = agent_pid()?;
        // The link to a file that was replaced ends in "(deleted)".
        let running = fs::read_link(format!("/proc/{new}/exe"))?;
        ensure!(new != old && running == Path::new(program), "{running:?} runs as {new}");
        ensure!(fs::read_to_string(CONFIG_FILE)? == Self::config(), "the edited config is lost");
        assert_yields(&self.batch, &self.online)
    }

    pub fn assert_restored(&self) -> Result<()> {
        systemd::assert_settings(BATCH, &self.settings)?;
        self.before.assert_unchanged()
    }
}

fn agent_pid() -> Result<String> {
    property(AGENT, "MainPID")
}

/// As in `active enabled`.
fn service_state() -> Result<String> {
    Ok(format!("{} {}", property(AGENT, "ActiveState")?, property(AGENT, "UnitFileState")?))
}

fn assert_service(expected: &str) -> Result<()> {
    let state = service_state()?;
    ensure!(state == expected, "the service is `{state}`, not `{expected}`");
    Ok(())
}

/// Whatever has Colo's name in these directories, but for the lab's own.
pub fn remains(directories: &str) -> Result<Vec<String>> {
    let named = r"-regex '.*[/_-]colo\([.-][^/]*\)?' ! -name 'colo-lab*'";
    let found = sh(format!("find {directories} -xdev {named} -prune"))?;
    let mut found: Vec<String> = found.lines().map(Into::into).collect();
    found.sort();
    Ok(found)
}

fn install_upgrade_and_remove(manager: Manager) -> Result<()> {
    let site = Site::new()?;
    assert_competes(&site.batch, &site.online)?;

    manager.install(1)?.success()?;
    assert_service("active enabled")?;
    sh("cd /usr/share; test -s man/man1/colo.1.gz -a -s man/man8/colo-agent.8.gz
        bash -ec '. bash-completion/completions/colo; complete -p colo'")?;
    site.protect()?;
    site.assert_hands_over("/usr/bin/colo-agent", || manager.install(2)?.exits(0, &[]))?;
    let changed = manager.changed_files()?;
    ensure!(changed == [CONFIG_FILE], "these differ from the package: {changed:?}");

    // This leaves the slice behind, empty.
    sh("colo run -- true")?;
    manager.remove()?.success()?;
    site.assert_restored()?;
    assert_competes(&site.batch, &site.online)
}

fn the_deb_installs_upgrades_with_no_gap_and_leaves_nothing() -> Result<()> {
    install_upgrade_and_remove(Dpkg)?;
    ensure!(fs::read_to_string(CONFIG_FILE)? == Site::config() && Path::new(STATE_DIR).exists());
    Dpkg.run("--purge colo")?.success()?;
    let left = remains("/etc /run /var/lib")?;
    ensure!(left.is_empty(), "a purge left {left:?}");
    Ok(())
}
test!(
    the_deb_installs_upgrades_with_no_gap_and_leaves_nothing,
    kernels(NEWEST),
    packages(&[Format::Deb]),
    timeout(240)
);

fn the_rpm_installs_upgrades_with_no_gap_and_leaves_only_data() -> Result<()> {
    install_upgrade_and_remove(Rpm)?;
    ensure!(fs::read_to_string(format!("{CONFIG_FILE}.rpmsave"))? == Site::config());
    let left = remains("/etc /run /var/lib /usr")?;
    ensure!(left == ["/etc/colo", STATE_DIR], "an erasure left {left:?}");
    Ok(())
}
test!(
    the_rpm_installs_upgrades_with_no_gap_and_leaves_only_data,
    kernels(NEWEST),
    packages(&[Format::Rpm]),
    long(),
    timeout(300)
);

fn the_deb_respects_what_the_operator_chose() -> Result<()> {
    let site = Site::new()?;
    let policy = "/usr/sbin/policy-rc.d";
    sh(format!("echo 'exit 101' > {policy}; chmod +x {policy}"))?;
    Dpkg.install(1)?.success()?;
    assert_service("inactive enabled")?;
    fs::remove_file(policy)?;
    systemctl(&format!("disable {AGENT}"))?;
    Dpkg.install(2)?.success()?;
    assert_service("inactive disabled")?;

    // A downgrade starts afresh, which also shows that the watcher can see a gap.
    systemctl(&format!("start {AGENT}"))?;
    site.protect()?;
    let mut downgrade = None;
    let watched = site.protected_throughout(|| Dpkg.install(1).map(|it| downgrade = Some(it)));
    downgrade.map_or(Ok(()), |it| it.exits(0, &["downgrading"]))?;
    ensure!(watched.is_err_and(|error| error.to_string().contains("not always")), "no gap");
    assert_service("active disabled")?;

    // With a config that the new agent would refuse, the old one stays.
    let old = agent_pid()?;
    site.assert_hands_over("/usr/bin/colo-agent", || {
        write_config("[netwrok]")?;
        Dpkg.install(2)?.exits(1, &["netwrok", "the old agent is still running"])?;
        ensure!(agent_pid()? == old, "the agent was replaced");
        write_config(&Site::config())?;
        Dpkg.run("--configure colo")?.exits(0, &[])
    })?;

    // Removal undoes what a hand-over left, and batch runs on at an ordinary rank.
    let (mut job, _) = start_job(3)?;
    sh(format!("touch /run/colo/keep-on-exit; systemctl stop {AGENT}"))?;
    ensure!(is_idle(&site.batch) && is_paced(), "the stop left nothing to undo");
    Dpkg.remove()?.success()?;
    ensure!(job.0.try_wait()?.is_none(), "the removal ended a job");
    wait_until("the slice is no longer idle", || {
        Ok(fs::read("/sys/fs/cgroup/colo.slice/cpu.idle").is_ok_and(|idle| idle == b"0\n"))
    })?;
    drop(job);
    systemctl("stop colo.slice")?;
    site.assert_restored()?;

    Dpkg.install(2)?.success()?;
    assert_service("active enabled")?;
    wait_until_idle(&site.batch)
}
test!(
    the_deb_respects_what_the_operator_chose,
    kernels(NEWEST),
    packages(&[Format::Deb]),
    long(),
    timeout(400)
);

/// Installs, upgrades and purges in a copy of this machine's files, with its live `places` bound in.
fn build_an_image(name: &str, places: &str) -> Result<()> {
    sh(format!(
        "mkdir /tmp/{name}; cd /tmp/{name}; mkdir root upper work
         mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
         mount --bind {PACKAGES} root/mnt
         for place in {places}; do mount --rbind /$place root/$place; done
         chroot root sh -ec 'dpkg --install /mnt/1/*.deb; dpkg --install /mnt/2/*.deb
             test -L /etc/systemd/system/multi-user.target.wants/{AGENT}
             dpkg --purge colo'"
    ))?;
    let left = remains(&format!("/tmp/{name}/root/etc"))?;
    ensure!(left.is_empty(), "a purge left {left:?}");
    Ok(())
}

fn in_a_chroot_the_deb_leaves_the_running_system_alone() -> Result<()> {
    let site = Site::new()?;
    build_an_image("clean", "dev")?;
    Dpkg.install(1)?.success()?;
    site.protect()?;
    let pid = agent_pid()?;
    // These have a copy of the live journal, and the second can see the agent and systemd too.
    site.protected_throughout(|| {
        build_an_image("cloned", "dev proc sys")?;
        build_an_image("bound", "dev proc sys run")
    })?;
    ensure!(agent_pid()? == pid && !Path::new("/run/colo/keep-on-exit").exists());
    sh("colo status")?;
    assert_service("active enabled")
}
test!(
    in_a_chroot_the_deb_leaves_the_running_system_alone,
    kernels(NEWEST),
    packages(&[Format::Deb]),
    long(),
    timeout(300)
);
