//! Who is let in, and what a browser may do with the answers.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Failure, Site};
use crate::{
    config::Config,
    session::{Peer, Refusal, Visitor},
};

const CONFINING_HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub(super) async fn confine(request: HeaderMap, mut response: Response) -> Response {
    // A challenge would have the browser hold the page's own request behind a dialogue.
    let asks =
        response.status() == StatusCode::UNAUTHORIZED && !request.contains_key("x-requested-with");
    let challenge = ("www-authenticate", r#"Basic realm="Seawall", charset="UTF-8""#);
    for (name, value) in CONFINING_HEADERS.into_iter().chain(asks.then_some(challenge)) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Passes a request on with its [`Visitor`] and the watch.
pub(super) async fn admit(
    State(site): State<Site>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Result<impl IntoResponse, Failure> {
    let watch = site.watch()?;
    let host = request.headers().get(header::HOST).map(HeaderValue::as_bytes);
    if !host.is_some_and(|host| is_ours(host, &watch.shared.config.load())) {
        return Err(forbidden("the Host header names another server; see `http-hosts`"));
    }
    let credentials = basic_credentials(request.headers());
    let credentials = credentials.as_deref().map(name_and_password);
    let visitor = match Visitor::admit(watch.shared.clone(), peer, credentials) {
        Ok(visitor) if visitor.may_run(&[b"info"]) => visitor,
        // Asking, where the default user is open but may do little, lets a browser log in.
        Ok(_) if credentials.is_some() => return Err(forbidden("this user may not run INFO")),
        Err(Refusal::Barred(reason)) => return Err(forbidden(reason)),
        Ok(_) | Err(Refusal::NeedsCredentials) => {
            let reason = match credentials {
                Some(_) => "the name or the password is wrong, or the user is disabled\n",
                None => "this needs the name and password of a user who may run INFO\n",
            };
            return Err((StatusCode::UNAUTHORIZED, reason.into()));
        }
    };
    request.extensions_mut().insert(Arc::new(visitor));
    request.extensions_mut().insert(watch.clone());
    Ok(next.run(request).await)
}

pub(super) fn forbidden(reason: &str) -> Failure {
    (StatusCode::FORBIDDEN, format!("{reason}\n"))
}

/// A page from elsewhere can point its own name at this server, but it cannot be served from an
/// address or a name of ours.
fn is_ours(host: &[u8], config: &Config) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host();
    let listed = config.http_bind.iter().chain(&config.http_hosts);
    let mut ours = listed.map(|host| host.trim_start_matches('-')).chain(["localhost"]);
    !host.contains(&b'@')
        && (name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || ours.any(|ours| ours.eq_ignore_ascii_case(name)))
}

fn basic_credentials(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))
}

/// No name means the default user, as with `AUTH password`.
fn name_and_password(credentials: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = credentials.splitn(2, |byte| *byte == b':');
    let name = parts.next().filter(|name| !name.is_empty());
    (name.unwrap_or(b"default"), parts.next().unwrap_or_default())
}
