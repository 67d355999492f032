//! Small changes to a sample: to its bytes, its words and numbers, or the values of its JSON.

use std::ops::Range;

use fastrand::Rng;
use serde_json::{Value, json};

/// Around the ends of the integer and float types.
const NUMBERS: &str = "0 1 -1 00 255 256 65536 2147483647 2147483648 4294967295 4294967296 \
    9007199254740993 9223372036854775807 -9223372036854775808 18446744073709551615 \
    18446744073709551616 340282366920938463463374607431768211455 0.0000000000000000000001 \
    99999999999.999999999 1e308 1e-320 1e2147483647 NaN inf";
/// Syntax, and characters whose length changes with their case or form.
const MARKS: &str = " \t\r\n\0\"'\\/,.;:=+-_*?!#%@[]{}()éßİ\u{301}\u{202e}\u{feff}\u{1b}٣𝟗";
const MAX_BYTES: usize = 16 << 10;

pub(crate) struct Mutator<'a> {
    random: Rng,
    samples: &'a [&'a [u8]],
    /// Each sample, if it is a JSON object or list.
    trees: Vec<Option<Value>>,
}

impl<'a> Mutator<'a> {
    pub(crate) fn new(seed: u64, samples: &'a [&'a [u8]]) -> Self {
        let tree = |it| {
            serde_json::from_slice(it).ok().filter(|it: &Value| it.is_object() || it.is_array())
        };
        Self {
            random: Rng::with_seed(seed),
            samples,
            trees: samples.iter().copied().map(tree).collect(),
        }
    }

    pub(crate) fn mutation(&mut self) -> Vec<u8> {
        let index = self.random.usize(..self.samples.len());
        let changes = 1 + self.random.u8(1..).leading_zeros();
        // Most changes to the bytes of JSON would get no further than its syntax.
        if self.random.u8(..4) > 0
            && let Some(mut tree) = self.trees[index].clone()
        {
            (0..changes).for_each(|_| self.change_value(&mut tree));
            return tree.to_string().into();
        }
        let mut bytes = self.samples[index].to_vec();
        (0..changes).for_each(|_| self.change_bytes(&mut bytes));
        bytes
    }

    fn change_bytes(&mut self, bytes: &mut Vec<u8>) {
        let donor = self.samples[self.random.usize(..self.samples.len())];
        let at = self.random.usize(..=bytes.len());
        let span = self.span(at, bytes.len());
        let (gone, new): (_, Vec<u8>) = match self.random.u8(..12) {
            0 => (span, Vec::new()),
            1 => (at..bytes.len(), Vec::new()),
            2 => (at..bytes.len().min(at + 1), vec![self.random.u8(..)]),
            3 => (at..at, bytes[span].repeat(1 << self.random.u8(..9))),
            4 => (span.clone(), vec![[0, 0x7f, 0xff][self.random.usize(..3)]; span.len()]),
            5 => {
                let from = self.random.usize(..=donor.len());
                (span, donor[self.span(from, donor.len())].into())
            }
            6 => {
                let word = run(donor, self.random.usize(..=donor.len()), u8::is_ascii_alphabetic);
                (run(bytes, at, u8::is_ascii_alphabetic), donor[word].into())
            }
            7 | 8 => {
                let mark = self.random.choice(MARKS.chars().collect::<Vec<_>>());
                (at..at, String::from_iter(mark).into())
            }
            _ => (run(bytes, at, u8::is_ascii_digit), self.number().into()),
        };
        bytes.splice(gone, new);
        bytes.truncate(MAX_BYTES);
    }

    fn span(&mut self, from: usize, limit: usize) -> Range<usize> {
        let longest = 1 << self.random.u8(..7);
        from..limit.min(from + self.random.usize(1..=longest))
    }

    fn number(&mut self) -> String {
        match self.random.bool() {
            true => String::from_iter(self.random.choice(NUMBERS.split(' ').collect::<Vec<_>>())),
            false => (self.random.u64(..) >> self.random.u8(..64)).to_string(),
        }
    }

    fn change_value(&mut self, value: &mut Value) {
        let children: Vec<&mut Value> = match value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(fields) => fields.values_mut().collect(),
            _ => Vec::new(),
        };
        if self.random.u8(..8) > 0
            && let Some(child) = self.random.choice(children)
        {
            return self.change_value(child);
        }
        match value {
            _ if self.random.u8(..6) == 0 => {
                let others = [
                    json!(null),
                    json!(true),
                    json!(0),
                    json!(""),
                    json!([]),
                    json!({}),
                    json!([value]),
                ];
                *value = self.random.choice(others).unwrap_or_default();
            }
            Value::String(text) => {
                let mut bytes = std::mem::take(text).into_bytes();
                self.change_bytes(&mut bytes);
                *text = String::from_utf8_lossy(&bytes).into();
            }
            Value::Array(items) if self.random.bool() => items.extend(items.clone()),
            Value::Array(items) => items.retain(|_| self.random.bool()),
            Value::Object(fields) => fields.retain(|_, _| self.random.u8(..4) > 0),
            _ => *value = self.number().parse().unwrap_or_default(),
        }
    }
}

/// The first run of such bytes that ends after `at`.
fn run(bytes: &[u8], at: usize, is_such: fn(&u8) -> bool) -> Range<usize> {
    let Some(inside) = (at..bytes.len()).find(|index| is_such(&bytes[*index])) else {
        return at..at;
    };
    let length = |part: &mut dyn Iterator<Item = &u8>| part.take_while(|it| is_such(it)).count();
    inside - length(&mut bytes[..inside].iter().rev())..inside + length(&mut bytes[inside..].iter())
}
