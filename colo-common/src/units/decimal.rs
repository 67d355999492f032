//! Exact decimal numbers: no quantity passes through a float.

use super::UnitError;

/// Keeps every product of a number and a unit well inside `u128`.
const MAX_DIGITS: usize = 24;

/// The number `digits / divisor`, where the divisor is a power of ten.
#[derive(Clone, Copy)]
pub(super) struct Decimal {
    digits: u128,
    divisor: u128,
}

impl Decimal {
    /// Splits `text` into its leading number and the unit that follows.
    pub(super) fn split<'a>(text: &'a str, example: &str) -> Result<(Self, &'a str), UnitError> {
        let text = text.trim();
        if text.starts_with(['-', '\u{2212}', '\u{2013}']) {
            return Err(UnitError::new("it cannot be negative; remove the minus sign"));
        }
        let text = text.strip_prefix('+').unwrap_or(text);
        let end = text.find(|c| !matches!(c, '0'..='9' | '.' | ',' | '_')).unwrap_or(text.len());
        let (number, unit) = text.split_at(end);
        let (number, unit) = (number.replace('_', ""), unit.trim_start());

        let (whole, fraction) = number.split_once(['.', ',']).unwrap_or((&number, ""));
        let digits = format!("{whole}{fraction}");
        if digits.is_empty() {
            return Err(UnitError::new(format!("expected a number and a unit, such as {example}")));
        }
        if digits.len() > MAX_DIGITS {
            return Err(UnitError::new(format!("use at most {MAX_DIGITS} digits")));
        }
        let grouped = unit.starts_with(|c: char| c.is_ascii_digit() || c == '\'');
        let Some(value) = digits.parse().ok().filter(|_| !grouped) else {
            return Err(UnitError::new("write the number without thousands separators"));
        };
        if number.contains(',') && fraction.len() == 3 && whole.bytes().any(|b| b != b'0') {
            return Err(UnitError::new(format!(
                "the comma could mark thousands or decimals; write {digits} or {whole}.{fraction}"
            )));
        }
        Ok((Self { digits: value, divisor: fraction.bytes().fold(1, |d, _| d * 10) }, unit))
    }

    pub(super) fn is_zero(self) -> bool {
        self.digits == 0
    }

    /// The product with a unit below 2^44, rounded to the nearest and saturating.
    pub(super) fn times(self, unit: u64) -> u64 {
        let product = (self.digits * u128::from(unit) + self.divisor / 2) / self.divisor;
        u64::try_from(product).unwrap_or(u64::MAX)
    }

    pub(super) fn is_exact_times(self, unit: u64) -> bool {
        (self.digits * u128::from(unit)).is_multiple_of(self.divisor)
    }
}

/// `value / unit` with every digit kept and no trailing zero. The unit is a power of ten.
pub(super) fn quotient(value: u64, unit: u64) -> String {
    let places = unit.ilog10() as usize;
    let text = format!("{}.{:0places$}", value / unit, value % unit);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}
