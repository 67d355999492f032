//! Against a mock runtime in a scratch directory.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
};

use colo_core::{config::Config, model::Inventory};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::discovery::{
    Rules, Vitals,
    classify::{classify, tests::children},
};

const LONG: Duration = Duration::from_secs(30);

fn id(digit: char) -> String {
    digit.to_string().repeat(64)
}

fn ok(body: &serde_json::Value) -> String {
    format!("HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{body}")
}

/// Gives each answer in turn, and then is down.
fn serve(run: &TempDir, runtime: Runtime, answers: Vec<String>) -> PathBuf {
    let path = run.path().join(socket(runtime));
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let listener = UnixListener::bind(&path).unwrap();
    thread::spawn(move || {
        for answer in answers {
            let mut stream = listener.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            assert_eq!(request[0], "GET /containers/json?all=1 HTTP/1.0");
            let _ = stream.write_all(answer.as_bytes());
        }
    });
    path
}

fn start(run: &TempDir) -> (Containers, Receiver<()>) {
    let (sender, changes) = mpsc::channel();
    (Containers::start_in(run.path(), move || sender.send(()).unwrap_or(())).unwrap(), changes)
}

fn walk(containers: &Containers, leaves: &[String]) -> Inventory {
    let rules = "workload = [{container = 'ci-*', level = 1}, {label = 'tier=low', level = 2}]";
    let rules = Rules {
        sessions: &<_>::default(),
        jobs_per_user: 2,
        is_installed: |_| false,
        overrides: &BTreeMap::new(),
        config: &Config::parse(rules).unwrap().workloads,
        vitals: &Vitals::default(),
        containers: &containers.current(),
        kubelet: None,
    };
    let leaves: Vec<_> = leaves.iter().map(String::as_str).collect();
    let found = classify(&rules, |parent| children(&leaves, parent));
    containers.refresh(&found.containers);
    found
}

fn batch(found: &Inventory) -> Vec<(&str, u8)> {
    found.batch().map(|(it, level)| (it.name.as_deref().unwrap(), level.get())).collect()
}

#[test]
fn containers_are_found_by_name_and_label_wherever_their_cgroups_are() {
    let run = TempDir::new().unwrap();
    let docker = json!([
        {"Id": id('a'), "Names": ["/web/ci-link", "/ci-1"], "Labels": null},
        {"Id": id('b'), "Names": ["/etl"], "Labels": {"tier": "low"}},
        {"Id": id('c'), "Names": ["/web"], "Labels": {"tier": "lowest"}},
    ]);
    serve(&run, Runtime::Docker, vec![ok(&docker)]);
    serve(&run, Runtime::Podman, vec![ok(&json!([{"Id": id('d'), "Names": ["/ci-2"]}]))]);
    let leaves = [
        format!("any/parent/{}", id('a')),
        format!("system.slice/docker-{}.scope", id('b')),
        format!("docker/{}", id('c')),
        format!("machine.slice/libpod-{}.scope/container", id('d')),
        format!("machine.slice/libpod-conmon-{}.scope", id('d')),
    ];
    let (mut containers, changes) = start(&run);
    let running = walk(&containers, &leaves).containers;
    assert!(containers.await_first(&running) && !containers.await_first(&running));
    (0..2).for_each(|_| changes.recv_timeout(LONG).unwrap());
    let found = walk(&containers, &leaves);
    assert_eq!(batch(&found), [("ci-1", 1), ("ci-2", 1), ("etl", 2)]);
    assert!(found.warnings.is_empty(), "{:?}", found.warnings);
}

#[test]
fn a_late_listing_is_retried_and_the_last_answer_outlives_the_runtime() {
    let run = TempDir::new().unwrap();
    let listed = json!([{"Id": id('a'), "Names": ["ci-1"]}]);
    serve(&run, Runtime::Podman, vec![ok(&json!([])), ok(&listed)]);
    let idle_docker = UnixListener::bind(run.path().join("docker.sock")).unwrap();
    let (containers, changes) = start(&run);
    let leaves = ['a', 'b'].map(|digit| format!("libpod_parent/libpod-{}", id(digit)));
    walk(&containers, &leaves);
    (0..3).for_each(|_| changes.recv_timeout(LONG).unwrap());
    let found = walk(&containers, &leaves);
    assert_eq!(batch(&found), [("ci-1", 1)]);
    assert!(found.warnings.concat().contains("enable --now podman.socket"), "{:?}", found.warnings);

    idle_docker.set_nonblocking(true).unwrap();
    assert!(idle_docker.accept().is_err(), "a runtime with no containers was woken");
}

#[test]
fn profiles_get_names_with_no_rule_and_wake_no_stopped_docker() {
    let run = TempDir::new().unwrap();
    serve(&run, Runtime::Podman, vec![ok(&json!([{"Id": id('a'), "Names": ["web"]}]))]);
    let stopped_docker = UnixListener::bind(run.path().join("docker.sock")).unwrap();
    let (containers, changes) = start(&run);
    let paths = [format!("machine.slice/libpod-{}.scope", id('a')), format!("docker/{}", id('b'))];
    containers.learn_names(paths.iter().map(String::as_str));
    changes.recv_timeout(LONG).unwrap();
    assert_eq!(containers.current().name_of(&paths[0]), Some("web"));

    stopped_docker.set_nonblocking(true).unwrap();
    assert!(stopped_docker.accept().is_err(), "a stopped runtime was woken");
}

#[test]
fn a_bad_huge_or_missing_answer_is_an_error_that_says_which() {
    let run = TempDir::new().unwrap();
    let cases = [
        ("SSH-2.0\r\n".to_owned(), "not HTTP"),
        ("HTTP/1.0 500 Oops\r\n\r\n[]".into(), "status 500"),
        (ok(&json!({})), "no list"),
        ("x".repeat(33 << 20), "over the limit"),
    ];
    let socket = serve(&run, Runtime::Docker, cases.iter().map(|case| case.0.clone()).collect());
    for (_, cause) in cases {
        let error = client::list(&socket, LONG).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let silent = run.path().join("silent.sock");
    let _listener = UnixListener::bind(&silent).unwrap();
    let error = client::list(&silent, Duration::from_millis(50)).unwrap_err();
    assert!(error.to_string().contains("no answer"), "{error}");
}

#[test]
fn a_new_agent_knows_a_containers_class_while_its_runtime_is_down() {
    let (run, leaves) = (tempfile::tempdir().unwrap(), [format!("docker/{}", id('a'))]);
    std::fs::create_dir(run.path().join("colo")).unwrap();
    serve(&run, Runtime::Docker, vec![ok(&json!([{"Id": id('a'), "Names": ["/ci-1"]}]))]);
    let (first, changes) = start(&run);
    assert_eq!(walk(&first, &leaves).batch().count(), 0);
    changes.recv_timeout(LONG).unwrap();
    assert_eq!(walk(&start(&run).0, &leaves).batch().count(), 1);
}
