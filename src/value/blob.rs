use std::ops::Deref;

const MAX_INLINE_BYTES: usize = 22;

/// Bytes of a fixed length, which need no allocation when there are few.
#[derive(Clone)]
pub(crate) enum Blob {
    Inline { length: u8, bytes: [u8; MAX_INLINE_BYTES] },
    Heap(Box<[u8]>),
}

impl Blob {
    #[inline]
    pub(crate) fn concat(parts: &[&[u8]]) -> Self {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        if length > MAX_INLINE_BYTES {
            return Self::Heap(parts.concat().into());
        }
        let (mut bytes, mut filled) = ([0; MAX_INLINE_BYTES], 0);
        for part in parts {
            bytes[filled..filled + part.len()].copy_from_slice(part);
            filled += part.len();
        }
        Self::Inline { length: length as u8, bytes }
    }
}

impl Deref for Blob {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline { length, bytes } => &bytes[..usize::from(*length)],
            Self::Heap(bytes) => bytes,
        }
    }
}
