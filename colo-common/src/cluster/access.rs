//! Who may read the metrics that name a workload or a namespace: a caller on loopback, or one with a good token.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use subtle::ConstantTimeEq;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

/// A token must be made for this audience. So one that crosses the network in the clear is of no
/// use against the API server.
const AUDIENCE: &str = "colo-metrics";
/// RBAC must let its account `get` this URL.
const URL: &str = "/metrics/workloads";
const MAX_TOKEN_BYTES: u64 = 4096;
/// How long the API server's yes stands, and for how long that token is known.
const KEPT: Duration = Duration::from_secs(120);
const KNOWN: Duration = Duration::from_secs(900);
/// How long its no, or its silence, stands.
const DENIED: Duration = Duration::from_secs(5);
/// The least time between two reviews, so that no caller can make the agent flood the API server.
const REVIEW_GAP: Duration = Duration::from_millis(500);
const REVIEW_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Access {
    token_file: Option<PathBuf>,
    cluster: Option<Client>,
    /// By token: when it was reviewed, and whether it may read.
    reviews: Arc<Mutex<BTreeMap<String, (Instant, bool)>>>,
}

impl Access {
    pub fn new(token_file: Option<PathBuf>, cluster: Option<Client>) -> Self {
        Self { token_file, cluster, reviews: Arc::default() }
    }

    /// `authorization` is the request's header of that name.
    pub async fn admits(&self, peer: IpAddr, authorization: Option<&str>) -> bool {
        let bearer = authorization
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        self.allows(peer, bearer.map(|(_, token)| token.trim())).await
    }

    async fn allows(&self, peer: IpAddr, token: Option<&str>) -> bool {
        if peer.to_canonical().is_loopback() {
            return true;
        }
        let Some(token) = token.filter(|token| !token.is_empty()) else { return false };
        let own = self.token_file.as_deref().and_then(|file| read_token(file).ok());
        own.is_some_and(|own| own.as_bytes().ct_eq(token.as_bytes()).into())
            || self.review(token).await
    }

    async fn review(&self, token: &str) -> bool {
        let Some(client) = &self.cluster else { return false };
        let now = Instant::now();
        let mut reviews = self.reviews.lock().await;
        reviews.retain(|_, (at, is_allowed)| now < *at + if *is_allowed { KNOWN } else { DENIED });
        // A token that was good last time need not queue behind strangers.
        match reviews.get(token) {
            Some((at, is_allowed)) if now < *at + KEPT => return *is_allowed,
            None if reviews.values().any(|(at, _)| now < *at + REVIEW_GAP) => return false,
            _ => _ = reviews.insert(token.into(), (now, false)),
        }
        drop(reviews);
        let is_allowed = timeout(REVIEW_TIMEOUT, ask(client, token)).await == Ok(Some(true));
        self.reviews.lock().await.insert(token.into(), (now, is_allowed));
        is_allowed
    }
}

/// Without the space around it.
pub fn read_token(file: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_TOKEN_BYTES).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim().into())
}

async fn ask(client: &Client, token: &str) -> Option<bool> {
    let spec =
        TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
    let (params, review) = (PostParams::default(), TokenReview { spec, ..<_>::default() });
    let status = Api::all(client.clone()).create(&params, &review).await.ok()?.status?;
    let is_meant = status.authenticated? && status.audiences?.iter().any(|it| it == AUDIENCE);
    let user = status.user.filter(|_| is_meant)?;
    let wanted = NonResourceAttributes { path: Some(URL.into()), verb: Some("get".into()) };
    let spec = SubjectAccessReviewSpec {
        user: user.username,
        uid: user.uid,
        groups: user.groups,
        extra: user.extra,
        non_resource_attributes: Some(wanted),
        resource_attributes: None,
    };
    let review = SubjectAccessReview { spec, ..<_>::default() };
    Some(Api::all(client.clone()).create(&params, &review).await.ok()?.status?.allowed)
}

#[tokio::test]
async fn a_caller_from_elsewhere_needs_the_token() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let access = Access::new(Some(file.path().into()), None);
    let allows = async |peer: &str, token| access.allows(peer.parse().unwrap(), token).await;
    assert!(!allows("192.0.2.1", Some("")).await);
    std::fs::write(&file, "\u{feff}secret\r\n").unwrap();
    for peer in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
        assert!(allows(peer, None).await);
    }
    assert!(allows("192.0.2.1", Some("secret")).await);
    for token in [None, Some("secre"), Some("secrets")] {
        assert!(!allows("192.0.2.1", token).await);
    }
}
