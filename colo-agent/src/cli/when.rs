//! Moments as people type them. What could mean two things is refused, with both named.

use jiff::civil::{Date, DateTime, Time};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

const MAX_BYTES: usize = 64;
const FORMS: &str = "write a span back from now (30m, 2h, 3d), a time today (03:00), a date \
                     (2026-01-31), both (2026-01-31 03:00, with or without an offset) or Unix seconds";

/// `now` also gives the time zone.
pub(super) fn parse(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = text.trim();
    let unknown = || format!("not a time; {FORMS}");
    if text.len() > MAX_BYTES {
        return Err(unknown());
    }
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let today = now.date();
    let civil: DateTime = match text.to_ascii_lowercase().as_str() {
        "" => return Err(unknown()),
        "now" => return Ok(now.timestamp()),
        "today" => return start_of(today, now),
        "yesterday" => return start_of(today.yesterday().map_err(|_| unknown())?, now),
        _ if let Some(number) = text.strip_prefix('@') => return unix(number).ok_or_else(unknown),
        _ if is_number(text) => return bare_number(text)?.ok_or_else(unknown),
        _ if let Some(span) = span(text)? => {
            return now.timestamp().checked_sub(span).map_err(|_| "too long ago".to_owned());
        }
        _ if let Ok(exact) = with_offset(text).parse() => return Ok(exact),
        // jiff would drop an offset or a zone from what follows, and so read another moment.
        _ if text.contains(['[', '+']) => return Err(unknown()),
        _ if let Ok(date) = Date::strptime("%Y-%m-%d", text) => return four_digit_year(date, now),
        _ if let Some(time) = time_of_day(text) => today.to_datetime(time),
        _ if text.contains(':') => text.parse().map_err(|_| unknown())?,
        _ => return Err(unknown()),
    };
    now.time_zone().to_ambiguous_timestamp(civil).unambiguous().map_err(|_| {
        format!("the clocks changed, so {civil} came twice or never; add an offset, such as +01:00")
    })
}

fn with_offset(text: &str) -> String {
    text.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-")
}

fn four_digit_year(date: Date, now: &ZonedDateTime) -> Result<Timestamp, String> {
    if date.year() < 1000 {
        return Err("the order of day, month and year is unclear; write YYYY-MM-DD".into());
    }
    start_of(date, now)
}

fn start_of(date: Date, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let start =
        date.to_zoned_datetime(now.time_zone().clone()).map_err(|error| error.to_string())?;
    Ok(start.timestamp())
}

fn time_of_day(text: &str) -> Option<Time> {
    ["%H:%M", "%H:%M:%S%.f"].iter().find_map(|format| Time::strptime(format, text).ok())
}

fn bare_number(text: &str) -> Result<Option<Timestamp>, String> {
    match text.find('.').unwrap_or(text.len()) {
        digits if text == "0" || (9..=10).contains(&digits) => Ok(unix(text)),
        ..9 => Err(format!(
            "this could be a span, a date or Unix seconds; write {text}m, YYYY-MM-DD or @{text}"
        )),
        _ => Err("this could be milliseconds or a date; write Unix seconds or YYYY-MM-DD".into()),
    }
}

fn unix(text: &str) -> Option<Timestamp> {
    Timestamp::strptime("%s%.f", text).ok()
}

/// `None` if the text is not shaped like `1h30m`, `-2h` or `3 days ago`.
fn span(text: &str) -> Result<Option<SignedDuration>, String> {
    let mut rest = text.strip_prefix('-').or(text.strip_suffix("ago")).unwrap_or(text);
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = split_while(after, |c| c.is_ascii_alphabetic());
        let seconds = match unit.to_ascii_lowercase().as_str() {
            _ if unit == "M" => return Err("M could be minutes or months; write m, or d".into()),
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            "w" | "week" | "weeks" => 604_800.0,
            _ => return Ok(None),
        };
        let Ok(number) = number.parse::<f64>() else { return Ok(None) };
        total = Some(total.unwrap_or(0.0) + number * seconds);
        rest = after;
    }
    total.map(SignedDuration::try_from_secs_f64).transpose().map_err(|_| "too long ago".into())
}

fn split_while(text: &str, keep: fn(char) -> bool) -> (&str, &str) {
    let (head, tail) = text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()));
    (head, tail.trim_start())
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;
    use proptest::prelude::*;

    use super::*;

    fn now() -> ZonedDateTime {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        "2026-12-25T10:00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(berlin)
    }

    #[test]
    fn each_form_means_what_it_says() {
        for text in [
            "8h",
            "7h 60m",
            "-480min",
            "8 hours ago",
            "03:00",
            "3:00:00",
            "2026-12-25 03:00",
            "2026-12-25T02:00:00Z",
            "2026-12-25 04:00:00 +02:00",
            "1798164000",
            "1798164000.0",
            "@1798164000",
        ] {
            assert_eq!(parse(text, &now()).map(Timestamp::as_second), Ok(1_798_164_000), "{text}");
        }
        assert_eq!(parse("2026-12-24", &now()), parse("2026-12-23T23:00Z", &now()));
        assert_eq!(parse("yesterday", &now()), parse("2026-12-24", &now()));
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        let numbers = ["30", "0300", "20261225", "1798164000000", "1M", ""];
        let dates = ["01/02/2026", "01-02-26", "2026-10-25 02:30", "2026-03-29 02:30", "25:00"];
        let zones = ["03:00+05:00", "03:00-05:00", "2026-12-25 03:00[Asia/Tokyo]", "03:00 EST"];
        for text in [&numbers[..], &dates, &zones].concat() {
            assert!(parse(text, &now()).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_moment_reads_back_from_each_way_of_writing_it(second in 100_000_000..4_000_000_000_i64) {
            let moment = Timestamp::from_second(second).unwrap();
            let local = moment.to_zoned_datetime(now().time_zone().clone());
            for text in [second.to_string(), moment.to_string(), local.strftime("%F %T %:z").to_string()] {
                prop_assert_eq!(parse(&text, &now()), Ok(moment));
            }
            prop_assert!(parse(&local.datetime().to_string(), &now()).ok().is_none_or(|read| read == moment));
        }

        #[test]
        fn spans_add_up(days in 0..999_i64, hours in 0..999_i64, minutes in 0..999_i64) {
            let read = parse(&format!("{days}d{hours}h {minutes}m"), &now()).unwrap();
            let back = now().timestamp().as_second() - read.as_second();
            prop_assert_eq!(back, ((days * 24 + hours) * 60 + minutes) * 60);
        }

        #[test]
        fn any_text_gives_a_moment_or_a_reason(text in "[-0-9:.@+ TZdhmswé]{0,30}|[0-9]{1,40}[dw]") {
            prop_assert!(parse(&text, &now()).err().is_none_or(|why| !why.is_empty()));
        }
    }
}
