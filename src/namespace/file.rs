//! The TOML file of sources and namespaces.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use super::{Amount, Binding, Consistency, FilterSync, Namespace, SourceBounds, SourceServer};
use crate::{
    base::{Error, number::parse_size},
    source::{
        Connector, Dependency, Endpoint, Lookup, Names, Period, Row, Shape, Share, SourceTable,
    },
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    sources: BTreeMap<String, Spanned<SourceTable>>,
    #[serde(default)]
    namespaces: Vec<Spanned<NamespaceTable>>,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct NamespaceTable {
    prefix: String,
    #[serde(default)]
    db: u16,
    source: Option<String>,
    table: Option<String>,
    #[serde(default)]
    key: Names,
    #[serde(default)]
    columns: Names,
    #[serde(rename = "where")]
    condition: Option<String>,
    query: Option<String>,
    #[serde(default)]
    depends_on: Vec<Dependency>,
    keys: Option<String>,
    path: Option<String>,
    value: Option<String>,
    #[serde(default)]
    shape: Shape,
    fresh_for: Option<Period>,
    stale_for: Option<Period>,
    stale_if_error: Option<Period>,
    null_for: Option<Period>,
    default_ttl: Option<Period>,
    time_to_idle: Option<Period>,
    jitter: Option<Share>,
    ttl_jitter: Option<Share>,
    false_positive: Option<Share>,
    #[serde(default)]
    filter_sync: FilterSync,
    #[serde(default)]
    consistency: Consistency,
    audit: Option<bool>,
    #[serde(default)]
    fill: Fill,
    id_pattern: Option<String>,
    id_range: Option<[i64; 2]>,
    id_max_len: Option<usize>,
    #[serde(default)]
    deny: Vec<Id>,
    client_miss_rate: Option<u32>,
    #[serde(default)]
    pin: Vec<Id>,
    warm: Option<Warm>,
    max_memory: Option<Amount>,
    max_null_memory: Option<Amount>,
    fallback: Option<String>,
}

/// Who gives a namespace's keys their values.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Fill {
    #[default]
    Source,
    Application,
}

/// An id, written as a string or as an integer.
#[derive(Clone, PartialEq)]
struct Id(String);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(from)? {
            toml::Value::String(id) => Ok(Self(id)),
            toml::Value::Integer(id) => Ok(Self(id.to_string())),
            _ => Err(de::Error::custom("expected an id: a string or an integer")),
        }
    }
}

impl AsRef<[u8]> for Id {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(untagged, expecting = "expected a list of ids, or a query that returns them")]
enum Warm {
    Ids(Vec<Id>),
    Query(String),
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let amount = match toml::Value::deserialize(from)? {
            toml::Value::Integer(bytes) => bytes.try_into().ok().map(Self::Bytes),
            toml::Value::String(size) if !size.ends_with('%') => {
                parse_size(&size.replace(' ', "")).map(Self::Bytes)
            }
            share => share.try_into().ok().map(|Share(share)| Self::Share(share)),
        };
        amount.ok_or_else(|| {
            de::Error::custom(r#"expected a size such as "64mb", or a share such as "5%""#)
        })
    }
}

#[derive(Clone)]
struct OpenSource {
    table: SourceTable,
    endpoint: Endpoint,
    connector: Connector,
    server: Arc<SourceServer>,
}

/// A namespaces file as it was last read.
#[derive(Clone)]
pub(crate) struct NamespacesFile {
    path: PathBuf,
    sources: BTreeMap<String, OpenSource>,
    namespaces: Vec<(NamespaceTable, Arc<Namespace>)>,
}

impl NamespacesFile {
    /// `memory_limit` is what shares of memory are shares of.
    pub(crate) fn read(path: &Path, memory_limit: u64) -> Result<Self, Error> {
        Self { path: path.into(), sources: BTreeMap::new(), namespaces: Vec::new() }
            .read_again(memory_limit)
    }

    /// Sources and namespaces that did not change are the same objects as before, and so keep
    /// their connections, feeds and filters.
    pub(crate) fn read_again(&self, memory_limit: u64) -> Result<Self, Error> {
        let text = std::fs::read_to_string(&self.path).map_err(|cause| {
            Error::config(format!("cannot read {}: {cause}", self.path.display()))
        })?;
        // The line itself is never shown: it may hold a password.
        let at = |offset: usize, message: &dyn std::fmt::Display| {
            let line =
                text.as_bytes()[..offset.min(text.len())].split(|&byte| byte == b'\n').count();
            Error::config(format!("{}, line {line}: {message}", self.path.display()))
        };
        let document: Document = toml::from_str(&text)
            .map_err(|error| at(error.span().map_or(0, |span| span.start), &error.message()))?;
        let mut next =
            Self { path: self.path.clone(), sources: BTreeMap::new(), namespaces: Vec::new() };
        for (name, table) in document.sources {
            let source = self.open_source(&name, table.get_ref());
            let source = source
                .map_err(|error| at(table.span().start, &format!("source {name}: {error}")))?;
            next.sources.insert(name, source);
        }
        for table in document.namespaces {
            let (start, table) = (table.span().start, table.into_inner());
            let server =
                |file: &Self| Some(Arc::as_ptr(&file.sources.get(table.source.as_ref()?)?.server));
            let known = self
                .namespaces
                .iter()
                .find(|(old, _)| *old == table && server(self) == server(&next));
            let namespace = match known {
                Some((_, namespace)) => namespace.clone(),
                None => {
                    Arc::new(next.build(&table, memory_limit).map_err(|error| at(start, &error))?)
                }
            };
            next.namespaces.push((table, namespace));
        }
        Ok(next)
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = Arc<Namespace>> {
        self.namespaces.iter().map(|(_, namespace)| namespace.clone())
    }

    fn open_source(&self, name: &str, table: &SourceTable) -> Result<OpenSource, Error> {
        let endpoint = Endpoint::new(table)?;
        if let Some(open) =
            self.sources.get(name).filter(|it| it.table == *table && it.endpoint == endpoint)
        {
            return Ok(open.clone());
        }
        let default = SourceBounds::default();
        let bounds = SourceBounds {
            timeout: table.timeout.map_or(default.timeout, |period| period.0),
            max_concurrency: table.max_concurrency.unwrap_or(default.max_concurrency),
            max_qps: table.max_qps.unwrap_or(default.max_qps),
            breaker_failures: table
                .breaker_failures
                .map_or(default.breaker_failures, |share| share.0),
            breaker_cooldown: table
                .breaker_cooldown
                .map_or(default.breaker_cooldown, |period| period.0),
        };
        bounds.mistake().map_or(Ok(()), |mistake| Err(Error::config(mistake)))?;
        let connector = Connector::new(name, &endpoint, bounds.max_concurrency, bounds.timeout)?;
        let server = Arc::new(SourceServer { name: name.into(), bounds });
        Ok(OpenSource { table: table.clone(), endpoint, connector, server })
    }

    fn build(&self, table: &NamespaceTable, memory_limit: u64) -> Result<Namespace, Error> {
        let named = |error: Error| Error::config(format!("namespace {:?}: {error}", table.prefix));
        let mut namespace =
            Namespace::new(&table.prefix).db(table.db).filter_sync(table.filter_sync);
        namespace = namespace.deny(&table.deny).pin(&table.pin).consistency(table.consistency);
        namespace.audits = table.audit.unwrap_or(true);
        namespace.is_filled_by_application = table.fill == Fill::Application;
        namespace = match &table.warm {
            Some(Warm::Ids(ids)) => namespace.warm(ids),
            Some(Warm::Query(query)) => Namespace { warm_query: Some(query.clone()), ..namespace },
            None => namespace,
        };
        macro_rules! set_if_given {
            ($($field:ident: $given:pat => $value:expr),+ $(,)?) => {$(
                if let Some($given) = &table.$field {
                    namespace = namespace.$field($value);
                }
            )+};
        }
        set_if_given! {
            fresh_for: period => period.0,
            stale_for: period => period.0,
            stale_if_error: period => period.0,
            null_for: period => period.0,
            default_ttl: period => period.0,
            time_to_idle: period => period.0,
            jitter: share => share.0,
            ttl_jitter: share => share.0,
            false_positive: share => share.0,
            id_pattern: pattern => pattern,
            id_range: [low, high] => *low..=*high,
            id_max_len: bytes => *bytes,
            client_miss_rate: rate => *rate,
            max_memory: amount => amount.of(memory_limit),
            fallback: value => value,
        }
        namespace.max_null_memory = table.max_null_memory.unwrap_or(Amount::DEFAULT_FOR_NULLS);
        if let (Some(fallback), Shape::Hash) = (&table.fallback, table.shape) {
            let not_object = r#"with shape = "hash", `fallback` must be a JSON object"#;
            let fields = Row::fields_of(fallback.as_bytes());
            namespace.fallback =
                Some(Row::Fields(fields.ok_or_else(|| named(Error::config(not_object)))?));
        }
        namespace.source = self.bind(table).map_err(named)?;
        namespace.validate()?;
        Ok(namespace)
    }

    fn bind(&self, namespace: &NamespaceTable) -> Result<Option<Binding>, Error> {
        let NamespaceTable {
            table,
            key,
            columns,
            condition,
            query,
            depends_on,
            keys,
            path,
            value,
            shape,
            ..
        } = namespace.clone();
        let lookup =
            Lookup { table, key, columns, condition, query, depends_on, keys, path, value, shape };
        let Some(name) = &namespace.source else {
            return match lookup == Lookup::default() {
                true => Ok(None),
                false => Err(Error::config("it says what to load, but names no `source`")),
            };
        };
        let undefined = || Error::config(format!("there is no [sources.{name}]"));
        let source = self.sources.get(name).ok_or_else(undefined)?;
        let backend = source.connector.backend(&lookup)?;
        if namespace.filter_sync == FilterSync::Feed && !backend.has_feed() {
            return Err(Error::config(r#"filter_sync = "feed" needs a SQL source"#));
        }
        let has_origin = lookup.table.is_some() || lookup.query.is_some() || lookup.path.is_some();
        if namespace.fill == Fill::Source && !has_origin {
            return Err(Error::config(r#"`depends_on` needs a `query`, or fill = "application""#));
        }
        if namespace.fill == Fill::Application && lookup.query.is_some() {
            return Err(Error::config(
                r#"fill = "application" loads nothing, so it takes no `query`"#,
            ));
        }
        let definition = lookup.definition(&source.endpoint);
        Ok(Some(Binding { server: source.server.clone(), backend, definition, shape }))
    }
}
