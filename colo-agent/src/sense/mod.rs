//! Reads the kernel, and does nothing else.

pub(crate) mod cpu;
mod ethtool;
pub(crate) mod links;
pub(crate) mod tc;
pub(crate) mod traffic;
