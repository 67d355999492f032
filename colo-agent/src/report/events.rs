//! What the agent did, and why.

use std::sync::{Arc, Mutex, PoisonError};

use super::server::Caller;
use crate::text::plain;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Event {
    pub workload: Option<String>,
    pub message: String,
    pub evidence: Option<String>,
    /// Who asked for it.
    pub by: Option<String>,
}

impl Event {
    pub(crate) fn action(message: impl Into<String>) -> Self {
        Self { workload: None, message: message.into(), evidence: None, by: None }
    }

    pub(crate) fn about(self, workload: &str) -> Self {
        Self { workload: Some(workload.into()), ..self }
    }

    pub(crate) fn because(self, evidence: impl Into<String>) -> Self {
        Self { evidence: Some(evidence.into()), ..self }
    }

    pub(crate) fn by(self, caller: Option<Caller>) -> Self {
        Self { by: caller.map(Caller::describe), ..self }
    }

    pub(crate) fn summary(&self) -> String {
        let subject = self.workload.as_ref().map(|workload| format!("{workload}: "));
        let evidence = self.evidence.as_ref().map(|evidence| format!(" ({evidence})"));
        let by = self.by.as_ref().map(|by| format!(", by {by}"));
        [subject, Some(self.message.clone()), evidence, by].into_iter().flatten().collect()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Log {
    collected: Option<Arc<Mutex<Vec<Event>>>>,
}

impl Log {
    /// A log that also keeps its events for [`Self::collected`].
    pub(crate) fn collecting() -> Self {
        Self { collected: Some(Arc::default()) }
    }

    pub(crate) fn record(&self, event: Event) {
        tracing::info!("{}", plain(&event.summary()));
        if let Some(events) = &self.collected {
            events.lock().unwrap_or_else(PoisonError::into_inner).push(event);
        }
    }

    pub(crate) fn collected(&self) -> Vec<Event> {
        let events = self.collected.iter();
        events
            .flat_map(|events| events.lock().unwrap_or_else(PoisonError::into_inner).clone())
            .collect()
    }
}
