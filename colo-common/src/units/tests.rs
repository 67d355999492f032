use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn rates_are_read_as_people_spell_them() {
    for (text, bps) in [
        ("100Mbit", 100_000_000),
        ("100MBIT", 100_000_000),
        (" 100\u{a0}mbits / sec ", 100_000_000),
        ("1.5 Gbit/s", 1_500_000_000),
        ("1,5Gbit", 1_500_000_000),
        ("0,125Gbit", 125_000_000),
        ("1_000Mbit", 1_000_000_000),
        ("1000Mb/s", 1_000_000_000),
        ("12MB/s", 96_000_000),
        ("12 mbyte/s", 96_000_000),
        ("1Mibit", 1 << 20),
        ("1MiB/s", 8 << 20),
        ("8000bit", 8_000),
        ("10Tbit", 10_000_000_000_000),
    ] {
        assert_eq!(text.parse().map(Rate::bps), Ok(bps), "{text}");
    }
}

#[test]
fn a_refused_rate_names_the_cause() {
    let both = "Mbit for bits a second, or MB/s for bytes";
    for (text, cause) in [
        ("100mb", both),
        ("100mbps", both),
        ("100Mbps", both),
        ("100mb/s", both),
        ("100MB/S", both),
        ("100M", both),
        ("100", "needs a unit"),
        ("-5Mbit", "negative"),
        ("1,500Mbit", "write 1500 or 1.500"),
        ("1,000,000bit", "separators"),
        ("1 000 Mbit", "separators"),
        ("7999bit", "from 8kbit to 10Tbit"),
        ("999999999999999999999999TiB/s", "out of range"),
        ("10%", "share"),
        ("5 furlongs", "unknown unit"),
        ("", "expected a number"),
    ] {
        let error = text.parse::<Rate>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_bandwidth_is_a_rate_a_share_or_zero() {
    let of = |text: &str, capacity| text.parse::<Bandwidth>().unwrap().of(Rate::from_bps(capacity));
    for zero in ["0", "0%", "0Mbit", "0.0 %"] {
        assert_eq!(of(zero, 0), Some(0));
    }
    assert_eq!(of("12.5%", 1_000_000), Some(125_000));
    assert_eq!(of("12.5%", 0), None);
    assert_eq!(of("5Mbit", 0), Some(5_000_000));
    assert!("100.0%".parse::<Bandwidth>().unwrap().is_whole());
    for bad in ["10", "0.1", "100.0001%", "0.00001%", "-1%", "0parsecs"] {
        assert!(bad.parse::<Bandwidth>().is_err(), "{bad}");
    }
}

#[test]
fn measured_rates_keep_three_digits() {
    for (bps, text) in [
        (0, "0 bit/s"),
        (999, "999 bit/s"),
        (97_349_000, "97.3 Mbit/s"),
        (999_600_000, "1 Gbit/s"),
        (u64::MAX, "18400000 Tbit/s"),
    ] {
        assert_eq!(format_bps(bps), text);
    }
}

#[test]
fn stored_values_are_checked_like_typed_ones() {
    assert!(serde_json::from_str::<Rate>("1").is_err());
    assert!(serde_json::from_str::<Level>("6").is_err());
    assert!(serde_json::from_str::<Bandwidth>("\"101%\"").is_err());
    let json = serde_json::to_string(&(Rate::MIN, Level::default(), Class::Batch)).unwrap();
    assert_eq!(json, r#"[8000,3,"batch"]"#);
}

fn rates() -> impl Strategy<Value = Rate> {
    (Rate::MIN.bps()..=Rate::MAX.bps(), 0..32_u32)
        .prop_map(|(bps, shift)| Rate::from_bps(bps >> shift).unwrap_or(Rate::MIN))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_rate_survives_printing(rate in rates()) {
        prop_assert_eq!(rate.to_string().parse(), Ok(rate));
        let json = serde_json::to_string(&Bandwidth::from(rate)).unwrap();
        prop_assert_eq!(serde_json::from_str::<Bandwidth>(&json).unwrap(), rate.into());
    }

    #[test]
    fn a_measured_rate_is_off_by_half_a_percent_at_most(rate in rates()) {
        let shown: Rate = format_bps(rate.bps()).parse().unwrap();
        prop_assert!(shown.bps().abs_diff(rate.bps()) * 200 <= rate.bps());
    }

    #[test]
    fn shares_are_exact(millionths in 0..=1_000_000_u64, capacity in rates()) {
        let text = format!("{}.{:04}%", millionths / 10_000, millionths % 10_000);
        let share: Bandwidth = text.parse().unwrap();
        let exact = u128::from(capacity.bps()) * u128::from(millionths) / 1_000_000;
        prop_assert_eq!(share.of(Some(capacity)).map(u128::from), Some(exact));
        prop_assert_eq!(share.to_string().parse(), Ok(share));
    }

    #[test]
    fn any_text_is_refused_or_in_range(text in "[-+ ]?[0-9.,_]{0,28} ?[kMGTiµ%]{0,2}(bit|B/s|\\PC{0,3})") {
        if let Ok(bandwidth) = text.parse::<Bandwidth>() {
            prop_assert!(bandwidth.of(Some(Rate::MAX)).unwrap() <= Rate::MAX.bps());
        }
    }
}

#[test]
fn times_and_shares_are_read_as_people_write_them() {
    for (text, millis) in
        [("90s", 90_000), ("1.5 Min", 90_000), ("200MS", 200), ("0", 0), ("2 hours", 7_200_000)]
    {
        let span: Span = text.parse().unwrap();
        assert_eq!(span.get().as_millis(), millis, "{text}");
        assert_eq!(span.to_string().parse(), Ok(span));
    }
    for text in ["30", "-1s", "31d", "0.1ms", "1m30s", "s"] {
        assert!(text.parse::<Span>().is_err(), "{text}");
    }
    assert_eq!("2,5 %".parse::<Share>().unwrap().of(1000), 25);
    assert_eq!(Share::WHOLE.of(u64::MAX), u64::MAX);
    for text in ["0.5", "101%", "5Mbit"] {
        assert!(text.parse::<Share>().is_err(), "{text}");
    }
}
