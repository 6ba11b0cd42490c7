//! Writes a serde key as text that a Redis client would use: its parts, between colons.
//!
//! A key that is one string is written as it is. Among other parts, its colons and backslashes get a
//! backslash, so no two keys of one type meet. A variant is its name and then its fields, and a
//! sequence its length and then its items.

use std::fmt::Display;

use serde::{
    Serialize,
    de::value::Error,
    ser::{self, Error as _, Impossible},
};

use super::KeyBuffer;

pub(super) struct KeyWriter<'a> {
    out: &'a mut KeyBuffer,
    is_composite: bool,
    has_part: bool,
}

impl<'a> KeyWriter<'a> {
    #[inline]
    pub(super) fn new(out: &'a mut KeyBuffer) -> Self {
        Self { out, is_composite: false, has_part: false }
    }

    #[inline]
    fn part(&mut self, text: &[u8]) -> Result<(), Error> {
        if std::mem::replace(&mut self.has_part, true) {
            self.out.push(b':');
        }
        if !self.is_composite {
            self.out.extend_from_slice(text);
            return Ok(());
        }
        for &byte in text {
            if matches!(byte, b':' | b'\\') {
                self.out.push(b'\\');
            }
            self.out.push(byte);
        }
        Ok(())
    }

    fn displayed(&mut self, value: impl Display) -> Result<(), Error> {
        self.part(value.to_string().as_bytes())
    }

    /// Begins a value of several parts, of which `name` is the first.
    #[inline]
    fn open(&mut self, name: Option<&str>) -> Result<&mut Self, Error> {
        self.is_composite = true;
        name.map_or(Ok(()), |name| self.part(name.as_bytes()))?;
        Ok(self)
    }
}

macro_rules! integers {
    ($($method:ident $type:ty),+) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result<(), Error> {
            self.part(itoa::Buffer::new().format(value).as_bytes())
        }
    )+};
}

macro_rules! displayed {
    ($($method:ident $type:ty),+) => {$(
        fn $method(self, value: $type) -> Result<(), Error> {
            self.displayed(value)
        }
    )+};
}

type Name = &'static str;

impl ser::Serializer for &mut KeyWriter<'_> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Impossible<(), Error>;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    integers!(serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64, serialize_i128 i128);
    integers!(serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64, serialize_u128 u128);
    displayed!(serialize_bool bool, serialize_char char, serialize_f32 f32, serialize_f64 f64);

    #[inline]
    fn serialize_str(self, text: &str) -> Result<(), Error> {
        self.part(text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Result<(), Error> {
        self.part(bytes)
    }

    fn serialize_none(self) -> Result<(), Error> {
        self.open(Some("None")).map(drop)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self.open(Some("Some"))?)
    }

    fn serialize_unit(self) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_unit_struct(self, _: Name) -> Result<(), Error> {
        Ok(())
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Result<(), Error> {
        self.open(Some(variant)).map(drop)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: Name,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self.open(Some(variant))?)
    }

    fn serialize_seq(self, length: Option<usize>) -> Result<Self, Error> {
        let length = length.ok_or_else(|| Error::custom("a sequence must know its length"))?;
        self.open(Some(itoa::Buffer::new().format(length)))
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        self.open(None)
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self, Error> {
        self.open(None)
    }

    fn serialize_tuple_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Self, Error> {
        self.open(Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self::SerializeMap, Error> {
        Err(Error::custom("a map or a flattened struct cannot be a key; use a sorted Vec of pairs"))
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Self, Error> {
        self.open(None)
    }

    fn serialize_struct_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Self, Error> {
        self.open(Some(variant))
    }
}

macro_rules! items {
    ($($kind:ident $method:ident),+) => {$(
        impl ser::$kind for &mut KeyWriter<'_> {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, item: &T) -> Result<(), Error> {
                item.serialize(&mut **self)
            }

            fn end(self) -> Result<(), Error> {
                Ok(())
            }
        }
    )+};
}

items!(SerializeSeq serialize_element, SerializeTuple serialize_element);
items!(SerializeTupleStruct serialize_field, SerializeTupleVariant serialize_field);

macro_rules! fields {
    ($($kind:ident),+) => {$(
        impl ser::$kind for &mut KeyWriter<'_> {
            type Ok = ();
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, _: Name, value: &T) -> Result<(), Error> {
                value.serialize(&mut **self)
            }

            /// Parts are known by their place, so keys that skip different fields would meet.
            fn skip_field(&mut self, name: Name) -> Result<(), Error> {
                Err(Error::custom(format!("the field `{name}` of a key cannot be skipped")))
            }

            fn end(self) -> Result<(), Error> {
                Ok(())
            }
        }
    )+};
}

fields!(SerializeStruct, SerializeStructVariant);
