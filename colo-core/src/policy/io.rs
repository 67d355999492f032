//! Disk priority that lasts: weights, and the `io.cost` without which they do nothing.
//!
//! `io.cost` holds every cgroup to its model of the disk, online too, so it is turned on only where
//! the operator has given a model. What the operator has set in the kernel outranks the config. A
//! batch workload's weight is its level, against online's 100; inside batch it is in proportion to
//! its level. On every disk, [`limit`] answers the harm that weights leave.

mod lane;
pub mod limit;

use std::collections::BTreeMap;

use colo_common::units::Level;

use crate::{
    config::{self, CostModel},
    model::{Cgroup, Health, Knob, Knobs, Members, NO_MODEL, NO_QOS, Setting, cgroup},
    snapshot::{disks::Disk, io::Controller},
};

const DEFAULT_WEIGHT: u32 = 100;
/// As the kernel shows it. By itself the kernel would scale a model up to a hundredfold, until the
/// disk's queue was full, and weights would then decide nothing.
const TRUSTING_QOS: &str =
    "enable=1 ctrl=user rpct=0.00 rlat=25000 wpct=0.00 wlat=25000 min=75.00 max=100.00";

#[derive(Debug, Default)]
pub struct Plan {
    pub knobs: Knobs,
    /// By disk name: how it is protected, if the plan is carried out.
    pub disks: BTreeMap<String, Health>,
    pub warnings: Vec<String>,
}

/// The feature's health before any disk is considered.
pub fn support(controller: Controller) -> Health {
    match controller {
        Controller::V2 { has_zfs: true, .. } => Health::degraded(
            "ZFS does its IO in threads of its own, so batch's there is neither seen nor limited",
            "keep batch's files on another disk, with ext4, XFS or Btrfs",
        ),
        Controller::V2 { has_memory: true, .. } => Health::ENFORCED,
        // Where the kernel can, it enables memory unseen wherever io is enabled.
        Controller::V2 { .. } => Health::degraded(
            "cgroup v2 has no memory controller, so buffered writes are charged to nobody",
            "boot with cgroup_enable=memory, and mount no cgroup v1 memory hierarchy",
        ),
        Controller::V1 => Health::unsupported(
            "the io controller is on cgroup v1, which has no io.cost and cannot charge buffered \
             writes to a workload",
            "switch to cgroup v2: boot with systemd.unified_cgroup_hierarchy=1",
        ),
        Controller::Missing => Health::unsupported(
            "cgroup v2 has no io controller",
            "boot with systemd.unified_cgroup_hierarchy=1 and without cgroup_disable=io, on a \
             kernel with CONFIG_BLK_CGROUP",
        ),
    }
}

/// `root` is that of cgroup v2, and `owners` gives the value that a knob would have without Colo.
pub fn plan(
    config: &config::Io,
    disks: &[Disk],
    (root, members): (&Cgroup, &Members),
    owners: impl Fn(&Cgroup, Knob) -> Option<String>,
) -> Plan {
    let (mut plan, mut weighs) = (Plan::default(), false);
    for disk in disks {
        let health = match cost(disk, config.models.get(&disk.name), |knob| owners(root, knob)) {
            Ok(Some(settings)) => {
                weighs = true;
                plan.knobs
                    .extend(settings.into_iter().map(|(knob, it)| ((root.clone(), knob), it)));
                Health::enforced("io.cost and io.max")
            }
            Ok(None) => Health::enforced("io.max"),
            Err(health) => health,
        };
        let timed = if disk.is_timed { Health::ENFORCED } else { untimed(disk) };
        plan.disks.insert(disk.name.clone(), health.or_worse(timed));
    }
    for name in config.models.keys().filter(|name| !plan.disks.contains_key(*name)) {
        plan.warnings.push(format!(
            "[io.models] names {name}, which is no whole disk here; `colo doctor` lists those"
        ));
    }
    for (member, level) in members.batch().filter(|_| weighs) {
        let is_batch = |path| members.get(path).is_some_and(|it| it.level.is_some());
        let (mut weight, mut evidence) =
            (u32::from(level.get()), format!("it is batch, at level {level}"));
        if cgroup::ancestors(&member.path).any(is_batch) {
            weight = DEFAULT_WEIGHT * weight / u32::from(Level::default().get());
            evidence += ", inside a batch workload";
        }
        let (workload, action) = (member.path.clone(), format!("set its IO weight to {weight}"));
        let setting = Setting { workload, value: weight.to_string(), action, evidence };
        plan.knobs.insert((member.cgroup.clone(), Knob::IoWeight), setting);
    }
    plan
}

/// What it takes to have `io.cost` on for a disk. `None` if it is to stay off.
fn cost(
    disk: &Disk,
    configured: Option<&CostModel>,
    owners: impl Fn(Knob) -> Option<String>,
) -> Result<Option<Vec<(Knob, Setting)>>, Health> {
    let (model_knob, qos_knob) = (Knob::CostModel(disk.device), Knob::CostQos(disk.device));
    let owned = owners(model_knob).zip(owners(qos_knob)).filter(|_| disk.has_queue);
    let Some((model, qos)) = owned else {
        let lack = if disk.has_queue { "this kernel has none" } else { "it has no request queue" };
        let reason = format!("it has a model but cannot have io.cost, since {lack}");
        let health = Health::degraded(reason, "take it out of [io.models]");
        return configured.map_or(Ok(None), |_| Err(health));
    };
    if qos.starts_with("enable=1") {
        return Ok(Some(Vec::new()));
    }
    let Some(configured) = configured else { return Ok(None) };
    let setting = |value: String, action: &str| Setting {
        workload: disk.name.clone(),
        value,
        action: action.into(),
        evidence: "[io.models] has a model for it".into(),
    };
    let mut settings = Vec::new();
    let is_measured = *configured != CostModel::Builtin;
    if is_measured && model == NO_MODEL {
        let value = format!("ctrl=user model=linear {configured}");
        settings.push((model_knob, setting(value, "set its cost model")));
    }
    let enabled = if is_measured && qos == NO_QOS {
        TRUSTING_QOS.into()
    } else {
        qos.replacen("enable=0", "enable=1", 1)
    };
    settings.push((qos_knob, setting(enabled, "turned io.cost on")));
    Ok(Some(settings))
}

fn untimed(disk: &Disk) -> Health {
    let fix = if disk.is_uncounted {
        "if it is in use, boot with nvme_core.multipath=N, or use Linux 6.2 or later".into()
    } else {
        format!("write 1 to /sys/block/{}/queue/iostats", disk.name)
    };
    Health::degraded("the kernel does not time its requests, so harm there goes unseen", fix)
}

/// The feature's health, from that of each disk.
pub fn summary(disks: &BTreeMap<String, Health>) -> Health {
    const MAX_NAMED: usize = 4;
    if disks.is_empty() {
        return Health::off("this machine has no disk", "attach one; it is found in seconds");
    }
    Health::of_parts(disks.iter().map(|(name, health)| (name.as_str(), health))).unwrap_or_else(
        || {
            let mut by_means = BTreeMap::<_, Vec<_>>::new();
            for (name, health) in disks {
                by_means.entry(health.reason.as_deref().unwrap_or("")).or_default().push(&**name);
            }
            let parts = by_means.into_iter().map(|(means, names)| match names.len() {
                ..=MAX_NAMED => format!("{means} on {}", names.join(", ")),
                count => format!("{means} on {count} disks"),
            });
            Health::enforced(parts.collect::<Vec<_>>().join("; "))
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Member, State};

    const MEASURED: CostModel = CostModel::Linear([1, 2, 3, 4, 5, 6]);

    fn planned(disk: Disk, configured: Option<CostModel>, [model, qos]: [&str; 2]) -> Plan {
        let models = configured.map(|model| ("sda".into(), model)).into_iter().collect();
        let members = [("web", 0), ("jobs", 2), ("jobs/low", 1), ("jobs/high", 5)];
        let members = members.map(|(path, level)| Member::sample(path, level));
        let root = Cgroup { dir: "".into(), id: 1 };
        let owners = |_: &Cgroup, knob| {
            Some(if matches!(knob, Knob::CostModel(_)) { model } else { qos }.to_owned())
        };
        let config = config::Io { models, ..<_>::default() };
        plan(&config, &[disk], (&root, &members.into_iter().collect()), owners)
    }

    fn values(configured: Option<CostModel>, owners: [&str; 2]) -> Vec<String> {
        let knobs = planned(Disk::sample("sda", 0), configured, owners).knobs;
        knobs.into_values().map(|it| format!("{} {}", it.workload, it.value)).collect()
    }

    #[test]
    fn cost_is_turned_on_only_with_a_model_and_the_operators_settings_are_kept() {
        let weights = ["jobs 2", "jobs/high 166", "jobs/low 33"];
        assert!(values(None, [NO_MODEL, NO_QOS]).is_empty());
        assert_eq!(values(None, [NO_MODEL, "enable=1 ctrl=auto"]), weights);
        assert_eq!(values(Some(MEASURED), [NO_MODEL, "enable=1 ctrl=auto"]), weights);

        let all = values(Some(MEASURED), [NO_MODEL, NO_QOS]);
        assert_eq!(all[0], format!("sda ctrl=user model=linear {MEASURED}"));
        assert_eq!(all[1], format!("sda {TRUSTING_QOS}"));
        assert_eq!(all[2..], weights);
        let builtin = values(Some(CostModel::Builtin), [NO_MODEL, NO_QOS]);
        assert_eq!(builtin[0], "sda enable=1 ctrl=auto");
        let kept = values(Some(MEASURED), ["ctrl=user rbps=9", "enable=0 ctrl=user rpct=95.00"]);
        assert_eq!(kept[0], "sda enable=1 ctrl=user rpct=95.00");
        assert_eq!(kept[1..], weights);
    }

    #[test]
    fn what_cannot_work_is_said() {
        assert_eq!(
            support(Controller::V2 { has_memory: true, has_zfs: true }).state,
            State::Degraded
        );
        let sda = Disk::sample("sda", 0);
        for disk in [Disk { has_queue: false, ..sda.clone() }, Disk { is_timed: false, ..sda }] {
            let plan = planned(disk, Some(MEASURED), [NO_MODEL, NO_QOS]);
            assert_eq!(summary(&plan.disks).state, State::Degraded);
        }
        let plan = planned(Disk::sample("sdb", 16), Some(MEASURED), [NO_MODEL, NO_QOS]);
        assert!(plan.warnings[0].contains("names sda") && plan.knobs.is_empty());
        assert_eq!(summary(&plan.disks), Health::enforced("io.max on sdb"));
    }
}
