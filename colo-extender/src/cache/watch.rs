//! Keeps the cache in step with the API server.

use std::{
    fmt::Debug,
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::{
    Api, Client, Resource,
    runtime::watcher::{self, Config, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{Cache, Cluster};
use crate::{gang::AnyGroup, metrics};

/// A page is held twice as text and once decoded, so its size sets the peak of memory.
const PAGE: u32 = 250;
/// The server ends each watch after this long, and the watcher replaces one that outlasts it. So a
/// dead connection is noticed well before the reports go stale.
const WATCH_SECONDS: u32 = 45;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Short, since every report is stale three minutes after the last that was seen.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const DEFINE: &str = "; run `colo-extender crds | kubectl create -f -`";

/// Never returns.
pub async fn follow(client: &Client, cache: &Cache) {
    let all = Config::default().page_size(PAGE).timeout(WATCH_SECONDS);
    tokio::join!(
        follow_kind(client, all.clone(), cache, Cluster::on_node),
        // Ended pods too, since a member that has succeeded may count.
        follow_kind(client, all.clone(), cache, Cluster::on_pod),
        follow_kind(client, all.clone(), cache, |cluster, event, _| cluster.on_group(&event)),
        follow_kind(client, all.clone(), cache, |cluster, event, _| cluster.on_namespace(&event)),
        follow_kind(client, all.clone(), cache, |cluster, event, _| cluster.on_quota(&event)),
        follow_kind(client, all, cache, |cluster, event, now| {
            cluster.on_report(event, now, Timestamp::now());
        }),
    );
}

async fn follow_kind<K>(
    client: &Client,
    config: Config,
    cache: &Cache,
    fold: impl Fn(&mut Cluster, Event<K>, Instant),
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let kind = K::plural(&());
    let mut events = pin!(watcher(Api::<K>::all(client.clone()), config));
    let mut pause = FIRST_PAUSE;
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => {
                match event {
                    // It comes before the list is asked for, so it is no sign of health.
                    Event::Init => {}
                    Event::InitDone => info!("listed the {kind}"),
                    _ => pause = FIRST_PAUSE,
                }
                fold(&mut cache.lock(), event, Instant::now());
            }
            Err(error) => {
                let is_undefined = is_undefined(&error);
                let advice = if is_undefined { DEFINE } else { "" };
                // A cluster that does not use groups need not define them.
                let is_none = is_undefined && kind == AnyGroup::plural(&());
                if is_none {
                    fold(&mut cache.lock(), Event::InitDone, Instant::now());
                } else {
                    metrics::count_watch_error(&kind);
                }
                if !is_none || pause == FIRST_PAUSE {
                    warn!("cannot follow the {kind}, and will try again: {error}{advice}");
                }
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

fn is_undefined(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(it)) if it.is_not_found())
}
