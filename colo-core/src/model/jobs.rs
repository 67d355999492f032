//! The names of `colo run`'s cgroups. They hold the level and the program, so a new agent needs no
//! record of either.

use colo_common::units::Level;

const PREFIX: &str = "colo-run-level";
pub const MAX_PROGRAM: usize = 64;

/// `unique` is two numbers and a dash. Of `program` only what systemd allows in a name is kept.
pub fn job_name(level: Level, unique: &str, program: Option<&str>) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "-_.:".contains(c) { c } else { '_' };
    let program = program.filter(|program| !program.is_empty()).map(|program| {
        format!("-{}", program.chars().take(MAX_PROGRAM).map(allowed).collect::<String>())
    });
    format!("{PREFIX}{level}-{unique}{}.scope", program.unwrap_or_default())
}

pub fn job_level(name: &str) -> Option<Level> {
    name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()
}

pub fn job_program(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)?.strip_suffix(".scope")?.splitn(4, '-').nth(3)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_program_gives_one_valid_name(program in "(?s).{1,300}", plain in "[a-z:.-]{1,20}") {
            let name = |program| job_name(Level::default(), "7-99", program);
            let odd = name(Some(&program));
            prop_assert!(odd.len() < 100 && odd.is_ascii() && !odd.contains(['/', '@', ' ', '\n']));
            prop_assert_eq!(job_level(&odd), Some(Level::default()));
            let (with, without) = (name(Some(&plain)), name(None));
            prop_assert_eq!((job_program(&with), job_program(&without)), (Some(&*plain), None));
        }
    }
}
