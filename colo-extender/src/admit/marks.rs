//! Reads the ways in which a pod says that it is one of a gang: Colo's, and other schedulers'.

use colo_common::cluster::{Pod, names};
use kube::{ResourceExt, core::GroupVersionKind};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::gang::{
    MAX_MEMBERS,
    roles::{self, Minimums},
};

const KOORDINATOR: &str = "gang.scheduling.koordinator.sh";
const COSCHEDULING: &str = "pod-group.scheduling.sigs.k8s.io";
const KUEUE: &str = "kueue.x-k8s.io";
const VOLCANO_NAMES: [&str; 2] =
    ["scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name"];

/// What a gang needs, in Colo's terms.
#[derive(Default)]
pub struct Gang {
    /// Of its `PodGroup`.
    pub name: String,
    pub min_member: usize,
    pub min_roles: Minimums,
    pub min_resources: Option<Value>,
}

/// Another scheduler's `PodGroup`, which is in the pod's namespace.
pub struct Reference<'a> {
    pub kind: GroupVersionKind,
    pub name: &'a str,
}

fn label<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.labels().get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn annotation<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.annotations().get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

/// The object that [`read`] needs for this pod, if any.
pub fn reference(pod: &Pod) -> Option<Reference<'_>> {
    let of = |group, version, name| Reference {
        kind: GroupVersionKind::gvk(group, version, "PodGroup"),
        name,
    };
    let volcano = VOLCANO_NAMES.iter().find_map(|key| annotation(pod, key));
    let volcano = volcano.map(|name| of("scheduling.volcano.sh", "v1beta1", name));
    volcano.or_else(|| {
        label(pod, COSCHEDULING).map(|name| of("scheduling.sigs.k8s.io", "v1alpha1", name))
    })
}

/// `spec` is that of the object that [`reference`] names. `None` for a pod that declares no minimum.
pub fn read(pod: &Pod, spec: Option<&Value>) -> Result<Option<Gang>, String> {
    let foreign = [of_object(pod, spec)?, koordinator(pod)?, coscheduling(pod)?, kueue(pod)?];
    // Volcano makes a group of one for any pod.
    let mut foreign = foreign.into_iter().flatten().filter(|gang| {
        gang.min_member > 1 || gang.min_resources.is_some() || !gang.min_roles.is_empty()
    });
    let Some(gang) = foreign.next() else { return own(pod) };
    match foreign.find(|other| (&other.name, other.min_member) != (&gang.name, gang.min_member)) {
        Some(other) => Err(format!(
            "the pod is marked for the gang {} of {} and for {} of {}; keep one of the marks",
            gang.name, gang.min_member, other.name, other.min_member
        )),
        None => Ok(Some(gang)),
    }
}

/// Its controller's pods are its group, unless it has the group label.
fn own(pod: &Pod) -> Result<Option<Gang>, String> {
    let Some(written) = annotation(pod, names::MIN_MEMBER) else {
        return match annotation(pod, names::GANG)
            .filter(|value| !value.eq_ignore_ascii_case("false"))
        {
            Some(_) if pod.group().is_none() => Err(format!(
                "{} belongs on a Job or a CronJob; for other pods, set the annotation {}",
                names::GANG,
                names::MIN_MEMBER
            )),
            _ => Ok(None),
        };
    };
    let of_controller = || pod.controller().map(|owner| hashed(&owner.name, &owner.uid));
    let name = pod.group().map(Into::into).or_else(of_controller);
    let name = name.ok_or_else(|| {
        format!(
            "a pod with {} needs a controller, or the label {}",
            names::MIN_MEMBER,
            names::GROUP
        )
    })?;
    let min_roles = roles::parse(annotation(pod, names::MIN_ROLES).unwrap_or_default())
        .map_err(|fault| format!("the pod has {fault}"))?;
    Ok(Some(Gang {
        name,
        min_member: count(names::MIN_MEMBER, Some(written))?,
        min_roles,
        min_resources: None,
    }))
}

fn of_object(pod: &Pod, spec: Option<&Value>) -> Result<Option<Gang>, String> {
    let Some((Reference { name, .. }, spec)) = reference(pod).zip(spec) else { return Ok(None) };
    let topology = &spec["networkTopology"];
    if topology.is_object() && topology["mode"] != "soft" {
        return Err(unsupported("its PodGroup's hard networkTopology"));
    } else if spec["subGroupPolicy"].as_array().is_some_and(|policies| !policies.is_empty()) {
        return Err(unsupported("its PodGroup's subGroupPolicy"));
    }
    let min_member = spec["minMember"].as_u64().unwrap_or(0).max(1);
    let tasks = spec["minTaskMember"].as_object().into_iter().flatten();
    let mut min_roles = roles::parse(
        &Vec::from_iter(tasks.map(|(task, least)| format!("{task}={least}"))).join(","),
    )
    .map_err(|_| unsupported("its PodGroup's minTaskMember"))?;
    // Volcano ignores the tasks' minimums where they add up to more than the group's.
    // One task that is all of the minimum adds nothing to it.
    let sum = min_roles.values().sum::<usize>() as u64;
    if sum > min_member || (min_roles.len() == 1 && sum == min_member) {
        min_roles.clear();
    }
    // With a larger minimum, it is the sum of those members' requests.
    let min_resources = spec
        .get("minResources")
        .filter(|amounts| min_member == 1 && amounts.is_object() && **amounts != json!({}))
        .cloned();
    Ok(Some(Gang {
        min_roles,
        min_resources,
        ..named(name, "its PodGroup's minMember", Some(&min_member.to_string()))?
    }))
}

fn koordinator(pod: &Pod) -> Result<Option<Gang>, String> {
    let get = |key| annotation(pod, &format!("{KOORDINATOR}/{key}"));
    let groups = get("groups").map(serde_json::from_str::<Vec<String>>);
    if groups.is_some_and(|groups| groups.map_or(true, |groups| groups.len() > 1)) {
        return Err(unsupported(&format!("{KOORDINATOR}/groups")));
    } else if get("network-topology-spec").is_some_and(|spec| spec.contains("MustGather")) {
        return Err(unsupported(&format!("MustGather in {KOORDINATOR}/network-topology-spec")));
    }
    get("name")
        .map(|name| named(name, &format!("{KOORDINATOR}/min-available"), get("min-available")))
        .transpose()
}

fn coscheduling(pod: &Pod) -> Result<Option<Gang>, String> {
    let (name, least) =
        (label(pod, &format!("{COSCHEDULING}/name")), format!("{COSCHEDULING}/min-available"));
    name.map(|name| named(name, &least, label(pod, &least))).transpose()
}

fn kueue(pod: &Pod) -> Result<Option<Gang>, String> {
    let key = |name| format!("{KUEUE}/{name}");
    let Some(name) = label(pod, &key("pod-group-name")) else { return Ok(None) };
    // Such a group's later pods are made only once its first runs.
    if annotation(pod, &key("pod-group-fast-admission")) == Some("true") {
        return Err(unsupported(&key("pod-group-fast-admission")));
    } else if annotation(pod, &key("podset-required-topology")).is_some() {
        return Err(unsupported(&key("podset-required-topology")));
    }
    let total = key("pod-group-total-count");
    named(name, &total, annotation(pod, &total)).map(Some)
}

fn unsupported(what: &str) -> String {
    format!(
        "Colo schedules this pod, and cannot honour {what}; remove that, or do not run the gang as batch"
    )
}

fn named(name: &str, key: &str, least: Option<&str>) -> Result<Gang, String> {
    let name = if is_name(name) { name.into() } else { hashed(name, name) };
    Ok(Gang { name, min_member: count(key, least)?, ..Gang::default() })
}

pub fn count(key: &str, written: Option<&str>) -> Result<usize, String> {
    let count = written
        .and_then(|text| text.trim().parse().ok())
        .filter(|count| (1..=MAX_MEMBERS).contains(count));
    count.ok_or_else(|| format!("{key} must be a whole number from 1 to {MAX_MEMBERS}"))
}

/// Whether it will do both as a label's value and as an object's name.
fn is_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 63
        && name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|c| is_plain(c) || c == '-')
}

/// Such a name, which recalls `stem` and differs for each `identity`.
fn hashed(stem: &str, identity: &str) -> String {
    let stem: String = stem
        .to_ascii_lowercase()
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
        .take(52)
        .collect();
    let digest: String =
        Sha256::digest(identity).iter().take(5).map(|byte| format!("{byte:02x}")).collect();
    format!("{stem}-{digest}").trim_start_matches('-').into()
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::cache::testing::seeded())]

    #[test]
    fn any_gang_gets_a_name_of_its_own_that_kubernetes_takes(one in "[a-cA._/é-]{1,80}", other in "[a-cA._/é-]{1,80}") {
        let [first, second] = [&one, &other].map(|name| named(name, "", Some("2")).unwrap().name);
        proptest::prop_assert!(is_name(&first), "{first}");
        proptest::prop_assert_eq!(first == second, one == other);
    }
}
