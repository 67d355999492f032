//! A file as UTF-8 text with plain line ends, unpacked and of bounded size.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Cursor, ErrorKind, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const MAX_BYTES: u64 = 2 << 30;
const MAX_ITEM_BYTES: u64 = 1 << 20;
const TOO_LARGE: &str = "a trace may be 2 GiB at most, unpacked; replay fewer workloads or days";

const GZIP: &[u8] = b"\x1f\x8b";
const FOREIGN: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a workbook or a zip archive; save it as CSV, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "a workbook; save it as CSV"),
    (b"PAR1", "Parquet; export it as CSV"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd; unpack it, or use gzip"),
    (b"\xfd7zXZ", "packed with xz; unpack it, or use gzip"),
    (b"BZh", "packed with bzip2; unpack it, or use gzip"),
];

pub(super) enum Format {
    Table,
    Json,
}

/// Counts text as it is read, so that no parser is handed more than it can hold.
#[derive(Default)]
pub(super) struct Meter {
    total: Cell<u64>,
    item: Cell<u64>,
    ended: Cell<bool>,
}

impl Meter {
    /// A row or a sample is complete.
    pub(super) fn next_item(&self) {
        self.item.set(0);
    }

    /// Whether the parser has asked for more than the file holds.
    pub(super) fn ended(&self) -> bool {
        self.ended.get()
    }
}

/// The text always ends in a line end.
pub(super) fn open(path: &Path, meter: &Meter) -> Result<(Format, impl Read), String> {
    let unreadable = |error| format!("cannot read it: {error}");
    let file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > MAX_BYTES {
        return Err(TOO_LARGE.into());
    }
    let (magic, file) = peek(file, 8).map_err(unreadable)?;
    if let Some((_, what)) = FOREIGN.iter().find(|(start, _)| magic.starts_with(start)) {
        return Err(format!("this is {what}"));
    }
    let bytes: Box<dyn Read> = if magic.starts_with(GZIP) {
        Box::new(Gzip(MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let (head, text) = peek(text, 4096).map_err(unreadable)?;
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    let format = match (marks.next(), marks.next()) {
        (None, _) if head.len() < 4096 => return Err("it is empty; export it again".into()),
        (Some(b'{'), _) | (Some(b'['), Some(b'{' | b']')) => Format::Json,
        _ => Format::Table,
    };
    meter.next_item();
    meter.ended.set(false);
    Ok((format, Text { inner: text.chain(&b"\n"[..]), meter, after_return: false }))
}

/// Does not seek, so that a pipe will do.
fn peek(mut reader: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    reader.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

struct Gzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => error,
            _ => io::Error::other(format!(
                "the gzip data is damaged or cut short ({error}); copy the file again"
            )),
        })
    }
}

struct Text<'a, R> {
    inner: R,
    meter: &'a Meter,
    after_return: bool,
}

impl<R> Text<'_, R> {
    /// Turns CR and CRLF into LF, which alone the parsers count as a line. Returns the new length.
    fn unify_line_ends(&mut self, text: &mut [u8]) -> usize {
        if !self.after_return && !text.contains(&b'\r') {
            return text.len();
        }
        let mut kept = 0;
        for index in 0..text.len() {
            let byte = text[index];
            if !(self.after_return && byte == b'\n') {
                text[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += 1;
            }
            self.after_return = byte == b'\r';
        }
        kept
    }
}

impl<R: Read> Read for Text<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Meter { total, item, ended } = self.meter;
        loop {
            if item.get() > MAX_ITEM_BYTES {
                return Err(io::Error::other(
                    "a row or a sample runs on for more than 1 MiB; look for an unclosed quote",
                ));
            }
            let count = self.inner.read(buffer)?;
            ended.set(count == 0);
            item.set(item.get() + count as u64);
            total.set(total.get() + count as u64);
            if total.get() > MAX_BYTES {
                return Err(io::Error::other(TOO_LARGE));
            }
            let kept = self.unify_line_ends(&mut buffer[..count]);
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
