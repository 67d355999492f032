//! Feeds a parser with mutations of good samples. It must not panic, and must say why it refuses.
//!
//! `COLO_FUZZ_SEED` chooses the mutations, and `COLO_FUZZ_TIMES` multiplies their number.

mod mutate;

use std::{
    env,
    fmt::{Debug, Display},
    panic::{AssertUnwindSafe, catch_unwind},
    str::FromStr,
};

use serde::{Serialize, de::DeserializeOwned};

use self::mutate::Mutator;

/// Starts the line that a fuzzer prints: then come its inputs, those accepted, and its name.
pub const TALLY: &str = "fuzzed";
pub const SEED: &str = "COLO_FUZZ_SEED";
pub const TIMES: &str = "COLO_FUZZ_TIMES";

fn setting(name: &str) -> u64 {
    env::var(name).map_or(1, |it| it.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Every sample must be accepted, and so must some mutation, or only the first check is tried.
pub fn bytes<E: Display>(
    name: &str,
    cases: u64,
    samples: &[impl AsRef<[u8]>],
    mut parse: impl FnMut(&[u8]) -> Result<(), E>,
) {
    let (seed, cases) = (setting(SEED), cases * setting(TIMES));
    let mut refusal = |input: &[u8]| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let why = parse(input).err()?.to_string();
            assert!(!why.trim().is_empty(), "it was refused without a reason");
            Some(why)
        }));
        outcome.unwrap_or_else(|_| panic!("{name}, seed {seed}: b\"{}\"", input.escape_ascii()))
    };
    let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
    for sample in &samples {
        assert_eq!(refusal(sample), None, "{name} refuses its sample {}", sample.escape_ascii());
    }
    let mut mutator = Mutator::new(seed, &samples);
    let accepted = (0..cases).filter(|_| refusal(&mutator.mutation()).is_none()).count();
    assert!(accepted > 0, "{name} refuses every mutation");
    println!("\n{TALLY} {cases} {accepted} {name}");
}

/// As [`bytes`], for a parser that is only ever given UTF-8.
pub fn text<E: Display>(
    name: &str,
    cases: u64,
    samples: &[impl AsRef<[u8]>],
    mut parse: impl FnMut(&str) -> Result<(), E>,
) {
    bytes(name, cases, samples, |input| parse(&String::from_utf8_lossy(input)));
}

/// What is accepted must print as text that means the same.
pub fn printed<T>(name: &str, cases: u64, samples: &[&str])
where
    T: FromStr<Err: Display> + Display + PartialEq + Debug,
{
    text(name, cases, samples, |input| {
        let value: T = input.parse()?;
        assert_eq!(value.to_string().parse().map_err(|why: T::Err| why.to_string()), Ok(value));
        Ok::<_, T::Err>(())
    });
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
    #[should_panic(expected = "doubler, seed")]
    fn an_overflow_is_found_and_its_input_is_shown() {
        super::text("doubler", 2000, &["n=12"], |text| {
            let number: u64 = text.trim_start_matches("n=").parse().map_err(|_| "no number")?;
            number.checked_mul(2).expect("it overflows");
            Ok::<_, &str>(())
        });
    }

    #[test]
    #[should_panic(expected = "mute, seed")]
    fn a_refusal_must_have_a_reason() {
        super::text("mute", 100, &["a"], |text| if text == "a" { Ok(()) } else { Err("") });
    }
}
