//! Picks the driver for an endpoint.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use super::{Backend, Endpoint, Lookup, endpoint::Protocol};
use crate::base::Error;

/// One source's connections, which all its namespaces share.
#[derive(Clone)]
pub(crate) struct Connector {
    protocol: Protocol,
    driver: Arc<dyn Driver>,
}

pub(super) trait Driver: Send + Sync {
    /// `lookup` has passed [`Lookup::validate`].
    fn backend(self: Arc<Self>, lookup: &Lookup) -> Arc<dyn Backend>;

    /// The tables with these names, or without any, all that we may read.
    fn outline<'a>(&'a self, _: &'a [String]) -> BoxFuture<'a, Result<Vec<Outline>, Error>> {
        Box::pin(async { Err(Error::config("only a SQL source has tables")) })
    }
}

/// What it takes to write a namespace for a table.
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub(crate) struct Outline {
    /// As the field `table` takes it.
    pub table: String,
    pub primary_key: Vec<String>,
    pub columns: Vec<String>,
}

impl Connector {
    /// Reads the TLS files but connects to nothing, so a source that is down delays nothing.
    pub(crate) fn new(
        name: &str,
        endpoint: &Endpoint,
        max_concurrency: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let _ = (max_concurrency, timeout); // Unused in a build without any driver.
        let lacking = |feature| format!("source {name} needs a build with the `{feature}` feature");
        let driver: Result<Arc<dyn Driver>, &str> = match endpoint.protocol {
            #[cfg(feature = "postgres")]
            Protocol::Postgres => {
                type Source = super::sql::SqlSource<super::postgres::Postgres>;
                Ok(Arc::new(Source::new(endpoint, max_concurrency, timeout)?))
            }
            #[cfg(not(feature = "postgres"))]
            Protocol::Postgres => Err("postgres"),
            #[cfg(feature = "mysql")]
            Protocol::MySql => {
                type Source = super::sql::SqlSource<super::mysql::MySql>;
                Ok(Arc::new(Source::new(endpoint, max_concurrency, timeout)?))
            }
            #[cfg(not(feature = "mysql"))]
            Protocol::MySql => Err("mysql"),
            #[cfg(feature = "http-source")]
            Protocol::Http => {
                Ok(Arc::new(super::http::Http::new(endpoint, max_concurrency, timeout)?))
            }
            #[cfg(not(feature = "http-source"))]
            Protocol::Http => Err("http-source"),
        };
        let driver = driver.map_err(|feature| Error::config(lacking(feature)))?;
        Ok(Self { protocol: endpoint.protocol, driver })
    }

    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) async fn outline(&self, tables: &[String]) -> Result<Vec<Outline>, Error> {
        self.driver.outline(tables).await
    }

    /// Checks all that can be checked without asking the server.
    pub(crate) fn backend(&self, lookup: &Lookup) -> Result<Arc<dyn Backend>, Error> {
        lookup.validate(self.protocol)?;
        Ok(self.driver.clone().backend(lookup))
    }
}
