//! `[[node]]`: settings for the Kubernetes nodes that a label selector picks.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Serialize, Serializer};
use toml::de::{DeTable, DeValue};

use super::{ConfigError, Section, reader::canonical};

const MAX_OVERRIDES: usize = 64;
const SELECTOR: &str = "selector";

pub type Labels = BTreeMap<String, String>;

/// Terms that must all hold, as `kubectl --selector` takes them, but for sets.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeSelector(Vec<Term>);

#[derive(Clone, Debug, PartialEq)]
struct Term {
    key: String,
    /// `None` is any value.
    value: Option<String>,
    is_negated: bool,
}

impl NodeSelector {
    pub(super) fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Term { key, value, is_negated }| {
            let has = labels.get(key).is_some_and(|own| value.as_ref().is_none_or(|it| it == own));
            has != *is_negated
        })
    }
}

impl FromStr for NodeSelector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain =
            |it: &str| it.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        let term = |text: &str| {
            let (key, value) = text.split_once('=').map_or((text, None), |(k, v)| (k, Some(v)));
            let negated =
                if value.is_some() { key.strip_suffix('!') } else { key.trim().strip_prefix('!') };
            let value = value.map(|it| it.strip_prefix('=').unwrap_or(it).trim());
            let key = negated.unwrap_or(key).trim();
            (!key.is_empty() && is_plain(key) && value.is_none_or(is_plain)).then(|| Term {
                key: key.into(),
                value: value.map(Into::into),
                is_negated: negated.is_some(),
            })
        };
        let terms = text.split(',').map(term).collect::<Option<_>>();
        terms.map(Self).ok_or("expected key=value, key!=value, key or !key, with commas between")
    }
}

impl fmt::Display for NodeSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|Term { key, value, is_negated }| {
            let not = if *is_negated { "!" } else { "" };
            value.as_ref().map_or(format!("{not}{key}"), |value| format!("{key}{not}={value}"))
        });
        f.pad(&terms.collect::<Vec<_>>().join(","))
    }
}

impl Serialize for NodeSelector {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Each override's selector, and its settings.
pub(super) fn read_all<'a>(
    root: &mut Section<'a>,
) -> Result<Vec<(NodeSelector, &'a DeTable<'a>)>, ConfigError> {
    let sections = root.sections("node")?;
    if let Some(extra) = sections.get(MAX_OVERRIDES) {
        let problem =
            format!("more than the limit of {MAX_OVERRIDES} [[node]] sections; merge some");
        return Err(ConfigError::at(extra.line(), problem));
    }
    let read = |mut section: Section<'a>| {
        if section.value("node")?.is_some() {
            return Err(section.error("node", "overrides do not nest; join their selectors"));
        }
        let lacking = "it names no nodes; add a line such as selector = \"pool=batch\"";
        let selector = section.get(SELECTOR)?.ok_or_else(|| section.error(SELECTOR, lacking))?;
        Ok((selector, section.table()))
    };
    sections.into_iter().map(read).collect()
}

/// Lays an override's keys over those of `base`. Its rules come first, so they win.
pub(super) fn apply<'a>(base: &mut DeTable<'a>, settings: &DeTable<'a>) {
    merge(base, without(settings, SELECTOR), false);
}

pub(super) fn without<'a>(table: &DeTable<'a>, key: &str) -> DeTable<'a> {
    table.clone().into_iter().filter(|(it, _)| canonical(it.get_ref()) != key).collect()
}

/// With `is_exact`, the keys are interface or device names, whose spelling counts.
fn merge<'a>(base: &mut DeTable<'a>, over: DeTable<'a>, is_exact: bool) {
    let mut taken = Vec::new();
    for (key, mut value) in over {
        let spell = |key: &str| if is_exact { key.into() } else { canonical(key) };
        let name = spell(key.get_ref());
        // A key that the override itself gives twice stays twice, and is refused.
        let same = base.keys().find(|it| spell(it.get_ref()) == name && !taken.contains(&name));
        let old = same.cloned().and_then(|same| base.remove(&same));
        match (old.map(toml::Spanned::into_inner), value.get_mut()) {
            (Some(DeValue::Table(mut old)), DeValue::Table(new)) => {
                merge(&mut old, std::mem::take(new), matches!(&*name, "links" | "models"));
                *new = old;
            }
            (Some(DeValue::Array(old)), DeValue::Array(new)) if name == "workload" => {
                old.into_iter().for_each(|rule| new.push(rule));
            }
            _ => {}
        }
        taken.push(name);
        base.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Config;

    const FILE: &str = "[eviction]\ngrace = '5s'\ncool_down = '7s'\n\
        [[workload]]\ncgroup = 'a'\nlevel = 1\n\
        [[node]]\nselector = 'pool=gpu'\n[node.Eviction]\nGrace = '1s'\n\
        [[node.workload]]\ncgroup = 'b'\nlevel = 2\n\
        [[node]]\nselector = 'pool, zone != a'\neviction.grace = '2s'\n";

    #[test]
    fn matching_overrides_apply_in_order_key_by_key() {
        let on = |labels: &[(&str, &str)]| {
            let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into()));
            let config = Config::parse_for(FILE, Some(&labels.collect())).unwrap();
            let lines: Vec<_> = config.workloads.iter().map(|rule| rule.line).collect();
            format!("{} {} {lines:?}", config.eviction.grace, config.eviction.cool_down)
        };
        assert_eq!(on(&[]), "5s 7s [4]");
        assert_eq!(on(&[("pool", "gpu"), ("zone", "a")]), "1s 7s [11, 4]");
        assert_eq!(on(&[("pool", "gpu")]), "2s 7s [11, 4]");
        assert_eq!(on(&[("pool", "cpu")]), "2s 7s [4]");
    }

    #[test]
    fn a_bad_override_is_refused_on_every_node() {
        for (keys, advice) in [
            ("eviction.grace = '1s'", "line 1: node: it names no nodes"),
            ("selector = 'a in (b)'", "expected key=value"),
            ("selector = 'a'\neviction.grace = 'soon'", "line 3: eviction.grace"),
            ("selector = 'a'\neviction.grace = '1s'\neviction.Grace = '2s'", "keep one"),
            ("selector = 'a'\nevction.grace = '1s'", "did you mean `eviction`"),
            ("selector = 'a'\n[[node.node]]\nselector = 'b'", "do not nest"),
        ] {
            let error = Config::parse(&format!("[[node]]\n{keys}")).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_selector_reads_back_as_it_is_shown(text in "[ab!=, ]{0,9}") {
            if let Ok(selector) = text.parse::<NodeSelector>() {
                prop_assert_eq!(selector.to_string().parse(), Ok(selector));
            }
        }
    }
}
