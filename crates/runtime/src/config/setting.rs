//! Reads merged values into typed settings.
//!
//! The `config` crate's own deserializer cannot say which layer an unknown key came from, and takes
//! a list from text only for keys that are listed in advance.

use config::{Map, Value, ValueKind};
use serde::de::{self, Deserializer, IntoDeserializer, MapAccess, Visitor};

use super::ConfigError;

pub(super) struct Setting {
    key: String,
    value: Value,
}

impl Setting {
    pub(super) fn root(table: Map<String, Value>) -> Self {
        Self {
            key: String::new(),
            value: Value::new(None, table),
        }
    }
}

fn child(parent: &str, name: &str) -> String {
    match parent {
        "" => name.to_owned(),
        _ => format!("{parent}.{name}"),
    }
}

/// Leaves the conversion of text to numbers and booleans to the `config` crate.
macro_rules! scalars {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
            let bare = Value::new(None, self.value.kind);
            bare.$method(visitor).map_err(ConfigError::new)
        }
    )*};
}

impl<'de> Deserializer<'de> for Setting {
    type Error = ConfigError;

    scalars! {
        deserialize_any deserialize_bool deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
        deserialize_str deserialize_string
    }

    serde::forward_to_deserialize_any! {
        char bytes byte_buf unit unit_struct tuple tuple_struct map identifier ignored_any
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match &self.value.kind {
            ValueKind::String(text) if text.is_empty() => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        let word = self.value.into_string().map_err(ConfigError::new)?;
        visitor.visit_enum(word.into_deserializer())
    }

    fn deserialize_seq<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, ConfigError> {
        if let ValueKind::String(text) = &self.value.kind {
            if text.trim_start().starts_with('[') {
                return Err(ConfigError::new("write this list as a,b without brackets"));
            }
            let items = text.split(',').map(str::trim);
            let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
            self.value = items.into();
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        let known = || fields.join(", ");
        let ValueKind::Table(table) = self.value.kind else {
            let problem = format!("must be a section, with any of the keys {}", known());
            return Err(ConfigError::new(problem));
        };
        let unknown = table
            .iter()
            .filter(|(name, _)| !fields.contains(&name.as_str()));
        if let Some((name, value)) = unknown.min_by_key(|&(name, _)| name) {
            let error = ConfigError::new(format!("unknown key; expected one of {}", known()));
            return Err(error.located(value.origin(), &child(&self.key, name)));
        }
        // YAML reads a key with nothing under it as null, which leaves the default.
        let entries = table
            .into_iter()
            .filter(|(_, value)| value.kind != ValueKind::Nil);
        visitor.visit_map(Section {
            key: self.key,
            entries: entries.collect(),
        })
    }
}

struct Section {
    key: String,
    entries: Vec<(String, Value)>,
}

impl<'de> MapAccess<'de> for Section {
    type Error = ConfigError;

    fn next_key_seed<K: de::DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, ConfigError> {
        let name = self.entries.last().map(|(name, _)| name.as_str());
        let field = name.map(|name| seed.deserialize(name.into_deserializer()));
        field.transpose()
    }

    fn next_value_seed<V: de::DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> Result<V::Value, ConfigError> {
        let entry = self.entries.pop();
        let (name, value) = entry.ok_or_else(|| ConfigError::new("a value is missing"))?;
        let origin = value.origin().map(str::to_owned);
        let key = child(&self.key, &name);
        let setting = Setting {
            key: key.clone(),
            value,
        };
        let result = seed.deserialize(setting);
        result.map_err(|error| error.located(origin.as_deref(), &key))
    }
}
