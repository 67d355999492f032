//! Reads a fuzzer's bytes as edits to a sample, so that any bytes make an input that is nearly valid.

use std::ops::Range;

use serde_json::Value;

/// The bytes of one edit.
pub(crate) const SIZE: usize = 6;
const MAX_BYTES: usize = 16 << 10;
/// Around the ends of the integer and float types.
const NUMBERS: &str = "0 1 -1 00 255 256 65536 2147483647 2147483648 4294967295 4294967296 \
    9007199254740993 9223372036854775807 -9223372036854775808 18446744073709551615 \
    18446744073709551616 340282366920938463463374607431768211455 0.0000000000000000000001 \
    99999999999.999999999 1e308 1e-320 1e2147483647 NaN inf";
/// Syntax, and characters whose length changes with their case or form.
const MARKS: &str = " \t\r\n\0\"'\\/,.;:=+-_*?!#%@[]{}()éßİ\u{301}\u{202e}\u{feff}\u{1b}٣𝟗";
const VALUES: &str = r#"null true 0 "" [] {} [[]]"#;

/// The first byte chooses the sample, and the rest are edits.
pub(crate) fn apply(samples: &[&[u8]], script: &[u8]) -> Vec<u8> {
    let (first, edits) = script.split_first().unwrap_or((&0, &[]));
    let mut bytes = samples[usize::from(*first) % samples.len()].to_vec();
    for &[kind, a, b, c, d, size] in edits.as_chunks::<SIZE>().0 {
        let [place, choice] = [[a, b], [c, d]].map(|it| usize::from(u16::from_le_bytes(it)));
        let (at, donor) = (place % (bytes.len() + 1), samples[choice % samples.len()]);
        let (from, length) = (choice / samples.len() % (donor.len() + 1), 1 << (size % 7));
        let span = at..bytes.len().min(at + length);
        let word = |bytes, at| run(bytes, at, u8::is_ascii_alphabetic);
        let (gone, new): (_, Vec<u8>) = match kind % 14 {
            0 => (span, Vec::new()),
            1 => (at..bytes.len(), Vec::new()),
            2 => (span.clone(), vec![c; span.len()]),
            3 => (at..at, vec![c]),
            4 => (at..at, bytes[span].repeat(1 << (c % 9))),
            5 => (span, donor[from..donor.len().min(from + length)].into()),
            6 => (word(&bytes, at), donor[word(donor, from)].into()),
            7 | 8 => (at..at, pick(MARKS.chars(), choice).to_string().into()),
            // Most edits to the bytes of JSON would get no further than its syntax.
            9 | 10 if let Ok(mut tree) = serde_json::from_slice(&bytes) => {
                let new = pick(VALUES.split(' '), size.into()).parse();
                *node(&mut tree, place << 16 | choice) = new.expect("each is JSON");
                (0..bytes.len(), tree.to_string().into())
            }
            11 => (run(&bytes, at, u8::is_ascii_digit), (choice << (size % 48)).to_string().into()),
            _ => (run(&bytes, at, u8::is_ascii_digit), pick(NUMBERS.split(' '), choice).into()),
        };
        bytes.splice(gone, new);
        bytes.truncate(MAX_BYTES);
    }
    bytes
}

fn pick<T>(items: impl Iterator<Item = T> + Clone, choice: usize) -> T {
    items.clone().nth(choice % items.count()).expect("there are some")
}

/// Each digit of `path` chooses a child, or to stop.
fn node(tree: &mut Value, path: usize) -> &mut Value {
    let count = tree.as_array().map(Vec::len).or(tree.as_object().map(|it| it.len()));
    let Some(count @ 1..) = count.filter(|_| !path.is_multiple_of(7)) else { return tree };
    let child = match tree {
        Value::Object(fields) => fields.values_mut().nth(path / 7 % count),
        list => list.get_mut(path / 7 % count),
    };
    node(child.expect("it was counted"), path / 7 / count)
}

/// The run of such bytes at `at`, or the next.
fn run(bytes: &[u8], at: usize, is_such: fn(&u8) -> bool) -> Range<usize> {
    let inside = bytes[at..].iter().position(is_such).map_or(at, |ahead| at + ahead);
    let before = bytes[..inside].iter().rev().take_while(|it| is_such(it)).count();
    inside - before..inside + bytes[inside..].iter().take_while(|it| is_such(it)).count()
}
