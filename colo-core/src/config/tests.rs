use colo_common::units::{Class, Rate};
use proptest::prelude::*;

use super::*;

const CLEAN: &str = r#"[network]
interfaces = ["eth0"]
capacity = "10Gbit"
batch_min = "5%"
[network.link.eth0]
batch_max = "2Gbit"
[cpu]
enabled = false
[[workload]]
cgroup = "system.slice/backup.service"
class = "batch"
level = 2
"#;

fn load(bytes: &[u8]) -> Result<Config, ConfigError> {
    Config::decode(bytes, None)
}

fn rule(cgroup: &str, class: &str) -> String {
    format!("[[workload]]\ncgroup = '{cgroup}'\nclass = '{class}'\n")
}

#[track_caller]
fn assert_refused(text: &str, parts: &[&str]) {
    let error = Config::parse(text).unwrap_err().to_string();
    for part in parts {
        assert!(error.contains(part), "no {part:?} in: {error}");
    }
}

#[test]
fn every_key_is_understood() {
    assert_eq!(Config::parse("").unwrap(), Config::default());
    let Config { network, cpu, workloads, .. } = Config::parse(CLEAN).unwrap();
    assert!(network.enabled && !cpu.enabled);
    assert_eq!(network.interfaces.unwrap(), ["eth0"]);
    let eth0 = network.links["eth0"].or(network.limits);
    assert_eq!(eth0.capacity, Rate::from_bps(10_000_000_000));
    assert_eq!(eth0.floor().of(eth0.capacity), Some(500_000_000));
    assert_eq!(eth0.ceiling().of(None), Some(2_000_000_000));
    let [rule] = workloads.as_slice() else { panic!("{workloads:?}") };
    assert_eq!(rule.selector.to_string(), r#"cgroup = "system.slice/backup.service""#);
    assert_eq!((rule.class, rule.level.get(), rule.line), (Class::Batch, 2, 9));
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = Config::parse(CLEAN).unwrap();
    for (from, to) in [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("[network]", "\u{feff}[network]"),
        ("[cpu]", "[CPU]"),
        ("batch_min", "Batch-Min"),
        ("\"batch\"", "\" Batch \""),
        ("[\"eth0\"]", "\"eth0\""),
        ("= 2", "= \"2\""),
        ("false", "\"False\""),
        ("[[workload]]", "[workload]"),
        ("class = \"batch\"", ""),
        ("system.slice/", "/sys/fs/cgroup//system.slice/"),
    ] {
        assert_eq!(load(CLEAN.replace(from, to).as_bytes()).unwrap(), clean, "{to:?}");
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(order).collect();
        assert_eq!(load(&bytes).unwrap(), clean);
    }
    assert_eq!(load(&[CLEAN.as_bytes(), b"# caf\xe9"].concat()).unwrap(), clean);
}

#[test]
fn an_error_names_the_line_the_key_the_value_and_the_fix() {
    for (from, to, parts) in [
        ("capacity", "capacty", &["line 3", "capacty = \"10Gbit\"", "mean `capacity`"][..]),
        ("10Gbit", "100mb", &["line 3", "network.capacity = \"100mb\"", "Mbit", "MB/s"]),
        ("5%", "-5Mbit", &["line 4", "batch_min = \"-5Mbit\"", "negative"]),
        ("5%", "11Gbit", &["line 4", "above capacity (10Gbit)"]),
        ("5%", "50%", &["line 5", "link.eth0", "batch_min (50%) is above batch_max (2Gbit)"]),
        ("2Gbit", "0", &["line 6", "cuts batch off"]),
        ("\"10Gbit\"", "10Gbit", &["line 3", "write \"10Gbit\""]),
        ("\"10Gbit\"", "“10Gbit”", &["line 3", "straight"]),
        ("capacity =", "capacity\u{a0}=", &["line 3", "U+00A0"]),
        ("capacity =", "capacity:", &["line 3", "YAML"]),
        ("\"5%\"", "\"5%\"\nbatch-min = \"6%\"", &["line 5", "line 4 already"]),
        ("\"5%\"", "\"5%\"\nbatch_min = \"6%\"", &["line 5", "twice"]),
        ("[\"eth0\"]", "[]", &["line 2", "empty"]),
        ("[\"eth0\"]", "\"eth0,eth1\"", &["line 2", "by itself"]),
        ("link.eth0", "link.eth1", &["line 5", "add it to network.interfaces"]),
        ("link.eth0", "link.eth0.100", &["line 5", "[network.link.\"eth0.100\"]"]),
        ("false", "False", &["line 8", "lower case"]),
        ("[[workload]]", "[[workloads]]", &["line 9", "mean `workload`"]),
        ("cgroup", "cgruop", &["line 10", "mean `cgroup`"]),
        ("backup", "a\\-b", &["line 10", "single ones"]),
        ("backup", "caf\u{fffd}", &["line 10", "UTF-8"]),
        ("backup", "backup\u{200b}", &["line 10", r"backup\u{200b}", "invisible"]),
        ("[network]", "```toml\n[network]", &["line 1", "code fence"]),
        ("backup", "[a", &["line 10", "bad glob"]),
        ("\"batch\"", "\"online\"", &["line 12", "only batch has levels"]),
        ("level = 2", "level = 6", &["line 12", "workload.level = 6", "1 (yields first) to 5"]),
        ("class = \"batch\"\nlevel = 2", "", &["line 10", "no class"]),
    ] {
        assert_refused(&CLEAN.replace(from, to), parts);
    }
}

#[test]
fn only_an_explicit_floor_conflicts_with_the_ceiling() {
    assert!(Config::parse("[network]\nbatch_max = '1%'").is_ok());
    assert!(Config::parse("[network]\nbatch_min = '1Gbit'\nbatch_max = '1%'").is_ok());
    assert_refused("[network]\nbatch_min = '2%'\nbatch_max = '1%'", &["line 2", "above batch_max"]);
}

#[test]
fn vital_cgroups_cannot_be_batch() {
    for cgroup in ["**", "*", "init.scope", "system.slice", "system.slice/*", "**/ssh*"] {
        assert_refused(&rule(cgroup, "batch"), &["line 2", "which holds"]);
        assert!(Config::parse(&rule(cgroup, "online")).is_ok());
    }
    let (spare, all) = (rule("**/kubelet.service", "online"), rule("system.slice/k*", "batch"));
    assert!(Config::parse(&format!("{spare}{all}")).is_ok());
    assert_refused(&format!("{all}{spare}"), &["the kubelet"]);
    assert_refused(&(spare + &rule("system.slice", "batch")), &["line 5"]);
}

#[test]
fn a_repeated_selector_must_agree() {
    assert!(Config::parse(&rule("a", "batch").repeat(2)).is_ok());
    assert_refused(&(rule("a", "batch") + &rule("/a/", "online")), &["line 5", "rule at line 1"]);
}

#[test]
fn limits_hold() {
    assert!(Config::parse(&rule("a", "batch").repeat(1024)).is_ok());
    assert_refused(&rule("a", "batch").repeat(1025), &["1024 rules"]);
    assert_refused(&rule(&"a/".repeat(17), "batch"), &["16 components"]);
    assert_refused(&format!("a = {}{}", "[".repeat(9999), "]".repeat(9999)), &["limit of 80"]);
    assert_refused(&format!("{}a = 1", "a.".repeat(99_999)), &["limit of 80"]);
    let links: String = (0..33).map(|i| format!("[network.link.eth{i}]\n")).collect();
    assert_refused(&links, &["line 33", "32 interfaces"]);
    assert!(load(&vec![b'#'; 1 << 20]).is_ok());
    assert!(load(&vec![b'#'; (1 << 20) + 1]).unwrap_err().to_string().contains("1 MiB"));
}

#[test]
fn cgroup_paths_are_normalised() {
    for text in ["a/b", "/a//b/", "./a/b", "0::/a/b\n", "/sys/fs/cgroup/unified/a/b"] {
        assert_eq!(cgroup_path(text).as_deref(), Ok("a/b"));
    }
    for text in ["", "/", "0::/", "/sys/fs/cgroup", "a/../b", "a\nb", &"a".repeat(256)] {
        assert!(cgroup_path(text).is_err(), "{text}");
    }
}

#[test]
fn globs_match_by_component() {
    for (pattern, path, matches, below) in [
        ("a/*", "", false, true),
        ("a/*", "a/b", true, false),
        ("a/*", "a/b/c", false, false),
        ("a/**", "a", true, true),
        ("**/job-?", "x/y/job-1", true, true),
        ("{a,b}/[0-9]", "b/7", true, false),
        ("{a,b}/[0-9]", "c", false, false),
        ("job[1]", "job[1]", true, false),
        (r"my\x2d*", r"my\x2djob", true, false),
    ] {
        let glob: Pattern = pattern.parse().unwrap();
        let found = (glob.matches(path), glob.may_match_below(path));
        assert_eq!(found, (matches, below), "{pattern} on {path}");
    }
}

/// The definition of matching, by backtracking.
fn reference(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        (["**", rest @ ..], _) => (0..=path.len()).any(|skip| reference(rest, &path[skip..])),
        ([part, rest @ ..], [name, below @ ..]) => {
            (*part == "*" || part == name) && reference(rest, below)
        }
        _ => pattern.is_empty() && path.is_empty(),
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_walk_reaches_exactly_what_matches(
        pattern in r"(a|b|\*|\*\*)(/(a|b|\*|\*\*)){0,4}",
        path in prop::collection::vec(prop::sample::select(&["a", "b"][..]), 0..6),
    ) {
        let glob: Pattern = pattern.parse().unwrap();
        let expected = reference(&pattern.split('/').collect::<Vec<_>>(), &path);
        prop_assert_eq!(glob.matches(&path.join("/")), expected);
        if expected {
            prop_assert!((0..path.len()).all(|depth| glob.may_match_below(&path[..depth].join("/"))));
        }
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_in_one_plain_line(
        at in 0..CLEAN.len(),
        cut in 0..8_usize,
        noise in "[\\[\\]{}\"'=.,*\\\\\n\x1b\u{202e}é0-9a-z]{0,4}",
    ) {
        let mut text = CLEAN.to_owned();
        text.replace_range(at..CLEAN.len().min(at + cut), &noise);
        if let Err(error) = Config::parse(&text) {
            let message = error.to_string();
            prop_assert!(message.starts_with("line "), "{message}");
            prop_assert!(!message.contains(['\n', '\x1b', '\u{202e}']), "{message:?}");
        }
    }
}

fn selecting(selector: &str) -> String {
    format!("[[workload]]\n{selector}\nclass = 'batch'\n")
}

#[test]
fn a_unit_is_matched_wherever_systemd_puts_it_but_not_inside_a_container() {
    for (unit, path, matches) in [
        ("backup", "system.slice/backup.service", true),
        ("backup", "user.slice/user-1.slice/user@1.service/app.slice/backup.service", true),
        ("backup", "system.slice/docker-1.scope/system.slice/backup.service", false),
        ("backup", "system.slice/backup.scope", false),
        ("db.dump", "system.slice/db.dump.service", true),
        ("ci@", "system.slice/system-ci.slice/ci@7.service", true),
        ("run-*", "system.slice/run-r1.scope", true),
        ("run-*", "run-by-hand", false),
        ("cpu", "system.slice/_cpu.service", true),
    ] {
        let config = Config::parse(&selecting(&format!("unit = '{unit}'"))).unwrap();
        assert_eq!(config.workloads[0].selector.matches(path, None), matches, "{unit} {path}");
    }
}

#[test]
fn a_selector_that_cannot_be_meant_is_refused() {
    for (selector, cause) in [
        ("unit = 'ssh'", "which holds sshd"),
        ("unit = '*'", "which holds"),
        ("unit = 'docker*'", "which holds"),
        ("unit = 'backup.timer'", "backup.service"),
        ("unit = 'system.slice/a.service'", "goes in `cgroup`"),
        ("container = 'nginx:1'", "not an image"),
        ("label = '=x'", "key=value"),
        ("label = 'a=*'", "the key alone"),
        ("unit = 'a'\nlabel = 'b'", "keep one"),
    ] {
        assert_refused(&selecting(selector), &[cause]);
    }
}

#[test]
fn a_rule_for_a_runtimes_daemon_is_warned_of_and_the_rest_stands() {
    for daemon in ["unit = 'docker'", "unit = 'podman'", "cgroup = 'system.slice/docker.service'"] {
        let config = Config::parse(&(selecting(daemon) + &selecting("label = 'a'"))).unwrap();
        assert_eq!((config.workloads.len(), config.warnings.len()), (1, 1));
        assert!(config.warnings[0].contains("--cgroup-parent"));
    }
}

#[test]
fn a_rule_that_matches_a_system_service_is_warned_of() {
    let warnings = |unit: &str| {
        Config::parse(&format!("[[workload]]\nunit = '{unit}'\nclass = 'batch'")).unwrap().warnings
    };
    assert_eq!(["systemd-*", "dbus", "backup"].map(|unit| warnings(unit).len()), [2, 1, 0]);
    assert!(warnings("systemd-journald")[0].contains("journald and stays online"));
}

#[test]
fn a_nodes_own_rule_may_not_contradict_a_general_one() {
    let text = "[[workload]]\ncgroup = 'a'\nlevel = 1\n\
                [[node]]\nselector = 'x'\n[[node.workload]]\ncgroup = 'a'\nlevel = 2";
    assert!(
        Config::parse(text).unwrap_err().to_string().contains("line 6 gives it other settings")
    );
}
