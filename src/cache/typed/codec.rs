//! How a typed value becomes bytes, and how those say which schema they are of.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::base::BoxError;

/// Turns values into bytes and back. Both may run under a lock, so they must not use the cache.
///
/// ```
/// use seawall::{BoxError, Codec};
///
/// struct Celsius;
///
/// impl Codec<f32> for Celsius {
///     fn encode(&self, degrees: &f32, out: &mut Vec<u8>) -> Result<(), BoxError> {
///         Ok(out.extend(degrees.to_le_bytes()))
///     }
///
///     fn decode(&self, bytes: &[u8]) -> Result<f32, BoxError> {
///         Ok(f32::from_le_bytes(bytes.try_into()?))
///     }
/// }
/// ```
pub trait Codec<V>: Send + Sync + 'static {
    /// Appends the value to `out`.
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError>;

    /// What `encode` would write, if the value has those bytes already. It saves a copy.
    fn as_encoded<'v>(&self, _value: &'v V) -> Option<&'v [u8]> {
        None
    }

    /// The value that `encode` wrote as `bytes`.
    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError>;

    /// The same for a long value, which a codec may keep without copying it.
    fn decode_shared(&self, bytes: Bytes) -> Result<V, BoxError> {
        self.decode(&bytes)
    }
}

/// The default codec. It writes the names of fields, so serde's attributes work as with JSON.
/// As there, `Some(None)` comes back as `None`.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessagePack;

impl<V: Serialize + DeserializeOwned> Codec<V> for MessagePack {
    #[inline]
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(rmp_serde::encode::write_named(out, value)?)
    }

    #[inline]
    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        Ok(rmp_serde::from_slice(bytes)?)
    }
}

/// For values that Redis clients read too, and for the rows of a SQL or HTTP source.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl<V: Serialize + DeserializeOwned> Codec<V> for Json {
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(serde_json::to_writer(out, value)?)
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// Keeps [`Bytes`], a `Vec<u8>` or a `String` as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

macro_rules! raw {
    ($($value:ty: $decode:expr $(, or $shared:ident)?;)+) => {$(
        impl Codec<$value> for Raw {
            #[inline]
            fn encode(&self, value: &$value, out: &mut Vec<u8>) -> Result<(), BoxError> {
                out.extend_from_slice(value.as_ref());
                Ok(())
            }

            #[inline]
            fn as_encoded<'v>(&self, value: &'v $value) -> Option<&'v [u8]> {
                Some(value.as_ref())
            }

            #[inline]
            fn decode(&self, bytes: &[u8]) -> Result<$value, BoxError> {
                $decode(bytes)
            }

            $(#[inline]
            fn decode_shared(&self, $shared: Bytes) -> Result<$value, BoxError> {
                Ok($shared)
            })?
        }
    )+};
}

raw! {
    Bytes: |bytes| Ok(Bytes::copy_from_slice(bytes)), or shared;
    Vec<u8>: |bytes| Ok(Vec::from(bytes));
    String: |bytes| Ok(str::from_utf8(bytes)?.to_owned());
}

/// Opens a value that has a version, which follows in four bytes. No text, JSON or MessagePack
/// starts so, and a value of version 0 needs no header unless it does.
const MAGIC: [u8; 3] = *b"\xc1SW";
/// Most values are encoded without growing their buffer.
const USUAL_VALUE_BYTES: usize = 256;

fn header(version: u32) -> impl Iterator<Item = u8> {
    MAGIC.into_iter().chain(version.to_le_bytes())
}

#[inline]
pub(super) fn encode<'v, V>(
    codec: &impl Codec<V>,
    version: u32,
    value: &'v V,
) -> Result<Cow<'v, [u8]>, BoxError> {
    if let Some(bytes) =
        codec.as_encoded(value).filter(|it| version == 0 && !it.starts_with(&MAGIC))
    {
        return Ok(bytes.into());
    }
    let mut out = Vec::with_capacity(USUAL_VALUE_BYTES);
    if version != 0 {
        out.extend(header(version));
    }
    codec.encode(value, &mut out)?;
    if version == 0 && out.starts_with(&MAGIC) {
        out.splice(..0, header(0));
    }
    Ok(out.into())
}

/// What the codec wrote, if the value is of this version.
#[inline]
pub(super) fn payload(version: u32, stored: &[u8]) -> Option<&[u8]> {
    match stored.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk) {
        Some((own, payload)) => (u32::from_le_bytes(*own) == version).then_some(payload),
        None => (version == 0).then_some(stored),
    }
}
