//! Long seeded series of one service under the incident policy, for `cargo xtask bench cpi`.

#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

use serde::Serialize;

use self::world::{Weather, World};

const WEEK: u32 = 7 * 86_400;
const INCIDENTS: usize = 50;
/// An incident is caught if its culprit is throttled within this many seconds.
const DEADLINE: u32 = 120;

#[derive(Serialize)]
pub struct Incident {
    pub seconds_to_catch: Option<u32>,
    pub innocents_throttled: usize,
}

#[derive(Serialize)]
pub struct Series {
    /// Batch raises CPI by 20 to 100% of its usual level.
    pub incidents: Vec<Incident>,
    /// By 10 to 20%, which for a noisy service is hardly above its line.
    pub faint_incidents: Vec<Incident>,
    /// In a healthy week, as are the next two.
    pub evictions: u32,
    pub throttles: usize,
    pub pauses: u32,
    pub longest_pause: Duration,
}

/// Each seed is a service with noise of its own, an hour after it started.
fn start(seed: u64) -> (World, Weather) {
    let (mut world, mut weather) = (World::new(seed), Weather::default());
    world.machine.noise = world.machine.between(0.01, 0.04);
    (0..3600).for_each(|_| weather.pass(&mut world));
    (world, weather)
}

fn incidents(seed: u64, least: f64, most: f64) -> (Vec<Incident>, Duration) {
    let (mut world, mut weather) = start(seed);
    let incidents = (0..INCIDENTS).map(|_| {
        let guilty = ["a", "b", "c", "d"][world.machine.random.usize(..4)];
        let (harm, length) =
            (world.machine.between(least, most), world.machine.random.u32(120..900));
        let harmless = std::mem::replace(&mut world.job(guilty).harm, harm);
        world.machine.jobs.values_mut().for_each(|job| job.was_blamed = false);
        let mut seconds_to_catch = None;
        for second in 1..=length {
            weather.pass(&mut world);
            if second <= DEADLINE && world.job(guilty).was_blamed {
                seconds_to_catch.get_or_insert(second);
            }
        }
        let innocents_throttled = world.blamed().iter().filter(|path| **path != guilty).count();
        world.job(guilty).harm = harmless;
        (0..world.machine.random.u32(900..3600)).for_each(|_| weather.pass(&mut world));
        Incident { seconds_to_catch, innocents_throttled }
    });
    (incidents.collect(), world.longest_pause)
}

/// One service's incidents, and a healthy week of it.
pub fn series(seed: u64) -> Series {
    let (mut healthy, mut weather) = start(seed);
    (0..WEEK).for_each(|_| weather.pass(&mut healthy));
    let (strong, longest_pause) = incidents(seed, 0.2, 1.0);
    Series {
        incidents: strong,
        faint_incidents: incidents(seed, 0.1, 0.2).0,
        evictions: healthy.evictions,
        throttles: healthy.events.iter().filter(|it| it.message.contains("is raised by")).count(),
        pauses: healthy.pauses(),
        longest_pause: longest_pause.max(healthy.longest_pause),
    }
}

#[test]
fn incidents_are_caught_and_a_healthy_week_evicts_nothing() {
    let all = [1, 2].map(series);
    let incidents = all.iter().flat_map(|series| &series.incidents);
    let caught = incidents.filter(|incident| incident.seconds_to_catch.is_some()).count();
    assert!(caught * 100 >= all.len() * INCIDENTS * 95, "only {caught} were caught");
    assert!(all.iter().all(|series| series.evictions == 0));
}
