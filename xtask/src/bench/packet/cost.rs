//! The programs' time for one packet, by `BPF_PROG_TEST_RUN`. It includes the kernel's test loop.
//!
//! A test packet gets a socket in the caller's cgroup, and no flow hash. So a run from a
//! workload's cgroup takes the host's path, and a run from the root cgroup looks up hash 0 as it
//! would a container's flow. The counters prove which path each packet took.

use anyhow::{Result, ensure};
use aya::programs::{TestRun, TestRunOptions};
use serde::Serialize;

use super::{
    median,
    programs::{ON_UPLINK, ON_VETH, Programs},
    sandbox::{Cgroups, Netns},
};

pub const ROUNDS: usize = 21;
pub const PACKETS: u32 = 500_000;

/// The device that a test packet claims to leave by. Nothing is sent.
const LOOPBACK: u32 = 1;
/// At this rate, online's wire time is added to the shared total every 13 packets.
const ONLINE_GBIT: u64 = 10;
/// A drop is cheaper than an admission, so the link must be faster than the test loop.
const BATCH_GBIT: u64 = 2000;

#[derive(Serialize)]
pub struct Cost {
    pub batch: bool,
    /// Only a container's packet crosses a veth.
    pub veth_ns: Option<f64>,
    pub uplink_ns: f64,
}

pub fn measure(programs: &mut Programs, cgroups: &Cgroups) -> Result<Vec<Cost>> {
    let _netns = Netns::new()?;
    let mut costs = Vec::new();
    for batch in [false, true] {
        programs.pace(LOOPBACK, if batch { BATCH_GBIT } else { ONLINE_GBIT })?;
        let uplink_ns = cgroups.within(batch, || on_uplink(programs, batch))?;
        costs.push(Cost { batch, veth_ns: None, uplink_ns });
        if cgroups.at_root {
            let veth_ns = Some(cgroups.within(batch, || on_veth(programs, batch))?);
            costs.push(Cost { batch, veth_ns, uplink_ns: on_uplink(programs, batch)? });
        }
    }
    if !cgroups.at_root {
        eprintln!("Skipped the cost of a container's packet: that needs xtask in the root cgroup.");
    }
    Ok(costs)
}

fn on_veth(programs: &mut Programs, batch: bool) -> Result<f64> {
    let times = (0..ROUNDS).map(|_| time(programs, ON_VETH)).collect::<Result<_>>()?;
    ensure!(programs.noted(batch)? > 0, "the veth's program did not note the test flow");
    Ok(median(times))
}

fn on_uplink(programs: &mut Programs, batch: bool) -> Result<f64> {
    let round = |_| {
        programs.note(0, batch)?;
        let before = programs.passed(batch)?;
        let time = time(programs, ON_UPLINK)?;
        let passed = programs.passed(batch)? - before;
        ensure!(
            passed == u64::from(PACKETS),
            "only {passed} of {PACKETS} packets took the right path"
        );
        Ok(time)
    };
    Ok(median((0..ROUNDS).map(round).collect::<Result<_>>()?))
}

fn time(programs: &mut Programs, name: &str) -> Result<f64> {
    // Without a context, even an empty one, the kernel leaves `wire_len` at 0.
    let context = [0; 4];
    let options = TestRunOptions {
        data_in: Some(&frame()),
        ctx_in: Some(&context),
        repeat: PACKETS,
        ..TestRunOptions::new()
    };
    Ok(programs.get(name)?.test_run(options)?.duration.as_nanos() as f64)
}

/// A full Ethernet frame with a UDP datagram over IPv4.
fn frame() -> [u8; 1514] {
    let mut frame = [0; 1514];
    let ip = [0x45, 0, 0x05, 0xdc, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    let headers = [&[0x08, 0x00], &ip[..], &[0, 9, 0, 9, 0x05, 0xc8]].concat();
    frame[12..][..headers.len()].copy_from_slice(&headers);
    frame
}
