//! What the caches hold. Each write makes its value anew, as a service would.

use std::sync::Arc;

use bytes::Bytes;
use seawall::{Codec, MessagePack, Raw};
use serde::{Deserialize, Serialize};

pub trait Values: Send + Sync + 'static {
    const NAME: &str;
    /// How many the caches hold when they are measured on hits.
    const KEYS: u64;
    /// Otherwise the aim is only not to be behind moka and foyer.
    const HAS_TARGETS: bool = false;
    const CODEC: Self::Codec;
    type Value: Send + Sync;
    type Codec: Codec<Self::Value>;
    /// What a cache of objects holds, so that a hit does not copy it.
    type Shared: From<Self::Value> + Clone + Send + Sync;

    fn make() -> Self::Value;
}

pub struct Blob<const BYTES: usize>;

impl<const BYTES: usize> Values for Blob<BYTES> {
    const NAME: &str = if BYTES == 64 { "64 B" } else { "4 KB" };
    const KEYS: u64 = if BYTES == 64 { 1_000_000 } else { 50_000 };
    const HAS_TARGETS: bool = BYTES == 64;
    const CODEC: Raw = Raw;
    type Value = Bytes;
    type Codec = Raw;
    type Shared = Bytes;

    fn make() -> Bytes {
        Bytes::copy_from_slice(std::hint::black_box(&const { [b'v'; BYTES] }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct User {
    id: u64,
    name: String,
    email: String,
    is_active: bool,
    score: f64,
}

impl Values for User {
    const NAME: &str = "struct";
    const KEYS: u64 = 1_000_000;
    const CODEC: MessagePack = MessagePack;
    type Value = Self;
    type Codec = MessagePack;
    type Shared = Arc<Self>;

    fn make() -> Self {
        let (name, email) = ("Ada Lovelace".into(), "ada.lovelace@example.com".into());
        Self { id: 1_234_567, name, email, is_active: true, score: 99.5 }
    }
}
