//! One thing that the agent did or found, with its evidence.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Colo changed the machine.
    Action,
    /// Somebody told Colo to do something.
    Command,
    /// The agent or a feature entered a state.
    State,
    Warning,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Action => "action",
            Self::Command => "command",
            Self::State => "state",
            Self::Warning => "warning",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Event {
    pub kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    /// The workload's name, if it is a container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    /// The online workloads for whose sake it was done.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub victims: Vec<String>,
    /// Who asked for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
}

impl Event {
    fn new(kind: Kind, message: String) -> Self {
        Self {
            kind,
            workload: None,
            name: None,
            message,
            evidence: None,
            victims: Vec::new(),
            by: None,
        }
    }

    pub fn action(message: impl Into<String>) -> Self {
        Self::new(Kind::Action, message.into())
    }

    pub fn command(message: impl Into<String>) -> Self {
        Self::new(Kind::Command, message.into())
    }

    pub fn state(message: impl Into<String>) -> Self {
        Self::new(Kind::State, message.into())
    }

    pub fn warning(message: impl Into<String>) -> Self {
        Self::new(Kind::Warning, message.into())
    }

    pub fn about(self, workload: &str) -> Self {
        Self { workload: Some(workload.into()), ..self }
    }

    pub fn because(self, evidence: impl Into<String>) -> Self {
        Self { evidence: Some(evidence.into()), ..self }
    }

    pub fn by(self, caller: Option<impl Into<String>>) -> Self {
        Self { by: caller.map(Into::into), ..self }
    }

    pub fn summary(&self) -> String {
        let subject = self.workload.as_ref().map(|workload| format!("{workload}: "));
        let evidence = self.evidence.as_ref().map(|evidence| format!(" ({evidence})"));
        let by = self.by.as_ref().map(|by| format!(", by {by}"));
        [subject, Some(self.message.clone()), evidence, by].into_iter().flatten().collect()
    }
}
