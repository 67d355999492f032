//! What the request probe costs a saturated Redis. The probe is switched on and off in turn.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, bail, ensure};

use super::{start_timing, status_of};
use crate::fixture::{Cgroup, Place, Process, now, wait_until};

const ADDRESS: &str = "127.0.0.1:6379";
const SETTLE: Duration = Duration::from_millis(300);
const WINDOW: Duration = Duration::from_millis(500);

/// Each turn's requests a second, without the probe and with it.
pub fn measure((packages, turns): (PathBuf, usize)) -> Result<Vec<[f64; 2]>> {
    let (server, clients) =
        (Cgroup::with_weight("redis", 100)?, Cgroup::with_weight("clients", 100)?);
    let start = |cgroup: &Cgroup, cpu, program: &str, args: &str| {
        let mut command = Command::new("taskset");
        command
            .args(["-c", cpu])
            .arg(packages.join(program))
            .args(args.split(' '))
            .stdout(Stdio::null());
        command
            .env("LD_LIBRARY_PATH", packages.join("usr/lib/x86_64-linux-gnu"))
            .current_dir("/run");
        Place::from(cgroup).apply(&mut command)?;
        Process::spawn(&mut command)
    };
    let _redis = start(&server, "0", "usr/bin/redis-server", "--bind 127.0.0.1 --save ")?;
    wait_until("Redis listens", || Ok(TcpStream::connect(ADDRESS).is_ok()))?;
    let _load =
        start(&clients, "1", "usr/bin/redis-benchmark", "-q -l -t get -c 50 -n 1000000000")?;
    let (agent, mut control) = (start_timing()?, BufReader::new(TcpStream::connect(ADDRESS)?));
    let mut rate = |command| {
        agent.cli(command)?;
        thread::sleep(SETTLE);
        let (start, before) = (now(), answered(&mut control)?);
        thread::sleep(WINDOW);
        anyhow::Ok((answered(&mut control)? - before) / (now() - start).as_secs_f64())
    };
    let rates = (0..turns).map(|_| Ok([rate("off latency")?, rate("on latency")?]));
    let rates = rates.collect::<Result<_>>()?;
    thread::sleep(Duration::from_secs(2));
    let latency = status_of(&agent, &server)?["latency"].take();
    ensure!(latency["requests"].as_u64() > Some(1000), "the probe timed nothing: {latency}");
    Ok(rates)
}
crate::scenario!(measure);

fn answered(redis: &mut BufReader<TcpStream>) -> Result<f64> {
    redis.get_mut().write_all(b"INFO stats\r\n")?;
    for line in redis.lines() {
        if let Some(count) = line?.strip_prefix("total_commands_processed:") {
            return Ok(count.parse()?);
        }
    }
    bail!("Redis hung up")
}
