//! The verbs that kube-scheduler calls. Its keys are PascalCase.

mod bind;
mod filter;
#[cfg(test)]
mod fuzz;
mod member;
mod preempt;
mod score;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::HashMap, time::Instant};

use axum::{
    Json, Router,
    extract::State,
    response::{IntoResponse, Response},
    routing::post,
};
use colo_common::cluster::Pod;
use serde::{Deserialize, Serialize};

pub use self::filter::objection;
use crate::{
    cache::Cache,
    gang::act::Calls,
    http::{Payload, Refusal},
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Args<'a> {
    pod: Pod,
    #[serde(borrow)]
    node_names: Option<Vec<&'a str>>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Filtered<'a> {
    node_names: Vec<&'a str>,
    /// Unresolvable, since preempting a pod cures none of these.
    failed_and_unresolvable_nodes: HashMap<&'a str, Cow<'a, str>>,
    /// The scheduler shows it, and tries again within seconds.
    error: &'static str,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Scored<'a> {
    host: &'a str,
    score: u8,
}

/// The same key holds what the scheduler proposes, and what it is allowed.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Preemption {
    #[serde(skip_serializing)]
    pod: Pod,
    node_name_to_meta_victims: preempt::Plans,
}

pub fn routes(cache: Cache, calls: Calls) -> Router {
    Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt))
        .with_state(cache.clone())
        .route("/bind", post(bind::run).with_state((cache, calls)))
}

fn parse(body: &Payload) -> Result<(Pod, Vec<&str>), Refusal> {
    let Args { pod, node_names } = body.parse()?;
    let missing = || Refusal::bad("NodeNames is missing; set the extender's nodeCacheCapable");
    Ok((pod, node_names.ok_or_else(missing)?))
}

async fn filter(State(cache): State<Cache>, body: Payload) -> Result<Response, Refusal> {
    let (pod, names) = parse(&body)?;
    let answer = member::ask(&cache, &pod).await;
    let filtered = member::narrow(&answer, names, |names| {
        filter::run(&mut cache.lock(), &pod, names, Instant::now())
    });
    Ok(Json(filtered).into_response())
}

async fn prioritize(State(cache): State<Cache>, body: Payload) -> Result<Response, Refusal> {
    let (pod, names) = parse(&body)?;
    let scores = score::run(&mut cache.lock(), &pod, &names, Instant::now());
    Ok(Json(scores).into_response())
}

async fn preempt(State(cache): State<Cache>, body: Payload) -> Result<Response, Refusal> {
    let Preemption { pod, node_name_to_meta_victims: proposed } = body.parse()?;
    let allowed = preempt::run(&mut cache.lock(), &pod, proposed, Instant::now());
    Ok(Json(Preemption { pod, node_name_to_meta_victims: allowed }).into_response())
}
