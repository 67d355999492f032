//! Feeds a parser with edits of good samples. It must not panic, and must say why it refuses.
//!
//! `cargo bolero test` chooses the edits by coverage. bolero has no fixed seed for a whole run, so
//! the edits that `cargo test` tries are drawn here.

mod edit;

use std::{
    fmt::Display,
    iter::repeat_with,
    panic::{AssertUnwindSafe, catch_unwind},
};

pub use bolero::check;
use bolero::{BorrowedInput, ByteSliceGenerator, DefaultEngine, TestTarget};
use serde::{Serialize, de::DeserializeOwned};

/// What [`check!`] returns. bolero names it after the test, so a test may have only one.
type Target = TestTarget<ByteSliceGenerator, DefaultEngine, BorrowedInput>;

/// Every sample must be accepted, and so must some edit, or only the first check is tried.
pub fn bytes<E: Display>(
    target: Target,
    cases: u64,
    samples: &[impl AsRef<[u8]>],
    mut parse: impl FnMut(&[u8]) -> Result<(), E>,
) {
    let mut refusal = |input: &[u8]| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let why = parse(input).err()?.to_string();
            assert!(!why.trim().is_empty(), "it was refused without a reason");
            Some(why)
        }));
        outcome.unwrap_or_else(|_| panic!("it failed on b\"{}\"", input.escape_ascii()))
    };
    let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
    for sample in &samples {
        assert_eq!(refusal(sample), None, "it refuses its sample {}", sample.escape_ascii());
    }
    let mut is_accepted = |script: &[u8]| refusal(&edit::apply(&samples, script)).is_none();
    let mut random = fastrand::Rng::with_seed(1);
    let accepted = (0..cases).filter(|_| {
        let edits = 1 + random.u8(1..).leading_zeros() as usize;
        is_accepted(&Vec::from_iter(repeat_with(|| random.u8(..)).take(1 + edits * edit::SIZE)))
    });
    assert!(accepted.count() > 0, "it refuses every edit");
    // Under `cargo test`, this only replays what `cargo bolero test` has saved.
    let mut is_accepted = AssertUnwindSafe(is_accepted);
    target.with_iterations(0).for_each(move |script: &[u8]| {
        (*is_accepted)(script);
    });
}

/// As [`bytes`], for a parser that is only ever given UTF-8.
pub fn text<E: Display>(
    target: Target,
    cases: u64,
    samples: &[impl AsRef<[u8]>],
    mut parse: impl FnMut(&str) -> Result<(), E>,
) {
    bytes(target, cases, samples, |input| parse(&String::from_utf8_lossy(input)));
}

/// Defines a test in which what is accepted must print as text that means the same.
#[macro_export]
macro_rules! printed {
    ($name:ident, $type:ty, $cases:expr, $samples:expr) => {
        #[test]
        fn $name() {
            $crate::text($crate::check!(), $cases, &$samples, |input| {
                input.parse::<$type>().map(|value| {
                    let again = value.to_string().parse::<$type>();
                    assert_eq!(again.map_err(|why| why.to_string()), Ok(value));
                })
            });
        }
    };
}

/// Reads JSON, and checks that what it is written as is read and written as that again.
pub fn stored<T: Serialize + DeserializeOwned>(input: &[u8]) -> serde_json::Result<T> {
    let write = |value: &T| serde_json::to_value(value).expect("what was read can be written");
    let value = serde_json::from_slice(input)?;
    let written = write(&value);
    assert_eq!(write(&T::deserialize(&written).expect("what was written can be read")), written);
    Ok(value)
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "it failed on b")]
    fn an_overflow_is_found_and_its_input_is_shown() {
        super::text(super::check!(), 2000, &["n=12"], |text| {
            let number: u64 = text.trim_start_matches("n=").parse().map_err(|_| "no number")?;
            number.checked_mul(2).expect("it overflows");
            Ok::<_, &str>(())
        });
    }

    #[test]
    #[should_panic(expected = "it failed on b")]
    fn a_refusal_must_have_a_reason() {
        super::text(
            super::check!(),
            100,
            &["a"],
            |text| if text == "a" { Ok(()) } else { Err("") },
        );
    }
}
