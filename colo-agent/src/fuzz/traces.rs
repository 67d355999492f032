//! What `colo replay` is given.

use std::{fs, io::Write};

use colo_fuzz::check;
use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::replay::{Input, Resource, Trace};

fn read(input: &[u8]) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let trace = Trace::read(&[Input { path: file.path().into(), column: None }], None, &|_| ())?;
    for resource in Resource::ALL {
        let used = trace.sum(&trace.workloads, resource).used;
        assert_eq!(used.len(), trace.steps);
        assert!(!used.iter().any(|it| *it < 0.0 || it.is_infinite()), "{used:?}");
    }
    Ok(())
}

#[test]
fn tables() {
    let plain = "timestamp,workload,cpu_cores,memory_bytes,cpu_request_cores\n\
                 1700000100,web,0.5,2000000,1\n1700000400,web,1.25,3e6,1\n1700000400,db,2,5,\n";
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(plain.as_bytes()).unwrap();
    let texts = [
        plain,
        "sep=;\r\nTimestamp;Workload;CPU (cores);Memory (bytes)\r\n\
         14.11.2023 23:20;wéb;0,5;1\r\n14.11.2023 23:25;wéb;1,5;2",
        "memory_bytes\tcpu_cores\tworkload\ttimestamp\n\
         \"3,000,000\"\t1\t\"a\"\t2023-11-14 23:20:00+01:00\n2e6\t.5\ta\t1700000100000\n",
    ];
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let samples = [&texts.map(Vec::from)[..], &[utf16, gzip.finish().unwrap()]].concat();
    colo_fuzz::bytes(check!(), 500, &samples, read);
}

#[test]
fn prometheus() {
    let series = |labels| json!({"metric": labels, "values": [[1_700_000_100, "0.5"], [1_700_000_400.5, "NaN"]]});
    let result = json!([
        series(json!({"namespace": "ns", "pod": "a", "metric": "cpu_cores"})),
        series(json!({"namespace": "ns", "pod": "a", "__name__": "container_memory_rss"})),
    ]);
    let response = json!({"status": "success", "data": {"resultType": "matrix", "result": result}});
    colo_fuzz::bytes(check!(), 500, &[response, result].map(|it| it.to_string()), read);
}
