//! From an entry to the caller's value, with as little as possible done under the shard's lock.

use bytes::Bytes;

use crate::{base::Error, engine::TxError, keyspace::Entry, value::Value};

/// How a handle reads stored bytes. `None` means that they are of another version.
pub(super) trait Decoder {
    type Value;

    fn decode(&self, stored: &[u8]) -> Result<Option<Self::Value>, Error>;
    fn decode_shared(&self, stored: Bytes) -> Result<Option<Self::Value>, Error>;
}

/// That of [`Cache`](super::Cache) itself.
pub(super) struct AsBytes;

impl Decoder for AsBytes {
    type Value = Bytes;

    #[inline]
    fn decode(&self, stored: &[u8]) -> Result<Option<Bytes>, Error> {
        Ok(Some(Bytes::copy_from_slice(stored)))
    }

    #[inline]
    fn decode_shared(&self, stored: Bytes) -> Result<Option<Bytes>, Error> {
        Ok(Some(stored))
    }
}

/// A short value is decoded where it lies, and a long one after the lock is let go.
pub(super) enum Found<V> {
    Short(Result<Option<V>, Error>),
    Long(Bytes),
}

impl<V> Found<V> {
    #[inline(always)]
    pub(super) fn in_entry(
        entry: &Entry,
        decoder: &impl Decoder<Value = V>,
    ) -> Result<Self, TxError> {
        match entry.object() {
            Some(Value::String(long)) => Ok(Self::Long(long.shared().clone())),
            _ => Ok(Self::Short(decoder.decode(entry.text().ok_or(TxError::WrongType)?))),
        }
    }

    #[inline(always)]
    pub(super) fn decode(self, decoder: &impl Decoder<Value = V>) -> Result<Option<V>, Error> {
        match self {
            Self::Short(decoded) => decoded,
            Self::Long(bytes) => decoder.decode_shared(bytes),
        }
    }
}
