//! `${VAR}` in the fields of a source.

use std::path::PathBuf;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::base::Error;

pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Variables among the credentials are percent-encoded, so that any password works as it is.
pub(super) fn expand_url(template: &str, variables: Variables<'_>) -> Result<String, Error> {
    let credentials_end = template.find("://").and_then(|scheme_end| {
        let start = scheme_end + "://".len();
        Some(start + template[start..].split(['/', '?']).next()?.rfind('@')?)
    });
    let (credentials, rest) = template.split_at(credentials_end.unwrap_or(0));
    let encode = |value: &str| utf8_percent_encode(value, NON_ALPHANUMERIC).to_string();
    Ok(expand(credentials, variables, encode)? + &expand(rest, variables, str::to_owned)?)
}

pub(super) fn expand(
    template: &str,
    variables: Variables<'_>,
    encode: impl Fn(&str) -> String,
) -> Result<String, Error> {
    let mut pieces = template.split("${");
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) =
            piece.split_once('}').ok_or_else(|| Error::config("a `${` lacks its `}`"))?;
        let unset = || Error::config(format!("the environment variable {name} is not set"));
        expanded += &encode(&variables(name).ok_or_else(unset)?);
        expanded += rest;
    }
    Ok(expanded)
}

pub(super) fn expand_path(
    path: &Option<PathBuf>,
    variables: Variables<'_>,
) -> Result<Option<PathBuf>, Error> {
    let expanded = path.as_ref().map(|it| expand(&it.to_string_lossy(), variables, str::to_owned));
    Ok(expanded.transpose()?.map(PathBuf::from))
}
