use std::{fs, sync::Arc};

use fastrand::Rng;

use super::{Target, pick};
use crate::namespace::NamespacesFile;

/// A namespaces file is refused with a line number, or else gives the same objects when it is read
/// again. No runtime is running, so nothing can connect to the sources that it names.
pub const NAMESPACES: Target = Target { check, generate };

const MEMORY_LIMIT: u64 = 1 << 30;

fn generate(random: &mut Rng) -> Vec<u8> {
    const PERIODS: &str = "'2s' '0s' '1ns' '150ms' '500000000000years' 2";
    const SHARES: &str = "0.5 '50%' 0 1 1e-300 nan";
    const NUMBERS: &str = "0 1 16 65535 4294967295 9223372036854775807";
    const TEXTS: &str = r#"'id' '' '[0-9]+' '(a{99}){99}' '{"a":1}' '/u/{id}' 'SELECT$1'"#;
    let settings = |random: &mut Rng, groups: &[(&'static str, &'static str)]| -> String {
        let chosen = random.choose_multiple(groups.iter(), 2).into_iter();
        chosen
            .map(|&(name, value)| format!("{} = {}\n", pick(random, name), pick(random, value)))
            .collect()
    };
    let (url, lookup) = random
        .choice([
            ("postgres://u:p@localhost/d", "table = 't'"),
            ("mysql://u@localhost/d?a=b", "table = 's.t'\nshape = 'hash'"),
            ("postgres://localhost/d", "query = 'SELECT a FROM t WHERE a = $1'"),
            ("http://localhost/${NO}", "path = '/u/{id}'"),
            ("http://localhost", "path = '/u/{id}'"),
        ])
        .unwrap();
    let source = settings(
        random,
        &[
            ("timeout breaker_cooldown", PERIODS),
            ("max_concurrency max_qps", NUMBERS),
            ("breaker_failures", SHARES),
            ("tls", "'off' 'prefer'"),
            ("publication headers.a", TEXTS),
        ],
    );
    let namespace = settings(
        random,
        &[
            ("fresh_for stale_for stale_if_error null_for", PERIODS),
            ("jitter ttl_jitter false_positive", SHARES),
            ("db id_max_len client_miss_rate", NUMBERS),
            ("id_pattern fallback key value keys warm", TEXTS),
            ("id_range deny pin columns", "[1,9] [9,1] ['a','b'] []"),
            ("max_memory max_null_memory", "'64mb' '5%' 1 '99999999999gb'"),
            ("filter_sync", "'feed' 'none' 'writes'"),
        ],
    );
    format!("[sources.s]\nurl = '{url}'\n{source}[[namespaces]]\nprefix = 'u:'\nsource = 's'\n{lookup}\n{namespace}")
        .into()
}

/// Whether reading it could open a certificate, somewhere outside its own folder.
fn names_a_file(document: &toml::Table) -> bool {
    let sources = document.get("sources").and_then(toml::Value::as_table);
    sources.into_iter().flat_map(|sources| sources.values()).any(|source| {
        let url = source.get("url").and_then(toml::Value::as_str).unwrap_or_default();
        let parameters = url.split_once('?').map_or("", |(_, parameters)| parameters);
        let has_no_file_key =
            source.as_table().is_some_and(|it| !it.keys().any(|it| it.ends_with("_file")));
        !has_no_file_key
            || parameters.len() > "a=b".len()
            || (url.contains('$') && url.contains('?'))
    })
}

fn check(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    if text.parse().is_ok_and(|document| names_a_file(&document)) {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    match NamespacesFile::read(file.path(), MEMORY_LIMIT) {
        Ok(first) => {
            let second = first.read_again(MEMORY_LIMIT).unwrap();
            assert_eq!(first.namespaces().count(), second.namespaces().count());
            for namespace in second.namespaces() {
                assert!(first.namespaces().any(|known| Arc::ptr_eq(&known, &namespace)));
            }
        }
        Err(error) => assert!(error.to_string().contains(", line "), "{error}"),
    }
}
