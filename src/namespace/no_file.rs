//! Takes the place of `file.rs` in a build that cannot read TOML.

use std::{path::Path, sync::Arc};

use super::Namespace;
use crate::base::Error;

#[derive(Clone)]
pub(crate) enum NamespacesFile {}

impl NamespacesFile {
    pub(crate) fn read(path: &Path, _memory_limit: u64) -> Result<Self, Error> {
        let path = path.display();
        Err(Error::config(format!("{path} needs a build with the `namespaces-file` feature")))
    }

    pub(crate) fn read_again(&self, _memory_limit: u64) -> Result<Self, Error> {
        match *self {}
    }

    pub(crate) fn namespaces(&self) -> std::iter::Empty<Arc<Namespace>> {
        match *self {}
    }
}
