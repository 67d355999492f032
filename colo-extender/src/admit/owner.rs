//! Hands a gang's annotation down from a Job, or another owner of pods, to its template.

use colo_common::cluster::{Pod, names};
use serde::Deserialize;
use serde_json::{Value, json};

use super::marks::count;

const VOLCANO_MINIMUM: &str = "scheduling.volcano.sh/group-min-member";

fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// Gives the patch. `old` is the owner before an update.
pub fn mark(owner: &Value, old: Option<&Value>) -> Result<Vec<Value>, String> {
    let (field, key, wanted) = match owner["kind"].as_str() {
        Some("CronJob") => ("jobTemplate", names::GANG, is_gang(owner)?.then(|| "true".into())),
        _ => ("template", names::MIN_MEMBER, minimum(owner)?.map(|least| least.to_string())),
    };
    let was_marked = old.is_some_and(|old| {
        annotation(old, names::GANG).or(annotation(old, VOLCANO_MINIMUM)).is_some()
    });
    let Some(template) = owner["spec"].get(field).filter(|_| wanted.is_some() || was_marked) else {
        return Ok(Vec::new());
    };
    let mut metadata = template["metadata"].as_object().cloned().unwrap_or_default();
    let mut annotations =
        template["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    let mut patch = Vec::new();
    if let Some(wanted) = wanted {
        annotations.insert(key.into(), wanted.into());
        if let Some(roles) = annotation(owner, names::MIN_ROLES) {
            annotations.insert(names::MIN_ROLES.into(), roles.into());
        }
        // The stock scheduler knows nothing of gangs.
        if field == "template" {
            patch.push(json!({"op": "add", "path": "/spec/template/spec/schedulerName", "value": names::SCHEDULER}));
        }
    } else {
        annotations.remove(key);
    }
    metadata.insert("annotations".into(), annotations.into());
    patch.push(json!({"op": "add", "path": format!("/spec/{field}/metadata"), "value": metadata}));
    Ok(patch)
}

fn is_gang(owner: &Value) -> Result<bool, String> {
    let written =
        annotation(owner, names::GANG).or(annotation(&owner["spec"]["template"], names::GANG));
    let is_gang = written.map_or(Ok(false), |text| text.trim().to_ascii_lowercase().parse());
    is_gang.map_err(|_| format!("the annotation {} must be \"true\" or \"false\"", names::GANG))
}

fn minimum(owner: &Value) -> Result<Option<usize>, String> {
    let spec = &owner["spec"];
    if is_gang(owner)? {
        if owner["kind"] != "Job" {
            return Err(format!(
                "{} belongs on a Job or a CronJob; here, set {} on the pod template",
                names::GANG,
                names::MIN_MEMBER
            ));
        }
        let at_once = spec["parallelism"]
            .as_u64()
            .unwrap_or(1)
            .min(spec["completions"].as_u64().unwrap_or(u64::MAX));
        return count("a gang's parallelism", Some(&at_once.to_string())).map(Some);
    }
    let pod = Pod::deserialize(&spec["template"]).unwrap_or_default();
    let is_colos = pod.is_batch()
        || pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER)
        || !pod.peak(|resources| resources.limits.batch()).is_zero();
    let Some(written) = annotation(owner, VOLCANO_MINIMUM).filter(|_| is_colos) else {
        return Ok(None);
    };
    let least = count(VOLCANO_MINIMUM, Some(written))?;
    if least > 1 && owner["kind"] == "StatefulSet" && spec["podManagementPolicy"] != "Parallel" {
        return Err(format!(
            "{VOLCANO_MINIMUM} needs podManagementPolicy: Parallel, or the second pod is never made"
        ));
    }
    Ok(Some(least))
}
