//! Fuzzes the units that people type.

use colo_fuzz::printed;

use crate::units::{Bandwidth, Bytes, Class, Latency, Level, Rate, Room, Share, Slowdown, Span};

printed!(rates, Rate, 1000, ["100Mbit", "1.5 Gbit/s", "12MB/s", "12MiB/s", "1_500Mbit", "1,5Gbit"]);
printed!(bandwidths, Bandwidth, 500, ["10%", "0", "100Mibit"]);
printed!(shares, Share, 500, ["10%", "0.25 %"]);
printed!(spans, Span, 1000, ["200ms", "90s", "1.5 min", "2h", "1d"]);
printed!(latencies, Latency, 500, ["20ms", "500 us", "1.5s"]);
printed!(slowdowns, Slowdown, 500, ["5%", "Any"]);
printed!(sizes, Bytes, 1000, ["512Mi", "1.5 GiB", "2GB", "4kB"]);
printed!(sizes_or_shares, Room, 500, ["15%", "512MiB"]);
printed!(classes, Class, 500, ["batch", "Online"]);
printed!(levels, Level, 500, ["1", "5"]);
