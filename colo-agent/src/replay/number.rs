//! Numbers as spreadsheets write them.
//!
//! `0,5` and `1.234.567` can be read in one way only, and show that their file has a decimal comma.
//! `1,234` and `1.234` cannot: they are read as decimals, which the rest of the file must bear out.

use super::quoted;

const MARKS: [char; 2] = ['.', ','];
const POINT: usize = 0;
const COMMA: usize = 1;
const SPACERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];
const BLANKS: [&str; 8] = ["", "-", "nan", "na", "n/a", "#n/a", "null", "none"];

pub(super) fn is_blank(text: &str) -> bool {
    BLANKS.iter().any(|blank| blank.eq_ignore_ascii_case(text))
}

/// What one file's numbers have shown, for each of `MARKS`.
#[derive(Default)]
pub(super) struct Numbers {
    is_decimal: [bool; 2],
    /// The first number that could be read in two ways, and its line.
    doubtful: [Option<(usize, String)>; 2],
}

impl Numbers {
    /// `None` if it is not a number.
    pub(super) fn parse(&mut self, text: &str, line: usize) -> Option<f64> {
        let Some(at) = text.bytes().rposition(|byte| matches!(byte, b'.' | b',')) else {
            return finite(text).or_else(|| finite(&ungrouped(text, &SPACERS)?));
        };
        let mark = usize::from(text.as_bytes()[at] == b',');
        let (whole, fraction) = (&text[..at], &text[at + 1..]);
        if is_first_group(whole) && is_group(fraction) {
            self.doubtful[mark].get_or_insert_with(|| (line, text.into()));
            return if mark == POINT { finite(text) } else { finite(&text.replace(',', ".")) };
        }
        let (number, decimal) = if let Some(plain) = finite(text) {
            (plain, POINT)
        } else if whole.contains(MARKS[mark]) {
            (finite(&ungrouped(text, &[MARKS[mark]])?)?, 1 - mark)
        } else {
            let digits =
                ungrouped(whole, &[MARKS[1 - mark]]).or_else(|| ungrouped(whole, &SPACERS));
            (finite(&format!("{}.{fraction}", digits.as_deref().unwrap_or(whole)))?, mark)
        };
        self.is_decimal[decimal] = true;
        Some(number)
    }

    /// To be called once the whole file is read.
    pub(super) fn check(&self) -> Result<(), String> {
        let borne_out =
            [!self.is_decimal[COMMA], self.is_decimal[COMMA] && !self.is_decimal[POINT]];
        for (doubtful, borne_out) in self.doubtful.iter().zip(borne_out) {
            if let (Some((line, text)), false) = (doubtful, borne_out) {
                return Err(format!(
                    "line {line}: {} could be {} or {}; save the file with decimal points, and \
                     without separators of thousands",
                    quoted(text),
                    text.replace(',', "."),
                    text.replace(MARKS, "")
                ));
            }
        }
        Ok(())
    }
}

fn finite(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

fn is_group(text: &str) -> bool {
    text.len() == 3 && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_first_group(text: &str) -> bool {
    matches!(text.as_bytes(), [b'1'..=b'9', rest @ ..]
        if rest.len() < 3 && rest.iter().all(u8::is_ascii_digit))
}

/// The digits, if they stand in thousands between these separators.
fn ungrouped(text: &str, separators: &[char]) -> Option<String> {
    let mut groups = text.split(separators);
    (groups.next().is_some_and(is_first_group) && groups.all(is_group))
        .then(|| text.replace(separators, ""))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(file: &[&str]) -> Option<Vec<f64>> {
        let mut numbers = Numbers::default();
        let read = file.iter().map(|text| numbers.parse(text, 1)).collect();
        numbers.check().ok().and(read)
    }

    #[test]
    fn the_rest_of_the_file_settles_a_doubtful_number_or_it_is_refused() {
        assert_eq!(read(&["1.234"]), Some(vec![1.234]));
        assert_eq!(read(&["1,234", "0,5"]), Some(vec![1.234, 0.5]));
        assert_eq!(read(&["1,234", "2.000.000"]), Some(vec![1.234, 2e6]));
        assert_eq!(read(&["1,5E+3", "2e-1", ",5"]), Some(vec![1500.0, 0.2, 0.5]));
        for file in [&["1,234"][..], &["1,234", "0.5"], &["1.234", "0,5"], &["1,234", "2,000,000"]]
        {
            assert_eq!(read(file), None, "{file:?}");
        }
    }

    #[test]
    fn what_is_not_a_number_is_not_made_one() {
        for text in ["1,2,3", "1.2.3", "12 34", "1,23.4", "500m", "5%", "inf", "1e999", ",", "é,é"]
        {
            assert_eq!(read(&[text]), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_locale_reads_alike(millions in 1..1000_u32, rest in 0..1_000_000_u32, cents in 0..100_u32) {
            let (thousands, ones) = (rest / 1000, rest % 1000);
            let whole = f64::from(millions * 1_000_000 + rest);
            let exact: f64 = format!("{whole}.{cents:02}").parse().unwrap();
            for (gap, mark) in [("", '.'), ("", ','), (",", '.'), (".", ','), ("\u{a0}", ','), ("'", '.')] {
                let text = format!("{millions}{gap}{thousands:03}{gap}{ones:03}");
                prop_assert_eq!(read(&[&text, &format!("{text}{mark}{cents:02}")]), Some(vec![whole, exact]));
            }
        }
    }
}
