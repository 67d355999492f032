//! `[memory]`: how much is kept ready for online work.

use colo_common::units::{Room, Share};
use serde::{Deserialize, Deserializer, Serialize};

use super::{ConfigError, Section, de};

const MOST: Share = Share::percent(50);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub enabled: bool,
    /// Batch is reclaimed and held back to keep this much available.
    #[serde(deserialize_with = "room")]
    pub headroom: Room,
    /// Batch is evicted once less is available, and no more can be had in time.
    #[serde(deserialize_with = "room")]
    pub evict_below: Room,
    /// Whether batch's cold memory is reclaimed in the background.
    pub trim: bool,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            enabled: true,
            headroom: Room::Share(Share::percent(15)),
            evict_below: Room::Share(Share::percent(8)),
            trim: true,
        }
    }
}

impl Memory {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let memory: Self = section.take()?;
        let is_inverted = match (memory.headroom, memory.evict_below) {
            (Room::Share(more), Room::Share(less)) => more < less,
            (Room::Bytes(more), Room::Bytes(less)) => more < less,
            _ => false,
        };
        if is_inverted && section.has("headroom") && section.has("evict_below") {
            let problem = "batch would be evicted before it is held back; give at most `headroom`";
            return Err(section.error("evict_below", problem));
        }
        Ok(memory)
    }

    /// The headroom and the eviction line in bytes. One file may serve machines of many sizes, so a
    /// size counts as half of the machine at most, and the headroom as the line at least.
    pub fn lines(&self, total: u64) -> (u64, u64) {
        let bytes = |room: Room| room.of(total).min(MOST.of(total));
        (bytes(self.headroom).max(bytes(self.evict_below)), bytes(self.evict_below))
    }
}

fn room<'de, D: Deserializer<'de>>(value: D) -> Result<Room, D::Error> {
    de::with(value, |text| match text.parse::<Room>() {
        Ok(Room::Share(share)) if share > MOST => Err(format!("out of range; give at most {MOST}")),
        other => other.map_err(|error| error.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn the_lines_are_sizes_or_shares_and_never_cross() {
        let read = |keys: &str| Config::parse(&format!("[memory]\n{keys}"));
        let lines = |keys| read(keys).unwrap().memory.lines(1000 << 20);
        assert_eq!(lines(""), (150 << 20, 80 << 20));
        assert_eq!(lines("headroom = '1Gi'\nevict_below = '20 MiB'"), (500 << 20, 20 << 20));
        assert_eq!(lines("evict_below = '20%'"), (200 << 20, 200 << 20));
        for (keys, advice) in [
            ("headroom = '60%'", "at most 50%"),
            ("headroom = 512", "512Mi"),
            ("headroom = '5%'\nevict_below = '6%'", "at most `headroom`"),
        ] {
            let error = read(keys).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
