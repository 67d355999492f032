//! Commits that fall short, and the extender or the scheduler killed at the worst moments.

use anyhow::{Result, ensure};

use super::{
    Case, Group, Refusal, STUCK, WHOLE_NODE,
    faults::{OBSTACLE, stall, with_stuck_member},
};
use crate::cluster::{Steps, extender::Rig};

/// Kills a process, and starts it again.
type Restart = fn(&mut Rig) -> Result<()>;

pub fn story(rig: &mut Rig, steps: &mut Steps) {
    let name = "short-commit-is-undone";
    steps.run(name, || {
        fall_short(rig, name)?;
        is_undone(Case::open(rig, name)?)
    });
    let restarts: [(&str, Restart); 2] =
        [("extender", Rig::start_extender), ("scheduler", Rig::start_scheduler)];
    for (process, restart) in restarts {
        let name = format!("{process}-killed-while-parked");
        steps.run(&name, || while_parked(rig, &name, restart));
        let name = format!("{process}-killed-in-a-commit-that-can-end");
        steps.run(&name, || in_a_commit(rig, &name, restart));
        let name = format!("{process}-killed-in-a-commit-that-cannot-end");
        steps.run(&name, || {
            fall_short(rig, &name)?;
            restart(rig)?;
            is_undone(Case::open(rig, &name)?)
        });
    }
}

fn job(case: Case<'_>) -> Group<'_> {
    Group { case, name: "job" }
}

/// Returns in mid-commit, with two members of three bound.
fn fall_short(rig: &Rig, name: &str) -> Result<()> {
    let group = with_stuck_member(Case::open(rig, name)?, Refusal::AfterRehearsal)?;
    group.wait("is partly bound", || Ok(group.placement()?.len() == 2))?;
    ensure!(group.is_committing()?, "{name}: members are bound with no commit on record");
    Ok(())
}

/// The bound members go, and their replacements make the group whole.
fn is_undone(case: Case) -> Result<()> {
    let group = job(case);
    group.wait("is undone", || Ok(group.placement()?.is_empty() && !group.is_committing()?))?;
    case.notice(&[group.name, "a", "b"], "CommitUndone")?;
    ensure!(case.lives(STUCK)?, "{}: a member that was never bound was deleted", case.name);
    case.has_free_nodes(3)?;

    Refusal::lift(case)?;
    case.submit(["c", "d"].map(|name| group.member(name, WHOLE_NODE)))?;
    group.whole(3).map(drop)
}

fn while_parked(rig: &mut Rig, name: &str, restart: Restart) -> Result<()> {
    stall(Case::open(rig, name)?)?;
    restart(rig)?;
    let group = job(Case::open(rig, name)?);
    group.has_none_bound()?;
    group.case.delete(OBSTACLE)?;
    group.whole(3).map(drop)
}

/// Either end is right: on a slow machine the restart outlasts the time that a commit has.
fn in_a_commit(rig: &mut Rig, name: &str, restart: Restart) -> Result<()> {
    fall_short(rig, name)?;
    restart(rig)?;
    let group = job(Case::open(rig, name)?);
    Refusal::lift(group.case)?;
    group.wait("is whole or empty", || {
        Ok(!group.is_committing()? && matches!(group.placement()?.len(), 0 | 3))
    })
}
