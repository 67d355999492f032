//! `[metrics]`: where Prometheus scrapes the agent.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Deserializer, Serialize};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    pub enabled: bool,
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    /// Holds the bearer token with which other machines may read the series that name a workload.
    #[serde(deserialize_with = "file")]
    pub token_file: Option<PathBuf>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { enabled: true, listen: (Ipv4Addr::LOCALHOST, 9465).into(), token_file: None }
    }
}

fn address<'de, D: Deserializer<'de>>(value: D) -> Result<SocketAddr, D::Error> {
    de::with(value, listen_address)
}

fn file<'de, D: Deserializer<'de>>(value: D) -> Result<Option<PathBuf>, D::Error> {
    de::absolute(value).map(Some)
}

/// Brackets may hold either kind of address, since a pod's spec cannot know which its node has.
pub fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    const FORM: &str = "give an IP address and a port, such as 127.0.0.1:9465 or [::]:9465";
    let (host, port) = text.rsplit_once(':').ok_or(FORM)?;
    let host: IpAddr = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        // A pod whose address is not known yet must still start.
        Some("") => Ipv4Addr::LOCALHOST.into(),
        Some(inside) => inside.parse().or(Err(FORM))?,
        None if host.is_empty() => Ipv4Addr::UNSPECIFIED.into(),
        None if host.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
        None => IpAddr::V4(host.parse().or(Err(FORM))?),
    };
    let port =
        port.parse::<u16>().ok().filter(|port| *port > 0).ok_or("give a port from 1 to 65535")?;
    Ok(SocketAddr::new(host, port))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Config;

    #[test]
    fn an_address_is_read_as_people_write_it_or_refused_with_the_form() {
        let read = |text| Config::parse(&format!("[metrics]\nlisten = '{text}'"));
        for (text, meant) in [
            (":80", "0.0.0.0:80"),
            ("[]:9", "127.0.0.1:9"),
            ("LocalHost:1", "127.0.0.1:1"),
            ("[10.0.0.1]:9", "10.0.0.1:9"),
        ] {
            assert_eq!(read(text).unwrap().metrics.listen.to_string(), meant);
        }
        for (text, advice) in [
            ("9465", "such as"),
            ("::1", "such as"),
            ("node:9465", "such as"),
            ("http://127.0.0.1:9465", "such as"),
            ("127.0.0.1:0", "1 to 65535"),
            ("127.0.0.1:65536", "1 to 65535"),
        ] {
            assert!(read(text).unwrap_err().to_string().contains(advice), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_printed_reads_back(host: IpAddr, port in 1..=u16::MAX) {
            let address = SocketAddr::new(host, port);
            prop_assert_eq!(listen_address(&address.to_string()), Ok(address));
        }
    }
}
