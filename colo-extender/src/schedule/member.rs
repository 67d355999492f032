//! The filter's first question: whether the pod's group, if it has one, lets it have a node now.

use std::time::{Duration, Instant};

use colo_common::cluster::Pod;
use tokio::time::sleep;

use super::{
    Filtered,
    filter::{SMALLEST_SAMPLE, STILL_READING},
};
use crate::{cache::Cache, gang::Answer};

const ASK_EVERY: Duration = Duration::from_millis(5);

pub(super) async fn ask(cache: &Cache, pod: &Pod) -> Answer {
    if pod.group().is_none() {
        return Answer::Pass;
    } else if cache.lock().unlisted().is_some() {
        return Answer::Retry(STILL_READING);
    }
    let asked = Instant::now();
    loop {
        let answer = cache.lock().ask_groups(Instant::now(), |it, at| it.filter(pod, asked, at));
        if answer != Answer::Wait {
            return answer;
        }
        sleep(ASK_EVERY).await;
    }
}

/// `rest` is the filter that applies to any pod.
pub(super) fn narrow<'a>(
    answer: &'a Answer,
    names: Vec<&'a str>,
    rest: impl FnOnce(Vec<&'a str>) -> Filtered<'a>,
) -> Filtered<'a> {
    let refuse = |reason: &'a str| Filtered {
        failed_and_unresolvable_nodes: names.iter().map(|name| (*name, reason.into())).collect(),
        ..Filtered::default()
    };
    match answer {
        Answer::Retry(error) => Filtered { error, ..Filtered::default() },
        Answer::Refuse(reason) => refuse(reason),
        Answer::Steer { node, .. } if names.contains(&&**node) => rest(vec![node]),
        // With no node left, the scheduler turns to preemption. A sample may have missed the node.
        Answer::Steer { insists: true, .. } if names.len() < SMALLEST_SAMPLE => {
            refuse("its group has planned another node for it")
        }
        Answer::Steer { .. } | Answer::Pass | Answer::Wait => rest(names),
    }
}
