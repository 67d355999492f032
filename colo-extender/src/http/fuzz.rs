use axum::{Json, Router, routing::post};
use colo_fuzz::check;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::watch,
};

use super::{Payload, converse};

#[test]
fn requests() {
    let samples = [
        "POST /echo HTTP/1.1\r\nHost: a\r\nContent-Length: 16\r\n\r\n{\"a\":[\"\\\"[\",1]} ",
        "POST /echo?a=b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n[1\r\n1\r\n]\r\n0\r\n\r\n",
        "POST /echo HTTP/1.0\r\nConnection: close\r\nContent-Length: 1\r\n\r\n1",
    ];
    let echo = |body: Payload| async move { body.parse::<Value>().map(Json) };
    let (routes, (_stop, stopping)) =
        (Router::new().route("/echo", post(echo)), watch::channel(()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    colo_fuzz::bytes(check!(), 1000, &samples, |input| {
        let (mut caller, socket) = tokio::io::duplex(1 << 20);
        let mut answer = Vec::new();
        let call = async {
            caller.write_all(input).await.unwrap();
            // The server drops a request whose caller has left, so it gets its turns first.
            for _ in 0..8 {
                tokio::task::yield_now().await;
            }
            caller.shutdown().await.unwrap();
            caller.read_to_end(&mut answer).await.unwrap();
        };
        runtime.block_on(async {
            tokio::join!(converse(socket, routes.clone(), stopping.clone()), call)
        });
        match answer.strip_prefix(b"HTTP/1.").map(|rest| rest[2]) {
            Some(b'2') => Ok(()),
            Some(b'4') => Err("refused"),
            None if answer.is_empty() => Err("unfinished"),
            _ => panic!("{}", answer.escape_ascii()),
        }
    });
}
