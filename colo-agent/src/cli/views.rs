//! The agent's reports, laid out for people.

use colo_core::model::{Feature, Health, State};

use super::page::{Column::Left, Page};
use crate::api::protocol::{Diagnosis, Restored};

pub(super) fn diagnosis(diagnosis: &Diagnosis) -> Page {
    let mut page = Page::default();
    // The doctor enforces nothing: it says what would work.
    let word = |state: State| if state == State::Enforced { "ok" } else { state.as_str() };
    features(&mut page, "What this machine supports:", &diagnosis.checks, word);
    page
}

pub(super) fn features(
    page: &mut Page,
    title: &str,
    features: &[Feature],
    word: fn(State) -> &'static str,
) {
    let rows = features.iter().flat_map(|Feature { name, health }| {
        let reason = health.reason.clone().unwrap_or_default();
        let fix =
            health.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
        std::iter::once([name.clone(), word(health.state).to_owned(), reason]).chain(fix)
    });
    page.table(title, [Left("FEATURE"), Left("STATE"), Left("DETAIL")], rows);
}

/// Says why `subject` is not enforced and what to do, if it is not.
pub(super) fn explain(page: &mut Page, subject: &str, health: &Health) {
    if health.state != State::Enforced {
        let fix = health.fix.iter().map(|fix| format!("fix: {fix}"));
        let lines: Vec<_> = health.reason.iter().cloned().chain(fix).collect();
        page.list(&format!("{subject} is {}:", health.state.as_str()), &lines);
    }
}

pub(super) fn restored(restored: &Restored) -> Page {
    let mut page = Page::default();
    if restored.undone.is_empty() && restored.problems.is_empty() {
        page.line("Nothing to restore.");
    }
    page.list("Undone:", &restored.undone);
    page.list("Problems:", &restored.problems);
    page
}
