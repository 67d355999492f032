use proptest::prelude::*;

use super::*;

const US: u64 = 1000;
const MS: u64 = 1000 * US;

/// A connection whose sequence numbers are about to wrap, and its counters.
struct Wire {
    connection: Connection,
    counts: [i32; COUNTERS],
    now: u64,
    received: u32,
    sent: u32,
}

impl Wire {
    fn new() -> Self {
        let (received, sent) = (u32::MAX - 150, u32::MAX - 1500);
        let connection = Connection::new(true, received, sent);
        Self { connection, counts: [0; COUNTERS], now: 1 << 40, received, sent }
    }

    /// The client has not yet had the last `unseen` bytes.
    fn ask_early(&mut self, after: u64, unseen: u32) {
        (self.now, self.received) = (self.now + after, self.received.wrapping_add(100));
        let ack = self.sent.wrapping_sub(unseen);
        self.connection.receive(self.now, Segment { end: self.received, length: 100, ack });
    }

    fn ask(&mut self, after: u64) {
        self.ask_early(after, 0);
    }

    /// With a length of 0, the last data is sent again.
    fn reply(&mut self, after: u64, length: u32) {
        (self.now, self.sent) = (self.now + after, self.sent.wrapping_add(length));
        let segment = Segment { end: self.sent, length: length.max(1), ack: self.received };
        if let Some(Move { from, to }) = self.connection.send(self.now, segment) {
            self.counts[usize::from(to)] += 1;
            self.counts.get_mut(usize::from(from)).into_iter().for_each(|count| *count -= 1);
        }
    }

    fn timed(&self) -> Vec<(u16, i32)> {
        (0..).zip(self.counts).take(BUCKETS).filter(|(_, count)| *count != 0).collect()
    }

    fn untimed(&self, why: Untimed) -> i32 {
        self.counts[usize::from(why.counter())]
    }
}

#[test]
fn a_request_is_timed_to_the_last_new_byte_of_its_reply() {
    let mut wire = Wire::new();
    wire.reply(0, 80);
    for _ in 0..10 {
        wire.ask(30_000 * MS);
        wire.ask(20 * US);
        wire.reply(980 * US, 1000);
        wire.reply(2 * MS, 1000);
        wire.reply(200 * MS, 0);
    }
    wire.reply(75_000 * MS, 24);
    assert_eq!(wire.timed(), [(bucket(3 * MS), 10)]);
    assert_eq!(Untimed::ALL.map(|why| wire.untimed(why)), [0; 3]);
}

#[test]
fn a_stream_is_not_timed_however_it_is_paced() {
    for gap in [MS, 50 * MS, 2000 * MS] {
        let mut wire = Wire::new();
        wire.ask(0);
        wire.reply(100 * US, 200);
        (0..20_000 * MS / gap).for_each(|_| wire.reply(gap, 200));
        assert_eq!(wire.timed(), [], "{gap}");
        assert!((10..=20).contains(&wire.untimed(Untimed::Stream)), "{gap}");
    }
}

#[test]
fn a_long_poll_is_not_timed_even_when_it_is_answered_soon() {
    let mut wire = Wire::new();
    for wait in [30_000 * MS, 700 * MS, 3 * MS] {
        wire.ask(MS);
        wire.reply(wait, 200);
    }
    assert_eq!((wire.timed(), wire.untimed(Untimed::LongPoll)), (vec![], 3));
}

#[test]
fn a_connection_whose_requests_overlap_now_and_then_is_not_timed() {
    for is_crossing in [false, true] {
        let mut wire = Wire::new();
        for turn in 0..1000 {
            wire.ask_early(MS, u32::from(is_crossing && turn % 20 == 0));
            if !is_crossing && turn % 20 == 0 {
                wire.ask(MS);
            }
            wire.reply(MS, 200);
        }
        assert_eq!(wire.untimed(Untimed::Multiplexed), 981);
    }
}

#[test]
fn the_overlap_that_ends_a_tls_handshake_costs_one_turn() {
    let mut wire = Wire::new();
    for turn in 0..100 {
        wire.ask_early(MS, u32::from(turn == 2));
        wire.reply(MS, 200);
    }
    assert_eq!(wire.timed(), [(bucket(MS), 99)]);
}

proptest! {
    #![proptest_config(crate::kernel::seeded())]

    #[test]
    fn a_bucket_holds_its_value_and_is_under_2_percent_wide(power in 10..33_u32, rest: u64) {
        let value = (1 << power) + rest % (1 << power);
        let [start, end] = [0, 1].map(|next| bucket_start(bucket(value) + next));
        prop_assert!((start..end).contains(&value) && (end - start) * 50 < start);
        prop_assert!(usize::from(bucket(rest)) < BUCKETS);
    }

    #[test]
    fn no_order_of_packets_takes_a_counter_below_zero(
        packets in prop::collection::vec((any::<bool>(), 0..34_u32, 0..200_u32), 0..300),
    ) {
        let mut wire = Wire::new();
        for (is_request, power, length) in packets {
            if is_request { wire.ask_early(1 << power, length % 2) } else { wire.reply(1 << power, length) }
            prop_assert!(wire.counts.iter().all(|count| *count >= 0));
        }
    }
}
