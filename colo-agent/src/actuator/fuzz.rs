use colo_fuzz::check;
use serde_json::Value;

use super::journal::Originals;

#[test]
fn journal() {
    let file: Value =
        serde_json::from_str(include_str!("../../tests/stored/journal-3.json")).unwrap();
    colo_fuzz::bytes(check!(), 300, &[file["data"]["originals"].to_string()], |input| {
        colo_fuzz::stored::<Originals>(input).map(drop)
    });
}
