//! A sample's time, in Unix milliseconds. The machine's time zone plays no part.

use jiff::{
    Timestamp,
    civil::{Date, DateTime, Time},
    tz::TimeZone,
};

use super::number::Numbers;

/// The year 2100, in seconds.
const END: f64 = 4_102_444_800.0;
const MAX_BYTES: usize = 64;
const UNKNOWN: &str = "is not a time; write Unix seconds, or 2026-01-31T03:00:00Z";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    /// 31/01/2026
    Dmy,
    /// 01/31/2026
    Mdy,
}

/// Seconds, or from 2001 on a finer unit: until 2100 no count of one is a count of another.
#[expect(clippy::cast_possible_truncation, reason = "the range is checked")]
pub(super) fn unix(number: f64) -> Result<i64, String> {
    let finer = [1e3, 1e6, 1e9].into_iter().find(|unit| (1e9..END).contains(&(number / unit)));
    let seconds = number / finer.unwrap_or(1.0);
    if !(0.0..END).contains(&seconds) {
        return Err("is out of range; write Unix seconds, from 1970 to 2099".into());
    }
    Ok((seconds * 1e3).round() as i64)
}

pub(super) fn show(time: i64) -> String {
    Timestamp::from_millisecond(time).map_or_else(|_| time.to_string(), |time| time.to_string())
}

/// Reads the times of one file.
pub(super) struct Times {
    /// As given, or as an earlier date has shown.
    order: Option<DateOrder>,
    /// Neighbouring rows mostly share their time.
    last: Option<(String, i64)>,
    pub assumed_utc: bool,
}

impl Times {
    pub(super) fn new(order: Option<DateOrder>) -> Self {
        Self { order, last: None, assumed_utc: false }
    }

    pub(super) fn parse(&mut self, text: &str) -> Result<i64, String> {
        match &self.last {
            Some((last, time)) if last == text => return Ok(*time),
            _ if text.len() > MAX_BYTES => return Err(UNKNOWN.into()),
            _ => {}
        }
        let time = match Numbers::default().parse(text, 0) {
            // Counted in days, these are the years from 1982 to 2064.
            Some(days) if (30_000.0..60_000.0).contains(&days) && days.fract() != 0.0 => {
                return Err(
                    "could be seconds or a spreadsheet's count of days; format the column \
                            as yyyy-mm-dd hh:mm:ss"
                        .into(),
                );
            }
            Some(number) => unix(number)?,
            None => Some(self.written(text)?.as_millisecond())
                .filter(|time| (0.0..END * 1e3).contains(&(*time as f64)))
                .ok_or("is out of range; give a time from 1970 to 2099")?,
        };
        self.last = Some((text.into(), time));
        Ok(time)
    }

    fn written(&mut self, text: &str) -> Result<Timestamp, String> {
        let text = text.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
        if let Ok(exact) = text.parse() {
            return Ok(exact);
        }
        let (date, time) = match text.find(':') {
            Some(colon) => {
                let gap = text[..colon].rfind([' ', 'T']).ok_or(UNKNOWN)?;
                (&text[..gap], time_of_day(&text[gap + 1..]).ok_or(UNKNOWN)?)
            }
            None => (text.as_str(), Time::MIN),
        };
        let civil: DateTime = self.date(date)?.to_datetime(time);
        self.assumed_utc = true;
        TimeZone::UTC.to_ambiguous_timestamp(civil).unambiguous().map_err(|_| UNKNOWN.into())
    }

    fn date(&mut self, text: &str) -> Result<Date, String> {
        let parts: Vec<_> =
            text.split(['-', '/', '.', ',', ' ']).filter(|part| !part.is_empty()).collect();
        let spaced = parts.join(" ");
        let read = |format: &str| Date::strptime(format, &spaced).ok();
        let date = match parts[..] {
            [year, _, _] if year.len() == 4 => read("%Y %m %d"),
            [_, _, year] if year.len() != 4 => {
                return Err("has no year of four digits; write dates as 2026-01-31".into());
            }
            [_, _, _] => match (read("%d %m %Y"), read("%m %d %Y"), self.order) {
                (None, None, _) => read("%d %b %Y").or_else(|| read("%b %d %Y")),
                (date, _, Some(DateOrder::Dmy)) | (_, date, Some(DateOrder::Mdy)) => {
                    Some(date.ok_or("has day and month in the other order; keep to one")?)
                }
                (Some(a), Some(b), None) if a != b => {
                    return Err("could have the day or the month first; give --date-order dmy or \
                                --date-order mdy"
                        .into());
                }
                (Some(date), Some(_), None) => Some(date),
                (day_first, month_first, None) => {
                    self.order = Some(day_first.map_or(DateOrder::Mdy, |_| DateOrder::Dmy));
                    day_first.or(month_first)
                }
            },
            _ => None,
        };
        date.ok_or_else(|| UNKNOWN.into())
    }
}

fn time_of_day(text: &str) -> Option<Time> {
    let formats = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
    formats.iter().find_map(|format| Time::strptime(format, text).ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_form_means_what_it_says() {
        for text in [
            "1375308000",
            "1375308000.0",
            "1.375308E+09",
            "1,375,308,000",
            "1375308000000",
            "1375308000000000000",
            "2013-07-31T22:00:00Z",
            "2013-08-01T03:30:00+05:30",
            "2013-07-31 18:00:00 -0400",
            "2013-07-31 22:00:00 UTC",
            "2013-07-31T22:00:00.000",
            "2013/07/31 22:00",
            "31.07.2013 22:00",
            "7/31/2013 10:00 PM",
            "31 Jul 2013 22:00:00",
            "Jul 31, 2013 22:00",
        ] {
            assert_eq!(Times::new(None).parse(text), Ok(1_375_308_000_000), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_impossible_is_refused() {
        let dates = ["01/02/2026 03:00", "31/07/13 22:00", "2013-02-30 00:00", "1969-12-31", ""];
        let numbers = ["41486.9167", "201307312200", "20130731220000", "-5", "1e30"];
        let zones = ["2013-07-31 22:00 EST", "2013/07/31 22:00+02:00", "22:00"];
        for text in [&dates[..], &numbers, &zones].concat() {
            assert!(Times::new(None).parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_order_of_day_and_month_is_given_or_learnt_and_then_kept() {
        let mut learnt = Times::new(None);
        learnt.parse("31/01/2026").unwrap();
        let february = Times::new(None).parse("2026-02-01").unwrap();
        assert_eq!(learnt.parse("01/02/2026"), Ok(february));
        assert!(learnt.parse("02/13/2026").is_err());
        assert_eq!(Times::new(Some(DateOrder::Mdy)).parse("02/01/2026"), Ok(february));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_time_reads_back_in_each_unit(time in 1_000_000_000_000..4_000_000_000_000_i64) {
            let seconds = format!("{}.{:03}", time / 1000, time % 1000);
            for text in [seconds, time.to_string(), format!("{time}000"), show(time)] {
                prop_assert_eq!(Times::new(None).parse(&text), Ok(time));
            }
        }

        #[test]
        fn any_text_gives_a_time_in_range_or_a_reason(text in "[-0-9:./,+ TZeé]{0,24}") {
            let read = Times::new(None).parse(&text);
            prop_assert!(read.ok().is_none_or(|time| (0..=4_102_444_800_000).contains(&time)));
        }
    }
}
