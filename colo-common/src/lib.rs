//! What crosses a boundary in Colo: between the kernel programs and the agent (always built,
//! `no_std`), and between the agent and its users (with the `std` feature).
//!
//! This crate is internal to Colo and has no stable API.

#![cfg_attr(not(any(feature = "std", test)), no_std)]

#[cfg(feature = "std")]
pub mod btf;
#[cfg(feature = "cluster")]
pub mod cluster;
pub mod kernel;

#[cfg(feature = "std")]
pub mod units;

#[cfg(all(test, feature = "std"))]
mod fuzz;
