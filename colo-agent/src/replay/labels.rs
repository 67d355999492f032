//! What a Prometheus series measures, and of which workload.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::Deserialize;

use super::{Column, Resource, quoted};

/// The first of these that a series has names its workload.
const WORKLOAD: [&str; 15] = [
    "workload",
    "pod",
    "pod_name",
    "deployment",
    "statefulset",
    "daemonset",
    "container",
    "container_name",
    "name",
    "app",
    "unit",
    "id",
    "service",
    "instance",
    "job",
];

/// The workload of a series that is the sum of everything.
pub(super) const TOTAL: &str = "(total)";

/// The words of a name that leave its meaning alone. Any other might not: `limits`, `cache`,
/// `throttled`, `percent`.
const NEUTRAL: &str = "container kube pod node namespace cluster workload process resource active \
                       usage used use working set rss resident bytes cores seconds total sum";

const SAY_WHICH: &str = "give it a `metric` label of cpu_cores, memory_bytes, cpu_request_cores or \
                         memory_request_bytes, or put that before the file, as in cpu_cores=FILE";

#[derive(Deserialize)]
pub(super) struct Labels(BTreeMap<String, String>);

impl Labels {
    /// To Prometheus, an empty label is none.
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.hash(&mut hasher);
        hasher.finish()
    }

    pub(super) fn show(&self) -> String {
        let pairs: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        quoted(&format!("{{{}}}", pairs.join(", ")))
    }

    pub(super) fn workload(&self) -> Result<String, String> {
        let is_nameless =
            || self.0.keys().all(|it| ["__name__", "metric", "resource"].contains(&&**it));
        match (WORKLOAD.iter().find_map(|label| self.get(label)), self.get("namespace")) {
            (Some(name), Some(namespace)) => Ok(format!("{namespace}/{name}")),
            (Some(name), None) | (None, Some(name)) => Ok(name.into()),
            (None, None) if is_nameless() => Ok(TOTAL.into()),
            (None, None) => Err("no label names its workload; copy the one that does to \
                                 `workload`, with label_replace"
                .into()),
        }
    }

    /// `given` is what the user said of the whole file.
    pub(super) fn column(&self, given: Option<Column>) -> Result<Column, String> {
        let names = ["__name__", "metric", "resource"].map(|label| self.get(label));
        let text = names.map(Option::unwrap_or_default).join(" ").to_ascii_lowercase();
        let words: Vec<_> = text.split(|c: char| !c.is_alphanumeric()).collect();
        let is_rate = |word: &str| word.starts_with("rate") || word.starts_with("irate");
        let has = |any: &[&str]| words.iter().any(|word| any.contains(word));
        if has(&["seconds"]) && names[0].is_some_and(|name| name.ends_with("_total")) {
            return Err("it is a counter, not use; query its rate(...[5m])".into());
        }

        let (cpu, memory, request) = (["cpu"], ["memory", "mem"], ["request", "requests"]);
        let resource = match (has(&cpu), has(&memory)) {
            (true, false) => Some(Resource::Cpu),
            (false, true) => Some(Resource::Memory),
            _ => None,
        };
        let mut stated = names.into_iter().flatten().filter_map(Column::named).chain(given);
        if let Some(column) = stated.next() {
            let opposite = if column.resource() == Resource::Cpu { &memory[..] } else { &cpu };
            let agree = stated.all(|other| other == column) && !has(opposite);
            return if agree {
                Ok(column)
            } else {
                Err("its labels disagree, with each other or with the name before the file, over \
                     what it measures; drop the wrong one"
                    .into())
            };
        }
        let is_known = |word: &&str| {
            let mut known = NEUTRAL.split(' ').chain(cpu).chain(memory).chain(request);
            word.is_empty() || is_rate(word) || known.any(|known| known == *word)
        };
        // A machine's whole memory is a total, and CPU seconds are a counter.
        let is_level = !has(&["seconds", "total"]) || words.iter().any(|word| is_rate(word));
        match resource.filter(|_| is_level && words.iter().all(is_known)) {
            Some(resource) if has(&request) => Ok(resource.request()),
            Some(resource) => Ok(resource.used()),
            None => Err(format!("it does not say what it measures; {SAY_WHICH}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(text: &str) -> Labels {
        let pairs =
            text.split_whitespace().map(|it| it.split_once('=').unwrap_or(("__name__", it)));
        Labels(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn the_usual_names_are_known_and_their_lookalikes_are_not() {
        for (text, column) in [
            ("cpu_cores", Some(Column::Cpu)),
            ("resource=cpu", Some(Column::Cpu)),
            ("pod:container_cpu_usage_seconds_total:sum_irate", Some(Column::Cpu)),
            ("container_memory_working_set_bytes", Some(Column::Memory)),
            ("my_gauge metric=memory_bytes", Some(Column::Memory)),
            ("kube_pod_container_resource_requests resource=cpu", Some(Column::CpuRequest)),
            ("metric=memory_request_bytes resource=memory", Some(Column::MemoryRequest)),
            ("", None),
            ("container_cpu_usage_seconds_total", None),
            ("container_cpu_usage_seconds_total metric=cpu_cores", None),
            ("container_memory_cache", None),
            ("memory_total_bytes", None),
            ("kube_pod_container_resource_limits resource=cpu", None),
            ("metric=cpu_cores resource=memory", None),
        ] {
            assert_eq!(labels(text).column(None).ok(), column, "{text}");
        }
    }

    #[test]
    fn the_user_may_say_what_the_labels_do_not_but_not_contradict_them() {
        let given = Column::CpuRequest;
        assert_eq!(labels("pod=a").column(Some(given)), Ok(given));
        assert_eq!(labels("resource=cpu").column(Some(given)), Ok(given));
        assert!(labels("resource=memory").column(Some(given)).is_err());
    }

    #[test]
    fn the_workload_is_named_by_the_most_telling_label() {
        for (text, name) in [
            ("workload=a pod=b", "a"),
            ("workload= namespace=n pod=b container=c instance=d", "n/b"),
            ("namespace=n", "n"),
            ("cpu_cores", TOTAL),
        ] {
            assert_eq!(labels(text).workload().as_deref(), Ok(name));
        }
        assert!(labels("team=a").workload().is_err());
    }
}
