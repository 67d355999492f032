//! The link-time lists of tests and of functions that can be called by name in another process.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Flavour, Job, Kernel, Spec};
use crate::package::Format;

/// Registers `fn() -> Result<()>` as a kernel test. Options are the methods of [`Test`]:
/// `test!(my_test, virtual_clock(), timeout(120))`.
#[macro_export]
macro_rules! test {
    ($function:path $(, $option:ident($($argument:expr),*))* $(,)?) => {
        $crate::harness::inventory::submit! {
            $crate::harness::Entry {
                name: || $crate::harness::name_of(&$function),
                call: |params| $crate::harness::call_with_json(|()| $function(), params),
            }
        }
        $crate::harness::inventory::submit! {
            $crate::harness::Test::new(|| $crate::harness::name_of(&$function))
                $(.$option($($argument),*))*
        }
    };
}

/// Registers `fn(Params) -> Result<Output>`, so that xtask can run it in a guest as a [`Job`].
#[macro_export]
macro_rules! scenario {
    ($function:path) => {
        $crate::harness::inventory::submit! {
            $crate::harness::Entry {
                name: || $crate::harness::name_of(&$function),
                call: |params| $crate::harness::call_with_json($function, params),
            }
        }
    };
}

/// Registers `fn(Params) -> Result<Output>`, so that an [`Actor`](crate::fixture::Actor) can play it.
#[macro_export]
macro_rules! role {
    ($function:path) => {
        $crate::scenario!($function);
    };
}

/// A function that can be called by name, with JSON in and out.
pub struct Entry {
    pub name: fn() -> &'static str,
    pub call: fn(Value) -> Result<Value>,
}

inventory::collect!(Entry);

pub(super) fn call(name: &str, params: Value) -> Result<Value> {
    let entry = inventory::iter::<Entry>()
        .find(|entry| (entry.name)() == name)
        .with_context(|| format!("`{name}` is not registered: add `scenario!` or `role!`"))?;
    (entry.call)(params)
}

/// A function's path within this crate, which is its name in the registry.
pub fn name_of<F>(_: &F) -> &'static str {
    std::any::type_name::<F>().trim_start_matches("colo_lab::")
}

#[doc(hidden)]
pub fn call_with_json<P: DeserializeOwned, R: Serialize>(
    function: impl Fn(P) -> Result<R>,
    params: Value,
) -> Result<Value> {
    Ok(serde_json::to_value(function(serde_json::from_value(params)?)?)?)
}

/// A kernel test and the guests it runs in: by default [`Spec::new`] on every kernel.
pub struct Test {
    name: fn() -> &'static str,
    kernels: &'static [Kernel],
    long_on: &'static [Kernel],
    spec: Spec,
    timeout: Duration,
}

inventory::collect!(Test);

impl Test {
    pub const fn new(name: fn() -> &'static str) -> Self {
        Self {
            name,
            kernels: &Kernel::ALL,
            long_on: &[],
            spec: Spec::new(Kernel::V6_12),
            timeout: Job::DEFAULT_TIMEOUT,
        }
    }

    pub const fn kernels(self, kernels: &'static [Kernel]) -> Self {
        Self { kernels, ..self }
    }

    /// Runs only under `cargo xtask test --long`.
    pub const fn long(self) -> Self {
        Self { long_on: &Kernel::ALL, ..self }
    }

    /// Repeats on the oldest kernel only under `--long`, as other tests cover what differs there.
    pub const fn long_on_oldest(self) -> Self {
        Self { long_on: &[Kernel::V6_1], ..self }
    }

    pub const fn virtual_clock(self) -> Self {
        Self { spec: self.spec.virtual_clock(), ..self }
    }

    pub const fn cpus(self, cpus: u32) -> Self {
        Self { spec: Spec { cpus, ..self.spec }, ..self }
    }

    pub const fn memory_mib(self, memory_mib: u32) -> Self {
        Self { spec: Spec { memory_mib, ..self.spec }, ..self }
    }

    pub const fn flavour(self, flavour: Flavour) -> Self {
        Self { spec: Spec { flavour, ..self.spec }, ..self }
    }

    pub const fn topology(self, topology: &'static str) -> Self {
        Self { spec: Spec { topology, ..self.spec }, ..self }
    }

    pub const fn boot_args(self, boot_args: &'static str) -> Self {
        Self { spec: Spec { boot_args, ..self.spec }, ..self }
    }

    /// A guest with systemd, which has these packages of Colo but has installed none.
    pub const fn packages(self, packages: &'static [Format]) -> Self {
        Self { spec: Spec { packages, flavour: Flavour::Systemd, ..self.spec }, ..self }
    }

    /// In seconds, which must pass on both the guest's clock and the host's.
    pub const fn timeout(self, seconds: u64) -> Self {
        Self { timeout: Duration::from_secs(seconds), ..self }
    }

    pub fn specs(&self) -> impl Iterator<Item = Spec> {
        self.kernels.iter().map(|&kernel| Spec { kernel, ..self.spec })
    }

    pub fn is_long_on(&self, kernel: Kernel) -> bool {
        let in_ci = |kernel| Kernel::IN_CI.contains(kernel);
        self.long_on.contains(&kernel) || (!in_ci(&kernel) && self.kernels.iter().any(in_ci))
    }

    pub fn job(&self) -> Job {
        Job { name: (self.name)().to_owned(), params: Value::Null, timeout: self.timeout }
    }
}

/// Every kernel test, by name.
pub fn tests() -> Vec<&'static Test> {
    let mut tests: Vec<_> = inventory::iter::<Test>().collect();
    tests.sort_by_key(|test| (test.name)());
    tests
}
