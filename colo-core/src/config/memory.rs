//! `[memory]`: how much is kept ready for online work.

use colo_common::units::{Room, Share};
use serde::Serialize;

use super::{ConfigError, Section};

const MOST: Share = Share::percent(50);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Memory {
    pub enabled: bool,
    /// Batch is reclaimed and held back to keep this much available.
    pub headroom: Room,
    /// Batch is evicted once less is available, and no more can be had in time.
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
        let default = Self::default();
        let enabled = section.enabled()?;
        let mut room = |key| section.value(key)?.map(|value| value.convert(room)).transpose();
        let (headroom, evict_below) = (room("headroom")?, room("evict_below")?);
        let is_inverted = match (headroom, evict_below) {
            (Some(Room::Share(more)), Some(Room::Share(less))) => more < less,
            (Some(Room::Bytes(more)), Some(Room::Bytes(less))) => more < less,
            _ => false,
        };
        if is_inverted {
            let problem = "batch would be evicted before it is held back; give at most `headroom`";
            return Err(section.error("evict_below", problem));
        }
        Ok(Self {
            enabled,
            headroom: headroom.unwrap_or(default.headroom),
            evict_below: evict_below.unwrap_or(default.evict_below),
            trim: section.flag("trim")?.unwrap_or(default.trim),
        })
    }

    /// The headroom and the eviction line in bytes. One file may serve machines of many sizes, so a
    /// size counts as half of the machine at most, and the headroom as the line at least.
    pub fn lines(&self, total: u64) -> (u64, u64) {
        let bytes = |room: Room| room.of(total).min(MOST.of(total));
        (bytes(self.headroom).max(bytes(self.evict_below)), bytes(self.evict_below))
    }
}

fn room(text: &str) -> Result<Room, String> {
    match text.parse::<Room>() {
        Ok(Room::Share(share)) if share > MOST => Err(format!("out of range; give at most {MOST}")),
        other => other.map_err(|error| error.to_string()),
    }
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
