//! Finished steps, as they are held in memory and in the file.
//!
//! An amount is a code on a logarithmic scale, true to 0.2%. In the file each step is five numbers,
//! its time and its codes, each as the difference from the step before. A number is zigzagged, then
//! written five bits a character, lowest first, with a sixth bit set where more follow.

use std::collections::VecDeque;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::profile::{
    forecast::STEP,
    usage::{Each, Resource},
};

const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
/// Below this the scale is linear, so that an idle workload's noise costs no bits.
const KNEE: Each<f64> = Each { cpu: 0.01, memory: 1e6, disk: 1e4, network: 1e5 };
const CODES_PER_E: f64 = 256.0;
const UNKNOWN: u16 = 0;
const MAX_CODE: u16 = 8192;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Step {
    /// Unix time, in steps.
    pub number: u32,
    codes: [u16; 4],
}

impl Step {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is clamped")]
    pub(super) fn new(number: u32, amounts: Each<Option<f64>>) -> Self {
        let codes = Resource::ALL.map(|it| {
            amounts[it].map_or(UNKNOWN, |amount| {
                let code = (amount.max(0.0) / KNEE[it]).ln_1p() * CODES_PER_E;
                (code.round() as u16).min(MAX_CODE - 1) + 1
            })
        });
        Self { number, codes }
    }

    /// In Unix seconds.
    pub fn time(self) -> i64 {
        i64::from(self.number) * STEP
    }

    pub fn amount(self, resource: Resource) -> Option<f64> {
        let code = self.codes[resource as usize].checked_sub(1)?;
        Some((f64::from(code) / CODES_PER_E).exp_m1() * KNEE[resource])
    }

    fn numbers(self) -> [i64; 5] {
        let [cpu, memory, disk, network] = self.codes.map(i64::from);
        [self.number.into(), cpu, memory, disk, network]
    }

    fn from_numbers([number, amounts @ ..]: [i64; 5]) -> Option<Self> {
        let mut codes = [UNKNOWN; 4];
        for (code, amount) in codes.iter_mut().zip(amounts) {
            *code = u16::try_from(amount).ok().filter(|code| *code <= MAX_CODE)?;
        }
        Some(Self { number: number.try_into().ok()?, codes })
    }
}

/// In the order in which they happened, whatever the clock said.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Steps(pub VecDeque<Step>);

impl Steps {
    fn encode(&self) -> String {
        let (mut text, mut last) = (String::new(), [0; 5]);
        for step in &self.0 {
            for (number, last) in step.numbers().into_iter().zip(&mut last) {
                let change = number - std::mem::replace(last, number);
                let mut bits = ((change << 1) ^ (change >> 63)).cast_unsigned();
                while bits >= 32 {
                    text.push(ALPHABET[32 + (bits % 32) as usize].into());
                    bits /= 32;
                }
                text.push(ALPHABET[(bits % 32) as usize].into());
            }
        }
        text
    }

    fn decode(text: &str) -> Option<Self> {
        let (mut steps, mut numbers) = (VecDeque::new(), [0_i64; 5]);
        let mut characters = text.bytes();
        while characters.len() > 0 {
            for number in &mut numbers {
                let mut bits = 0;
                for shift in (0..).step_by(5) {
                    let character = characters.next().filter(|_| shift <= 30)?;
                    let digit = ALPHABET.iter().zip(0_i64..).find(|it| *it.0 == character)?.1;
                    bits |= (digit % 32) << shift;
                    if digit < 32 {
                        break;
                    }
                }
                *number += (bits >> 1) ^ -(bits & 1);
            }
            steps.push_back(Step::from_numbers(numbers)?);
        }
        Some(Self(steps))
    }
}

impl Serialize for Steps {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.encode())
    }
}

impl<'de> Deserialize<'de> for Steps {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::decode(&String::deserialize(deserializer)?)
            .ok_or_else(|| D::Error::custom("its steps are garbled"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn amounts_are_true_to_a_fifth_of_a_percent(exponent in -6.0..11.0_f64) {
            let amount = 10_f64.powf(exponent);
            let step = Step::new(0, Each::from_fn(|_| Some(amount)));
            for it in Resource::ALL {
                let error = (step.amount(it).unwrap() - amount).abs();
                prop_assert!(error <= 0.002 * (amount + KNEE[it]));
            }
        }

        #[test]
        fn any_steps_come_back_from_text(steps: Vec<(u32, [Option<f64>; 4])>) {
            let step = |(number, amounts): &(u32, [Option<f64>; 4])| {
                Step::new(*number, Each::from_fn(|it| amounts[it as usize]))
            };
            let held = Steps(steps.iter().map(step).collect());
            for (step, (_, amounts)) in held.0.iter().zip(&steps) {
                let known = Resource::ALL.map(|it| step.amount(it).map(f64::is_finite));
                prop_assert_eq!(known, amounts.map(|it| it.map(|_| true)));
            }
            prop_assert_eq!(Steps::decode(&held.encode()), Some(held));
        }

        #[test]
        fn other_text_is_refused_or_is_steps(text in "[A-Za-z0-9+/ é]{0,40}") {
            if let Some(steps) = Steps::decode(&text) {
                prop_assert_eq!(Steps::decode(&steps.encode()), Some(steps));
            }
        }
    }
}
