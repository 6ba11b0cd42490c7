//! `seawall init`: prints a namespaces file for a database's tables.

use std::{fmt::Write, process::ExitCode, sync::LazyLock, time::Duration};

use regex::Regex;

use super::program::print;
use crate::{
    base::Error,
    source::{Connector, Endpoint, Lookup, Names, Outline, Script, SourceTable},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const SOURCE: &str = "db";
const PASSWORD_VARIABLE: &str = "DB_PASSWORD";

pub(super) fn run(arguments: &[String]) -> Result<ExitCode, Error> {
    let Some((url, tables)) = arguments.split_first().filter(|(url, _)| !url.starts_with('-'))
    else {
        return Err(Error::config("usage: seawall init URL [TABLE ...]"));
    };
    let runtime =
        tokio::runtime::Runtime::new().map_err(|cause| Error::io("cannot start", cause))?;
    Ok(print(&runtime.block_on(file(url, tables))?))
}

async fn file(url: &str, tables: &[String]) -> Result<String, Error> {
    let endpoint = Endpoint::new(&SourceTable { url: url.into(), ..SourceTable::default() })?;
    let connector = Connector::new(SOURCE, &endpoint, 1, TIMEOUT)?;
    let outlines = connector.outline(tables).await?;
    if outlines.is_empty() {
        return Err(Error::config(format!(
            "{} has no table that this user may read",
            endpoint.identity()
        )));
    }
    let shown = without_password(url);
    let mut text = comment(&format!("Namespaces for {}. To try them:", endpoint.identity()));
    text += &comment("  seawall --namespaces THIS_FILE --check-config");
    if shown != url {
        text += &comment(&format!(
            "The password is left out: put it in the variable {PASSWORD_VARIABLE}."
        ));
    }
    let _ = writeln!(text, "\n[sources.{SOURCE}]\nurl = {}", string(&shown));

    let mut script = Script::default();
    for outline in outlines {
        let (section, lookup) = namespace(outline);
        text += &format!("\n{section}");
        if let Some(lookup) = lookup {
            script.merge(connector.backend(&lookup)?.advise().await.script);
        }
    }
    if !script.is_empty() {
        text += &format!(
            "\n{}",
            comment("For a change feed, run this in the database as an administrator:")
        );
        text.extend(script.lines().iter().map(|line| comment(&format!("  {line}"))));
    }
    Ok(text)
}

/// The section for one table, and its lookup unless the table is left out.
fn namespace(Outline { table, primary_key, columns }: Outline) -> (String, Option<Lookup>) {
    if primary_key.is_empty() {
        return (
            comment(&format!("{table} is left out: it has no primary key, so it needs a `key`.")),
            None,
        );
    }
    if primary_key.iter().any(|column| suggests_secret(column)) {
        return (
            comment(&format!("{table} is left out: the name of its key suggests a secret.")),
            None,
        );
    }
    let prefix = format!("{}:", table.replace(['"', '`'], ""));
    let id: Vec<_> = primary_key.iter().map(|column| format!("<{column}>")).collect();
    let mut text = comment(&format!("GET {prefix}{}", id.join(":")));
    let _ = writeln!(text, "[[namespaces]]\nprefix = {}", string(&prefix));
    let _ = writeln!(text, "source = {}\ntable = {}", string(SOURCE), string(&table));
    let (secrets, mut served): (Vec<_>, Vec<_>) =
        columns.into_iter().partition(|it| suggests_secret(it));
    if secrets.is_empty() {
        served.clear();
    } else {
        text += &comment(&format!(
            "Left out, since their names suggest secrets: {}",
            secrets.join(", ")
        ));
        let names: Vec<_> = served.iter().map(|name| string(name)).collect();
        let _ = writeln!(text, "columns = [{}]", names.join(", "));
    }
    (text, Some(Lookup { table: Some(table), columns: Names(served), ..Lookup::default() }))
}

fn suggests_secret(column: &str) -> bool {
    static SECRET: LazyLock<Regex> = LazyLock::new(|| {
        let anywhere = "pass(word|wd|phrase|code|port)|secret|token|credential|encrypted|\
                        (api|private|access|session|signing|license|auth)_?key|(card|account)_?(number|no$)|\
                        credit_?card|social_?security|(recovery|backup|reset)_?code|security_?(answer|stamp)";
        let words = "pass|pw|pwd|hash|digest|salt|pin|t?otp|mfa|ssn|cvv|cvc|iban|jwt";
        Regex::new(&format!("{anywhere}|(^|[^a-z])({words})($|[^a-z])")).expect("a valid pattern")
    });
    static HUMP: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("([a-z])([A-Z])").expect("a valid pattern"));
    SECRET.is_match(&HUMP.replace_all(column, "${1}_$2").to_lowercase())
}

/// A password that comes from a variable already stays as it is.
fn without_password(url: &str) -> String {
    static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(://[^:/?]*:)([^/?]*)(@)|([?&]password=)([^&]*)").expect("a valid pattern")
    });
    let replaced = PASSWORD.replace_all(url, |found: &regex::Captures<'_>| {
        let part = |place| found.get(place).map_or("", |part| part.as_str());
        let password = format!("{}{}", part(2), part(5));
        match password.starts_with("${") && password.ends_with('}') {
            true => found[0].to_owned(),
            false => format!("{}{}${{{PASSWORD_VARIABLE}}}{}", part(1), part(4), part(3)),
        }
    });
    replaced.into_owned()
}

/// A name may hold a line break, which would end the comment.
fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

/// JSON's strings are TOML's too.
fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_by_their_names() {
        let secrets = [
            "password_hash",
            "PasswordDigest",
            "apiKey",
            "reset_token",
            "ssn",
            "userPin",
            "card_number",
        ];
        assert_eq!(secrets.into_iter().find(|name| !suggests_secret(name)), None);
        let others = ["id", "email", "shipping", "passenger", "hashtag", "key", "author"];
        assert_eq!(others.into_iter().find(|name| suggests_secret(name)), None);
    }

    #[test]
    fn no_password_is_printed() {
        for (url, expected) in [
            ("postgres://app:s3:c@r@db:5432/shop", "postgres://app:${DB_PASSWORD}@db:5432/shop"),
            (
                "postgres://db:1/shop?password=s3cr&user=a",
                "postgres://db:1/shop?password=${DB_PASSWORD}&user=a",
            ),
            ("mysql://app:${MINE}@db/shop", "mysql://app:${MINE}@db/shop"),
        ] {
            assert_eq!(without_password(url), expected);
        }
    }
}
