//! Moves the groups on, and carries out their orders.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::{sync::Semaphore, time::timeout};
use tracing::{info, warn};

pub use super::api::Calls;
use super::{Binding, Order, Subject, group::Key, object::Reason, view::View};
use crate::cache::Cache;

/// Between steps while a group has the turn, and while none has.
const BUSY: Duration = Duration::from_millis(25);
const IDLE: Duration = Duration::from_millis(200);
/// Calls at once: of those that an attempt waits for, and of the rest.
const URGENT: usize = 32;
const CHORES: usize = 4;

/// Never returns.
pub async fn run(calls: &Calls, cache: &Cache) {
    let signal = cache.lock().groups.signal.clone();
    let lanes = [CHORES, URGENT].map(|width| Arc::new(Semaphore::new(width)));
    loop {
        let (orders, is_busy) = {
            let mut cluster = cache.lock();
            let is_listed = cluster.unlisted().is_none();
            let orders = is_listed.then(|| cluster.ask_groups(Instant::now(), super::Groups::step));
            (orders.unwrap_or_default(), cluster.groups.turn.is_some())
        };
        for order in orders {
            let is_chore = matches!(
                order,
                Order::Report(..)
                    | Order::Tell { .. }
                    | Order::MarkSpare(..)
                    | Order::ShowQuota { .. }
                    | Order::Forget(..)
            );
            let (lane, calls, cache) =
                (lanes[usize::from(!is_chore)].clone(), calls.clone(), cache.clone());
            tokio::spawn(async move {
                let _place = lane.acquire().await;
                if let Err(error) = obey(order, &calls, &cache).await {
                    crate::metrics::count_write_error();
                    warn!("{error:#}");
                }
            });
        }
        let _ = timeout(if is_busy { BUSY } else { IDLE }, signal.notified()).await;
    }
}

async fn obey(order: Order, calls: &Calls, cache: &Cache) -> Result<()> {
    match order {
        Order::Wake(pod) => calls.wake(&pod).await.context(format!("cannot wake the pod {pod}")),
        Order::Ungate(pod) => {
            calls.ungate(&pod).await.context(format!("cannot ungate the pod {pod}"))
        }
        Order::Denominate(pod) => {
            calls.denominate(&pod).await.context(format!("cannot free the room of the pod {pod}"))
        }
        Order::Evict(pod) => calls.evict(&pod).await.context(format!("cannot evict the pod {pod}")),
        Order::Reclaim(pod, namespace) => {
            calls
                .evict(&pod)
                .await
                .context(format!("cannot evict the pod {pod} for a fair share"))?;
            info!("evicted the pod {pod} for the fair share of the namespace {namespace}");
            let message = "evicted, since its namespace is above its fair share and another has waited below its own";
            calls.tell(&Subject::Pod(pod), Reason::Reclaimed, message).await
        }
        Order::Declare(key, declaration) => calls
            .declare(&key, &declaration)
            .await
            .context(format!("cannot make the PodGroup {key}")),
        Order::Forget(key, uid) => {
            calls.forget(&key, uid).await.context(format!("cannot delete the PodGroup {key}"))
        }
        Order::ShowQuota { namespace, name, used } => calls
            .show_quota(&namespace, &name, used)
            .await
            .context(format!("cannot write the status of the ResourceQuota {namespace}/{name}")),
        Order::MarkSpare(pod, is_spare) => {
            calls.mark_spare(&pod, is_spare).await.context(format!("cannot annotate the pod {pod}"))
        }
        Order::Trigger { key, owner, labels } => {
            calls.trigger(&key, &owner, &labels).await.context(format!(
                "cannot create a trigger pod for the pod group {key}, which may wait minutes"
            ))
        }
        Order::Tell { subject, group, why } => calls
            .tell(&subject, why.reason, &why.sentence(&group))
            .await
            .context(format!("cannot record an Event of the pod group {group}")),
        Order::Report(key, status) => {
            let written = calls.report(&key, &status).await;
            cache.lock().groups.reported(&key, written.is_ok());
            written.context(format!("cannot write the status of the pod group {key}"))
        }
        Order::Commit { key, binds, rehearse } => {
            let mut bound = Vec::new();
            let outcome = commit(&key, &binds, rehearse, &mut bound, calls, cache).await;
            cache.lock().groups.committed(&bound, outcome.err(), Instant::now());
            Ok(())
        }
        Order::Close(key, view) => {
            let close = async {
                confirm(view, calls).await?;
                calls.record(&key, None).await
            };
            let closed = close.await;
            cache.lock().groups.mended(&key, closed.is_ok());
            closed.context(format!("cannot close the commit of the pod group {key}"))
        }
        Order::Undo(key, pods, view) => {
            let undo = async {
                confirm(view, calls).await?;
                cache.lock().groups.undo_begins(&key, &pods);
                let evictions =
                    stream::iter(pods).map(|pod| async move { calls.evict(&pod).await });
                let results: Vec<_> = evictions.buffer_unordered(URGENT).collect().await;
                anyhow::Ok(results.into_iter().find_map(Result::err))
            };
            let outcome = undo.await;
            let mut cluster = cache.lock();
            cluster.groups.mended(&key, false);
            let refusal =
                outcome.context(format!("cannot undo the commit of the pod group {key}"))?;
            if let Some(refusal) = refusal {
                cluster.groups.undo_refused(&key, refusal.to_string(), Instant::now());
            }
            Ok(())
        }
        Order::Yield(pod) => {
            crate::metrics::count_overbooking();
            let evicted = calls.evict(&pod).await;
            evicted
                .context(format!("cannot evict the pod {pod} from a node that is overbooked"))?;
            let message = "evicted, since another scheduler booked the same room at the same time";
            warn!("the pod {pod} was {message}");
            calls.tell(&Subject::Pod(pod), Reason::Overbooked, message).await
        }
    }
}

async fn confirm(view: Option<View>, calls: &Calls) -> Result<()> {
    let Some(view) = view else { return Ok(()) };
    calls.confirm(&view).await
}

/// Adds the UID of each pod that it binds to `bound`.
async fn commit(
    key: &Key,
    binds: &[Binding],
    rehearse: bool,
    bound: &mut Vec<String>,
    calls: &Calls,
    cache: &Cache,
) -> Result<(), String> {
    if rehearse {
        bind_all(binds, None, &mut Vec::new(), calls).await?;
    }
    let view = cache.lock().groups.view(key, binds.len()).ok_or("it now needs more members")?;
    calls.confirm(&view).await.map_err(|error| error.to_string())?;
    let id = cache.lock().groups.open_commit(key, Timestamp::now().to_string())?;
    let recorded = calls.record(key, Some(&id)).await;
    recorded.map_err(|error| format!("its commit cannot be recorded: {error}"))?;
    cache.lock().ask_groups(Instant::now(), |groups, at| groups.check_parked(at))?;
    bind_all(binds, Some(&id), bound, calls).await
}

/// Without a commit's name it is a dry run. It queues no bind after one has failed.
async fn bind_all(
    binds: &[Binding],
    commit: Option<&str>,
    bound: &mut Vec<String>,
    calls: &Calls,
) -> Result<(), String> {
    let (mut left, mut running, mut outcome) =
        (binds.iter(), stream::FuturesUnordered::new(), Ok(()));
    loop {
        let room = if outcome.is_ok() { URGENT - running.len() } else { 0 };
        for bind in left.by_ref().take(room) {
            running.push(async move { (bind, calls.bind(bind, commit, commit.is_none()).await) });
        }
        match running.next().await {
            Some((bind, Ok(()))) => bound.push(bind.pod.uid.clone()),
            Some((bind, Err(error))) => {
                outcome = outcome.and(Err(format!("{} cannot be bound: {error}", bind.pod.name)));
            }
            None => return outcome,
        }
    }
}
