//! What this machine supports. Each check tries the feature, and leaves nothing behind.

use colo_core::{
    config::{self, Config},
    model::{Cgroup, Feature, Health, HostKnob, State},
    policy,
};

use crate::{
    actuator,
    api::protocol::Diagnosis,
    config_file,
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        cores::cpu_list,
        delay::Probe,
        host, perf, pressure, resctrl,
    },
    overrides_file, paths, runtime,
};

/// Judges the links by the default config file and the run-time changes, where they can be read.
pub(crate) fn examine() -> Diagnosis {
    let hierarchies = Hierarchies::find().unwrap_or_default();
    let mut checks = Vec::new();
    let mut check = |name: &str, health| checks.push(Feature { name: name.into(), health });
    check("cpu", cpu(&hierarchies));
    check("burst", policy::boost::support(crate::kernel::cpu::find_controller(&hierarchies)));
    let root = hierarchies.root();
    let has_memory = root.as_ref().is_some_and(crate::kernel::memory::has_controller);
    check("memory", policy::memory::support(has_memory, hierarchies.cpu_v1.is_some()));
    check("eviction", actuator::probe_eviction(root.as_ref()));
    if let Some(root) = &root {
        let is_root = nix::unistd::geteuid().is_root();
        check("cpi", if is_root { perf::support(root) } else { untried() });
        check("pressure", pressure::support(root));
    }

    let (probe, [programs, ingress, fq]) = if nix::unistd::geteuid().is_root() {
        (
            Probe::load().map_or_else(|health| health, |_| Health::ENFORCED),
            actuator::probe_network(),
        )
    } else {
        (untried(), [untried(), untried(), untried()])
    };
    let has_search = cpu_list("online").len() > 1 && nix::unistd::geteuid().is_root();
    let search = host::read(HostKnob::SisUtil).err().filter(|_| has_search);
    let search = search.map(|error| host::without_idle_search(&format!("{error:#}")));
    check("interference", search.into_iter().fold(probe, Health::or_worse));
    let [programs, ingress] = [programs, ingress]
        .map(|it| if hierarchies.unified.is_some() { it } else { policy::network::no_cgroup_v2() });
    let config = config_file::load(config::DEFAULT_PATH.as_ref(), None).unwrap_or_else(|error| {
        if !error.is_missing() {
            check(
                "config",
                Health::unsupported(error.to_string(), "mend it, and run `colo check` on it"),
            );
        }
        Config::default()
    });
    let overrides = overrides_file::load(paths::STATE_DIR.as_ref()).unwrap_or_default();
    let ([of_links, of_arrivals], links) =
        runtime::survey(&config, &overrides).unwrap_or_else(|error| {
            let health = Health::unsupported(format!("{error:#}"), "allow netlink sockets");
            ([health.clone(), health], Vec::new())
        });

    check("network", of_links.or_worse(programs.clone()).or_worse(fq.clone()));
    check("network: bpf", programs);
    check("network: fq", fq.clone());
    for link in links {
        let health = match link.capacity_bps.filter(|_| link.health.state == State::Enforced) {
            Some(capacity) => Health::enforced(colo_common::units::format_bps(capacity)),
            None => link.health,
        };
        check(&format!("network: {}", link.name), health);
    }
    check("ingress", of_arrivals.or_worse(ingress).or_worse(fq));
    check("cache", cache(&config.cache));
    let (of_disks, disks) = runtime::survey_disks(&config.io, &hierarchies);
    check("io", of_disks);
    for (name, health) in disks {
        check(&format!("io: {name}"), health);
    }
    Diagnosis { checks }
}

fn untried() -> Health {
    Health::off("only root can try it", "run `sudo colo doctor`")
}

fn cache(config: &config::Cache) -> Health {
    match resctrl::Mount::find().map(|mount| resctrl::read(&mount)) {
        Ok(Ok(snapshot)) => policy::cache::support(config, &snapshot),
        Ok(Err(error)) => Health::failed(&error),
        Err(unsupported) => unsupported,
    }
}

fn cpu(hierarchies: &Hierarchies) -> Health {
    // The root has no `cpu.idle` on v2, so it takes a child that has the controller to tell.
    let root = hierarchies.cpu().and_then(|root| Cgroup::at(root.into()));
    let ranked = root.iter().flat_map(Cgroup::children).find(|child| child.rank().is_some());
    if ranked.is_some_and(|child| child.read("cpu.idle").is_none()) {
        return Health::unsupported("this kernel has no cpu.idle", "use Linux 6.1 or later");
    }
    let support = policy::cpu::support(crate::kernel::cpu::find_controller(hierarchies));
    host::foreign_scheduler().into_iter().fold(support, Health::or_worse)
}
