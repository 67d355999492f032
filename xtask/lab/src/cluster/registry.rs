//! The link-time list of cluster tests.

use std::time::Duration;

use serde_json::Value;

use crate::harness::Job;

/// Registers `fn() -> Result<()>` as a cluster test. Options are the methods of [`ClusterTest`]:
/// `cluster_test!(my_test, timeout(120))`.
#[macro_export]
macro_rules! cluster_test {
    ($function:path $(, $option:ident($($argument:expr),*))* $(,)?) => {
        $crate::harness::inventory::submit! {
            $crate::harness::Entry {
                name: || $crate::harness::name_of(&$function),
                call: |params| $crate::harness::call_with_json(|()| $function(), params),
            }
        }
        $crate::harness::inventory::submit! {
            $crate::cluster::ClusterTest::new(|| $crate::harness::name_of(&$function))
                $(.$option($($argument),*))*
        }
    };
}

pub struct ClusterTest {
    name: fn() -> &'static str,
    timeout: Duration,
    pub is_long: bool,
    pub boots_node: bool,
}

inventory::collect!(ClusterTest);

impl ClusterTest {
    pub const fn new(name: fn() -> &'static str) -> Self {
        Self { name, timeout: Duration::from_secs(90), is_long: false, boots_node: false }
    }

    pub const fn timeout(self, seconds: u64) -> Self {
        Self { timeout: Duration::from_secs(seconds), ..self }
    }

    /// Runs only under `cargo xtask test --long`.
    pub const fn long(self) -> Self {
        Self { is_long: true, ..self }
    }

    /// Boots a node, so needs guests and the agent.
    pub const fn node(self) -> Self {
        Self { boots_node: true, ..self }
    }

    pub fn job(&self) -> Job {
        Job { name: (self.name)().to_owned(), params: Value::Null, timeout: self.timeout }
    }
}

/// Every cluster test, by name.
pub fn tests() -> Vec<&'static ClusterTest> {
    let mut tests: Vec<_> = inventory::iter::<ClusterTest>().collect();
    tests.sort_by_key(|test| (test.name)());
    tests
}
