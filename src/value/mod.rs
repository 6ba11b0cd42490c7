//! What a key can hold, apart from short strings, which live inside their entry.
//!
//! A type implements [`Object`] and gets one row in `objects!`. That is all that the journal,
//! the store and replicas know of it: a whole encoding, and patches that say what changed.

mod blob;
pub(crate) mod filter;
pub(crate) mod geo;
mod hash;
pub(crate) mod hyperloglog;
pub(crate) mod inline;
pub(crate) mod json;
mod list;
mod order;
pub(crate) mod packed;
pub(crate) mod paging;
mod patch;
mod prefetch;
mod rope;
mod set;
mod sorted_set;
pub(crate) mod stream;
mod string;
mod table;
#[cfg(test)]
pub(crate) mod testing;

use crate::base::{
    Millis,
    codec::{Corrupt, Reader},
};
pub(crate) use blob::Blob;
pub(crate) use hash::{Field, Hash};
pub(crate) use list::{End, List};
pub(crate) use packed::Element;
use paging::Pages;
pub(crate) use patch::{Operand, Operands, Operation, Patch, operations};
pub(crate) use prefetch::{Aim, prefetch_pages};
pub(crate) use rope::{Rope, Text};
pub(crate) use set::Set;
pub(crate) use sorted_set::SortedSet;
pub(crate) use stream::Stream;
pub(crate) use string::LongString;

/// A type of value. Every method that changes one takes a [`Patch`] and records the outcome in it.
pub(crate) trait Object: Sized + Clone + Send {
    /// What `TYPE` answers.
    const TYPE_NAME: &'static str;
    /// The Redis command for each operation code of this type's patches, up to where the key goes.
    /// Codes are stored, so this list only ever grows at its end.
    const OPERATIONS: &'static [&'static str];

    /// Appends the whole value. This is a stored format.
    fn encode(&self, out: &mut Vec<u8>);

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt>;

    /// Does again what one recorded operation did. It reads neither the clock nor randomness.
    fn replay(&mut self, operation: Operation<'_>) -> Result<(), Corrupt>;

    /// Memory held beyond `size_of::<Self>()`, in constant time. Paged trees are counted apart.
    fn heap_bytes(&self) -> usize;

    /// Whether the key goes away, as it does with the last element of most collections.
    fn ends_key(&self) -> bool;

    /// What `OBJECT ENCODING` answers.
    fn encoding(&self) -> &'static str;

    /// Starts loading what its entry points to, and says whether [`prefetch_pages`] would load more.
    fn prefetch(&self) -> bool {
        false
    }

    /// The earliest moment after which a part, such as a hash field, has expired. Constant time.
    fn next_deadline(&self) -> Option<Millis> {
        None
    }

    /// Removes up to `most` of the parts whose deadline is before `now`.
    fn expire_parts(&mut self, _now: Millis, _most: usize, _patch: &mut Patch<'_>) {}

    /// The parts of it that can be [paged](paging).
    fn trees(&self) -> Trees<&dyn Pages> {
        [None, None]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        [None, None]
    }
}

pub(crate) type Trees<T> = [Option<T>; 2];

impl Value {
    /// Whether any of it may be on disk. Its encoding then only refers to that, and a clone is cheap.
    pub(crate) fn is_paged(&self) -> bool {
        self.trees().any(Pages::is_paged)
    }

    /// The size of its paged parts, wherever they are.
    pub(crate) fn paged_bytes(&self) -> u64 {
        self.trees().filter(|tree| tree.is_paged()).map(Pages::bytes).sum()
    }
}

/// An [`Object`] as a variant of [`Value`].
pub(crate) trait Variant: Object + Into<Value> {
    const KIND: Kind;

    fn of(value: &Value) -> Option<&Self>;
    fn of_mut(value: &mut Value) -> Option<&mut Self>;
}

macro_rules! objects {
    ($($code:literal => $variant:ident($object:ty),)+) => {
        #[derive(Clone)]
        pub(crate) enum Value {
            $($variant($object),)+
        }

        /// Which variant of [`Value`]. The numbers are stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub(crate) enum Kind {
            $($variant = $code,)+
        }

        impl Kind {
            pub(crate) fn from_code(code: u8) -> Result<Self, Corrupt> {
                match code {
                    $($code => Ok(Self::$variant),)+
                    _ => Err(Corrupt("a value has an unknown type")),
                }
            }

            pub(crate) fn type_name(self) -> &'static str {
                match self { $(Self::$variant => <$object>::TYPE_NAME,)+ }
            }

            pub(crate) fn operations(self) -> &'static [&'static str] {
                match self { $(Self::$variant => <$object>::OPERATIONS,)+ }
            }
        }

        impl Value {
            pub(crate) fn kind(&self) -> Kind {
                match self { $(Self::$variant(_) => Kind::$variant,)+ }
            }

            pub(crate) fn decode(kind: Kind, encoded: &[u8]) -> Result<Self, Corrupt> {
                let input = &mut Reader::new(encoded);
                match kind { $(Kind::$variant => <$object>::decode(input).map(Self::$variant),)+ }
            }

            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self { $(Self::$variant(object) => object.encode(out),)+ }
            }

            /// Does again all that `patch` recorded.
            pub(crate) fn replay(&mut self, patch: &[u8]) -> Result<(), Corrupt> {
                operations(patch).try_for_each(|operation| match self {
                    $(Self::$variant(object) => object.replay(operation?),)+
                })
            }

            #[inline]
            pub(crate) fn heap_bytes(&self) -> usize {
                match self { $(Self::$variant(object) => object.heap_bytes(),)+ }
            }

            #[inline]
            pub(crate) fn prefetch(&self) -> bool {
                match self { $(Self::$variant(object) => object.prefetch(),)+ }
            }

            #[inline]
            pub(crate) fn ends_key(&self) -> bool {
                match self { $(Self::$variant(object) => object.ends_key(),)+ }
            }

            pub(crate) fn trees(&self) -> impl Iterator<Item = &dyn Pages> {
                match self { $(Self::$variant(object) => object.trees(),)+ }.into_iter().flatten()
            }

            pub(crate) fn trees_mut(&mut self) -> impl Iterator<Item = &mut dyn Pages> {
                let trees = match self { $(Self::$variant(object) => object.trees_mut(),)+ };
                trees.into_iter().flatten()
            }

            pub(crate) fn encoding(&self) -> &'static str {
                match self { $(Self::$variant(object) => object.encoding(),)+ }
            }

            #[inline]
            pub(crate) fn next_deadline(&self) -> Option<Millis> {
                match self { $(Self::$variant(object) => object.next_deadline(),)+ }
            }

            pub(crate) fn expire_parts(&mut self, now: Millis, most: usize, patch: &mut Patch<'_>) {
                match self { $(Self::$variant(object) => object.expire_parts(now, most, patch),)+ }
            }
        }

        $(
            impl From<$object> for Value {
                fn from(object: $object) -> Self {
                    Self::$variant(object)
                }
            }

            impl Variant for $object {
                const KIND: Kind = Kind::$variant;

                #[inline]
                fn of(value: &Value) -> Option<&Self> {
                    if let Value::$variant(object) = value { Some(object) } else { None }
                }

                #[inline]
                fn of_mut(value: &mut Value) -> Option<&mut Self> {
                    if let Value::$variant(object) = value { Some(object) } else { None }
                }
            }
        )+
    };
}

objects! {
    0 => String(LongString),
    1 => Hash(Hash),
    2 => List(List),
    3 => Set(Set),
    4 => SortedSet(SortedSet),
    5 => Stream(Stream),
    6 => BloomFilter(filter::BloomFilter),
    7 => DeletableFilter(filter::DeletableFilter),
    8 => Json(json::Document),
    9 => Rope(Rope),
}

// Every small collection pays for this size, inside its entry.
const _: () = assert!(size_of::<Value>() <= 32);
