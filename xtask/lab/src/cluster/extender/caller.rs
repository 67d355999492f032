//! Calls the extender as the scheduler does, or byte by byte.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// On the sandbox's own loopback.
pub(super) const LISTEN: &str = "127.0.0.1:8888";
const PATIENCE: Duration = Duration::from_secs(10);

/// One connection, kept alive.
pub struct Caller(BufReader<TcpStream>);

impl Caller {
    pub fn connect() -> Result<Self> {
        let stream = TcpStream::connect(LISTEN).context("cannot reach the extender")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The bytes of a request.
    pub fn request(method: &str, path: &str, body: &[u8]) -> Vec<u8> {
        let length = body.len();
        let head =
            format!("{method} {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n");
        [head.as_bytes(), body].concat()
    }

    pub fn call(&mut self, path: &str, body: &Value) -> Result<Value> {
        let (code, answer) =
            self.exchange(&Self::request("POST", path, &serde_json::to_vec(body)?))?;
        ensure!(code == 200, "{path}: {code}: {answer}");
        Ok(serde_json::from_str(&answer)?)
    }

    /// Sends the bytes, whatever they are, and gives the answer's code and body.
    pub fn exchange(&mut self, request: &[u8]) -> Result<(u16, String)> {
        self.0.get_mut().write_all(request).context("cannot send the request")?;
        let status = self.line()?;
        let code = status.split(' ').nth(1).context("the connection closed with no answer")?;
        let mut length = 0;
        while let Some((name, value)) = self.line()?.split_once(':') {
            if name.eq_ignore_ascii_case("content-length") {
                length = value.trim().parse()?;
            }
        }
        let mut body = vec![0; length];
        self.0.read_exact(&mut body)?;
        Ok((code.parse()?, String::from_utf8(body)?))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).context("no answer")?;
        Ok(line)
    }
}
