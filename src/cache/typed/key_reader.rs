//! Reads what [`KeyWriter`](super::key_writer::KeyWriter) wrote.

use std::{fmt::Display, str::FromStr};

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer, Visitor,
    value::Error,
};

/// The key that is written as `text`, if there is one of this type.
pub(super) fn read_key<K: DeserializeOwned>(text: &[u8]) -> Option<K> {
    let mut reader = KeyReader { rest: Some(text), is_composite: false };
    let key = K::deserialize(&mut reader).ok()?;
    (reader.rest.is_none() || text.is_empty()).then_some(key)
}

struct KeyReader<'a> {
    /// `None` after the last part.
    rest: Option<&'a [u8]>,
    is_composite: bool,
}

impl KeyReader<'_> {
    fn part(&mut self) -> Result<Vec<u8>, Error> {
        let rest = self.rest.take().ok_or_else(|| Error::custom("too few parts"))?;
        if !self.is_composite {
            return Ok(rest.into());
        }
        let (mut part, mut bytes) = (Vec::new(), rest.iter());
        while let Some(&byte) = bytes.next() {
            match byte {
                b'\\' => part.extend(bytes.next()),
                b':' => {
                    self.rest = Some(bytes.as_slice());
                    break;
                }
                _ => part.push(byte),
            }
        }
        Ok(part)
    }

    fn parsed<T: FromStr<Err: Display>>(&mut self) -> Result<T, Error> {
        str::from_utf8(&self.part()?).map_err(Error::custom)?.parse().map_err(Error::custom)
    }

    fn open(&mut self) -> &mut Self {
        self.is_composite = true;
        self
    }
}

macro_rules! parsed {
    ($($method:ident $visit:ident),+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.parsed()?)
        }
    )+};
}

type Name = &'static str;

impl<'de> Deserializer<'de> for &mut KeyReader<'_> {
    type Error = Error;

    parsed!(deserialize_i8 visit_i8, deserialize_i16 visit_i16, deserialize_i32 visit_i32);
    parsed!(deserialize_u8 visit_u8, deserialize_u16 visit_u16, deserialize_u32 visit_u32);
    parsed!(deserialize_i64 visit_i64, deserialize_i128 visit_i128, deserialize_f32 visit_f32);
    parsed!(deserialize_u64 visit_u64, deserialize_u128 visit_u128, deserialize_f64 visit_f64);
    parsed!(deserialize_bool visit_bool, deserialize_char visit_char, deserialize_any visit_string);
    serde::forward_to_deserialize_any!(str string identifier map ignored_any);

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_byte_buf(self.part()?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.open().part()?[..] {
            b"None" => visitor.visit_none(),
            b"Some" => visitor.visit_some(self),
            _ => Err(Error::custom("no option")),
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: Name,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.open().parsed()?;
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        left: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(Items { reader: self.open(), left })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: Name,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: Name,
        fields: &[Name],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: Name,
        _: &[Name],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.open())
    }
}

struct Items<'r, 'a> {
    reader: &'r mut KeyReader<'a>,
    left: usize,
}

impl<'de> de::SeqAccess<'de> for Items<'_, '_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }
}

impl<'de> de::EnumAccess<'de> for &mut KeyReader<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<(T::Value, Self), Error> {
        let name = self.parsed::<String>()?;
        Ok((seed.deserialize(name.into_deserializer())?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut KeyReader<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &[Name],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), visitor)
    }
}
