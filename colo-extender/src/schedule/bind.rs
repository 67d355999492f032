//! Binds a pod at once, or with its group. Until the answer, the scheduler keeps its room reserved.

use std::time::{Duration, Instant};

use axum::{Json, extract::State};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::filter::STILL_READING;
use crate::{
    cache::{Cache, PodName},
    gang::{Binding, Decision, act::Calls},
    http::{Payload, Refusal},
};

const ASK_EVERY: Duration = Duration::from_millis(50);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Args {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Outcome {
    /// Empty if it is bound.
    error: String,
}

pub(super) async fn run(
    State((cache, calls)): State<(Cache, Calls)>,
    body: Payload,
) -> Result<Json<Outcome>, Refusal> {
    let Args { pod_name: name, pod_namespace: namespace, pod_uid: uid, node } = body.parse()?;
    if !crate::is_object_name(&name) || !crate::is_object_name(&namespace) {
        return Err(Refusal::bad("PodName and PodNamespace must be names of Kubernetes objects"));
    }
    let bound =
        bind(&Binding { pod: PodName { uid: uid.clone(), namespace, name }, node }, &cache, &calls)
            .await;
    if bound.is_err() {
        cache.lock().groups.unpass(&uid);
    }
    crate::metrics::count_bind(bound.is_ok());
    Ok(Json(Outcome { error: bound.err().unwrap_or_default() }))
}

async fn bind(binding: &Binding, cache: &Cache, calls: &Calls) -> Result<(), String> {
    let asked = Instant::now();
    loop {
        // It could be a member that an earlier process let through.
        if cache.lock().unlisted().is_some() {
            return Err(STILL_READING.into());
        }
        let decision =
            cache.lock().ask_groups(Instant::now(), |it, at| it.bind(binding, asked, at));
        match decision {
            Decision::Wait => sleep(ASK_EVERY).await,
            Decision::Refuse(why) => return Err(why),
            Decision::Parked(answer) => {
                return answer.await.unwrap_or_else(|_| Err("a later call took its place".into()));
            }
            Decision::Bind(view) => {
                if let Some(view) = view {
                    calls.confirm_lately(&view).await?;
                }
                return calls.bind(binding, None, false).await.map_err(|error| error.to_string());
            }
        }
    }
}
