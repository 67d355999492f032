//! Checks the manual's generated tables. With `UPDATE_EXPECT=1` it rewrites them instead.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// Labels whose values depend on the machine, or are listed elsewhere.
const OPEN_LABELS: [&str; 3] = ["version", "interface", "feature"];

/// Panics unless each named pair of markers in `docs/PAGE` holds its table.
pub fn check(page: &str, tables: &[(&str, String)]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let mut text = fs::read_to_string(&path).expect("the page can be read");
    for (name, table) in tables {
        let marker = format!("<!-- generated: {name} -->\n");
        let (before, rest) = text.split_once(&marker).expect("the page has the start marker");
        let end = rest.find("<!-- end -->").expect("the page has the end marker");
        text = format!("{before}{marker}{table}{}", &rest[end..]);
    }
    expect_test::expect_file![path].assert_eq(&text);
}

/// A table in Markdown.
pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows =
        rows.map(|row| format!("| {} |\n", row.map(|it| it.replace('|', "\\|")).join(" | ")));
    format!("| {} |\n|{}\n{}", head.join(" | "), "---|".repeat(N), rows.collect::<String>())
}

/// A table of the families in a scrape. A label's values are left out if they were just given.
pub fn metrics(scrape: &str) -> String {
    let mut given = BTreeMap::new();
    let rows = scrape.split("# HELP ").skip(1).map(|family| {
        let (name, help) = family.lines().next().and_then(|it| it.split_once(' ')).expect("help");
        let mut labels = BTreeMap::<_, BTreeSet<_>>::new();
        let samples = family.lines().filter_map(|it| it.split(['{', '}']).nth(1));
        for (label, value) in samples.flat_map(|it| it.split(',')).flat_map(|it| it.split_once('='))
        {
            labels.entry(label).or_default().insert(value.replace('"', "`"));
        }
        labels.remove("le");
        let labels = labels.into_iter().map(|(label, values)| {
            let values = Vec::from_iter(values).join(", ");
            let is_new = given.insert(label, values.clone()).as_ref() != Some(&values);
            let is_shown = is_new && !OPEN_LABELS.contains(&label);
            if is_shown { format!("`{label}` ({values})") } else { format!("`{label}`") }
        });
        [format!("`{name}`"), Vec::from_iter(labels).join(", "), help.into()]
    });
    table(["Metric", "Labels", "Meaning"], rows)
}
