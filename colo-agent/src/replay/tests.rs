use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const HEADER: &str = "timestamp,workload,cpu_cores,memory_bytes";
const START: i64 = 1_700_000_100;

fn read_all(files: &[(Option<Column>, &[u8])]) -> Result<Trace, String> {
    let directory = tempfile::tempdir().unwrap();
    let write = |(index, (column, bytes)): (usize, &(Option<Column>, &[u8]))| {
        let path = directory.path().join(index.to_string());
        fs::write(&path, bytes).unwrap();
        Input { path, column: *column }
    };
    Trace::read(&files.iter().enumerate().map(write).collect::<Vec<_>>(), None, &|_| ())
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    read_all(&[(None, bytes.as_ref())])
}

type Columns = [Vec<f64>; 4];

/// The start, and each workload's name and four columns.
fn contents(trace: &Trace) -> (i64, Vec<(String, Columns)>) {
    let workloads = trace.workloads.chunks(1).map(|one| {
        let [cpu, memory] = Resource::ALL.map(|resource| trace.sum(one, resource));
        (one[0].name.clone(), [cpu.used, memory.used, cpu.request, memory.request])
    });
    (trace.start, workloads.collect())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn response(result: Value) -> String {
    json!({"status": "success", "data": {"resultType": "matrix", "result": result}}).to_string()
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, parts: &[&str]) {
    let why = read(bytes).err().expect("it was read");
    assert!(parts.iter().all(|part| why.contains(part)), "{why}");
}

#[test]
fn spreadsheet_habits_change_nothing() {
    let plain = format!("{HEADER}\n{START},wéb,0.5,2000000\n{},wéb,1.25,3000000\n", START + 300);
    let columns = [vec![0.5, 1.25], vec![2e6, 3e6], vec![0.0; 2], vec![0.0; 2]];
    let expected = (START, vec![("wéb".to_owned(), columns)]);
    let texts = [
        plain.clone(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        plain.trim_end().replace('\n', "\r"),
        plain.replace(',', "\t"),
        plain.replacen('é', "e\u{301}", 1),
        format!("sep=;\n{}", plain.replace(',', ";").replace('.', ",")),
        format!("\"Use, by workload\n\n{}", plain.replace('\n', ",\n,,,\n \n")),
        format!("{plain}# again, for luck\n{plain}"),
        "Memory (bytes), Team, CPU cores, WORKLOAD, Timestamp\n\
         \"3,000,000\", a, 1.25E+00, \"wéb\", 2023-11-14 23:20:00+01:00\n\
         2e6, b, .5, wéb , 1700000100000"
            .into(),
    ];
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let members = [gzip(&plain.as_bytes()[..50]), gzip(&plain.as_bytes()[50..])].concat();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, members]) {
        assert_eq!(contents(&read(&bytes).unwrap()), expected, "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_whatever_comes_before_it() {
    for (row, cause) in [
        ("1700000400,a,lots,1", "cpu_cores `lots`"),
        ("1700000400,a,1,-1", "out of range"),
        ("1700000400,a,0,5,1", "this row 5"),
        ("1700000400,a,1", "this row 3"),
        ("1700000400,,1,1", "name"),
        ("1700000400,\"a,1,1", "quote"),
        ("1700000400,a,\"1,234\",1", "1.234 or 1234"),
        ("01/02/2024 00:00,a,1,1", "--date-order"),
        ("170000040,a,1,1", "400 days"),
        ("1700000100,a,2,1", "line 3"),
    ] {
        let text = format!("Title\n{HEADER}\n{START},a,1,1\n{START},\"b\nc\",1,1\n\n\n{row}");
        for end in ["\n", "\r\n", "\r"] {
            assert_refused(text.replace('\n', end), &["line 8", cause]);
            assert_refused(format!("{text}\n{START},d,1,1\n").replace('\n', end), &["line 8"]);
        }
    }
}

#[test]
fn what_is_no_trace_is_refused_with_the_cause() {
    assert_refused("", &["empty"]);
    assert_refused(HEADER, &["no rows"]);
    assert_refused("timestamp,workload,cpu\n1,a,1", &["line 1", "lacks cpu_cores, memory_bytes"]);
    assert_refused(format!("{HEADER},CPU cores\n"), &["two columns"]);
    assert_refused(format!("{HEADER}\n{START},a,,\n"), &["no sample"]);
    assert_refused([HEADER.as_bytes(), b"\n0,caf\xe9,1,1"].concat(), &["line 2", "UTF-8"]);
    assert_refused(b"PK\x03\x04", &["workbook"]);
    let packed = gzip(format!("{HEADER}\n{START},a,1,1\n").as_bytes());
    assert_refused(&packed[..packed.len() - 4], &["gzip"]);
}

#[test]
fn limits_stop_the_reading() {
    let long = "x".repeat(2 << 20);
    for text in [long.clone(), format!("{HEADER}\n{long}"), format!("{{\"status\": \"{long}")] {
        assert_refused(text, &["1 MiB"]);
    }
    assert_refused(format!("{HEADER}\n0,{},1,1", &long[..513]), &["512 bytes"]);
    let crowd: String = (0..=100_000).map(|name| format!("0,{name},1,1\n")).collect();
    assert_refused(format!("{HEADER}\n{crowd}"), &["line 100002", "100000 workloads"]);
}

#[test]
fn a_step_takes_the_peak_before_it_and_a_gap_the_last_sample_for_75_minutes() {
    let rows = [(0, "1"), (1, "5"), (300, "2"), (600, ""), (6001, "3")];
    let rows = rows.map(|(second, cpu)| format!("{},a,{cpu},2e6\n", START + second));
    let trace = read(format!("{HEADER}\n{}", rows.concat())).unwrap();
    let series = trace.sum(&trace.workloads, Resource::Cpu);
    assert_eq!(series.used, [&[1.0, 5.0][..], &[2.0; 15], &[0.0; 4], &[3.0]].concat());
    assert_eq!(series.present, series.used.iter().map(|used| *used > 0.0).collect::<Vec<_>>());
    assert!(matches!(&trace.notes[..], [note] if note.contains("line 5")), "{:?}", trace.notes);
}

#[test]
fn prometheus_answers_may_come_joined_or_apart() {
    let series = |labels: Value, value: &str| json!({"metric": labels, "values": [[START, value], [START + 300, "NaN"]]});
    let cpu = series(json!({"pod": "a", "metric": "cpu_cores"}), "0.5");
    let memory = series(json!({"pod": "a", "__name__": "container_memory_rss"}), "2e6");
    let columns = [vec![0.5; 2], vec![2e6; 2], vec![0.0; 2], vec![0.0; 2]];
    let expected = (START, vec![("a".to_owned(), columns)]);
    let [first, second] = [&cpu, &memory].map(|series| response(json!([series])));
    for text in [
        response(json!([cpu, memory])),
        json!([cpu, memory]).to_string(),
        format!("{first}{second}\n{first}"),
        format!("[{first},{second}]"),
    ] {
        assert_eq!(contents(&read(&text).unwrap()), expected, "{text}");
    }
    let bare = response(json!([series(json!({"pod": "a"}), "0.5")]));
    let apart = read_all(&[(Some(Column::Cpu), bare.as_bytes()), (None, second.as_bytes())]);
    assert_eq!(contents(&apart.unwrap()), expected);
    assert_refused(bare, &["pod=a", "cpu_cores=FILE"]);
}

#[test]
fn what_prometheus_did_not_answer_is_refused() {
    let labels = |container| json!({"pod": "a", "container": container, "resource": "cpu"});
    let series =
        |container, value| json!({"metric": labels(container), "values": [[START, value]]});
    assert_refused(r#"{"status":"error","errorType":"timeout","error":"too slow"}"#, &["too slow"]);
    assert_refused(response(json!([])), &["no samples"]);
    assert_refused(response(json!([START, "1"])), &["query_range"]);
    let instant = json!([{"metric": labels("x"), "value": [START, "1"]}]);
    assert_refused(response(instant), &["query_range"]);
    assert_refused(response(json!([series("x", "+Inf")])), &["out of range"]);
    assert_refused(response(json!([series("x", "1"), series("y", "1")])), &["series 2", "sum by"]);
    let total = json!({"metric": {"resource": "cpu"}, "values": [[START, "1"]]});
    assert_refused(response(json!([series("x", "1"), total])), &["some do not"]);
    let whole = response(json!([series("x", "1")]));
    assert_refused(&whole[..whole.len() - 1], &["cut short"]);
    assert_refused(format!("{whole} oops"), &["malformed"]);
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::seeded() })]

    #[test]
    fn neither_order_nor_repeats_nor_format_matter(
        rows in proptest::collection::btree_map((0..9000_i64, 0..3_u8), any::<[u16; 4]>(), 1..30),
        seed: u64,
    ) {
        let (mut lines, mut series) = (Vec::new(), Vec::new());
        for ((second, name), values) in rows {
            let (time, values) = (START + second, values.map(|it| (f64::from(it) / 16.0).to_string()));
            lines.push(format!("{time},{name},{}\n", values.join(",")));
            series.extend(Column::ALL.iter().zip(values).map(|(column, value)| {
                let labels = json!({"workload": name.to_string(), "resource": column.name()});
                json!({"metric": labels, "values": [[time, value]]})
            }));
        }
        let header = format!("{HEADER},cpu_request_cores,memory_request_bytes\n");
        let expected = contents(&read(format!("{header}{}", lines.concat())).unwrap());
        lines.extend_from_within(..lines.len() / 2);
        fastrand::Rng::with_seed(seed).shuffle(&mut lines);
        fastrand::Rng::with_seed(seed).shuffle(&mut series);
        for text in [format!("{header}{}", lines.concat()), response(series.into())] {
            prop_assert_eq!(&contents(&read(text).unwrap()), &expected);
        }
    }

    #[test]
    fn damage_gives_a_trace_in_bounds_or_a_reason(
        damage in proptest::collection::vec((0..200_usize, "[-0-9,;.\"\r\n{}\\[\\]eé]"), 1..4),
    ) {
        let table = format!("{HEADER}\n{START},a,0.5,2000\n2023-11-14 22:20:00,b,\"1,5\",3000\n");
        let json = response(json!([{"metric": {"resource": "cpu"}, "values": [[START, "1"]]}]));
        for mut bytes in [table.into_bytes(), json.into_bytes()] {
            for (at, text) in &damage {
                let at = at % bytes.len();
                bytes.splice(at..=at, text.bytes());
            }
            match read(bytes) {
                Ok(trace) => prop_assert!(contents(&trace).1[0].1[0].len() <= 400 * 288 + 1),
                Err(why) => prop_assert!(!why.is_empty()),
            }
        }
    }
}
