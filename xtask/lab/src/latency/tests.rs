use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{
    percentile, start_timing, status_of,
    verify::Site,
    work::{ADDRESS, Load, Work, latencies, start_server},
};
use crate::{
    cpu::{start_hog, work::sleeper},
    fixture::{
        Actor, Agent, Cgroup, Machine, Process, Undo, colo,
        http::{get, get_with_token, sample},
        now, sh, wait_until, wait_within,
    },
    harness::NEWEST,
    test,
};

const SECOND: Duration = Duration::from_secs(1);

/// One request, on a connection of its own.
fn ask_once(address: &str, micros: u32) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(&micros.to_le_bytes())?;
    stream.read_exact(&mut [0; 4]).map(|()| stream).map_err(Into::into)
}

fn requests_are_timed_as_their_clients_time_them_and_streams_are_not() -> Result<()> {
    let site = Site::new(0.0, Load { per_second: 300, ..Load::STEADY })?;
    let (brief, feed) = (Cgroup::new("brief")?, Cgroup::new("feed")?);
    let sleep = Work::Sleep { batch: site.batch.path(), slowdown: 0.0 };
    let _servers = [
        start_server(&brief, "[::]:7001", sleep)?,
        start_server(&feed, "127.0.0.1:7002", Work::Stream)?,
    ];
    let before = Machine::snapshot()?;
    let agent = Agent::start_settled("")?;
    ensure!(status_of(&agent, &site.online)?["latency"].is_null(), "it is on with no batch");
    agent.stop()?;

    // These clients' connections are older than the probe.
    let (agent, start) = (start_timing()?, now());
    let subscriber = ask_once("127.0.0.1:7002", 0)?;
    for address in ["[::1]:7001", "127.0.0.1:7001"].repeat(10) {
        ask_once(address, 30_000)?;
    }
    thread::sleep(3 * SECOND);
    let times = site.clients.stop()?;
    thread::sleep(2 * SECOND);
    let own = latencies(&times, start..now());
    let latency = |cgroup| anyhow::Ok(status_of(&agent, cgroup)?["latency"].take());
    let is_near = |latency: &Value, key: &str, truth: f64| {
        latency[key].as_f64().is_some_and(|found| (found / truth - 1.0).abs() < 0.06)
    };
    let found = latency(&site.online)?;
    for (key, percent) in [("p50_ns", 50), ("p99_ns", 99)] {
        let truth = percentile(&own, percent);
        ensure!(is_near(&found, key, truth.as_nanos() as f64), "{found}, against {truth:?}");
    }
    // It began before `start`, and after the clients did.
    let requests = usize::deserialize(&found["requests"])?;
    ensure!((own.len()..times.len()).contains(&requests), "{found}, against {}", own.len());
    let found = latency(&brief)?;
    ensure!(found["requests"] == 20 && is_near(&found, "p50_ns", 30e6), "{found}");
    let found = latency(&feed)?;
    ensure!(found["not_measured"] == "streams" && found["p99_ns"].is_null(), "{found}");
    ensure!(latency(&site.elsewhere)?["requests"] == 0, "a client's connections were timed");
    colo("status")?.exits(0, &["web.service", "not measured: it sends streams"])?;
    drop(subscriber);
    agent.stop()?;
    before.assert_unchanged()
}
test!(requests_are_timed_as_their_clients_time_them_and_streams_are_not, virtual_clock());

fn latency_is_only_for_root_the_group_loopback_and_the_token() -> Result<()> {
    let online = Cgroup::new("we\"b")?;
    let _server =
        start_server(&online, ADDRESS, Work::Sleep { batch: online.path(), slowdown: 0.0 })?;
    let _group = Undo::after("echo colo:x:4242: >> /etc/group", "sed -i /^colo:/d /etc/group")?;
    let _address =
        Undo::after("ip addr add 192.0.2.1/32 dev lo", "ip addr del 192.0.2.1/32 dev lo")?;
    fs::write("/tmp/token", "secret\n")?;
    let config = "[latency]\nalways = true\n[metrics]\nlisten = ':9465'\ntoken_file = '/tmp/token'";
    let agent = Agent::start_settled(config)?;
    ask_once(ADDRESS, 5000)?;
    wait_until("it is counted", || Ok(status_of(&agent, &online)?["latency"]["requests"] == 1))?;
    for (groups, sees) in [("--clear-groups", false), ("--groups 7,4242", true)] {
        let as_user = format!("setpriv --reuid 1000 --regid 1000 {groups} colo --json");
        for command in ["status", "explain 'we\"b'"] {
            let text = sh(format!("{as_user} {command}"))?;
            ensure!(text.contains("p99_ns") == sees, "with {groups}: {text}");
        }
    }

    let series = r#"colo_request_latency_seconds{workload="we\"b",percentile="99"}"#;
    ensure!((0.005..0.006).contains(&sample(&get("127.0.0.1:9465", "/metrics")?, series)?));
    for (token, sees) in [("secret", true), ("guess", false)] {
        let page = get_with_token("192.0.2.1:9465", "/metrics", token)?;
        ensure!(page.contains("colo_workloads") && page.contains("workload=") == sees, "{page}");
    }
    agent.stop()
}
test!(latency_is_only_for_root_the_group_loopback_and_the_token, virtual_clock(), kernels(NEWEST));

/// In how many of 60 looks, over three seconds, each cgroup was frozen.
fn times_frozen<const N: usize>(cgroups: [&Cgroup; N]) -> Result<[u32; N]> {
    let mut times = [0; N];
    for _ in 0..60 {
        thread::sleep(SECOND / 20);
        for (times, cgroup) in times.iter_mut().zip(cgroups) {
            *times += u32::from(cgroup.read("cgroup.freeze")?.trim() == "1");
        }
    }
    Ok(times)
}

fn verify_finds_a_known_slowdown_and_spares_those_that_it_must() -> Result<()> {
    const LOCK: &str = "/tmp/verify.lock";
    let site = Site::new(0.5, Load { per_second: 400, ..Load::STEADY })?;
    let (steady, holder) =
        (Cgroup::with_weight("steady", 100)?, Cgroup::with_weight("holder", 100)?);
    let rules = [site.batch.batch_rule(), holder.batch_rule(), steady.batch_rule()].concat();
    let agent = Agent::start_settled(&(rules + "pause = false"))?;
    colo("verify wbe.service")?.exits(2, &["did you mean web.service?"])?;
    colo("verify job")?.exits(2, &["is batch"])?;

    // The job inherits the lock, and this process lets go of it.
    let file = File::create(LOCK)?;
    file.lock()?;
    nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::empty()))?;
    let _holder = Actor::spawn(sleeper, &(), &holder)?;
    drop(file);
    let _waiter = Actor::spawn(crate::cpu::inversion::waiter, &LOCK.into(), &site.online)?;
    wait_until("the holder is found", || Ok(agent.log()?.contains(LOCK)))?;
    // Past the ten seconds for which it is boosted.
    thread::sleep(8 * SECOND);

    let mut command = Command::new("colo");
    command.args(["verify", "--for", "12s", "--json", "--html", "/tmp/verify.html"]);
    let mut verify = Process::spawn(command.stdout(File::create("/tmp/verify.json")?))?;
    let frozen = times_frozen([&site.batch, &steady, &holder])?;
    ensure!(frozen[0] > 10 && frozen[1..] == [0, 0], "they were frozen {frozen:?} times");
    colo("verify")?.exits(1, &["another"])?;
    ensure!(verify.exit_status()?.success());
    let report: Value = serde_json::from_slice(&fs::read("/tmp/verify.json")?)?;
    let slowdown =
        report["services"][0]["p50"]["slowdown"]["estimate"].as_f64().context("no p50")?;
    ensure!(
        (0.45..0.55).contains(&slowdown) && report["services"][0]["p99"].is_object(),
        "{report}"
    );
    ensure!(
        report["batch"]["throttled"][0] == "steady"
            && report["batch"]["lock_holders"][0] == "holder"
    );
    ensure!(fs::read_to_string("/tmp/verify.html")?.contains("<svg"));
    colo("explain web")?.exits(0, &["It served", "holder", "lock"])?;

    // A caller that is killed leaves nothing held back.
    let mut command = Command::new("colo");
    let verify = Process::spawn(command.arg("verify").stdout(Stdio::null()))?;
    ensure!(times_frozen([&site.batch])? != [0]);
    drop(verify);
    thread::sleep(6 * SECOND);
    ensure!(times_frozen([&site.batch])? == [0], "the experiment outlived its caller");
    agent.stop()
}
test!(
    verify_finds_a_known_slowdown_and_spares_those_that_it_must,
    virtual_clock(),
    kernels(NEWEST)
);

/// The service is 100% slower beside a job that has a whole CPU, and in proportion beside less.
fn an_objective_gives_batch_the_most_that_keeps_it() -> Result<()> {
    let site = Site::new(1.0, Load { spread: Duration::from_micros(100), ..Load::STEADY })?;
    let _hog = start_hog(&site.batch, None)?;
    let config = |objective: &str| {
        let rule = format!("[[workload]]\ncgroup = 'web.service'\n{objective}\n");
        format!("[interference]\ntolerance = '100%'\n{rule}{}", site.batch.batch_rule())
    };
    let state_is = |agent: &Agent, state: &str| {
        wait_within(90 * SECOND, &format!("the objective is {state}"), || {
            thread::sleep(SECOND);
            Ok(status_of(agent, &site.online)?["objective"]["state"] == state)
        })
    };
    let agent = Agent::start(&config("latency = '1ms'"))?;
    state_is(&agent, "not-batch")?;
    colo("events --workload web")?.exits(0, &["batch is not the cause"])?;
    ensure!(site.batch.read("cpu.max")?.starts_with("max"), "it was limited in vain");
    agent.stop()?;

    let agent = Agent::start(&config("slowdown = '40%'"))?;
    state_is(&agent, "searching")?;
    state_is(&agent, "kept")?;
    let max = site.batch.read("cpu.max")?;
    let quota: u32 = max.split(' ').next().unwrap_or_default().parse().context("no quota")?;
    ensure!((22_000..=45_000).contains(&quota), "the job has {max}");
    colo("events --workload web")?.exits(0, &["because of job", "job: throttled it"])?;
    colo("explain web")?.exits(0, &["is kept", "For its sake, job was"])?;
    eprintln!("{}{}", agent.cli("explain web")?, agent.cli("status")?);
    colo("explain job")?.exits(0, &["for the sake of web.service", "For the moment"])?;
    agent.cli("off latency")?;
    ensure!(site.batch.read("cpu.max")?.starts_with("max"), "the limit outlasted `colo off`");
    agent.stop()
}
test!(
    an_objective_gives_batch_the_most_that_keeps_it,
    virtual_clock(),
    kernels(NEWEST),
    long(),
    timeout(300)
);
