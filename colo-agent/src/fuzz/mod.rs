//! Fuzzes the parsers that the whole crate can reach. The others have a `fuzz` module beside them.

mod kernel;
mod stored;
mod traces;
mod typed;
