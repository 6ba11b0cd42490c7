//! Reads answers: their content coding, and lists of ids with their pages.

use std::{io::Read, sync::LazyLock};

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use regex::Regex;
use reqwest::{
    Response,
    header::{CONTENT_ENCODING, HeaderMap, LINK},
};
use serde_json::value::RawValue;

use super::{caching::members, failed, failure};
use crate::source::{Failure, Found, Scope, row::json_text};

/// The content of `response`, which may have `max_bytes` both before and after decoding.
pub(super) async fn read(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, Failure> {
    let too_long = || failure(Scope::Id, format!("the answer is over {} MB", max_bytes >> 20));
    let codings: Vec<_> =
        members(response.headers(), CONTENT_ENCODING).map(str::to_ascii_lowercase).collect();
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        // The length is that of what is still to come, where the server has announced it.
        let coming = response.content_length().unwrap_or(0);
        if coming.saturating_add((body.len() + chunk.len()) as u64) > max_bytes as u64 {
            return Err(too_long());
        }
        body.extend_from_slice(&chunk);
    }
    for coding in codings.into_iter().rev().filter(|coding| coding != "identity") {
        let decoded = tokio::task::spawn_blocking(move || decode(&coding, &body, max_bytes + 1));
        let decoded = decoded.await.map_err(std::io::Error::other).flatten();
        body = decoded
            .map_err(|why| failure(Scope::Id, format!("cannot decode the answer: {why}")))?;
        if body.len() > max_bytes {
            return Err(too_long());
        }
    }
    body.shrink_to_fit();
    Ok(body)
}

fn decode(coding: &str, body: &[u8], max_bytes: usize) -> std::io::Result<Vec<u8>> {
    let decoder: Box<dyn Read> = match coding {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(body)),
        "deflate" => Box::new(ZlibDecoder::new(body)),
        _ => return Err(std::io::Error::other(format!("we did not ask for {coding:?}"))),
    };
    let mut decoded = Vec::new();
    decoder.take(max_bytes as u64).read_to_end(&mut decoded)?;
    Ok(decoded)
}

/// The target of a `Link` with the relation `next`, as in RFC 8288.
pub(super) fn next_page(headers: &HeaderMap) -> Option<String> {
    static NEXT: LazyLock<Regex> = LazyLock::new(|| {
        let relation = r#"next(?:$|[\s;,])|"(?:[^"]*\s)?next(?:\s[^"]*)?""#;
        let link = format!(r#"(?i)<([^>]*)>(?:"[^"]*"|[^,"])*?;\s*rel\s*=\s*(?:{relation})"#);
        Regex::new(&link).expect("a valid pattern")
    });
    let mut lines = headers.get_all(LINK).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
    lines.find_map(|line| Some(NEXT.captures(&line)?[1].to_owned()))
}

/// Reads a JSON array of strings and numbers, or one id a line. A JSON object or a web page is
/// refused: taken for a list, it would make the filter deny every real id.
pub(super) fn parse_list(body: &[u8], found: Found<'_>) -> Result<(), Failure> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let malformed =
        || failure(Scope::Table, "a list of ids must be a JSON array of them, or one id a line");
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_page_is_found_among_other_links() {
        for (line, expected) in [
            (r#"</a>; rel="prev", </b?c,d>; title="x, y"; rel="last next""#, Some("/b?c,d")),
            ("</a>;REL=next", Some("/a")),
            (r#"</a>; rel="next-archive"; title="; rel=next ""#, None),
        ] {
            let headers = HeaderMap::from_iter([(LINK, line.parse().unwrap())]);
            assert_eq!(next_page(&headers).as_deref(), expected, "{line}");
        }
    }
}
