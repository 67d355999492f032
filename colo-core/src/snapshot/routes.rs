//! Which devices have routes.

use std::collections::BTreeSet;

/// Interface indexes.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    /// With a default route in the main table, and in any other.
    pub main_table: BTreeSet<u32>,
    pub other_tables: BTreeSet<u32>,
    /// With any route but a link-local one, which every device has.
    pub any_route: BTreeSet<u32>,
}
