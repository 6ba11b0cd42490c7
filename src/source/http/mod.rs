//! HTTP and HTTPS sources: one GET for each id.

mod body;
mod caching;

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use reqwest::{
    Client, Response, StatusCode,
    header::{ACCEPT_ENCODING, HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use url::Url;

use self::caching::{Answer, Revalidatable};
use super::{
    Backend, Endpoint, Events, Failure, Feed, Found, Loaded, Lookup, Row, Scope, Shape,
    connector::Driver, tls::explain,
};
use crate::base::{Error, ErrorKind};

/// Encoded, a longer id could pass the 8 KB that servers commonly allow a request line, and their
/// refusals would count against the source.
const MAX_ID_BYTES: usize = 2048;
const MAX_VALUE_BYTES: usize = 64 << 20;
const MAX_LIST_BYTES: usize = 256 << 20;
const MAX_LIST_PAGES: usize = 100_000;
const LIST_TIMEOUT: Duration = Duration::from_secs(600);

/// All but the unreserved characters of RFC 3986.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Http {
    client: Client,
    base: Url,
    timeout: Duration,
    revalidatable: Mutex<Revalidatable>,
}

impl Http {
    pub(super) fn new(
        endpoint: &Endpoint,
        max_concurrency: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let gzip = (ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        let mut headers = HeaderMap::from_iter([gzip]);
        for (name, value) in &endpoint.headers {
            let invalid = || Error::config(format!("the header {name:?} is not valid in HTTP"));
            let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
        }
        let client = Client::builder()
            .user_agent(concat!("seawall/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            .tls_backend_preconfigured(endpoint.address().tls.client_config()?)
            // The headers hold secrets, and go to the configured server only.
            .redirect(redirect::Policy::none())
            .no_proxy()
            // Short of the whole limit, so that a server that is gone is told from a slow path.
            .connect_timeout(timeout.mul_f64(0.9))
            .pool_max_idle_per_host(max_concurrency)
            .build()
            .map_err(|error| Error::config(explain(&error)))?;
        let base = endpoint.address().url.clone();
        Ok(Self { client, base, timeout, revalidatable: Mutex::default() })
    }

    /// `path` continues the base URL's path, and its query the base URL's query.
    fn url(&self, path: &str) -> Url {
        let (path, query) = path.split_once('?').map_or((path, None), |(a, b)| (a, Some(b)));
        let mut url = self.base.clone();
        let base_path = self.base.path().trim_end_matches('/');
        url.set_path(&format!("{base_path}/{}", path.trim_start_matches('/')));
        let queries: Vec<_> = self.base.query().into_iter().chain(query).collect();
        url.set_query((!queries.is_empty()).then(|| queries.join("&")).as_deref());
        url
    }

    async fn get(&self, url: Url, timeout: Duration) -> Result<Response, Failure> {
        expect_ok(self.client.get(url).timeout(timeout).send().await.map_err(failed)?)
    }

    /// The body at `path`, if there is one, and the headers that say how to cache that.
    async fn fetch(&self, path: String) -> Result<(Option<Bytes>, HeaderMap), Failure> {
        let known = self.revalidatable.lock().take(&path);
        let condition = known.iter().filter_map(Answer::condition).collect();
        let request = self.client.get(self.url(&path)).headers(condition).timeout(self.timeout);
        let response = request.send().await.map_err(failed)?;
        let headers = response.headers().clone();
        let answer = match (response.status(), known) {
            (StatusCode::NOT_FOUND | StatusCode::GONE, _) => {
                // Only a connection whose answer was read to its end is used again.
                let _ = body::read(response, 64 << 10).await;
                return Ok((None, headers));
            }
            (StatusCode::NOT_MODIFIED, Some(known)) => known.confirmed_by(&headers),
            _ => Answer::new(
                &headers,
                body::read(expect_ok(response)?, MAX_VALUE_BYTES).await?.into(),
            ),
        };
        self.revalidatable.lock().offer(path, answer.clone());
        Ok((Some(answer.body), answer.headers))
    }

    /// A list that stopped short of its last page would make the filter deny real ids.
    async fn list(&self, path: &str, found: Found<'_>) -> Result<(), Failure> {
        let (mut url, mut seen) = (self.url(path), HashSet::new());
        while seen.len() < MAX_LIST_PAGES && seen.insert(url.to_string()) {
            let response = self.get(url.clone(), LIST_TIMEOUT).await?;
            let next = body::next_page(response.headers());
            body::parse_list(&body::read(response, MAX_LIST_BYTES).await?, found)?;
            let Some(next) = next else { return Ok(()) };
            let next = url.join(&next).ok().filter(|next| next.origin() == url.origin());
            let elsewhere = || failure(Scope::Table, "the list of ids goes on at another server");
            let next = next.ok_or_else(elsewhere)?;
            url.set_path(next.path());
            url.set_query(next.query());
            // The base URL's query may hold a key.
            for (name, value) in self.base.query_pairs() {
                if next.query_pairs().all(|(other, _)| other != name) {
                    url.query_pairs_mut().append_pair(&name, &value);
                }
            }
        }
        Err(failure(Scope::Table, "the pages of the list of ids have no end"))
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
    async fn load_one(&self, id: &[u8]) -> Result<Loaded, Failure> {
        let Some(template) = self.lookup.path.as_ref().filter(|_| self.may_name_a_row(id)) else {
            return Ok(Loaded::default());
        };
        let path = template.replace("{id}", &percent_encode(id, ENCODED).to_string());
        let (body, headers) = self.source.fetch(path).await?;
        let row = body.map(|body| self.row(body)).transpose()?.flatten();
        Ok(Loaded { retention: caching::retention(&headers), ..row.into() })
    }

    fn row(&self, body: Bytes) -> Result<Option<Row>, Failure> {
        if self.lookup.value.is_none() && self.lookup.shape == Shape::Json {
            return Ok(Some(Row::Value(body)));
        }
        let fields = Row::fields_of(&body).ok_or_else(|| {
            failure(Scope::Id, "`value` and `shape` need an answer that is a JSON object")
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
        Box::pin(try_join_all(ids.iter().map(|id| self.load_one(id))))
    }

    /// There is no request that every server would welcome, so none is sent.
    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// Without a list to ask for, any answer to `HEAD` shows that the server is there.
    fn probe(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async {
            let source = &*self.source;
            let answer = match &self.lookup.keys {
                Some(path) => source.get(source.url(path), source.timeout).await,
                None => source.client.head(source.base.clone()).send().await.map_err(failed),
            };
            answer.map(drop).map_err(|failure| failure.error)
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
            self.source.list(path, found).await.map_err(|failure| failure.error)
        })
    }

    fn follow(&self, _: Events) -> Option<Box<dyn Feed>> {
        None
    }
}

fn expect_ok(response: Response) -> Result<Response, Failure> {
    let status = response.status();
    let scope = match status.as_u16() {
        200 => return Ok(response),
        401 | 429 | 502..=504 => Scope::Server,
        408 | 500.. => Scope::Table,
        _ => Scope::Id,
    };
    let retry_after = caching::retry_after(response.headers()).filter(|_| scope != Scope::Id);
    Err(Failure { retry_after, ..failure(scope, format!("the server answered {status}")) })
}

fn failed(error: reqwest::Error) -> Failure {
    let scope = if error.is_connect() { Scope::Server } else { Scope::Table };
    failure(scope, explain(&error.without_url()))
}

fn failure(scope: Scope, message: impl Into<String>) -> Failure {
    scope.failure(Error::new(ErrorKind::Unavailable, message))
}
