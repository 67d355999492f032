//! Requests that no scheduler would send.

use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Caller, Lender, PROMPTLY, Pod, Rig};

const VERBS: [&str; 4] = ["/filter", "/prioritize", "/preempt", "/admit"];
const MIB: usize = 1 << 20;

/// What is wrong, the bytes, and the code that is due.
type Case = (&'static str, Vec<u8>, u16);

fn bad_bodies(path: &str) -> [Case; 9] {
    let post = |body: &[u8]| Caller::request("POST", path, body);
    let head = |headers: &str| format!("POST {path} HTTP/1.1\r\nhost: a\r\n{headers}\r\n\r\n");
    let deep = format!(r#"{{"unread":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let chunk = format!("{MIB:x}\r\n{}\r\n", " ".repeat(MIB));
    [
        ("empty", post(b""), 400),
        ("cut short", post(br#"{"Pod":{"metadata":"#), 400),
        ("not UTF-8", post(b"{\"Pod\":\"\xff\"}"), 400),
        ("of the wrong shape", post(br#"{"Pod":7,"NodeNames":{},"request":[]}"#), 400),
        ("deep", post(deep.as_bytes()), 400),
        ("declared huge", head("content-length: 1000000000000").into(), 413),
        ("huge, in chunks", (head("transfer-encoding: chunked") + &chunk.repeat(5)).into(), 413),
        ("a GET", Caller::request("GET", path, b""), 405),
        ("a body that never ends", (head("content-length: 100") + "{").into(), 408),
    ]
}

fn bad_heads() -> [Case; 6] {
    let long = format!("GET /livez HTTP/1.1\r\nfiller: {}\r\n\r\n", "a".repeat(100_000));
    [
        ("not HTTP", b"\x16\x03\x01 hello\r\n\r\n".into(), 400),
        ("an unknown path", Caller::request("POST", "/nothing", b"{}"), 404),
        ("a huge body", Caller::request("POST", "/filter", &vec![b' '; 5 * MIB]), 413),
        ("a huge head", long.into(), 431),
        ("a head that never ends", b"POST /filter HTTP/1.1\r\nhost".into(), 408),
        ("silence", Vec::new(), 408),
    ]
}

/// The caller gives up after ten seconds, so an answer at all is a quick one.
fn is_refused(path: &str, (what, request, due): &Case) -> Result<()> {
    let answer = Caller::connect()?.exchange(request);
    let (code, body) = answer.with_context(|| format!("{path} {what}"))?;
    ensure!(code == *due, "{path} {what}: {code} {body}, expected {due}");
    Ok(())
}

pub fn refuses(rig: &Rig) -> Result<()> {
    let bodies = VERBS.into_iter().flat_map(|path| bad_bodies(path).map(|case| (path, case)));
    let (slow, quick): (Vec<_>, Vec<_>) =
        bodies.chain(bad_heads().map(|case| ("", case))).partition(|(_, case)| case.2 == 408);
    let schedules = |name: &str| {
        rig.submit([Pod::batch(name, 100).in_pool("limits")])?;
        rig.bound(name, PROMPTLY).map(drop)
    };
    rig.lend(&[Lender::new("limits", "limits", 8)])?;
    thread::scope(|scope| {
        let stalled: Vec<_> =
            slow.iter().map(|(path, case)| scope.spawn(|| is_refused(path, case))).collect();
        quick.iter().try_for_each(|(path, case)| is_refused(path, case))?;
        schedules("amid-bad-requests")?;
        stalled
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| anyhow!("a caller panicked"))?)
    })?;
    schedules("after-bad-requests")?;
    ensure!(!rig.extender()?.log()?.contains("panicked"), "the extender panicked");
    Ok(())
}
