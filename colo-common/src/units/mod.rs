//! Quantities as people write them, in types that cannot hold a value out of range.

mod bandwidth;
mod class;
mod decimal;
mod rate;

pub use bandwidth::Bandwidth;
pub use class::{Class, Level};
pub use rate::{Rate, format_bps};

/// Why a quantity was refused, and how to write it.
///
/// The message never repeats free text from the input: the caller names the value and its place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UnitError(String);

impl UnitError {
    fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

#[cfg(test)]
mod tests;
