//! nginx serving pages that it compresses and images that it does not.
//!
//! It has Debian's settings and `reuseport`, without which one worker takes most connections.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::{CPUS, clients::Exchange, layout::Home};
use crate::{
    fixture::{Process, sh},
    net::Network,
};

const PORT: u16 = 80;
pub(super) const TLS_PORT: u16 = 443;
pub(super) const HOST: &str = "lab";
/// In DER.
pub(super) const CERTIFICATE: &str = "/tmp/www.der";
const ROOT: &str = "/tmp/www";
/// Of each kind.
const FILES: usize = 16;

pub(super) fn start(
    packages: &Path,
    home: &Home,
    network: &Network,
) -> Result<(Process, SocketAddr)> {
    for directory in [ROOT, "/var/lib/nginx"] {
        fs::create_dir_all(directory)?;
    }
    let mut random = Rng::with_seed(1);
    let words: Vec<String> =
        (0..500).map(|_| (0..random.u8(2..10)).map(|_| random.lowercase()).collect()).collect();
    for index in 0..FILES {
        // Pages are of 4 to 16 KB, and images of 1 to 8.
        let page = page(&words, 4000 + index * 800, &mut random);
        fs::write(format!("{ROOT}/{index}.html"), page)?;
        let mut image = vec![0; 1000 + index * 466];
        random.fill(&mut image);
        fs::write(format!("{ROOT}/{index}.png"), image)?;
    }
    let (config, log) = (format!("{ROOT}/nginx.conf"), format!("{ROOT}/access.log"));
    fs::write(&log, "")?;
    let identity = rcgen::generate_simple_self_signed([HOST.into()])?;
    fs::write(CERTIFICATE, identity.cert.der())?;
    fs::write(format!("{ROOT}.pem"), identity.cert.pem() + &identity.signing_key.serialize_pem())?;
    fs::write(
        &config,
        format!(
            "daemon off; user www-data; worker_processes {CPUS}; pid {ROOT}/nginx.pid;
             events {{ worker_connections 768; }}
             http {{
                 sendfile on; tcp_nopush on; gzip on; access_log {log};
                 keepalive_requests 1000000;
                 types {{ text/html html; image/png png; }}
                 ssl_protocols TLSv1.3; ssl_certificate {ROOT}.pem; ssl_certificate_key {ROOT}.pem;
                 server {{ listen {PORT} reuseport; listen {TLS_PORT} ssl reuseport; root {ROOT}; }}
             }}"
        ),
    )?;
    home.serve((packages, "usr/sbin/nginx"), &["-e", "stderr", "-c", &config], (network, PORT))
}

/// Markup and words, some far more common than others.
fn page(words: &[String], length: usize, random: &mut Rng) -> String {
    let mut page = String::from("<!doctype html>\n");
    while page.len() < length {
        let line = [(); 12].map(|()| {
            let rarest = random.usize(..words.len());
            words[random.usize(..=rarest)].as_str()
        });
        page +=
            &format!("<p class=\"entry\"><a href=\"/{}\">{}</a></p>\n", line[0], line.join(" "));
    }
    page
}

fn get(file: &str, connection: &str) -> Vec<u8> {
    format!(
        "GET /{file} HTTP/1.1\r\nHost: {HOST}\r\nAccept-Encoding: gzip\r\n\
         Connection: {connection}\r\n\r\n"
    )
    .into()
}

/// What follows the header, once that is whole.
pub(super) fn body(answer: &[u8]) -> Option<&[u8]> {
    answer.windows(4).position(|four| four == b"\r\n\r\n").map(|end| &answer[end + 4..])
}

fn join_chunks(mut body: &[u8]) -> Option<Vec<u8>> {
    let mut joined = Vec::new();
    while !body.is_empty() {
        let end = body.iter().position(|&byte| byte == b'\r')?;
        let length = usize::from_str_radix(str::from_utf8(&body[..end]).ok()?, 16).ok()?;
        let (chunk, rest) = body.get(end + 2..)?.split_at_checked(length)?;
        joined.extend(chunk);
        body = rest.get(2..)?;
    }
    Some(joined)
}

/// A request for each file, with the right answer. A page's is what nginx gives now, once gzip has
/// confirmed it.
pub(super) fn exchanges(server: SocketAddr) -> Result<Vec<Exchange>> {
    let (mut exchanges, mut packed, mut plain) = (Vec::new(), Vec::new(), String::new());
    let mut add = |file: &str, answer| {
        exchanges.push(Exchange { request: get(file, "keep-alive"), answer, is_http: true });
    };
    for index in 0..FILES {
        let (page, image) = (format!("{index}.html"), format!("{index}.png"));
        let (mut stream, mut answer) = (TcpStream::connect(server)?, Vec::new());
        stream.write_all(&get(&page, "close"))?;
        stream.read_to_end(&mut answer)?;
        let body = body(&answer).context("nginx sent no header")?;
        packed.extend(join_chunks(body).with_context(|| answer.escape_ascii().to_string())?);
        plain += &fs::read_to_string(format!("{ROOT}/{page}"))?;
        add(&page, body.into());
        add(&image, fs::read(format!("{ROOT}/{image}"))?);
    }
    fs::write(format!("{ROOT}/pages.gz"), packed)?;
    ensure!(sh(format!("gzip -dc {ROOT}/pages.gz"))? == plain, "nginx sent the wrong pages");
    Ok(exchanges)
}

/// One request in four is for a page. `files` are from [`exchanges`].
pub(super) fn choose(files: &[Exchange], random: &mut Rng) -> Exchange {
    files[2 * random.usize(..FILES) + usize::from(random.u8(..4) != 0)].clone()
}
