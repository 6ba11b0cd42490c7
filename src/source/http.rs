//! HTTP and HTTPS sources: one GET for each id.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use reqwest::{
    Client, Response, StatusCode,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use serde_json::value::RawValue;
use url::Url;

use super::{
    Backend, Endpoint, Failure, Feed, Loaded, Lookup, Row, Shape,
    backend::{Events, Found},
    connector::Driver,
    row::json_text,
    tls::explain,
};
use crate::base::{Error, ErrorKind};

/// Encoded, a longer id could pass the 8 KB that servers commonly allow a request line, and their
/// refusals would count against the source.
const MAX_ID_BYTES: usize = 2048;
const MAX_VALUE_BYTES: usize = 64 << 20;
const MAX_LIST_BYTES: usize = 256 << 20;
const LIST_TIMEOUT: Duration = Duration::from_secs(600);

/// All but the unreserved characters of RFC 3986.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Http {
    client: Client,
    base: Url,
    timeout: Duration,
}

impl Http {
    pub(super) fn new(
        endpoint: &Endpoint,
        max_concurrency: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let mut headers = HeaderMap::new();
        for (name, value) in &endpoint.headers {
            let invalid = || Error::config(format!("the header {name:?} is not valid in HTTP"));
            let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
        }
        let client = Client::builder()
            .user_agent(concat!("seawall/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .tls_backend_preconfigured(endpoint.tls.client_config()?)
            // The headers hold secrets, and go to the configured server only.
            .redirect(redirect::Policy::none())
            .no_proxy()
            .connect_timeout(timeout)
            .pool_max_idle_per_host(max_concurrency)
            .build()
            .map_err(|error| Error::config(explain(&error)))?;
        Ok(Self { client, base: endpoint.url.clone(), timeout })
    }

    /// `path` continues the base URL's path, and its query the base URL's query.
    async fn get(&self, path: &str, timeout: Duration) -> Result<Response, Error> {
        let (path, query) = path.split_once('?').map_or((path, None), |(a, b)| (a, Some(b)));
        let mut url = self.base.clone();
        let base_path = self.base.path().trim_end_matches('/');
        url.set_path(&format!("{base_path}/{}", path.trim_start_matches('/')));
        let queries: Vec<_> = self.base.query().into_iter().chain(query).collect();
        url.set_query((!queries.is_empty()).then(|| queries.join("&")).as_deref());
        self.client.get(url).timeout(timeout).send().await.map_err(failed)
    }
}

impl Driver for Http {
    fn backend(self: Arc<Self>, lookup: &Lookup) -> Arc<dyn Backend> {
        Arc::new(Resource { source: self, lookup: lookup.clone() })
    }
}

struct Resource {
    source: Arc<Http>,
    lookup: Lookup,
}

impl Resource {
    async fn load_one(&self, id: &[u8]) -> Result<Option<Row>, Error> {
        let Some(template) = self.lookup.path.as_ref().filter(|_| self.may_name_a_row(id)) else {
            return Ok(None);
        };
        let path = template.replace("{id}", &percent_encode(id, ENCODED).to_string());
        let response = self.source.get(&path, self.source.timeout).await?;
        if matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::GONE) {
            // Only a connection whose answer was read to its end is used again.
            let _ = read_body(response, 64 << 10).await;
            return Ok(None);
        }
        let body = read_body(expect_ok(response)?, MAX_VALUE_BYTES).await?;
        if self.lookup.value.is_none() && self.lookup.shape == Shape::Json {
            return Ok(Some(Row::Value(body.into())));
        }
        let fields = Row::fields_of(&body).ok_or_else(|| {
            unavailable("`value` and `shape` need an answer that is a JSON object")
        })?;
        Ok(match &self.lookup.value {
            Some(wanted) => {
                fields.into_iter().find(|(name, _)| name == wanted).map(|(_, it)| Row::Value(it))
            }
            None => Some(Row::Fields(fields)),
        })
    }
}

impl Backend for Resource {
    fn max_batch(&self) -> usize {
        1
    }

    fn may_name_a_row(&self, id: &[u8]) -> bool {
        !matches!(id, b"" | b"." | b"..") && id.len() <= MAX_ID_BYTES
    }

    fn load<'a>(&'a self, ids: &'a [Bytes]) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>> {
        Box::pin(try_join_all(ids.iter().map(async |id| Ok(self.load_one(id).await?.into()))))
    }

    /// There is no request that every server would welcome, so none is sent.
    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// Without a list to ask for, any answer to `HEAD` shows that the server is there.
    fn probe(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async {
            let Http { client, base, timeout } = &*self.source;
            match &self.lookup.keys {
                Some(path) => expect_ok(self.source.get(path, *timeout).await?).map(drop),
                None => client.head(base.clone()).send().await.map(drop).map_err(failed),
            }
        })
    }

    fn can_list(&self) -> bool {
        self.lookup.keys.is_some()
    }

    fn list<'a>(
        &'a self,
        query: Option<&'a str>,
        found: Found<'a>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let path = query.or(self.lookup.keys.as_deref());
            let path = path.ok_or_else(|| Error::config("listing the ids needs `keys`"))?;
            let response = expect_ok(self.source.get(path, LIST_TIMEOUT).await?)?;
            parse_list(&read_body(response, MAX_LIST_BYTES).await?, found)
        })
    }

    fn follow(&self, _: Events) -> Option<Box<dyn Feed>> {
        None
    }
}

/// Reads a JSON array of strings and numbers, or one id a line. A JSON object or a web page is
/// refused: taken for a list, it would make the filter deny every real id.
fn parse_list(body: &[u8], found: Found<'_>) -> Result<(), Error> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let malformed = || unavailable("a list of ids must be a JSON array of them, or one id a line");
    match body.trim_ascii_start().first() {
        Some(b'[') => {
            for id in serde_json::from_slice::<Vec<&RawValue>>(body).map_err(|_| malformed())? {
                let is_scalar = !id.get().starts_with(['{', '[']);
                found(&json_text(id).filter(|_| is_scalar).ok_or_else(malformed)?);
            }
        }
        Some(b'{' | b'<') => return Err(malformed()),
        _ => body
            .split(|&byte| byte == b'\n')
            .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
            .filter(|line| !line.is_empty())
            .for_each(found),
    }
    Ok(())
}

fn expect_ok(response: Response) -> Result<Response, Error> {
    match response.status() {
        StatusCode::OK => Ok(response),
        status => Err(unavailable(format!("the server answered {status}"))),
    }
}

async fn read_body(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, Error> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        // The length is that of what is still to come, where the server has announced it.
        let coming = response.content_length().unwrap_or(0);
        if coming.saturating_add((body.len() + chunk.len()) as u64) > max_bytes as u64 {
            return Err(unavailable(format!("the answer is over {} MB", max_bytes >> 20)));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

fn failed(error: reqwest::Error) -> Error {
    unavailable(explain(&error.without_url()))
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}
