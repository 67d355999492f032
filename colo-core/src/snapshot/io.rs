//! The io controller, and IO as the kernel counts it.

/// What the kernel offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Missing,
    /// It is `blkio`, on cgroup v1.
    V1,
    V2 {
        has_memory: bool,
        has_zfs: bool,
    },
}

/// IO in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub ios: u64,
    pub bytes: u64,
    /// The sum of their latencies. Only a disk has it.
    pub millis: u64,
}

impl Flow {
    pub fn merge(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            ios: how(self.ios, other.ios),
            bytes: how(self.bytes, other.bytes),
            millis: how(self.millis, other.millis),
        }
    }
}

/// Reads, then writes.
pub type Flows = [Flow; 2];

pub fn merge(one: Flows, other: Flows, how: fn(u64, u64) -> u64) -> Flows {
    [0, 1].map(|direction| one[direction].merge(other[direction], how))
}

/// The value of one of a line's `key=value` words.
pub fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}
