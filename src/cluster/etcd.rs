//! The few calls of etcd's that a cluster needs, through its JSON gateway.
//!
//! There keys and values are base64, 64-bit numbers are text, and a field with its default value is
//! left out. A streaming call answers with one `{"result": ...}` or `{"error": ...}` a line.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use base64::{Engine as _, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use reqwest::{
    Client, Response,
    header::{AUTHORIZATION, CONTENT_TYPE},
    redirect,
};
use serde_json::{Value, json};
use url::Url;

use crate::{
    base::{Error, ErrorKind},
    config::Config,
};

/// A watch is silent for long, so the kernel has to notice a path that is gone.
const TCP_KEEPALIVE: Duration = Duration::from_secs(5);
/// gRPC's codes for a wrong request or password, a lack of permission, a full store and a bad token.
const INVALID_ARGUMENT: i64 = 3;
const PERMISSION_DENIED: i64 = 7;
const RESOURCE_EXHAUSTED: i64 = 8;
const UNAUTHENTICATED: i64 = 16;

/// A key and its value, or `None` for its deletion.
pub(super) type Record = (String, Option<Vec<u8>>);

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The call has ended. One that fills etcd up may have taken effect all the same.
    #[error("etcd refuses: {0}")]
    Refused(String),
    #[error("cannot reach etcd: {0}")]
    Unsent(String),
    /// The call may yet take effect.
    #[error("etcd does not answer: {0}")]
    Unanswered(String),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let is_lasting = matches!(failure, Failure::Refused(_));
        Self::new(
            if is_lasting { ErrorKind::Config } else { ErrorKind::Unavailable },
            failure.to_string(),
        )
    }
}

pub(super) struct Etcd {
    client: Client,
    pub(super) members: Vec<Url>,
    /// The member that is asked.
    current: AtomicUsize,
    token: Mutex<Option<String>>,
    config: Arc<ArcSwap<Config>>,
}

pub(super) struct Watch {
    response: Response,
    unread: Vec<u8>,
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

fn decode(field: &Value) -> Vec<u8> {
    STANDARD.decode(field.as_str().unwrap_or_default()).unwrap_or_default()
}

fn number(field: &Value) -> i64 {
    field.as_i64().or_else(|| field.as_str()?.parse().ok()).unwrap_or(0)
}

fn items(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}

fn record(pair: &Value, exists: bool) -> Record {
    (String::from_utf8_lossy(&decode(&pair["key"])).into(), exists.then(|| decode(&pair["value"])))
}

/// `prefix` ends in `/`, which `0` follows.
fn range(prefix: &str) -> Value {
    let end = format!("{}0", prefix.trim_end_matches('/'));
    json!({ "key": encode(prefix), "range_end": encode(end) })
}

fn broken(error: reqwest::Error) -> Failure {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let member = error.url().map_or("", Url::authority);
    let kind = if error.is_connect() { Failure::Unsent } else { Failure::Unanswered };
    kind(format!("{member}: {cause}").trim_start_matches(": ").into())
}

fn excerpt(text: &[u8]) -> impl std::fmt::Display {
    text[..text.len().min(200)].trim_ascii().escape_ascii()
}

fn parse(line: &[u8]) -> Result<Value, Failure> {
    let garbled = |_| Failure::Unanswered(format!("it says \"{}\"", excerpt(line)));
    let mut answer: Value = serde_json::from_slice(line).map_err(garbled)?;
    let error = if answer["error"].is_object() { &answer["error"] } else { &answer };
    match (error["message"].as_str(), number(&error["grpc_code"]).max(number(&error["code"]))) {
        (None, _) => Ok(answer.get_mut("result").map(Value::take).unwrap_or(answer)),
        (Some(message), INVALID_ARGUMENT) if message.ends_with("user name is empty") => {
            Err(Failure::Refused("it needs cluster-etcd-user and cluster-etcd-password".into()))
        }
        (Some(message), INVALID_ARGUMENT | PERMISSION_DENIED | RESOURCE_EXHAUSTED) => {
            Err(Failure::Refused(message.into()))
        }
        (Some(message), UNAUTHENTICATED) => Err(Failure::Unsent(message.into())),
        (Some(message), _) => Err(Failure::Unanswered(message.into())),
    }
}

impl Etcd {
    pub(super) fn new(config: Arc<ArcSwap<Config>>) -> Result<Self, Error> {
        let settings = config.load_full();
        let member = |text: &str| {
            let url = if text.contains("://") {
                Url::parse(text)
            } else {
                Url::parse(&format!("http://{text}"))
            };
            let url = url.ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            match url.ok_or("each must be like http://host:2379 or https://host:2379")? {
                url if url.username().is_empty() && url.password().is_none() => Ok(url),
                _ => Err("give the login as cluster-etcd-user and cluster-etcd-password"),
            }
        };
        // etcd's own options join them by commas.
        let words = settings.cluster_etcd.iter().flat_map(|word| word.split(','));
        let members: Result<Vec<_>, _> =
            words.filter(|word| !word.is_empty()).map(member).collect();
        let members = members.map_err(|reason| Error::config(format!("cluster-etcd: {reason}")))?;
        if members.is_empty() {
            return Err(Error::config(
                "`cluster-enabled yes` needs `cluster-etcd`, since etcd holds the cluster's map; \
                 `cluster-enabled emulated` serves cluster clients from one process",
            ));
        }
        let client = Client::builder()
            .tls_backend_preconfigured(settings.tls_etcd()?)
            .redirect(redirect::Policy::none())
            .no_proxy()
            .tcp_keepalive(TCP_KEEPALIVE)
            .tcp_keepalive_interval(TCP_KEEPALIVE)
            .build()
            .map_err(|cause| Error::config(format!("cluster-etcd: {cause}")))?;
        let current = fastrand::usize(..members.len()).into();
        Ok(Self { client, members, current, token: Mutex::default(), config })
    }

    /// Turns to the next member, and logs in anew.
    pub(super) fn rotate(&self) {
        self.current.fetch_add(1, Relaxed);
        *self.token.lock() = None;
    }

    /// Short enough to try several members before a lease ends.
    fn patience(&self) -> Duration {
        (super::node_timeout(&self.config.load()) / 4).max(Duration::from_millis(500))
    }

    async fn post(
        &self,
        path: &str,
        body: &Value,
        token: Option<String>,
    ) -> Result<Response, Failure> {
        let mut url = self.members[self.current.load(Relaxed) % self.members.len()].clone();
        url.set_path(&format!("{}/v3/{path}", url.path().trim_end_matches('/')));
        let mut request = self.client.post(url).body(body.to_string());
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, token);
        }
        let response = request.send().await.map_err(broken)?;
        let is_json =
            response.headers().get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().ends_with(b"json"));
        if response.status().is_client_error() && !is_json {
            let (status, text) = (response.status(), response.bytes().await.map_err(broken)?);
            return Err(Failure::Refused(format!("{status}: {}", excerpt(&text))));
        }
        Ok(response)
    }

    async fn open(&self, path: &str, body: &Value) -> Result<Response, Failure> {
        let (config, mut token) = (self.config.load_full(), self.token.lock().clone());
        if let (None, Some(name)) = (&token, &config.cluster_etcd_user) {
            let login = json!({ "name": name, "password": config.cluster_etcd_password });
            let response = self.post("auth/authenticate", &login, None).await?;
            token =
                parse(&response.bytes().await.map_err(broken)?)?["token"].as_str().map(Into::into);
            self.token.lock().clone_from(&token);
        }
        self.post(path, body, token).await
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let outcome = tokio::time::timeout(self.patience(), work).await;
        outcome.unwrap_or_else(|_| Err(Failure::Unanswered("it timed out".into())))
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value, Failure> {
        let attempt = async || parse(&self.open(path, &body).await?.bytes().await.map_err(broken)?);
        match self.in_time(attempt()).await {
            // A token ends when it is unused for a while, or when any user's rights change.
            Err(Failure::Refused(_) | Failure::Unsent(_)) if self.token.lock().take().is_some() => {
                self.in_time(attempt()).await
            }
            outcome => outcome,
        }
    }

    /// All records under `prefix` as of one moment, and the revision of that moment.
    pub(super) async fn read(&self, prefix: &str) -> Result<(Vec<Record>, i64), Failure> {
        let answer = self.call("kv/range", range(prefix)).await?;
        let records = items(&answer["kvs"]).iter().map(|pair| record(pair, true));
        Ok((records.collect(), number(&answer["header"]["revision"])))
    }

    /// Writes `records` if `expected` is what etcd has, and says whether it was.
    pub(super) async fn swap(
        &self,
        expected: &Record,
        records: &[Record],
    ) -> Result<bool, Failure> {
        let compare = match expected {
            (key, Some(value)) => {
                json!({ "key": encode(key), "target": "VALUE", "value": encode(value) })
            }
            (key, None) => json!({ "key": encode(key), "target": "VERSION", "version": "0" }),
        };
        let operations = records.iter().map(|(key, value)| match value {
            Some(value) => json!({ "request_put": { "key": encode(key), "value": encode(value) } }),
            None => json!({ "request_delete_range": { "key": encode(key) } }),
        });
        let body = json!({ "compare": [compare], "success": Vec::from_iter(operations) });
        Ok(self.call("kv/txn", body).await?["succeeded"] == true)
    }

    pub(super) async fn grant(&self, seconds: u64) -> Result<i64, Failure> {
        Ok(number(&self.call("lease/grant", json!({ "TTL": seconds.to_string() })).await?["ID"]))
    }

    /// Says whether the lease still existed.
    pub(super) async fn renew(&self, lease: i64) -> Result<bool, Failure> {
        Ok(number(&self.call("lease/keepalive", json!({ "ID": lease.to_string() })).await?["TTL"])
            > 0)
    }

    pub(super) async fn revoke(&self, lease: i64) -> Result<(), Failure> {
        self.call("lease/revoke", json!({ "ID": lease.to_string() })).await.map(drop)
    }

    pub(super) async fn put(&self, key: &str, value: &[u8], lease: i64) -> Result<(), Failure> {
        let body =
            json!({ "key": encode(key), "value": encode(value), "lease": lease.to_string() });
        self.call("kv/put", body).await.map(drop)
    }

    /// Follows the changes under `prefix` that come after `revision`.
    pub(super) async fn watch(&self, prefix: &str, revision: i64) -> Result<Watch, Failure> {
        let mut request = range(prefix);
        request["start_revision"] = (revision + 1).to_string().into();
        let response =
            self.in_time(self.open("watch", &json!({ "create_request": request }))).await?;
        Ok(Watch { response, unread: Vec::new() })
    }
}

impl Watch {
    /// The changes of whole transactions.
    pub(super) async fn next(&mut self) -> Result<Vec<Record>, Failure> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let answer = parse(self.unread.drain(..=end).as_slice())?;
                if answer["canceled"] == true {
                    return Err(Failure::Unanswered(format!(
                        "the watch has ended: {}",
                        answer["cancel_reason"]
                    )));
                }
                let events = items(&answer["events"]).iter();
                return Ok(events
                    .map(|event| record(&event["kv"], event["type"] != "DELETE"))
                    .collect());
            }
            let chunk = self.response.chunk().await.map_err(broken)?;
            self.unread.extend(chunk.ok_or(Failure::Unanswered("the watch has ended".into()))?);
        }
    }
}
