//! What is wrong with a config file, and where.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use crate::text::plain;

/// How much of a key or value a message repeats.
const EXCERPT_CHARS: usize = 120;

#[derive(Debug)]
pub struct ConfigError {
    file: Option<PathBuf>,
    line: Option<usize>,
    message: String,
    missing: bool,
}

impl ConfigError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { file: None, line: None, message: message.into(), missing: false }
    }

    pub(super) fn at(line: usize, message: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::new(message) }
    }

    pub(super) fn has_line(&self) -> bool {
        self.line.is_some()
    }

    /// For a fault in the files' merged settings, whose line means nothing.
    pub(super) fn with_drop_ins(self) -> Self {
        Self::new(format!("together with conf.d, {}", self.message))
    }

    pub fn in_file(self, path: &Path) -> Self {
        Self { file: Some(path.to_owned()), ..self }
    }

    /// Whether the file does not exist, which is no fault at the default path.
    pub fn is_missing(&self) -> bool {
        self.missing
    }
}

impl From<io::Error> for ConfigError {
    fn from(error: io::Error) -> Self {
        Self {
            missing: error.kind() == io::ErrorKind::NotFound,
            ..Self::new(format!("cannot read it: {error}; check the path and its permissions"))
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{}: ", plain(&file.to_string_lossy()))?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&plain(&self.message))
    }
}

impl std::error::Error for ConfigError {}

/// The start of `text`, on one line and short enough to quote.
pub(super) fn excerpt(text: &str) -> String {
    let mut chars = text.trim_ascii().chars().map(|c| if c == '\n' { ' ' } else { c });
    let start: String = chars.by_ref().take(EXCERPT_CHARS).collect();
    if chars.next().is_some() { start + "..." } else { start }
}
