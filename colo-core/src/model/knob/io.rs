//! The io controller's files hold a line for each device, so a knob is one part of such a file.

use serde::{Deserialize, Serialize};

use super::Knob;
use crate::{model::Device, snapshot::io::field};

/// The kernel shows no line for a disk that never had `io.cost`, and these once it is off again.
pub const NO_MODEL: &str = "ctrl=auto";
pub const NO_QOS: &str = "enable=0 ctrl=auto";

/// A key of `io.max`. Each is a knob of its own, since an owner may write one and leave the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IoLimit {
    Rbps,
    Wbps,
    Riops,
    Wiops,
}

impl IoLimit {
    fn key(self) -> &'static str {
        match self {
            Self::Rbps => "rbps",
            Self::Wbps => "wbps",
            Self::Riops => "riops",
            Self::Wiops => "wiops",
        }
    }
}

impl Knob {
    /// Its value, from the text of its file.
    pub fn value_in(self, text: String) -> String {
        let line =
            |name: &str| text.lines().find_map(|it| it.strip_prefix(name)?.strip_prefix(' '));
        let of = |device: Device| line(&device.to_string());
        // After this word come figures that the kernel changes by itself.
        let settings = |line: &str| match line.split_once(NO_MODEL) {
            Some((before, _)) => format!("{before}{NO_MODEL}"),
            None => line.into(),
        };
        match self {
            Self::IoWeight => line("default").unwrap_or_default().into(),
            Self::IoMax(device, limit) => {
                of(device).and_then(|line| field(line, limit.key())).unwrap_or("max").into()
            }
            Self::CostModel(device) => settings(of(device).unwrap_or(NO_MODEL)),
            Self::CostQos(device) => settings(of(device).unwrap_or(NO_QOS)),
            _ => text,
        }
    }

    /// What to write to its file, to give it `value`.
    pub fn command(self, value: &str) -> String {
        match self {
            Self::IoMax(device, limit) => format!("{device} {}={value}", limit.key()),
            Self::CostModel(device) | Self::CostQos(device) => format!("{device} {value}"),
            _ => value.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_knob_is_its_own_part_of_its_file() {
        let (sda, sdb) = (Device(8, 1), Device(8, 16));
        let max = "8:16 rbps=max wbps=500 riops=7 wiops=max";
        let qos = "8:16 enable=1 ctrl=auto rpct=0.00\n8:1 enable=0 ctrl=user rpct=95.00";
        for (knob, text, value) in [
            (Knob::IoMax(sdb, IoLimit::Wbps), max, "500"),
            (Knob::IoMax(sda, IoLimit::Wbps), max, "max"),
            (Knob::IoWeight, "default 40\n8:16 200", "40"),
            (Knob::CostQos(sdb), qos, "enable=1 ctrl=auto"),
            (Knob::CostQos(sda), qos, "enable=0 ctrl=user rpct=95.00"),
            (Knob::CostQos(sda), "", NO_QOS),
            (Knob::CostModel(sda), "8:1 ctrl=auto model=linear rbps=9", NO_MODEL),
        ] {
            assert_eq!(knob.value_in(text.into()), value, "{knob:?}");
        }
    }
}
