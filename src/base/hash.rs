use xxhash_rust::xxh3::xxh3_64_with_secret;

use super::{Error, ErrorKind};

/// Hashes keys under a random secret, so that clients cannot aim keys at one bucket, page or
/// filter block. A store keeps its secret: pages are laid out in hash order.
#[derive(Clone)]
pub(crate) struct KeyHasher {
    secret: [u8; Self::SECRET_BYTES],
}

impl KeyHasher {
    pub(crate) const SECRET_BYTES: usize = 192;

    pub(crate) fn random() -> Result<Self, Error> {
        let mut secret = [0; Self::SECRET_BYTES];
        getrandom::fill(&mut secret).map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot read the system's random source: {cause}"))
        })?;
        Ok(Self { secret })
    }

    pub(crate) fn with_secret(secret: [u8; Self::SECRET_BYTES]) -> Self {
        Self { secret }
    }

    pub(crate) fn secret(&self) -> &[u8; Self::SECRET_BYTES] {
        &self.secret
    }

    #[inline(always)]
    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_secret(key, &self.secret)
    }
}
