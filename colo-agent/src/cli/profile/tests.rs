use proptest::prelude::*;
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use super::*;

/// Every figure in it is `value`, but the network's, which is unknown.
fn report(name: &str, value: f64) -> Profiles {
    let known = json!({"now": value, "estimated": true, "history": vec![value; POINTS]});
    let unknown = json!({"now": null, "estimated": false, "history": vec![(); POINTS]});
    let usage = json!({"cpu": known, "memory": known, "disk": known, "network": unknown});
    let forecast = json!({"bound": value, "expected": value, "method": "simple"});
    let supply = json!({"capacity": value, "online": value, "batch": value, "forecast": forecast});
    let offer = json!({"supply": supply, "reserve": value, "allowance": value, "lendable": value});
    let report = json!({
        "forecast": {"state": "enforced"}, "time": "2026-01-31T03:00:00Z", "seconds_per_point": 300,
        "node": {"whole": usage, "online": usage, "batch": usage},
        "outlook": {"cpu": offer, "memory": offer},
        "applications": [{
            "name": name, "instances": 12, "steps": 30, "use": usage, "dominant": "network",
            "intensity": {"cpu": value, "memory": value, "disk": value, "network": null},
            "cpu_forecast": forecast, "memory_forecast": forecast,
            "baselines": [{"signal": "cpi", "mean": 1.25, "line": 1.5, "learnt_seconds": 600}],
        }],
        "warnings": [],
    });
    serde_json::from_value(report).unwrap()
}

#[test]
fn the_unknown_is_a_dash_and_an_estimate_is_marked() {
    let words = |page: Page| page.into_text(None).split_whitespace().collect::<Vec<_>>().join(" ");
    let text = words(all(&report("web@.service", 2.0)));
    assert!(
        text.contains("web@.service (12) ████████ ~2.00 ▁▁▁▁▁▁▁▁ ~2 ▁▁▁▁▁▁▁▁ ~2 ········ -"),
        "{text}"
    );
    assert!(text.contains("network 2.00 2.00 2.00 - 2.00 2 1.25"), "{text}");
    let text = words(one(&report("web@.service", 2.0)));
    assert!(text.contains("CPI 1.25 1.50 10 min"), "{text}");
}

#[test]
fn a_sparkline_keeps_each_peak_and_each_gap() {
    let points = [Some(0.0), Some(1.0), None, None, Some(8.0), None, Some(4.0), Some(3.0)];
    assert_eq!(sparkline(Cpu, &points, 8), "▁▁··█·▄▃");
    assert_eq!(sparkline(Cpu, &points, 4), "▁·█▄");
    assert_eq!(sparkline(Cpu, &[], 4), "");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_name_and_amount_fits_and_stays_text(name in "[a-c批\u{1b}\n\u{202e}]{0,90}", exponent in -3.0..14.0) {
        let report = report(&name, 10_f64.powf(exponent));
        let detail = one(&report).into_text(None);
        // The first line is the whole name.
        for line in all(&report).into_text(None).lines().chain(detail.lines().skip(1)) {
            prop_assert!(line.width() <= 100, "{line}");
            prop_assert!(!line.contains(colo_core::text::is_invisible), "{line:?}");
        }
    }
}
