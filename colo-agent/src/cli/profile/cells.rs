//! Amounts, names and sparklines, each of a bounded width.

use colo_core::profile::usage::Resource;

use crate::{
    api::profile::{Profile, Use},
    cli::page::{BARS, or_dash, shorten},
};

const NAME_WIDTH: usize = 27;

pub(super) fn label(resource: Resource) -> &'static str {
    match resource {
        Resource::Cpu => "CPU, cores",
        Resource::Memory => "memory, B",
        Resource::Disk => "disk, B/s",
        Resource::Network => "network, bit/s",
    }
}

/// In six characters at most, without the unit.
pub(super) fn amount(resource: Resource, mut value: f64) -> String {
    let (base, prefixes) = match resource {
        Resource::Memory => (1024.0, ["", "Ki", "Mi", "Gi", "Ti"]),
        _ => (1000.0, ["", "k", "M", "G", "T"]),
    };
    let mut power = 0;
    while value >= 999.5 && power + 1 < prefixes.len() {
        (value, power) = (value / base, power + 1);
    }
    let is_whole = power == 0 && resource != Resource::Cpu;
    let places = if is_whole { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.places$}{}", prefixes[power])
}

pub(super) fn figure(resource: Resource, usage: &Use) -> String {
    let mark = if usage.estimated { "~" } else { "" };
    or_dash(usage.now.map(|now| format!("{mark}{}", amount(resource, now))))
}

/// From zero to the peak, with a dot where nothing is known. Next to nothing stays at the bottom.
pub(super) fn sparkline(resource: Resource, points: &[Option<f64>], width: usize) -> String {
    let least = if resource == Resource::Cpu { 0.05 } else { 1e6 };
    let top = points.iter().flatten().copied().fold(least, f64::max);
    let bar = |points: &[Option<f64>]| {
        let Some(peak) = points.iter().flatten().copied().reduce(f64::max) else { return '·' };
        BARS[(1..8).filter(|eighths| peak / top * 8.0 > f64::from(*eighths)).count()]
    };
    points.chunks(points.len().div_ceil(width).max(1)).map(bar).collect()
}

/// A long one loses its middle. Several instances are counted after it.
pub(super) fn name(profile: &Profile) -> String {
    let count = if profile.instances > 1 { format!(" ({})", profile.instances) } else { "".into() };
    shorten(&profile.name, NAME_WIDTH.saturating_sub(count.len())) + &count
}

pub(super) fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} hours", seconds / 3600),
        _ => format!("{:.1} days", seconds as f64 / 86_400.0),
    }
}
