//! `conf.d`: a later file outranks an earlier one, and the main file outranks them all.

use std::path::Path;

use toml::{Table, Value};

use super::{Config, ConfigError, Labels, Source, reader::canonical, rule};

/// A config file's path and content.
pub struct File<'a> {
    pub path: &'a Path,
    pub bytes: &'a [u8],
}

impl Config {
    /// `drop_ins` are in name order. Each file must also be valid alone, so that a fault has a line.
    pub fn merge(
        main: &File,
        drop_ins: &[File],
        labels: Option<&Labels>,
    ) -> Result<Self, ConfigError> {
        let read = |file: &File| {
            Self::decode(file.bytes, labels).map_err(|error| error.in_file(file.path))
        };
        let mut config = read(main)?;
        if drop_ins.is_empty() {
            return Ok(config);
        }
        for file in drop_ins.iter().rev() {
            let Self { mut workloads, warnings, nodes, .. } = read(file)?;
            if !nodes.is_empty() {
                return Err(ConfigError::new(
                    "a drop-in cannot have [[node]]; move that to colo.toml",
                )
                .in_file(file.path));
            }
            let name = format!("conf.d/{}", file.path.file_name().unwrap_or_default().display());
            workloads.iter_mut().for_each(|rule| rule.file = Some(name.clone()));
            config.workloads.append(&mut workloads);
            config.warnings.extend(warnings.iter().map(|warning| format!("in {name}, {warning}")));
            if config.workloads.len() > rule::MAX_RULES {
                return Err(ConfigError::new(rule::too_many()).in_file(file.path));
            }
        }
        let mut settings = Table::new();
        for file in drop_ins.iter().chain([main]) {
            let source = Source::new(&encoding_rs::UTF_8.decode(file.bytes).0)?;
            let table = source.text().parse().map_err(|error: toml::de::Error| {
                ConfigError::new(error.message()).in_file(file.path)
            })?;
            overlay(&mut settings, table, false);
        }
        settings.remove("workload");
        let merged = Self::parse_for(&settings.to_string(), labels)
            .map_err(|error| error.with_drop_ins().in_file(main.path))?;
        Ok(Self { workloads: config.workloads, warnings: config.warnings, ..merged })
    }
}

/// With `is_exact`, the keys are interface or device names, whose spelling counts.
fn overlay(base: &mut Table, top: Table, is_exact: bool) {
    for (key, value) in top {
        let key = if is_exact { key } else { canonical(&key) };
        let Value::Table(top) = value else {
            base.insert(key, value);
            continue;
        };
        let is_exact = !is_exact && ["links", "models"].contains(&key.as_str());
        if let Value::Table(below) = base.entry(key).or_insert(Table::new().into()) {
            overlay(below, top, is_exact);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(main: &str, drop_ins: &[(&str, &str)]) -> Result<Config, String> {
        let drop_ins = drop_ins
            .iter()
            .map(|(path, text)| File { path: Path::new(path), bytes: text.as_bytes() });
        let main = File { path: Path::new("colo.toml"), bytes: main.as_bytes() };
        Config::merge(&main, &Vec::from_iter(drop_ins), None).map_err(|error| error.to_string())
    }

    #[test]
    fn a_later_file_outranks_an_earlier_one_key_by_key_and_rule_by_rule() {
        let rule = |level| format!("[[Workload]]\nunit = 'a'\nlevel = {level}\n");
        let first = format!(
            "\u{feff}[Eviction]\r\nGrace = '1s'\r\ncool_down = '1s'\r\nmax_per_hour = 1\r\n{}",
            rule(1)
        );
        let second = format!("[eviction]\ngrace = '2s'\ncool_down = '2s'\n{}", rule(2));
        let main = format!("[eviction]\ngrace = '3s'\n{}", rule(3));
        let config = merge(&main, &[("a.toml", &first), ("b.toml", &second)]).unwrap();
        let expected =
            Config::parse("[eviction]\ngrace = '3s'\ncool_down = '2s'\nmax_per_hour = 1");
        assert_eq!(config.eviction, expected.unwrap().eviction);
        let levels = Vec::from_iter(config.workloads.iter().map(|rule| rule.level.get()));
        assert_eq!(levels, [3, 2, 1]);
        assert_eq!(config.workloads[1].describe(), "the rule on line 4 of conf.d/b.toml");
    }

    #[test]
    fn a_fault_names_its_file_or_says_that_the_files_disagree() {
        assert!(merge("", &[("a.toml", "\n[netwrok]")]).unwrap_err().starts_with("a.toml: line 2"));
        let error =
            merge("[network]\nbatch_min = '60%'", &[("a.toml", "[network]\nbatch_max = '50%'")])
                .unwrap_err();
        assert!(error.starts_with("colo.toml: together with conf.d"), "{error}");
    }
}
