//! The little that Colo asks of systemd, over the system bus.
//!
//! systemd rewrites its units' cgroup files at every reload, so a setting lasts only if systemd
//! holds it. Calls are rare, and each opens its own connection.

mod units;

use std::{ffi::CString, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use colo_core::model::cgroup;
use serde::{Serialize, de::DeserializeOwned};
use zbus::{
    blocking::{Connection, connection::Builder},
    zvariant::{DynamicType, OwnedObjectPath, OwnedValue, Type, Value},
};

pub(crate) use self::units::{JobUnit, Timer};

const SERVICE: &str = "org.freedesktop.systemd1";
const MANAGER: (&str, &str) = ("/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager");
const UNIT: &str = "org.freedesktop.systemd1.Unit";
const TRANSIENT: &str = "/run/systemd/transient";
const TIMEOUT: Duration = Duration::from_secs(5);

/// The unit that owns the cgroup `path`, under the v2 hierarchy at `root`, if PID 1 made it for one.
pub(crate) fn unit_of<'a>(root: &Path, path: &'a str) -> Option<&'a str> {
    let dir = CString::new(root.join(path).as_os_str().as_bytes()).ok()?;
    // SAFETY: both strings are terminated, and a size of 0 asks for no value.
    let size = unsafe {
        libc::getxattr(dir.as_ptr(), c"trusted.invocation_id".as_ptr(), std::ptr::null_mut(), 0)
    };
    // systemd puts an underscore before a name that could clash with a cgroup file.
    let name = cgroup::name(path);
    let unit = name.strip_prefix('_').unwrap_or(name);
    // A scope's cgroup is made before the scope has an id, and so lacks that mark at first.
    let is_unit = size > 0 || (unit.ends_with(".scope") && is_transient(unit));
    // Below anything but a slice, it is some other systemd's: a user's, or a container's.
    (is_unit && cgroup::ancestors(path).all(|above| above.ends_with(".slice"))).then_some(unit)
}

/// Whether systemd has a transient unit of this name.
pub(crate) fn is_transient(unit: &str) -> bool {
    Path::new(TRANSIENT).join(unit).exists()
}

/// Whether the cgroup `path` would be one of systemd's scopes, which are always transient.
pub(crate) fn is_scope(path: &str) -> bool {
    path.ends_with(".scope") && is_booted()
}

/// Whether this host runs systemd.
pub(crate) fn is_booted() -> bool {
    sd_notify::booted().is_ok_and(|booted| booted)
}

/// Whether a unit of this name has a file in one of the usual places.
pub(crate) fn is_installed(unit: &str) -> bool {
    ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"]
        .iter()
        .any(|top| Path::new(top).join("systemd/system").join(unit).is_file())
}

/// A unit's type, as its interface and its section of a unit file spell it.
pub(crate) fn type_of(unit: &str) -> Result<String> {
    let kind = unit.rsplit('.').next().and_then(|kind| kind.split_at_checked(1));
    let (initial, rest) = kind.context("the unit has no type")?;
    Ok(initial.to_uppercase() + rest)
}

/// How a service is to be stopped.
pub(crate) struct Stopping {
    pub signal: i32,
    /// Whether every process gets that, and not only the main one.
    pub signals_all: bool,
    pub has_exec_stop: bool,
    pub restarts: bool,
    /// Whether a stop job would stop other units too.
    pub has_dependants: bool,
}

pub(crate) struct Manager(Connection);

impl Manager {
    /// `None` if this host does not run systemd, or has no system bus.
    pub(crate) fn connect() -> Option<Self> {
        is_booted().then_some(())?;
        Builder::system().ok()?.method_timeout(TIMEOUT).build().ok().map(Self)
    }

    /// The calling user's own systemd.
    pub(crate) fn connect_as_user() -> Option<Self> {
        let address = format!("unix:path=/run/user/{}/bus", nix::unistd::geteuid());
        Builder::address(address.as_str()).ok()?.method_timeout(TIMEOUT).build().ok().map(Self)
    }

    pub(crate) fn version(&self) -> Option<u32> {
        let version: String = self.get(MANAGER, "Version").ok()?.try_into().ok()?;
        version.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
    }

    /// A resource-control property. `None` if there is no such unit any more.
    pub(crate) fn property(&self, unit: &str, name: &str) -> Result<Option<u64>> {
        let object: OwnedObjectPath = self.call(MANAGER, "LoadUnit", &unit)?;
        let state: String = self.get((&object, UNIT), "LoadState")?.try_into()?;
        if state != "loaded" {
            return Ok(None);
        }
        // It is on the interface named after the unit's type, such as `Service`.
        let interface = format!("{SERVICE}.{}", type_of(unit)?);
        Ok(Some(self.get((&object, &interface), name)?.try_into()?))
    }

    /// The paths of the unit's drop-ins.
    pub(crate) fn drop_ins(&self, unit: &str) -> Result<Vec<String>> {
        let object: OwnedObjectPath = self.call(MANAGER, "LoadUnit", &unit)?;
        Ok(self.get((&object, UNIT), "DropInPaths")?.try_into()?)
    }

    pub(crate) fn stopping(&self, service: &str) -> Result<Stopping> {
        let object: OwnedObjectPath = self.call(MANAGER, "GetUnit", &service)?;
        let interface = format!("{SERVICE}.Service");
        let own = |name| self.get((&object, &interface), name);
        let is_listed = |value: OwnedValue| matches!(&*value, Value::Array(it) if !it.is_empty());
        let mut has_dependants = false;
        for name in ["RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo"] {
            has_dependants |= is_listed(self.get((&object, UNIT), name)?);
        }
        Ok(Stopping {
            signal: own("KillSignal")?.try_into()?,
            signals_all: String::try_from(own("KillMode")?)? == "control-group",
            has_exec_stop: is_listed(own("ExecStop")?),
            restarts: String::try_from(own("Restart")?)? != "no",
            has_dependants,
        })
    }

    /// For the actuator alone. Returns once the job is queued.
    pub(crate) fn stop_unit(&self, unit: &str) -> Result<()> {
        self.call::<OwnedObjectPath>(MANAGER, "StopUnit", &(unit, "replace")).map(drop)
    }

    /// For the actuator alone. Lasts until the next boot, and is in the cgroup when this returns.
    pub(crate) fn set_property(&self, unit: &str, name: &str, value: u64) -> Result<()> {
        self.call::<()>(
            MANAGER,
            "SetUnitProperties",
            &(unit, true, vec![(name, Value::from(value))]),
        )?;
        // systemd writes cgroups between one message and the next.
        self.get(MANAGER, "Version").map(drop)
    }

    /// For the actuator alone. Returns once the job is queued.
    pub(crate) fn start_transient(
        &self,
        unit: &str,
        properties: Vec<(String, Value)>,
    ) -> Result<()> {
        let no_others: Vec<(&str, Vec<(&str, Value)>)> = Vec::new();
        self.call::<OwnedObjectPath>(
            MANAGER,
            "StartTransientUnit",
            &(unit, "fail", properties, no_others),
        )
        .map(drop)
    }

    /// For the actuator alone. systemd then forgets a transient unit that has failed.
    pub(crate) fn reset_failed(&self, unit: &str) -> Result<()> {
        self.call(MANAGER, "ResetFailedUnit", &unit)
    }

    fn get(&self, (object, interface): (&str, &str), name: &str) -> Result<OwnedValue> {
        self.call((object, "org.freedesktop.DBus.Properties"), "Get", &(interface, name))
    }

    fn call<T: DeserializeOwned + Type>(
        &self,
        (object, interface): (&str, &str),
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> Result<T> {
        let reply = self.0.call_method(Some(SERVICE), object, Some(interface), method, body);
        Ok(reply.with_context(|| format!("systemd did not do {method}"))?.body().deserialize()?)
    }
}
