//! Quantities as people write them, in types that cannot hold a value out of range.

/// Stores a quantity as the text that people write.
macro_rules! as_text {
    ($quantity:ty) => {
        impl TryFrom<String> for $quantity {
            type Error = UnitError;

            fn try_from(text: String) -> Result<Self, UnitError> {
                text.parse()
            }
        }

        impl From<$quantity> for String {
            fn from(quantity: $quantity) -> Self {
                quantity.to_string()
            }
        }
    };
}

mod bandwidth;
mod bytes;
mod class;
mod decimal;
mod latency;
mod rate;
mod share;
mod span;

pub use bandwidth::Bandwidth;
pub use bytes::{Bytes, Room, format_bytes};
pub use class::{Class, Level};
pub use latency::{Latency, Slowdown, format_latency};
pub use rate::{Rate, format_bps};
pub use share::Share;
pub use span::Span;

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
