//! One workload's samples, packed without loss into about ten bytes each.
//!
//! Rows come in any order, so all must be held until the last is read. Each field is predicted
//! from the sample before: time and place move on as they last did, and values stay. A byte says
//! which fields differ from that, and the differences follow as variable-length integers.

/// In place of a value, which is never negative.
pub(super) const ABSENT: i64 = -1;

const FIELDS: usize = 6;

/// A line of a CSV, or a series of a JSON file, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub file: usize,
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sample {
    /// Unix milliseconds.
    pub time: i64,
    pub place: Place,
    /// One for each `Column`.
    pub values: [i64; 4],
}

#[expect(clippy::cast_possible_wrap, clippy::cast_possible_truncation, clippy::cast_sign_loss)]
impl Sample {
    /// The limits on files and rows keep both halves of a place far below 31 bits.
    fn fields(&self) -> [i64; FIELDS] {
        let [a, b, c, d] = self.values;
        [self.time, (self.place.file as i64) << 32 | self.place.number as i64, a, b, c, d]
    }

    fn from_fields([time, place, values @ ..]: [i64; FIELDS]) -> Self {
        let place = Place { file: (place >> 32) as usize, number: place as u32 as usize };
        Self { time, place, values }
    }
}

#[derive(Default)]
struct Prediction {
    last: [i64; 2],
    next: [i64; FIELDS],
}

impl Prediction {
    fn follow(&mut self, fields: [i64; FIELDS]) {
        self.next = fields;
        for (next, last) in self.next.iter_mut().zip(&mut self.last) {
            (*next, *last) = (2 * *next - *last, *next);
        }
    }
}

#[derive(Default)]
pub(super) struct Samples {
    bytes: Vec<u8>,
    count: usize,
    prediction: Prediction,
    unordered: bool,
}

impl Samples {
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Whether each sample came later than the one before, so that none can be a duplicate.
    pub(super) fn is_ordered(&self) -> bool {
        !self.unordered
    }

    pub(super) fn push(&mut self, sample: &Sample) {
        // Doubling would leave up to half of the memory unused.
        if self.bytes.capacity() - self.bytes.len() <= FIELDS * 10 {
            self.bytes.reserve_exact(self.bytes.len() / 4 + 128);
        }
        self.unordered |= self.count > 0 && sample.time <= self.prediction.last[0];
        let (fields, mask) = (sample.fields(), self.bytes.len());
        self.bytes.push(0);
        for (index, (field, predicted)) in fields.into_iter().zip(self.prediction.next).enumerate()
        {
            if field != predicted {
                self.bytes[mask] |= 1 << index;
                put(&mut self.bytes, field - predicted);
            }
        }
        self.prediction.follow(fields);
        self.count += 1;
    }

    /// By time, then by place.
    pub(super) fn sorted(&self) -> Vec<Sample> {
        let mut samples = Vec::with_capacity(self.count);
        let (mut bytes, mut prediction) = (self.bytes.iter().copied(), Prediction::default());
        while let Some(mask) = bytes.next() {
            let mut fields = prediction.next;
            for (index, field) in fields.iter_mut().enumerate() {
                if mask & (1 << index) != 0 {
                    *field += take(&mut bytes);
                }
            }
            prediction.follow(fields);
            samples.push(Sample::from_fields(fields));
        }
        if self.unordered {
            samples.sort_unstable();
        }
        samples
    }
}

/// Seven bits a byte, with the sign in the lowest bit.
fn put(bytes: &mut Vec<u8>, number: i64) {
    let mut rest = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while rest >= 0x80 {
        bytes.push(rest.to_le_bytes()[0] | 0x80);
        rest >>= 7;
    }
    bytes.push(rest.to_le_bytes()[0]);
}

fn take(bytes: &mut impl Iterator<Item = u8>) -> i64 {
    let mut bits = 0;
    for (index, byte) in bytes.enumerate() {
        bits |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            break;
        }
    }
    (bits >> 1).cast_signed() ^ -(bits & 1).cast_signed()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> impl Strategy<Value = Sample> {
        let value = prop_oneof![ABSENT..3, 0..=1_i64 << 50];
        let time = prop_oneof![0..5_i64, 0..1_i64 << 42];
        (time, 0..1000_usize, 0..1_usize << 27, proptest::array::uniform4(value)).prop_map(
            |(time, file, number, values)| Sample { time, place: Place { file, number }, values },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn packing_loses_nothing(mut all in proptest::collection::vec(sample(), 0..20)) {
            let mut samples = Samples::default();
            all.iter().for_each(|sample| samples.push(sample));
            all.sort();
            prop_assert_eq!(samples.sorted(), all);
        }
    }

    #[test]
    fn a_regular_sample_takes_about_ten_bytes() {
        let (mut samples, mut random) = (Samples::default(), fastrand::Rng::with_seed(1));
        for step in 0..1000 {
            let place = Place { file: 0, number: samples.count() * 1200 };
            let values = [random.i64(0..1 << 30), random.i64(0..1 << 32), 1 << 31, 1 << 33];
            samples.push(&Sample { time: 1_700_000_000_000 + step * 300_000, place, values });
        }
        assert!(samples.bytes.len() < 11_500, "{}", samples.bytes.len());
    }
}
