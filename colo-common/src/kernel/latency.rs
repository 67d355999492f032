//! Request latency: the map layouts, and how a TCP connection's packets become timed requests.
//!
//! A turn is the data that a client sends, and all that the server sends before the client's next.
//! It is counted at the reply's first packet, and moved to a later bucket by each further one. So no
//! request waits for its connection's next to be counted.

/// Buckets for each doubling. The widest is 1.6% of its value.
const SUB_BUCKET_BITS: u32 = 6;
/// The first bucket begins at 2 to this power, in nanoseconds, and holds anything quicker too.
const FIRST_POWER: u32 = 10;
/// They end at 8.6 seconds.
pub const BUCKETS: usize = 23 << SUB_BUCKET_BITS;
/// The buckets, and then one for each kind of [`Untimed`].
pub const COUNTERS: usize = BUCKETS + Untimed::ALL.len();

/// How many workloads can have requests counted.
pub const MAX_SERVICES: u32 = 256;
/// Each has this many [`Counts`] at most, so that few CPUs share one.
pub const SHARDS: u32 = 4;

/// A longer wait for a reply is a long poll, and a longer reply is a stream.
const LONGEST_NS: u64 = 5_000_000_000;
/// A reply is a stream once it has been silent for this long.
const SILENCE_NS: u64 = 1_000_000_000;
/// It is one too after more than [`MAX_PAUSES`] gaps of this length.
const PAUSE_NS: u64 = 20_000_000;
const MAX_PAUSES: u8 = 2;
/// After a silence, this little is a heartbeat or TLS's farewell, and no part of the reply.
const HEARTBEAT_BYTES: u32 = 64;
/// A turn that cannot be timed adds this much doubt, and one that can takes away 1. Above it, the
/// connection is not timed at all: leaving out only the turns that overlap would leave out the slow.
/// One such turn is allowed, since TLS 1.3 begins with one.
const DOUBT: u16 = 64;
const MAX_DOUBT: u16 = 16 * DOUBT;

/// Why a turn was not timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untimed {
    /// The server went on sending, or sent unasked.
    Stream,
    LongPoll,
    /// The client went on sending: it has several requests open, or is uploading.
    Multiplexed,
}

impl Untimed {
    pub const ALL: [Self; 3] = [Self::Stream, Self::LongPoll, Self::Multiplexed];

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "there are under 2,000 counters")]
    pub const fn counter(self) -> u16 {
        BUCKETS as u16 + self as u16
    }
}

/// One workload's turns on some of the CPUs. A counter wraps, and falls when a turn is moved.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Counts(pub [u32; COUNTERS]);

impl Counts {
    #[inline(always)]
    pub fn key(cgroup: u64, cpu: u32) -> u64 {
        cgroup * u64::from(SHARDS) + u64::from(cpu % SHARDS)
    }

    pub fn cgroup_of(key: u64) -> u64 {
        key / u64::from(SHARDS)
    }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "there are under 2,000 buckets")]
pub fn bucket(nanoseconds: u64) -> u16 {
    let value = nanoseconds.clamp(1 << FIRST_POWER, bucket_start(BUCKETS as u16) - 1);
    let power = (value | 1).ilog2();
    let within = (value >> (power - SUB_BUCKET_BITS)) & ((1 << SUB_BUCKET_BITS) - 1);
    (((power - FIRST_POWER) << SUB_BUCKET_BITS) + within as u32) as u16
}

/// In nanoseconds.
#[inline(always)]
pub const fn bucket_start(bucket: u16) -> u64 {
    let (doublings, within) = (bucket >> SUB_BUCKET_BITS, bucket % (1 << SUB_BUCKET_BITS));
    ((1 << SUB_BUCKET_BITS) + within as u64) << (doublings as u32 + FIRST_POWER - SUB_BUCKET_BITS)
}

/// No counter.
pub const NONE: u16 = u16::MAX;

/// A turn is to be taken from one counter, which may be [`NONE`], and added to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: u16,
    pub to: u16,
}

/// A packet with data, as its TCP header tells.
#[derive(Clone, Copy)]
pub struct Segment {
    /// The sequence number after its last byte.
    pub end: u32,
    pub length: u32,
    pub ack: u32,
}

/// What is kept with each socket. Its two directions may run at once, which can spoil only a turn
/// that overlaps.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Connection {
    /// Its workload's cgroup id, or 0 if it is not measured.
    pub workload: u64,
    /// When the present turn began, and when it last had data.
    began: u64,
    last: u64,
    /// That of the map of workloads, when `workload` was looked up. It begins at 1.
    pub generation: u32,
    /// The sequence numbers after the last new byte each way.
    received: u32,
    sent: u32,
    /// The counter that holds the present turn.
    counted: u16,
    /// The counters for why this turn is not timed, and why the last such turn was not.
    fault: u16,
    last_fault: u16,
    doubt: u16,
    pauses: u8,
    is_asking: u8,
    pub is_accepted: u8,
    _padding: u8,
}

#[inline(always)]
fn is_after(sequence: u32, other: u32) -> bool {
    sequence.wrapping_sub(other).cast_signed() > 0
}

impl Connection {
    /// `received` and `sent` are the socket's next sequence numbers.
    #[inline(always)]
    pub fn new(is_accepted: bool, received: u32, sent: u32) -> Self {
        Self {
            workload: 0,
            began: 0,
            last: 0,
            generation: 0,
            received,
            sent,
            counted: NONE,
            fault: NONE,
            last_fault: NONE,
            doubt: 0,
            pauses: 0,
            is_asking: 0,
            is_accepted: is_accepted.into(),
            _padding: 0,
        }
    }

    #[inline(always)]
    pub fn receive(&mut self, now: u64, segment: Segment) {
        if !is_after(segment.end, self.received) {
            return;
        }
        if self.is_asking == 0 {
            (self.began, self.is_asking, self.fault) = (now, 1, NONE);
        }
        // The client spoke before it had the whole of the last reply.
        if is_after(self.sent, segment.ack) {
            self.fault = Untimed::Multiplexed.counter();
        }
        (self.received, self.last) = (segment.end, now);
    }

    #[inline(always)]
    pub fn send(&mut self, now: u64, segment: Segment) -> Option<Move> {
        if !is_after(segment.end, self.sent) {
            return None;
        }
        let (gap, took) = (now.saturating_sub(self.last), now.saturating_sub(self.began));
        (self.sent, self.last) = (segment.end, now);
        if self.is_asking != 0 {
            self.begin_reply(gap, took);
        } else if self.began == 0 || (gap > SILENCE_NS && segment.length <= HEARTBEAT_BYTES) {
            // So is a greeting, where the server speaks first.
            (self.began, self.counted, self.fault) = (now, NONE, Untimed::Stream.counter());
            return None;
        } else if self.fault == Untimed::Stream.counter() {
            // A stream counts as one turn a second.
            if took <= SILENCE_NS {
                return None;
            }
            (self.began, self.counted) = (now, NONE);
        } else {
            self.pauses = self.pauses.saturating_add(u8::from(gap > PAUSE_NS));
            if self.pauses > MAX_PAUSES || gap > SILENCE_NS || took > LONGEST_NS {
                self.distrust(Untimed::Stream.counter());
            }
        }
        let to = if self.fault == NONE { bucket(took) } else { self.fault };
        let from = core::mem::replace(&mut self.counted, to);
        (from != to).then_some(Move { from, to })
    }

    #[inline(always)]
    fn begin_reply(&mut self, gap: u64, took: u64) {
        (self.is_asking, self.counted, self.pauses) = (0, NONE, 0);
        // With over a quarter of the time spent on the client's sending, it is not known which of
        // its data the reply answers.
        if self.fault != NONE || gap < took - took / 4 {
            self.distrust(Untimed::Multiplexed.counter());
        } else if took > LONGEST_NS {
            self.doubt += DOUBT;
            self.distrust(Untimed::LongPoll.counter());
        } else {
            self.doubt = self.doubt.saturating_sub(1);
            self.fault = if self.doubt > DOUBT { self.last_fault } else { NONE };
        }
    }

    #[inline(always)]
    fn distrust(&mut self, why: u16) {
        (self.fault, self.last_fault) = (why, why);
        self.doubt = MAX_DOUBT.min(self.doubt + DOUBT);
    }
}

#[cfg(test)]
mod tests;
