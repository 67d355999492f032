//! Tests of what `cargo xtask dist` packs, and of the manual's commands, on guests that have no Colo.

mod container;
mod lifecycle;
mod manager;
mod manual;
pub mod oci;

/// In the guest's shared directory: the packages, at revisions `1` and `2`, and the `checkout`.
pub const DIRECTORY: &str = "dist";
/// Where such a guest has the host's root, read-only.
pub const HOST_ROOT: &str = "/run/host";
const PACKAGES: &str = "/run/share/dist";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Tarball,
    Deb,
    Rpm,
    Image,
}
