//! An admission policy that refuses to bind some pods of a case.

use anyhow::Result;
use serde_json::json;

use super::Case;

/// The pods whose names begin so are refused.
pub const STUCK: &str = "stuck";

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
const MESSAGE: &str = "the test refuses this bind";

#[derive(Clone, Copy)]
pub enum Refusal {
    Always,
    /// A dry run passes, so a commit begins and falls short.
    AfterRehearsal,
}

impl Refusal {
    /// Returns once it is in force.
    pub fn impose(self, case: Case) -> Result<()> {
        let name = case.name;
        let allowed = match self {
            Self::Always => "false",
            Self::AfterRehearsal => "has(request.dryRun) && request.dryRun",
        };
        let rule = json!({
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["pods/binding", "bindings"],
            "operations": ["CREATE"],
        });
        let expression = format!("!object.metadata.name.startsWith('{STUCK}') || ({allowed})");
        let policy = json!({
            "metadata": {"name": name},
            "spec": {
                "matchConstraints": {
                    "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
                    "resourceRules": [rule],
                },
                "validations": [{"expression": expression, "message": MESSAGE}],
            },
        });
        case.rig.create(&format!("{ADMISSION}/validatingadmissionpolicies"), &policy)?;
        let binding = json!({
            "metadata": {"name": name},
            "spec": {"policyName": name, "validationActions": ["Deny"]},
        });
        case.rig.create(&format!("{ADMISSION}/validatingadmissionpolicybindings"), &binding)?;
        case.wait("binds are refused", || is_in_force(case))
    }

    pub fn lift(case: Case) -> Result<()> {
        case.rig.delete(&format!("{ADMISSION}/validatingadmissionpolicybindings/{}", case.name))?;
        case.wait("binds are allowed", || Ok(!is_in_force(case)?))
    }
}

/// Admission comes before the pod is looked up, so the pod need not exist.
fn is_in_force(case: Case) -> Result<bool> {
    let pod = format!("{STUCK}-probe");
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod},
        "target": {"kind": "Node", "name": "none"},
    });
    let path = case.path(&format!("pods/{pod}/binding"));
    Ok(case.rig.send("POST", &path, Some(&binding))?.1.contains(MESSAGE))
}
