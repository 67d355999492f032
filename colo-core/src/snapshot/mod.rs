//! What the kernel shows, as the plain values that policies decide on.

pub mod cores;
pub mod cpu;
pub mod disks;
pub mod io;
pub mod links;
pub mod memory;
pub mod quota;
pub mod resctrl;
pub mod routes;
pub mod tc;
