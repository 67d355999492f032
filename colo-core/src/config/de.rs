//! Serde over the reader, so that a derived struct is as lenient and its errors as exact.
//!
//! Every single value reaches serde as text. Switches, plain enums, lists and types that are
//! stored as text need no attribute. Numbers, `Rate` and `Level` need one of the functions here.

use std::{fmt::Display, ops::RangeInclusive, str::FromStr};

use colo_common::units::{Share, Span};
use serde::{
    Deserialize, Deserializer,
    de::{
        Error, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use super::{
    ConfigError,
    reader::{Section, Value, canonical},
};

type Read<T> = Result<T, ConfigError>;

impl<'de> Deserializer<'de> for &mut Section<'_> {
    type Error = ConfigError;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Read<V::Value> {
        let (mut given, mut last) = (Vec::new(), None);
        for &key in keys {
            given.extend(self.value(key)?.map(|value| (key, value)));
        }
        let entries = given.iter().map(|(key, value)| (*key, *last.insert(value)));
        visitor.visit_map(MapDeserializer::new(entries)).map_err(|error| blame(last, error))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Read<V::Value> {
        Err(Error::custom("a section must be a struct with no flattened field"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de> Deserializer<'de> for &Value<'_> {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        self.convert(|text| visitor.visit_str::<ConfigError>(text))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_bool(self.convert(|text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false"),
        })?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Read<V::Value> {
        let (items, mut last) = (self.items(), None);
        let items = items.iter().map(|item| *last.insert(item));
        visitor.visit_seq(SeqDeserializer::new(items)).map_err(|error| blame(last, error))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Read<V::Value> {
        let name = self.convert(|text| {
            let name = names.iter().find(|name| canonical(name) == canonical(text));
            name.ok_or_else(|| format!("expected one of {}", names.join(", ")))
        })?;
        visitor.visit_enum(name.into_deserializer())
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, ConfigError> for &Value<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl Error for ConfigError {
    fn custom<T: Display>(problem: T) -> Self {
        Self::new(problem.to_string())
    }
}

/// An error that has no line yet is about the last value that serde was given.
fn blame(last: Option<&Value>, error: ConfigError) -> ConfigError {
    match last {
        Some(value) if !error.has_line() => value.error(error),
        _ => error,
    }
}

/// Reads a value with a function of its text.
pub(super) fn with<'de, D: Deserializer<'de>, T, E: Display>(
    value: D,
    convert: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    convert(&String::deserialize(value)?).map_err(Error::custom)
}

/// Reads a key that has no default, with `FromStr`.
pub(super) fn optional<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    with(value, str::parse).map(Some)
}

pub(super) fn within<'de, D: Deserializer<'de>, T: FromStr<Err: Display> + PartialOrd + Display>(
    value: D,
    range: RangeInclusive<T>,
) -> Result<T, D::Error> {
    let (low, high) = (range.start(), range.end());
    let value = Some(with(value, str::parse)?).filter(|value| range.contains(value));
    value.ok_or_else(|| Error::custom(format!("out of range; give from {low} to {high}")))
}

pub(super) fn percent<'de, D: Deserializer<'de>, const LOW: u8, const HIGH: u8>(
    value: D,
) -> Result<Share, D::Error> {
    within(value, Share::percent(LOW)..=Share::percent(HIGH))
}

pub(super) fn seconds<'de, D: Deserializer<'de>, const LOW: u16, const HIGH: u16>(
    value: D,
) -> Result<Span, D::Error> {
    within(value, Span::seconds(LOW)..=Span::seconds(HIGH))
}

pub(super) fn absolute<'de, D: Deserializer<'de>>(
    value: D,
) -> Result<std::path::PathBuf, D::Error> {
    let usage = "give a path that starts with /";
    with(value, |text| text.starts_with('/').then(|| text.into()).ok_or(usage))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Source, syntax};

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "kebab-case")]
    enum Mode {
        Fair,
        RealTime,
    }

    #[derive(Deserialize)]
    struct Keys {
        modes: Vec<Mode>,
    }

    #[test]
    fn a_derived_enum_is_read_leniently_or_refused_with_its_names() {
        let read = |text| {
            let source = Source::new(text)?;
            let document = syntax::parse(&source)?;
            Section::root(&source, document.get_ref()).take().map(|keys: Keys| keys.modes)
        };
        assert_eq!(read("Modes = ' Real_Time'").unwrap(), [Mode::RealTime]);
        assert_eq!(
            read("modes = ['fair',\n'fast']").unwrap_err().to_string(),
            "line 2: modes = 'fast': expected one of fair, real-time"
        );
    }
}
