//! The webhook's self-signed certificates: which to keep, which to serve, and when to make one.
//!
//! All that are kept are trusted. A successor is made 60 days before a certificate expires, and is
//! served only 30 days later, so every replica and API server trusts it long before it is used.
//! Replicas that answer to different hosts each add their own, and leave the others'.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use serde::{Deserialize, Serialize};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig, crypto,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

const DAY: i64 = 24 * 3600;
const LIFE: i64 = 365 * DAY;
const RENEW_WITH: i64 = 60 * DAY;
const RETIRE_WITH: i64 = 30 * DAY;
const MAX_KEPT: usize = 8;

#[derive(Deserialize, Serialize)]
pub struct Certificate {
    hosts: Vec<String>,
    expires: Timestamp,
    certificate: String,
    key: String,
}

/// Oldest first.
#[derive(Default, Serialize)]
pub struct Ring(Vec<Certificate>);

impl Ring {
    /// What is damaged is left out, and so replaced.
    pub fn read(stored: &[u8]) -> Self {
        let all: Vec<Certificate> = serde_json::from_slice(stored).unwrap_or_default();
        Self(all.into_iter().filter(|it| it.acceptor().is_ok()).collect())
    }

    /// Makes a certificate if one is due, and says whether it did.
    pub fn renew(&mut self, hosts: &[String], now: Timestamp) -> Result<bool> {
        if self.0.iter().any(|it| it.serves(hosts, now, RENEW_WITH)) {
            return Ok(false);
        }
        self.0.retain(|it| it.expires > now);
        self.0.push(Certificate::new(hosts, now)?);
        self.0.drain(..self.0.len().saturating_sub(MAX_KEPT));
        Ok(true)
    }

    pub fn serving(&self, hosts: &[String], now: Timestamp) -> Option<&Certificate> {
        self.0.iter().find(|it| it.serves(hosts, now, RETIRE_WITH))
    }

    pub fn bundle(&self) -> String {
        self.0.iter().map(|it| it.certificate.as_str()).collect()
    }
}

impl Certificate {
    fn new(hosts: &[String], now: Timestamp) -> Result<Self> {
        let date = |from_now: i64| {
            let seconds = u64::try_from(now.as_second() + from_now).unwrap_or_default();
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds)
        };
        let mut params = CertificateParams::new(hosts)?;
        // The API server's clock may be behind.
        (params.not_before, params.not_after) = (date(-DAY), date(LIFE));
        params.distinguished_name.push(DnType::CommonName, format!("colo-extender {now}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok(Self {
            hosts: hosts.into(),
            expires: Timestamp::from_second(now.as_second() + LIFE)?,
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// Whether it is good for all the hosts, with over `left` seconds to spare.
    fn serves(&self, hosts: &[String], now: Timestamp, left: i64) -> bool {
        hosts.iter().all(|host| self.hosts.contains(host))
            && self.expires.as_second() - now.as_second() > left
    }

    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())?;
        #[expect(
            deprecated,
            reason = "it has no post-quantum key exchange, but kube links it anyway"
        )]
        let provider = crypto::ring::default_provider();
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        Ok(Arc::new(config).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(day: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + day * DAY).unwrap()
    }

    #[test]
    fn over_the_years_what_is_served_was_trusted_long_before_and_is_far_from_expiry() {
        let (hosts, mut ring, mut bundles) = (["a.b.svc".into()], Ring::default(), Vec::new());
        let mut made = 0;
        for today in 0..1500 {
            made += usize::from(ring.renew(&hosts, day(today)).unwrap());
            bundles.push(ring.bundle());
            let served = ring.serving(&hosts, day(today)).unwrap();
            assert!(served.expires > day(today + 29));
            assert!(bundles.iter().rev().take(30).all(|it| it.contains(&served.certificate)));
        }
        assert_eq!((made, ring.0.len()), (5, 2));
    }

    #[test]
    fn replicas_with_different_hosts_do_not_fight() {
        let (old, new) = (["a.b.svc".into()], ["c.b.svc".into(), "::1".into()]);
        let mut ring = Ring::default();
        let made = [&old[..], &new, &old, &new].map(|hosts| ring.renew(hosts, day(0)).unwrap());
        assert_eq!(made, [true, true, false, false]);
        assert_eq!(ring.serving(&old, day(0)).unwrap().hosts, old);
        assert_eq!(ring.serving(&new, day(0)).unwrap().hosts, new);
    }

    #[test]
    fn what_is_damaged_is_replaced() {
        let (hosts, mut ring) = (["a.b.svc".into()], Ring::default());
        ring.renew(&hosts, day(0)).unwrap();
        let renewed = |stored: &[u8]| Ring::read(stored).renew(&hosts, day(1)).unwrap();
        assert!(!renewed(&serde_json::to_vec(&ring).unwrap()));
        assert!(renewed(b"[{"));
        ring.0[0].key = KeyPair::generate().unwrap().serialize_pem();
        assert!(renewed(&serde_json::to_vec(&ring).unwrap()));
    }
}
