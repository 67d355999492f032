//! Typed access to TOML tables that remembers where each value stood.

use std::{fmt::Display, str::FromStr};

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{ConfigError, Source, error::excerpt};

/// A value, with the dotted key that messages call it by.
pub(super) struct Value<'a> {
    source: &'a Source,
    key: String,
    item: &'a Spanned<DeValue<'a>>,
}

impl<'a> Value<'a> {
    fn line(&self) -> usize {
        self.source.line_at(self.item.span().start)
    }

    pub(super) fn error(&self, problem: impl Display) -> ConfigError {
        let written = excerpt(self.source.slice(self.item.span()));
        let subject = match self.item.get_ref() {
            DeValue::Table(_) => self.key.clone(),
            DeValue::Array(_) if written.starts_with("[[") => self.key.clone(),
            _ => format!("{} = {written}", self.key),
        };
        ConfigError::at(self.line(), format!("{subject}: {problem}"))
    }

    /// Converts a single value from its text, so that quotes around a number do not matter.
    pub(super) fn convert<T, E: Display>(
        &self,
        convert: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        let text = match self.item.get_ref() {
            DeValue::String(text) => text.trim(),
            DeValue::Array(_) | DeValue::Table(_) => {
                return Err(self.error("expected a single value, not a list or a section"));
            }
            _ => self.source.slice(self.item.span()),
        };
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.error("the value is not valid UTF-8; save the file as UTF-8"));
        }
        convert(text).map_err(|problem| self.error(problem))
    }

    /// The items of a list. Anything else is a list of one.
    pub(super) fn items(&self) -> Vec<Self> {
        let wrap = |item| Self { source: self.source, key: self.key.clone(), item };
        match self.item.get_ref() {
            DeValue::Array(items) => items.iter().map(wrap).collect(),
            _ => vec![wrap(self.item)],
        }
    }

    pub(super) fn section(&self) -> Result<Section<'a>, ConfigError> {
        let DeValue::Table(table) = self.item.get_ref() else {
            return Err(
                self.error(format!("expected a section; write [{}] above its keys", self.key))
            );
        };
        Ok(Section {
            name: self.key.clone(),
            line: self.line(),
            ..Section::root(self.source, table)
        })
    }
}

/// A table whose keys are taken one by one. What is left at the end is unknown.
pub(super) struct Section<'a> {
    source: &'a Source,
    name: String,
    line: usize,
    table: &'a DeTable<'a>,
    /// In the file's order.
    entries: Vec<(&'a str, &'a Spanned<DeValue<'a>>)>,
    known: Vec<&'static str>,
}

impl<'a> Section<'a> {
    pub(super) fn root(source: &'a Source, table: &'a DeTable<'a>) -> Self {
        let mut entries: Vec<_> =
            table.iter().map(|(key, item)| (&**key.get_ref(), item)).collect();
        entries.sort_by_key(|(_, item)| item.span().start);
        Self { source, name: String::new(), line: 1, table, entries, known: Vec::new() }
    }

    pub(super) fn line(&self) -> usize {
        self.line
    }

    pub(super) fn table(&self) -> &'a DeTable<'a> {
        self.table
    }

    /// Every entry under its exact key, for tables whose keys are the user's own names.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.entries.iter().map(|&(key, item)| {
            let dot = if self.name.is_empty() { "" } else { "." };
            let dotted = format!("{}{dot}{}", self.name, excerpt(key));
            (key, Value { source: self.source, key: dotted, item })
        })
    }

    fn spellings(&self, key: &'static str) -> impl Iterator<Item = Value<'a>> {
        self.entries().filter(move |(written, _)| canonical(written) == key).map(|(_, value)| value)
    }

    pub(super) fn value(&mut self, key: &'static str) -> Result<Option<Value<'a>>, ConfigError> {
        self.known.push(key);
        let mut spellings = self.spellings(key);
        match (spellings.next(), spellings.next()) {
            (Some(first), Some(second)) => Err(second.error(format!(
                "line {} already gives this key as {}; keep one",
                first.line(),
                first.key
            ))),
            (first, _) => Ok(first),
        }
    }

    pub(super) fn get<T>(&mut self, key: &'static str) -> Result<Option<T>, ConfigError>
    where
        T: FromStr<Err: Display>,
    {
        self.value(key)?.map(|value| value.convert(str::parse)).transpose()
    }

    /// Reads the keys that are fields of `T`, and leaves the rest.
    pub(super) fn take<T: DeserializeOwned>(&mut self) -> Result<T, ConfigError> {
        T::deserialize(self)
    }

    pub(super) fn has(&self, key: &'static str) -> bool {
        self.spellings(key).next().is_some()
    }

    /// Reads a subsection and refuses the keys that `read` did not ask for.
    pub(super) fn section<T: Default>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        let Some(value) = self.value(key)? else { return Ok(T::default()) };
        let mut section = value.section()?;
        let settings = read(&mut section)?;
        section.finish()?;
        Ok(settings)
    }

    /// The sections written as `[[key]]`.
    pub(super) fn sections(&mut self, key: &'static str) -> Result<Vec<Self>, ConfigError> {
        self.value(key)?.iter().flat_map(Value::items).map(|item| item.section()).collect()
    }

    /// An error that points at `key`, or at the section's header if the key is absent.
    pub(super) fn error(&self, key: &'static str, problem: impl Display) -> ConfigError {
        match self.spellings(key).next() {
            Some(value) => value.error(problem),
            None => ConfigError::at(self.line, format!("{}: {problem}", self.name)),
        }
    }

    /// Refuses the first key that nobody asked for.
    pub(super) fn finish(&self) -> Result<(), ConfigError> {
        let unknown = self.entries().find(|(key, _)| !self.known.contains(&&*canonical(key)));
        let Some((key, value)) = unknown else { return Ok(()) };
        let key = canonical(&excerpt(key));
        let nearest = self
            .known
            .iter()
            .map(|known| (strsim::jaro_winkler(&key, known), known))
            .filter(|&(likeness, _)| likeness >= 0.8)
            .max_by(|a, b| a.0.total_cmp(&b.0));
        let known = self.known.join(", ");
        Err(value.error(match nearest {
            Some((_, nearest)) => format!("unknown key; did you mean `{nearest}`?"),
            None if self.name.is_empty() => {
                format!("unknown key; keys go under a section: {known}")
            }
            None => format!("unknown key; the keys here are {known}"),
        }))
    }
}

pub(super) fn canonical(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('-', "_")
}
