//! TOML's syntax errors, retold with the way to mend the usual slips.

use toml::{Spanned, de::DeTable};

use super::{ConfigError, Source, error::excerpt};
use crate::text::is_invisible;

pub(super) fn parse(source: &Source) -> Result<Spanned<DeTable<'_>>, ConfigError> {
    if source.text().contains('\0') {
        return Err(ConfigError::new("it holds NUL bytes; save it as plain text in UTF-8"));
    }
    DeTable::parse(source.text()).map_err(|error| {
        let cause = error.message();
        let Some(span) = error.span() else {
            return ConfigError::new(format!("{cause}; correct the TOML syntax"));
        };
        let number = source.line_at(span.start);
        let line = source.text().lines().nth(number - 1).unwrap_or_default();
        ConfigError::at(number, format!("{}: {}", excerpt(line), explain(line, cause)))
    })
}

fn explain(line: &str, cause: &str) -> String {
    let code = line.split('#').next().unwrap_or_default().trim_ascii();
    if code.contains(['“', '”', '„', '‘', '’', '«', '»']) {
        return "these are typographic quotes; retype them as straight ones (\")".into();
    }
    if let Some(c) = code.chars().find(|&c| is_invisible(c) && c != '\t') {
        return format!(
            "there is an invisible character (U+{:04X}); retype the line",
            u32::from(c)
        );
    }
    if cause.contains("duplicate") {
        return "this is given twice; keep one (each rule starts with its own [[workload]])".into();
    }
    if cause.contains("recurs") {
        return "nested deeper than the limit of 80; no setting needs more than three".into();
    }
    if code.starts_with("```") {
        return "this is a Markdown code fence; remove it, and the one that closes it".into();
    }
    if code.starts_with(';') || code.starts_with("//") {
        return "this is not a TOML comment; start it with #".into();
    }
    if code.starts_with(['{', '-']) || (code.contains(':') && !code.contains('=')) {
        return "this looks like YAML or JSON; write TOML: [section], then key = \"value\"".into();
    }
    let value = code.split_once('=').map_or("", |(_, value)| value.trim());
    if cause.contains("escape") && value.contains('\\') {
        let text = excerpt(value.trim_matches('"'));
        return format!("a backslash is special in double quotes; use single ones: '{text}'");
    }
    if ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word) && value != *word) {
        return format!("write it in lower case: {}", value.to_ascii_lowercase());
    }
    if !value.is_empty() && !value.contains(['"', '\'', '{']) {
        return match value.strip_prefix('[') {
            Some(_) => format!("{cause}; write a list like [\"a\", \"b\"]"),
            None => format!("the value needs quotes; write \"{}\"", excerpt(value)),
        };
    }
    format!("{cause}; correct the TOML syntax")
}
