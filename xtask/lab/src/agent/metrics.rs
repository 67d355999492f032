//! The agent's metrics are true, and their listener follows the config.

use std::{
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};

use super::{Host, feature, is_idle};
use crate::{
    cpu::{cpu_time, start_hog},
    fixture::{
        Cgroup,
        agent::write_config,
        colo,
        http::{get, sample},
        wait_until,
    },
    harness::NEWEST,
    test,
};

const DEFAULT: &str = "127.0.0.1:9465";
const OTHER: &str = "127.0.0.1:9000";

fn scrape() -> Result<String> {
    get(DEFAULT, "/metrics")
}

fn a_taken_port_stops_only_the_metrics_and_a_reload_moves_them() -> Result<()> {
    let (host, squatter) = (Host::new()?, TcpListener::bind(DEFAULT)?);
    let agent = host.enforce()?;
    ensure!(feature(&agent, "metrics")?["state"] == "degraded");
    colo("status --verbose")?.exits(0, &["no metrics are served", DEFAULT])?;
    drop(squatter);
    wait_until("the agent takes the port", || Ok(scrape().is_ok()))?;
    ensure!(feature(&agent, "metrics").is_err(), "it is still degraded");
    let page = scrape()?;
    ensure!(sample(&page, r#"colo_feature_state{feature="cpu",state="enforced"}"#)? == 1.0);
    ensure!(sample(&page, "colo_config_rejected")? == 0.0);

    let reload = |keys: &str| {
        write_config(&format!("{}[metrics]\n{keys}", host.config()))?;
        colo("reload")
    };
    reload("listen = 9000")?.exits(2, &["metrics.listen", "such as"])?;
    ensure!(sample(&scrape()?, "colo_config_rejected")? == 1.0);
    // The same port, which the old listener must have left.
    reload("listen = ':9465'")?.success()?;
    get("127.0.0.2:9465", "/metrics")?;
    reload(&format!("listen = '{OTHER}'"))?.success()?;
    get(OTHER, "/metrics")?;
    ensure!(TcpStream::connect(DEFAULT).is_err(), "the old port is open");
    reload(&format!("listen = '{OTHER}'\nenabled = false"))?.success()?;
    ensure!(TcpStream::connect(OTHER).is_err(), "the port is open");
    ensure!(is_idle(&host.batch));
    agent.stop()
}
test!(a_taken_port_stops_only_the_metrics_and_a_reload_moves_them, kernels(NEWEST), long());

fn cpu_time_is_counted_for_the_class_that_used_it() -> Result<()> {
    let host = Host::new()?;
    let _agent = host.enforce()?;
    let totals = || {
        // Or the last snapshot would be handed out again.
        thread::sleep(Duration::from_secs(1));
        let page = scrape()?;
        let of = |class| sample(&page, &format!("colo_cpu_seconds_total{{class=\"{class}\"}}"));
        anyhow::Ok([of("online")?, of("batch")?])
    };
    let burn = |cgroup: &Cgroup| {
        let _hog = start_hog(cgroup, None)?;
        wait_until("it has run for two seconds", || Ok(cpu_time(cgroup)?.as_secs() >= 2))
    };
    let first = totals()?;
    burn(&host.online)?;
    let second = totals()?;
    ensure!(second[0] - first[0] > 1.8 && second[1] == 0.0, "from {first:?} to {second:?}");
    burn(&host.batch)?;
    let (third, used) = (totals()?, cpu_time(&host.batch)?.as_secs_f64());
    ensure!((third[1] - used).abs() < 0.01, "batch used {used} s, and the totals are {third:?}");
    ensure!(third[0] - second[0] < used, "online got batch's time too: {second:?}, {third:?}");
    Ok(())
}
test!(cpu_time_is_counted_for_the_class_that_used_it, kernels(NEWEST));
