//! Fuzzes the parsers that the whole crate can reach. The others have a `fuzz` module beside them.

mod config;
mod kernel;
mod stored;
mod traces;
