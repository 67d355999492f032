use colo_fuzz::check;
use jiff::{Timestamp, tz::TimeZone};

use super::when;

#[test]
fn moments() {
    let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    let now = Timestamp::constant(1_800_000_000, 0).to_zoned_datetime(berlin);
    let samples = [
        "yesterday",
        "7h 60m",
        "8 hours ago",
        "03:00",
        "2026-01-31",
        "2026-01-31 03:00",
        "2026-01-31T03:00:00.5+01:00",
        "@1700000000.5",
        "1700000000",
    ];
    colo_fuzz::text(check!(), 2000, &samples, |text| {
        let moment = when::parse(text, &now)?;
        assert_eq!(when::parse(&moment.to_string(), &now), Ok(moment));
        Ok::<_, String>(())
    });
}
