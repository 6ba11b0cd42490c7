//! What RFC 9111 asks of a shared cache: how long an answer may be kept, and how to revalidate it.
//!
//! The credentials in a request are the cache's own and the same for all its clients, so an
//! `Authorization` header does not make an answer private.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use reqwest::header::{
    AGE, CACHE_CONTROL, DATE, ETAG, EXPIRES, HeaderMap, HeaderName, HeaderValue, IF_MODIFIED_SINCE,
    IF_NONE_MATCH, LAST_MODIFIED, RETRY_AFTER, VARY,
};

use crate::source::Retention;

/// The size of each of the two generations of [`Revalidatable`] answers.
const GENERATION_BYTES: usize = 8 << 20;
/// What an answer takes beside its path and its body.
const OVERHEAD_BYTES: usize = 1024;
/// A server that asks for a longer pause is tried again after this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// The greatest number of seconds that a cache need understand.
const MAX_SECONDS: u64 = 1 << 31;

/// The members of a header that is a list.
pub(super) fn members(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines =
        headers.get_all(name).into_iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
    lines.flat_map(|line| line.split(',')).map(str::trim).filter(|member| !member.is_empty())
}

/// The argument of a `Cache-Control` directive, which is empty if it has none.
fn directive<'a>(headers: &'a HeaderMap, wanted: &str) -> Option<&'a str> {
    members(headers, CACHE_CONTROL).find_map(|member| {
        let (name, argument) = member.split_once('=').unwrap_or((member, ""));
        name.trim().eq_ignore_ascii_case(wanted).then(|| argument.trim().trim_matches('"'))
    })
}

fn seconds(text: &str) -> Option<Duration> {
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| Duration::from_secs(text.parse().unwrap_or(MAX_SECONDS).min(MAX_SECONDS)))
}

fn date(headers: &HeaderMap, name: HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(headers.get(name)?.to_str().ok()?).ok()
}

/// How long after the answer was made the date in `name` is, by the server's own clock.
fn time_until(headers: &HeaderMap, name: HeaderName) -> Option<Duration> {
    let now = date(headers, DATE).unwrap_or_else(SystemTime::now);
    Some(date(headers, name)?.duration_since(now).unwrap_or_default())
}

/// With an argument, `private` and `no-cache` concern only headers, of which none is served.
fn may_store(headers: &HeaderMap) -> bool {
    directive(headers, "no-store").is_none() && directive(headers, "private") != Some("")
}

pub(super) fn retention(headers: &HeaderMap) -> Retention {
    let varies_freely = members(headers, VARY).any(|member| member == "*");
    if !may_store(headers) || varies_freely || directive(headers, "no-cache") == Some("") {
        return Retention::NoStore;
    }
    // A lifetime that cannot be read has passed.
    let lifetime = match directive(headers, "s-maxage").or_else(|| directive(headers, "max-age")) {
        Some(text) => seconds(text),
        None if headers.contains_key(EXPIRES) => time_until(headers, EXPIRES),
        None => return Retention::Unspecified,
    };
    let age = members(headers, AGE).next().and_then(seconds).unwrap_or_default();
    let left = lifetime.unwrap_or_default().saturating_sub(age);
    let never_stale = ["must-revalidate", "proxy-revalidate", "s-maxage"];
    match never_stale.iter().any(|name| directive(headers, name).is_some()) {
        true => Retention::ValidFor(left),
        false => Retention::FreshFor(left),
    }
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let pause = seconds(headers.get(RETRY_AFTER)?.to_str().ok()?);
    Some(pause.or_else(|| time_until(headers, RETRY_AFTER))?.min(MAX_RETRY_AFTER))
}

/// A body, and the headers that say how to cache it.
#[derive(Clone)]
pub(super) struct Answer {
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub fn new(headers: &HeaderMap, body: Bytes) -> Self {
        Self { headers: HeaderMap::new(), body }.confirmed_by(headers)
    }

    /// Takes in the headers of a `304 Not Modified`.
    pub fn confirmed_by(mut self, headers: &HeaderMap) -> Self {
        self.headers.remove(AGE);
        for name in [AGE, CACHE_CONTROL, DATE, ETAG, EXPIRES, LAST_MODIFIED, VARY] {
            if headers.contains_key(&name) {
                self.headers.remove(&name);
            }
            // A clone would keep the connection's whole buffer alive.
            let copies =
                headers.get_all(&name).iter().map(|it| HeaderValue::from_bytes(it.as_bytes()));
            copies.flatten().for_each(|copy| _ = self.headers.append(&name, copy));
        }
        self
    }

    /// The header that asks whether this answer still holds.
    pub fn condition(&self) -> Option<(HeaderName, HeaderValue)> {
        if let Some(tag) = self.headers.get(ETAG) {
            return Some((IF_NONE_MATCH, tag.clone()));
        }
        // A second change within the same second would leave the date as it is.
        let is_settled = date(&self.headers, LAST_MODIFIED)? < date(&self.headers, DATE)?;
        is_settled.then(|| (IF_MODIFIED_SINCE, self.headers[LAST_MODIFIED].clone()))
    }
}

/// Recent answers that have a validator, by path. One that has been dropped is fetched whole.
#[derive(Default)]
pub(super) struct Revalidatable {
    young: HashMap<String, Answer>,
    young_bytes: usize,
    old: HashMap<String, Answer>,
}

impl Revalidatable {
    pub fn take(&mut self, path: &str) -> Option<Answer> {
        let young = self.young.remove(path);
        self.young_bytes -= young.as_ref().map_or(0, |answer| size(path, answer));
        young.or(self.old.remove(path))
    }

    pub fn offer(&mut self, path: String, answer: Answer) {
        self.take(&path);
        let bytes = size(&path, &answer);
        if bytes > GENERATION_BYTES || !may_store(&answer.headers) || answer.condition().is_none() {
            return;
        }
        if self.young_bytes + bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        self.young_bytes += bytes;
        self.young.insert(path, answer);
    }
}

fn size(path: &str, answer: &Answer) -> usize {
    path.len() + answer.body.len() + OVERHEAD_BYTES
}

#[cfg(test)]
mod tests {
    use super::{Retention::*, *};

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.lines().filter_map(|line| line.split_once(": "));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn an_answer_is_kept_as_its_headers_allow() {
        let time = Duration::from_secs;
        let dated = "date: Mon, 04 Jan 2027 10:00:00 GMT";
        for (lines, expected) in [
            ("", Unspecified),
            ("cache-control: public\ncache-control: max-age=5, No-Store", NoStore),
            ("cache-control: private, max-age=5", NoStore),
            ("cache-control: private=\"set-cookie\", max-age=\"5\"", FreshFor(time(5))),
            ("cache-control: no-cache", NoStore),
            ("vary: accept, *", NoStore),
            ("cache-control: max-age=60\nage: 45", FreshFor(time(15))),
            ("cache-control: max-age=60, s-maxage=9", ValidFor(time(9))),
            ("cache-control: max-age=-1, must-revalidate", ValidFor(time(0))),
            ("cache-control: max-age=99999999999999999999999", FreshFor(time(MAX_SECONDS))),
            (&format!("{dated}\nexpires: Mon, 04 Jan 2027 10:01:00 GMT"), FreshFor(time(60))),
            ("expires: 0", FreshFor(time(0))),
        ] {
            assert_eq!(retention(&headers(lines)), expected, "{lines}");
        }
        let later = format!("{dated}\nretry-after: Mon, 04 Jan 2027 10:00:07 GMT");
        assert_eq!(retry_after(&headers(&later)), Some(time(7)));
        assert_eq!(retry_after(&headers("retry-after: 86400")), Some(MAX_RETRY_AFTER));
    }

    #[test]
    fn answers_for_revalidation_stay_within_their_bound() {
        let mut kept = Revalidatable::default();
        let answer = Answer::new(&headers("etag: \"1\""), vec![0; 1 << 20].into());
        (0..100).for_each(|n| kept.offer(n.to_string(), answer.clone()));
        assert!(kept.young.len() + kept.old.len() <= (2 * GENERATION_BYTES) >> 20);
        assert!(kept.take("99").is_some());
        kept.offer("secret".into(), answer.confirmed_by(&headers("cache-control: no-store")));
        assert!(kept.take("secret").is_none());
    }
}
