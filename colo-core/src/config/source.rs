//! The file's text, with plain line ends however an editor saved it.

use std::ops::Range;

use super::ConfigError;

pub const MAX_BYTES: usize = 1 << 20;

pub(super) fn check_size(bytes: usize) -> Result<(), ConfigError> {
    if bytes > MAX_BYTES {
        return Err(ConfigError::new("larger than the limit of 1 MiB; use globs to merge rules"));
    }
    Ok(())
}

/// The file's text, and where its lines start.
pub(super) struct Source {
    text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub(super) fn new(text: &str) -> Result<Self, ConfigError> {
        check_size(text.len())?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let breaks = text.match_indices('\n').map(|(offset, _)| offset + 1);
        let line_starts = std::iter::once(0).chain(breaks).collect();
        Ok(Self { text, line_starts })
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn slice(&self, span: Range<usize>) -> &str {
        self.text.get(span).unwrap_or_default()
    }

    /// The number, from 1, of the line that holds this offset.
    pub(super) fn line_at(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }
}
