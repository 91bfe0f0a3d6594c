//! Reads an API object as plain JSON, so that what a tenant wrote into one object cannot fail the list or the watch
//! that carries it. The caller then decodes each object by itself.

use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::{Map, Value};

/// serde_json fails a whole document at a depth of 128, and a tenant can nest `managedFields` deeper than that.
const DEEPEST: usize = 32;

/// Any JSON value, less what is nested too deeply, and less its nulls, which Kubernetes reads as absent.
#[derive(Clone, Debug)]
pub struct LenientJson(pub Value);

impl<'de> Deserialize<'de> for LenientJson {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        AtDepth(0).deserialize(from).map(Self)
    }
}

struct AtDepth(usize);

impl<'de> DeserializeSeed<'de> for AtDepth {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        if self.0 < DEEPEST {
            from.deserialize_any(self)
        } else {
            IgnoredAny::deserialize(from).map(|_| Value::Null)
        }
    }
}

impl<'de> Visitor<'de> for AtDepth {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut kept = Vec::new();
        while let Some(item) = items.next_element_seed(AtDepth(self.0 + 1))? {
            if !item.is_null() {
                kept.push(item);
            }
        }
        Ok(kept.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = fields.next_key()? {
            let value = fields.next_value_seed(AtDepth(self.0 + 1))?;
            if !value.is_null() {
                kept.insert(key, value);
            }
        }
        Ok(kept.into())
    }
}
