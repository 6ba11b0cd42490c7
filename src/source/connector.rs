//! Picks the driver for an endpoint.

use std::{sync::Arc, time::Duration};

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
    fn backend(self: Arc<Self>, lookup: &Lookup) -> Result<Arc<dyn Backend>, Error>;
}

impl Connector {
    /// Reads the TLS files but connects to nothing, so a source that is down delays nothing.
    pub(crate) fn new(
        name: &str,
        endpoint: &Endpoint,
        max_concurrency: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let _ = (max_concurrency, timeout);
        let feature = match endpoint.protocol {
            Protocol::Postgres => "postgres",
            Protocol::MySql => "mysql",
            Protocol::Http => "http-source",
        };
        Err(Error::config(format!("source {name} needs a build with the `{feature}` feature")))
    }

    /// Checks all that can be checked without asking the server.
    pub(crate) fn backend(&self, lookup: &Lookup) -> Result<Arc<dyn Backend>, Error> {
        lookup.validate(self.protocol)?;
        self.driver.clone().backend(lookup)
    }
}
