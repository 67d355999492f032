//! Which application a workload is an instance of: its name, less what differs from run to run.

use crate::model::{Pod, jobs::job_program};

pub const MAX_NAME_BYTES: usize = 200;
/// As `docker ps` shows an id.
const SHORT_ID: usize = 12;

const POD: &str = "pod:";

/// `container` is the name that its runtime gives it.
pub fn name(path: &str, container: Option<&str>) -> String {
    let last = crate::model::cgroup::name(path);
    bounded(if let Some(name) = container {
        format!("container:{}", generalise(name, true))
    } else if path.contains("kubepods") {
        // With no word from the API server, each pod stands alone.
        format!("{POD}{last}")
    } else if let Some(program) = job_program(last) {
        format!("run:{}", generalise(program, false))
    } else {
        // A unit is the same unit in any slice.
        let above = crate::model::cgroup::parent(path).split('/');
        let above = above.filter(|name| !name.is_empty() && !name.ends_with(".slice"));
        above.chain([last]).map(of_cgroup).collect::<Vec<_>>().join("/")
    })
}

pub fn of_pod(pod: &Pod) -> String {
    bounded(format!("{POD}{}", pod.application))
}

/// What the cluster calls an application of pods.
pub fn in_cluster(name: &str) -> Option<&str> {
    name.strip_prefix(POD).filter(|it| it.contains('/'))
}

fn bounded(mut name: String) -> String {
    if name.len() > MAX_NAME_BYTES {
        let tail = format!("~{:08x}", crc32fast::hash(name.as_bytes()));
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES - tail.len()));
        name += &tail;
    }
    name
}

fn of_cgroup(name: &str) -> String {
    if let Some((template, _)) = name.split_once('@').filter(|_| name.ends_with(".service")) {
        return format!("{}@.service", generalise(template, false));
    }
    // Programs number their scopes, and systemd-run its units. People number services by version.
    generalise(name, name.ends_with(".scope") || name.starts_with("run-"))
}

/// Puts one `*` for each run of words that look made up on the spot. With `counters`, even short
/// numbers do.
fn generalise(name: &str, counters: bool) -> String {
    let mut general = String::new();
    let mut rest = name;
    while !rest.is_empty() {
        let end = rest.find(['-', '_', '.', ':']).unwrap_or(rest.len());
        let (word, separator) = (&rest[..end], rest.get(end..=end).unwrap_or_default());
        let uuid = rest.get(..36).filter(|it| is_uuid(it));
        if let Some(uuid) = uuid {
            general.push('*');
            rest = &rest[uuid.len()..];
            continue;
        }
        if word.len() == 64 && is_hex(word) {
            // A container with no name. Taken for one application, they would all share a baseline.
            general += &word[..SHORT_ID];
        } else if is_made_up(word, counters) {
            if general.ends_with("*-") || general.ends_with("*_") {
                general.pop();
            } else {
                general.push('*');
            }
        } else {
            general += word;
        }
        general += separator;
        rest = &rest[end + separator.len()..];
    }
    general
}

fn is_made_up(word: &str, counters: bool) -> bool {
    let is_number = |word: &str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_digit());
    let is_hash = |word: &str| {
        word.len() >= 8 && is_hex(word) && word.bytes().any(|byte| byte.is_ascii_digit())
    };
    // As in run-u12, run-p345-i6, run-r9f86d081 and session-c1.
    let unmarked = word.strip_prefix(['u', 'p', 'i', 'r', 'c']).unwrap_or(word);
    // Such as Swarm's task ids, which no word or version resembles.
    let changes = word.as_bytes().windows(2);
    let changes = changes.filter(|it| it[0].is_ascii_digit() != it[1].is_ascii_digit()).count();
    is_hash(word)
        || is_hash(unmarked)
        || (word.len() >= 12 && changes >= 5)
        || (is_number(word) && word.len() >= 4)
        || (counters && is_number(unmarked))
}

fn is_hex(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_uuid(text: &str) -> bool {
    text.split(['-', '_'])
        .map(|word| is_hex(word).then_some(word.len()))
        .eq([8, 4, 4, 4, 12].map(Some))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_differs_between_runs_goes_and_the_rest_stays() {
        let id = "9f86d081884c7d65".repeat(4);
        let cases = [
            ("system.slice/nginx.service", "nginx.service"),
            ("colo.slice/nginx.service", "nginx.service"),
            ("system.slice/postgresql-15.service", "postgresql-15.service"),
            ("system.slice/system-worker.slice/worker@a.b.service", "worker@.service"),
            ("user.slice/user-1000.slice/session-c12.scope", "session-*.scope"),
            (
                "user.slice/user-1.slice/user@1.service/app.slice/x.service",
                "user@.service/x.service",
            ),
            ("system.slice/run-p4711-i12.service", "run-*.service"),
            ("system.slice/run-r9f86d081884c7d659a2feaa0c55ad015.scope", "run-*.scope"),
            ("jobs/etl-3f2b8c1e-0a4d-4e6f-9abc-0123456789ab.x", "jobs/etl-*.x"),
            ("jobs/build_48213", "jobs/build_*"),
            ("shard-2", "shard-2"),
            ("batch.slice", "batch.slice"),
            ("colo.slice/colo-run-level2-77-123456-python3:train.py.scope", "run:python3:train.py"),
            ("colo.slice/colo-run-level2-77-123456.scope", "colo-run-level2-*.scope"),
            (&format!("system.slice/docker-{id}.scope"), "docker-9f86d081884c.scope"),
            ("kubepods/burstable/pod12345678", "pod:pod12345678"),
        ];
        for (path, application) in cases {
            assert_eq!(name(path, None), application);
        }
        let container = |container| name(&format!("docker/{id}"), Some(container));
        assert_eq!(container("shop-web-2"), "container:shop-web-*");
        assert_eq!(container("api.1.x7k2m9q4w8e1r5t3y6u0i2o4p"), "container:api.*.*");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_path_gives_a_name_of_bounded_length(path in "[a-f0-9é批@/._:-]{1,300}") {
            prop_assert!(name(&path, None).len() <= MAX_NAME_BYTES);
            prop_assert!(name("a", Some(&path)).len() <= MAX_NAME_BYTES);
        }

        #[test]
        fn runs_share_a_name_and_applications_do_not(
            stems in prop::array::uniform2("[g-z]{2,220}"),
            runs in prop::array::uniform2("[0-9]{1,7}|[0-9][0-9a-f]{31}"),
        ) {
            let of = |stem: usize, run: usize| {
                name(&format!("a.slice/x{}-{}.scope", stems[stem], runs[run]), None)
            };
            prop_assert_eq!(of(0, 0), of(0, 1));
            prop_assert_eq!(of(0, 0) == of(1, 0), stems[0] == stems[1]);
        }
    }
}
