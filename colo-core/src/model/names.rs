//! The names by which a person may ask about a workload.

use super::{
    cgroup,
    jobs::{Job, job_program},
};
use crate::profile::application;

/// How alike a name must be to a mistyped one, to be suggested.
const LIKENESS: f64 = 0.8;

/// Its path, its unit with and without the suffix, a job's program, and a container's or pod's name.
pub fn all<'a>(path: &'a str, name: Option<&'a str>) -> impl Iterator<Item = &'a str> {
    let unit = cgroup::name(path);
    let pod = name.and_then(|name| Some(name.split_once('/')?.1));
    [Some(path), Some(unit), stem(unit), job_program(unit), name, pod].into_iter().flatten()
}

fn stem(unit: &str) -> Option<&str> {
    [".service", ".scope", ".slice"].iter().find_map(|suffix| unit.strip_suffix(suffix))
}

/// What to call it in a table.
pub fn short(path: &str, name: Option<&str>) -> String {
    let unit = cgroup::name(path);
    let job = || job_program(unit).map(|program| format!("run:{program}"));
    name.map(Into::into).or_else(job).unwrap_or_else(|| stem(unit).map_or(path, |_| unit).into())
}

/// Whether `wanted` is any name that Colo prints for it: also a job's id, its application, or a
/// name whose middle a narrow table has left out.
pub fn is_named(path: &str, name: Option<&str>, wanted: &str) -> bool {
    let is_meant = |known: &str| match wanted.split_once('…') {
        Some((head, tail)) => known.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail)),
        None => known == wanted,
    };
    let of_pods = wanted
        .strip_prefix("pod:")
        .zip(name)
        .and_then(|(application, pod)| pod.strip_prefix(application));
    all(path, name).any(is_meant)
        || is_meant(&short(path, name))
        || is_meant(&application::name(path, name))
        || of_pods.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        || wanted.strip_prefix("container:").is_some_and(|container| Some(container) == name)
        || Job::at(path).is_some_and(|job| wanted.parse() == Ok(job.pid))
}

/// The error for a name that none of `known` has. Each of those is a path and any other name.
pub fn unknown<'a>(
    wanted: &str,
    known: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> String {
    let names = known.flat_map(|(path, name)| all(path, name));
    let alike = names.map(|name| (strsim::jaro_winkler(wanted, name), name));
    let nearest =
        alike.filter(|(likeness, _)| *likeness >= LIKENESS).max_by(|a, b| a.0.total_cmp(&b.0));
    let hint = nearest.map(|(_, name)| format!("did you mean {name}? ")).unwrap_or_default();
    format!("no workload is called {wanted}: {hint}`colo status --verbose` lists them")
}

/// The path of the one workload of this name. A whole path outranks any other name.
pub fn find<'a>(
    wanted: &str,
    known: impl Iterator<Item = (&'a str, Option<&'a str>)> + Clone,
) -> Result<&'a str, String> {
    let named = known.clone().filter(|(path, name)| is_named(path, *name, wanted));
    let mut paths: Vec<_> = named.map(|(path, _)| path).collect();
    paths.sort_by_key(|path| (*path != wanted, *path));
    paths.dedup();
    match paths[..] {
        [] => Err(unknown(wanted, known)),
        [first, second, ..] if first != wanted => Err(format!(
            "{} workloads are called {wanted}, such as {first} and {second}: give the whole path",
            paths.len()
        )),
        [path, ..] => Ok(path),
    }
}

#[test]
fn a_name_finds_one_workload_or_says_why_not() {
    let known = [
        ("system.slice/nginx.service", None),
        ("kubepods/pod1", Some("shop/cart")),
        ("kubepods/pod2", Some("test/cart")),
        ("colo.slice/colo-run-level3-1-2-make.scope", None),
        ("db", None),
        ("system.slice/db.service", None),
    ];
    let find = |wanted: &str| find(wanted, known.into_iter());
    for (wanted, index) in [
        ("nginx", 0),
        ("nginx.service", 0),
        ("shop/cart", 1),
        ("make", 3),
        ("run:make", 3),
        ("db", 4),
        ("1", 3),
        ("pod:shop/cart", 1),
        ("ngi…ice", 0),
    ] {
        assert_eq!(find(wanted), Ok(known[index].0));
    }
    for (path, name) in known {
        assert_eq!(find(&short(path, name)), Ok(path));
        assert!(is_named(path, name, &application::name(path, name)));
    }
    assert!(find("cart").unwrap_err().starts_with("2 workloads"));
    assert!(find("ngnix").unwrap_err().contains("did you mean nginx?"));
    assert!(!find("postgres").unwrap_err().contains("did you mean"));
}
