//! The numbers of the RDB format.

/// The newest versions we read: those of Redis 8.10 and of Valkey 9.
pub(super) const NEWEST_REDIS_VERSION: u16 = 15;
pub(super) const VALKEY_VERSION: u16 = 80;
/// That of Redis 7.0, which every later Redis and Valkey reads.
pub(super) const COMMON_VERSION: u16 = 10;
pub(super) const FIRST_VERSION_WITH_CHECKSUM: u16 = 5;

/// After version 11 Redis and Valkey gave different meanings to the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Redis,
    Valkey,
    /// Only written. It is what Redis 7.0 loads, in which a consumer has no time of its last success.
    Redis7,
}

impl Dialect {
    /// `None` for a version that we do not know.
    pub(super) fn of(version: u16) -> Option<Self> {
        match version {
            1..=NEWEST_REDIS_VERSION => Some(Self::Redis),
            VALKEY_VERSION => Some(Self::Valkey),
            _ => None,
        }
    }
}

/// The byte that says how a value is encoded.
pub(super) mod tag {
    pub const STRING: u8 = 0;
    pub const LIST: u8 = 1;
    pub const SET: u8 = 2;
    pub const ZSET_TEXT_SCORES: u8 = 3;
    pub const HASH: u8 = 4;
    pub const ZSET: u8 = 5;
    pub const MODULE_PRERELEASE: u8 = 6;
    pub const MODULE: u8 = 7;
    pub const HASH_ZIPMAP: u8 = 9;
    pub const LIST_ZIPLIST: u8 = 10;
    pub const SET_INTSET: u8 = 11;
    pub const ZSET_ZIPLIST: u8 = 12;
    pub const HASH_ZIPLIST: u8 = 13;
    pub const LIST_OF_ZIPLISTS: u8 = 14;
    pub const STREAM_1: u8 = 15;
    pub const HASH_LISTPACK: u8 = 16;
    pub const ZSET_LISTPACK: u8 = 17;
    pub const LIST_OF_LISTPACKS: u8 = 18;
    pub const STREAM_2: u8 = 19;
    pub const SET_LISTPACK: u8 = 20;
    pub const STREAM_3: u8 = 21;
    pub const VALKEY_EXPIRING_HASH: u8 = 22;
    pub const EXPIRING_HASH_PRERELEASE: u8 = 22;
    pub const EXPIRING_HASH_LISTPACK_PRERELEASE: u8 = 23;
    pub const EXPIRING_HASH: u8 = 24;
    pub const EXPIRING_HASH_LISTPACK: u8 = 25;
    pub const STREAM_4: u8 = 26;
    pub const STREAM_5: u8 = 27;
    pub const ARRAY: u8 = 28;
    pub const TEMPLATE_LISTPACK: u8 = 29;
    pub const TEMPLATE_LISTPACK_BY_ID: u8 = 30;
    pub const TEMPLATE_ARRAY: u8 = 31;
    pub const TEMPLATE_ARRAY_BY_ID: u8 = 32;
    /// A type that Redis lacks, in our own stored encoding.
    pub const SEAWALL: u8 = 200;
}

/// The bytes that start anything but a key.
pub(super) mod opcode {
    pub const TEMPLATE: u8 = 242;
    /// Redis: what modules attached to the next key. Valkey: a slot that is being imported.
    pub const KEY_METADATA_OR_SLOT_IMPORT: u8 = 243;
    pub const SLOT_SIZES: u8 = 244;
    pub const LIBRARY: u8 = 245;
    pub const LIBRARY_PRERELEASE: u8 = 246;
    pub const MODULE_DATA: u8 = 247;
    pub const IDLE_SECONDS: u8 = 248;
    pub const FREQUENCY: u8 = 249;
    pub const AUX: u8 = 250;
    pub const TABLE_SIZES: u8 = 251;
    pub const DEADLINE_MILLIS: u8 = 252;
    pub const DEADLINE_SECONDS: u8 = 253;
    pub const SELECT: u8 = 254;
    pub const END: u8 = 255;
}

/// The first byte of a length, where it is not the length's own high bits.
pub(super) mod prefix {
    pub const LENGTH_14: u8 = 0x40;
    pub const LENGTH_32: u8 = 0x80;
    pub const LENGTH_64: u8 = 0x81;
    pub const INT_8: u8 = 0xc0;
    pub const INT_16: u8 = 0xc1;
    pub const INT_32: u8 = 0xc2;
    pub const LZF: u8 = 0xc3;
}

pub(super) const CHECKSUM: crc_fast::CrcAlgorithm = crc_fast::CrcAlgorithm::Crc64Redis;

/// -1, as a moment.
pub(super) const NEVER: u64 = u64::MAX;

/// Auxiliary fields of our own, which Redis passes over.
pub(super) mod aux {
    /// Marks a file that Seawall wrote.
    pub const WRITER: &[u8] = b"seawall-ver";
    /// The next key is a copy: its logical deadline, then its namespace's fingerprint.
    pub const COPY: &[u8] = b"seawall-copy";
    /// A whole key of a type that Redis lacks.
    pub const OWN_KEY: &[u8] = b"seawall-key";
}
