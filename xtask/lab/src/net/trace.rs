//! What a receiver saw, and the figures that follow from it. No I/O and no clock.

use std::time::Duration;

use super::time::{Time, Window, ms};

/// The resolution of goodput over time.
pub const BIN: Duration = ms(10);

/// How long a rate must be kept to count as reached. TCP hands over a burst when a hole is
/// filled, which would lift a single bin over any threshold.
const SUSTAIN: Duration = ms(100);

/// A datagram, or one read from a TCP connection.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub at: Time,
    /// Payload only.
    pub bytes: usize,
    /// Absent for TCP.
    pub datagram: Option<Datagram>,
}

#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    /// Counts from 0.
    pub sequence: u64,
    pub sent: Time,
    /// It arrived with the ECN field set to Congestion Experienced.
    pub marked: bool,
}

/// Everything that arrived of one stream, in order of arrival.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    arrivals: Vec<Arrival>,
    /// Datagrams that the sender tried to send. Sequence numbers cannot show a lost tail.
    offered: u64,
}

impl Trace {
    pub fn new(mut arrivals: Vec<Arrival>, offered: u64) -> Self {
        arrivals.sort_by_key(|arrival| arrival.at);
        Self { arrivals, offered }
    }

    /// Payload bytes that arrived in `window`.
    pub fn bytes(&self, window: Window) -> usize {
        let from = |time| self.arrivals.partition_point(|arrival| arrival.at < time);
        self.arrivals[from(window.start)..from(window.end)].iter().map(|a| a.bytes).sum()
    }

    /// Goodput in Mbit/s.
    pub fn mbit(&self, window: Window) -> f64 {
        self.bytes(window) as f64 * 8e-6 / window.length().as_secs_f64()
    }

    /// Time from the start of `window` to the end of the first bin whose goodput is `mbit` or
    /// more, and from which it stays so on average. One bin is therefore the least possible.
    pub fn time_to_reach(&self, mbit: f64, window: Window) -> Option<Duration> {
        let reached =
            |bin: &Window| self.mbit(*bin) >= mbit && self.mbit(bin.start.lasting(SUSTAIN)) >= mbit;
        window.bins(BIN).find(reached).map(|bin| bin.end - window.start)
    }

    pub fn offered(&self) -> u64 {
        self.offered
    }

    /// Datagrams that never arrived.
    pub fn lost(&self) -> u64 {
        self.offered.saturating_sub(self.datagrams().count() as u64)
    }

    /// Datagrams that arrived with a congestion mark.
    pub fn marked(&self) -> u64 {
        self.datagrams().filter(|(datagram, _)| datagram.marked).count() as u64
    }

    /// The one-way delay, by nearest rank, within which `percent` of the datagrams sent in
    /// `window` arrived. Lost ones are left out, so read it beside [`Self::lost`].
    pub fn delay_percentile(&self, percent: usize, window: Window) -> Option<Duration> {
        let mut delays: Vec<_> = self
            .datagrams()
            .filter_map(|(datagram, delay)| window.contains(datagram.sent).then_some(delay))
            .collect();
        delays.sort_unstable();
        delays.get((delays.len() * percent).div_ceil(100).saturating_sub(1)).copied()
    }

    /// The worst one-way delay among the datagrams sent in each bin of `window`.
    pub fn worst_delays(&self, window: Window) -> Vec<Option<Duration>> {
        let mut worst = vec![None; window.bins(BIN).count()];
        for (datagram, delay) in self.datagrams().filter(|(d, _)| window.contains(d.sent)) {
            let index = (datagram.sent - window.start).as_nanos() / BIN.as_nanos();
            if let Some(bin) = usize::try_from(index).ok().and_then(|index| worst.get_mut(index)) {
                *bin = Some(delay).max(*bin);
            }
        }
        worst
    }

    /// For a stream that was sent throughout `window`: the time until no datagram is lost or
    /// delayed beyond `limit` any more. `None` if that still happens in the last quarter.
    pub fn take_back(&self, limit: Duration, window: Window) -> Option<Duration> {
        let mut datagrams: Vec<_> = self.datagrams().collect();
        datagrams.sort_by_key(|(datagram, _)| datagram.sequence);
        let (mut expected, mut last_harm) = (0, window.start);
        for (datagram, delay) in datagrams {
            // A lost datagram is dated by the next one that arrived.
            if delay > limit || datagram.sequence > expected {
                last_harm = datagram.sent;
            }
            expected = datagram.sequence + 1;
        }
        let took = last_harm - window.start;
        (expected >= self.offered && took < window.length() * 3 / 4).then_some(took)
    }

    fn datagrams(&self) -> impl Iterator<Item = (Datagram, Duration)> {
        self.arrivals
            .iter()
            .filter_map(|a| a.datagram.map(|datagram| (datagram, a.at - datagram.sent)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ZERO: Time = Time::from_nanos(0);

    fn second() -> Window {
        ZERO.lasting(ms(1000))
    }

    /// A second of 1,250-byte datagrams, one a millisecond (10 Mbit/s). `fate` gives each one's
    /// delay in milliseconds, or `None` to lose it.
    fn stream(fate: impl Fn(u64) -> Option<u64>) -> Trace {
        let arrivals = (0..1000).filter_map(|sequence| {
            let sent = ZERO + ms(sequence);
            let datagram = Some(Datagram { sequence, sent, marked: sequence % 4 == 0 });
            Some(Arrival { at: sent + ms(fate(sequence)?), bytes: 1250, datagram })
        });
        Trace::new(arrivals.collect(), 1000)
    }

    #[test]
    fn goodput_counts_by_arrival() {
        let trace = stream(|_| Some(500));
        assert!((trace.mbit(second()) - 5.0).abs() < 1e-9);
        assert_eq!(trace.bytes(ZERO.lasting(ms(500))), 0);
        assert_eq!(trace.bytes(ZERO.lasting(ms(501))), 1250);
    }

    #[test]
    fn bins_add_up_to_the_whole() {
        let trace = stream(|n| (n % 7 != 0).then_some(n * 31 % 17));
        let binned: usize = second().bins(BIN).map(|bin| trace.bytes(bin)).sum();
        assert_eq!(binned, trace.bytes(second()));
    }

    #[test]
    fn loss_includes_the_tail() {
        let trace = stream(|n| (n != 3 && n < 990).then_some(0));
        assert_eq!(trace.lost(), 11);
        assert_eq!(trace.marked(), 248);
    }

    #[test]
    fn percentiles_use_nearest_rank() {
        let slow = |count| stream(move |n| Some(if n < count { 9 } else { 1 }));
        assert_eq!(slow(10).delay_percentile(99, second()), Some(ms(1)));
        assert_eq!(slow(11).delay_percentile(99, second()), Some(ms(9)));
        assert_eq!(slow(11).delay_percentile(100, second().skip(ms(11))), Some(ms(1)));
        assert_eq!(stream(|_| None).delay_percentile(99, second()), None);
    }

    #[test]
    fn worst_delay_is_binned_by_send_time() {
        let trace = stream(|n| (n < 20).then_some(if n == 19 { 40 } else { 1 }));
        assert_eq!(trace.worst_delays(ZERO.lasting(ms(30))), [Some(ms(1)), Some(ms(40)), None]);
    }

    #[test]
    fn take_back_ends_with_the_last_late_or_lost_datagram() {
        let take_back = |trace: Trace| trace.take_back(ms(5), second());
        assert_eq!(take_back(stream(|_| Some(5))), Some(ms(0)));
        assert_eq!(take_back(stream(|n| Some(if n == 160 { 6 } else { 0 }))), Some(ms(160)));
        assert_eq!(take_back(stream(|n| (n != 300).then_some(0))), Some(ms(301)));
        assert_eq!(take_back(stream(|_| Some(6))), None);
        assert_eq!(take_back(stream(|n| (n < 100).then_some(0))), None);
        assert_eq!(take_back(stream(|_| None)), None);
    }

    #[test]
    fn a_lone_burst_does_not_count_as_reaching_a_rate() {
        let trace = stream(|n| (!(10..240).contains(&n)).then_some(0));
        assert_eq!(trace.time_to_reach(9.0, second()), Some(ms(250)));
        assert_eq!(trace.time_to_reach(11.0, second()), None);
    }
}
