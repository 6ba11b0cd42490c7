//! What data can have that not every server which follows or succeeds us can load.

use std::fmt;

use super::{Dialect, encode::tag_for, format::tag};
use crate::keyspace::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    FieldExpiry,
    /// Idempotent producers, released entries, and trimming what is acknowledged.
    NewStreams,
    /// It needs a module, which only Redis 8 ships with.
    Json,
}

impl Feature {
    pub(crate) const ALL: [Self; 3] = [Self::FieldExpiry, Self::NewStreams, Self::Json];

    pub(crate) fn of(entry: &Entry) -> Option<Self> {
        match tag_for(entry, Dialect::Redis) {
            tag::EXPIRING_HASH => Some(Self::FieldExpiry),
            tag::STREAM_4 | tag::STREAM_5 => Some(Self::NewStreams),
            tag::MODULE => Some(Self::Json),
            _ => None,
        }
    }

    pub(crate) fn is_in(self, dialect: Dialect) -> bool {
        match dialect {
            Dialect::Redis => true,
            Dialect::Valkey => self == Self::FieldExpiry,
            Dialect::Redis7 => false,
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FieldExpiry => {
                "hash fields that expire, which need Valkey 9, or Redis 8 with repl-rdb-channel on"
            }
            Self::NewStreams => {
                "XNACK, IDMP, XCFGSET or ACKED, which need Redis 8.8 with repl-rdb-channel on"
            }
            Self::Json => "a JSON document, which needs Redis 8 with repl-rdb-channel on",
        })
    }
}
