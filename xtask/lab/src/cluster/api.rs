//! Blocking JSON calls to the API server. A path is a REST path, with any query.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

const CALLS_AT_ONCE: usize = 32;

pub struct Api {
    client: Client,
    runtime: Runtime,
}

impl Api {
    pub fn new(kubeconfig: &Path) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig)?;
            let mut config =
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
            // A test wants to see a refusal.
            config.default_retry = false;
            anyhow::Ok(Client::try_from(config)?)
        })?;
        Ok(Self { client, runtime })
    }

    /// Works only within [`block_on`](Self::block_on).
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.runtime.block_on(future)
    }

    /// The status code and the body, whatever they are. A `PATCH` is a merge patch.
    pub fn send(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, String)> {
        self.block_on(self.exchange(method, path, body))
    }

    pub fn text(&self, path: &str) -> Result<String> {
        accepted("GET", path, self.send("GET", path, None)?)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.json("GET", path, None)
    }

    /// Like [`get`](Self::get), for what may not exist.
    pub fn find(&self, path: &str) -> Result<Option<Value>> {
        match self.send("GET", path, None)? {
            (404, _) => Ok(None),
            answer => Ok(Some(serde_json::from_str(&accepted("GET", path, answer)?)?)),
        }
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        match self.get(path)?["items"].take() {
            Value::Array(items) => Ok(items),
            _ => bail!("{path} is not a list"),
        }
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.json("POST", path, Some(object))
    }

    pub fn create_all(&self, path: &str, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        self.send_all("POST", objects.into_iter().map(|object| (path.to_owned(), object)))
    }

    /// Many calls at once, each a path and a body. Fails if any is refused.
    pub fn send_all(
        &self,
        method: &str,
        calls: impl IntoIterator<Item = (String, Value)>,
    ) -> Result<()> {
        let calls = stream::iter(calls).map(|(path, body)| async move {
            accepted(method, &path, self.exchange(method, &path, Some(&body)).await?).map(drop)
        });
        self.block_on(calls.buffer_unordered(CALLS_AT_ONCE).try_collect())
    }

    pub fn replace(&self, path: &str, object: &Value) -> Result<Value> {
        self.json("PUT", path, Some(object))
    }

    pub fn patch(&self, path: &str, merge: &Value) -> Result<Value> {
        self.json("PATCH", path, Some(merge))
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.json("DELETE", path, None)
    }

    fn json(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        Ok(serde_json::from_str(&accepted(method, path, self.send(method, path, body)?)?)?)
    }

    async fn exchange(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(u16, String)> {
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", format!("application/{format}"))
            .body(body.into())?;
        let answer = self.client.send(request).await.with_context(|| format!("{method} {path}"))?;
        let code = answer.status().as_u16();
        let body = answer.into_body().collect_bytes().await?;
        Ok((code, String::from_utf8_lossy(&body).into_owned()))
    }
}

fn accepted(method: &str, path: &str, (code, body): (u16, String)) -> Result<String> {
    ensure!(code < 300, "{method} {path}: {code}: {}", message(&body));
    Ok(body)
}

fn message(body: &str) -> String {
    let status: Value = serde_json::from_str(body).unwrap_or_default();
    status["message"].as_str().unwrap_or(body).to_owned()
}
