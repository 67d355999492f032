//! NRI's two layers of framing. All numbers are big-endian.
//!
//! The socket carries frames: a channel (4 bytes), a length (4), and that many bytes of the
//! channel's stream. A stream is of ttrpc messages: a length (4), a stream id (4), a kind (1),
//! flags (1), and a body of that length. Frames and messages need not end together.

use anyhow::{Result, ensure};

const FRAME_HEADER: usize = 8;
const MESSAGE_HEADER: usize = 10;
/// ttrpc's own limit.
const LARGEST_BODY: usize = 4 << 20;
/// The runtime reads each frame whole into a buffer of this size, or hangs up.
const LARGEST_SENT: usize = 4096;

/// Named for the side that serves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Channel {
    Plugin = 1,
    Runtime = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 1,
    Response = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub channel: Channel,
    pub kind: Kind,
    /// Pairs a response with its request. A caller uses odd numbers.
    pub stream: u32,
    pub body: Vec<u8>,
}

impl Message {
    /// As one frame.
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let length = MESSAGE_HEADER + self.body.len();
        ensure!(length <= LARGEST_SENT, "a message of {length} bytes is too long to send");
        let words = [self.channel as u32, length.try_into()?, self.body.len().try_into()?];
        let mut frame = words.map(u32::to_be_bytes).concat();
        frame.extend(self.stream.to_be_bytes());
        frame.extend([self.kind as u8, 0]);
        frame.extend(&self.body);
        Ok(frame)
    }
}

/// Holds at most one unfinished message a channel. Drops channels and kinds that it does not know.
#[derive(Default)]
pub(super) struct Decoder {
    header: Vec<u8>,
    /// The present frame's channel, and how much of it is yet to come.
    channel: u32,
    left: usize,
    plugin: Vec<u8>,
    runtime: Vec<u8>,
}

impl Decoder {
    /// The messages that these bytes complete. After an error, the connection is of no more use.
    pub(super) fn feed(&mut self, mut input: &[u8]) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        while !input.is_empty() {
            if self.left > 0 {
                let (part, rest) = input.split_at(self.left.min(input.len()));
                self.left -= part.len();
                input = rest;
                match self.channel {
                    1 => assemble(Channel::Plugin, &mut self.plugin, part, &mut messages)?,
                    2 => assemble(Channel::Runtime, &mut self.runtime, part, &mut messages)?,
                    _ => {}
                }
            } else if fill(&mut self.header, FRAME_HEADER, &mut input) {
                (self.channel, self.left) = (word(&self.header, 0), word(&self.header, 4) as usize);
                self.header.clear();
                ensure!(
                    self.left <= MESSAGE_HEADER + LARGEST_BODY,
                    "a frame of {} bytes is over the limit of 4 MiB; is this an NRI socket?",
                    self.left
                );
            }
        }
        Ok(messages)
    }
}

fn assemble(
    channel: Channel,
    pending: &mut Vec<u8>,
    mut input: &[u8],
    messages: &mut Vec<Message>,
) -> Result<()> {
    while fill(pending, MESSAGE_HEADER, &mut input) {
        let length = word(pending, 0) as usize;
        ensure!(length <= LARGEST_BODY, "a message of {length} bytes is over the limit of 4 MiB");
        if !fill(pending, MESSAGE_HEADER + length, &mut input) {
            break;
        }
        // Taken, so that one large message does not keep its memory.
        let mut body = std::mem::take(pending);
        let (stream, kind) = (word(&body, 4), body[8]);
        body.drain(..MESSAGE_HEADER);
        let kind = [Kind::Request, Kind::Response].into_iter().find(|&known| known as u8 == kind);
        messages.extend(kind.map(|kind| Message { channel, kind, stream, body }));
    }
    Ok(())
}

/// Moves input to `buffer` until that holds `length` bytes, and returns whether it does.
fn fill(buffer: &mut Vec<u8>, length: usize, input: &mut &[u8]) -> bool {
    let (part, rest) = input.split_at(length.saturating_sub(buffer.len()).min(input.len()));
    buffer.extend_from_slice(part);
    *input = rest;
    buffer.len() >= length
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|index| bytes[at + index]))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    fn frame(channel: u32, part: &[u8]) -> Vec<u8> {
        let length = u32::try_from(part.len()).unwrap();
        [&channel.to_be_bytes(), &length.to_be_bytes(), part].concat()
    }

    fn messages(channel: Channel) -> impl Strategy<Value = Vec<Message>> {
        let parts =
            (select(&[Kind::Request, Kind::Response]), any::<u32>(), vec(any::<u8>(), 0..40));
        vec(
            parts.prop_map(move |(kind, stream, body)| Message { channel, kind, stream, body }),
            0..5,
        )
    }

    #[test]
    fn a_message_is_laid_out_as_the_runtime_reads_it() {
        let (channel, kind) = (Channel::Runtime, Kind::Request);
        let message = Message { channel, kind, stream: 0x0103, body: vec![7, 8] };
        let expected = [0, 0, 0, 2, 0, 0, 0, 12, 0, 0, 0, 2, 0, 0, 1, 3, 1, 0, 7, 8];
        assert_eq!(message.encode().unwrap(), expected);
        assert!(Message { body: vec![0; LARGEST_SENT], ..message }.encode().is_err());
    }

    #[test]
    fn the_largest_message_is_read_and_a_larger_is_refused_on_its_header() {
        let header = |length: usize| {
            [&u32::try_from(length).unwrap().to_be_bytes()[..], &[0, 0, 0, 1, 1, 0]].concat()
        };
        let largest = frame(1, &[header(LARGEST_BODY), vec![0; LARGEST_BODY]].concat());
        assert_eq!(Decoder::default().feed(&largest).unwrap()[0].body.len(), LARGEST_BODY);
        assert!(Decoder::default().feed(&frame(1, &header(LARGEST_BODY + 1))).is_err());
        assert!(Decoder::default().feed(b"HTTP/1.1 400").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_survive_any_framing_interleaving_and_reads(
            plugin in messages(Channel::Plugin),
            runtime in messages(Channel::Runtime),
            cuts in vec((0..3_usize, 0..30_usize), 0..30),
            read in 1..50_usize,
        ) {
            let stream = |messages: &[Message]| -> Vec<u8> {
                messages.iter().flat_map(|it| it.encode().unwrap().split_off(FRAME_HEADER)).collect()
            };
            // The third channel is unknown.
            let mut streams = [stream(&plugin), stream(&runtime), vec![0xff; 50]];
            let mut socket = Vec::new();
            for (index, length) in cuts.into_iter().chain([(0, usize::MAX), (1, usize::MAX)]) {
                let length = length.min(streams[index].len());
                let part: Vec<_> = streams[index].drain(..length).collect();
                socket.extend(frame(u32::try_from(index).unwrap() + 1, &part));
            }

            let mut decoder = Decoder::default();
            let decoded = socket.chunks(read).flat_map(|bytes| decoder.feed(bytes).unwrap());
            let decoded: (Vec<_>, Vec<_>) = decoded.partition(|it| it.channel == Channel::Plugin);
            prop_assert_eq!(decoded, (plugin, runtime));
        }

        #[test]
        fn noise_never_yields_more_than_was_sent(
            noise in vec(select(&[0_u8, 0, 0, 0, 0, 1, 2, 255]), 0..200),
        ) {
            for sent in [frame(1, &noise), noise] {
                let messages = Decoder::default().feed(&sent).unwrap_or_default();
                let length: usize = messages.iter().map(|it| MESSAGE_HEADER + it.body.len()).sum();
                prop_assert!(length <= sent.len());
            }
        }
    }
}
