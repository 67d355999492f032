//! Applications, and their profiles merged across nodes.
//!
//! The merged profile is the mean of the nodes', each weighted by how long it watched. The sums
//! are whole numbers, so taking a node's part out leaves exactly what was there before.

use std::{collections::HashMap, sync::Arc};

use colo_common::cluster::{AppProfile, Intensity, Kind};

/// A coefficient is kept in thousandths.
const SCALE: f64 = 1000.0;
/// With these two caps, a sum holds millions of nodes.
const MAX_COEFFICIENT: f64 = 1000.0;
const MAX_SECONDS: u32 = 30 * 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AppId(usize);

/// What one pod of an application uses most, and how much of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Character {
    pub kind: Kind,
    pub strength: f64,
}

/// One node's part in an application's profile.
pub struct Part {
    app: AppId,
    seconds: u32,
    coefficients: [u32; 4],
}

#[derive(Default)]
struct App {
    name: Arc<str>,
    /// The pods and parts that name it.
    holders: usize,
    seconds: u64,
    sums: [u64; 4],
}

#[derive(Default)]
pub struct Apps {
    ids: HashMap<Arc<str>, AppId>,
    apps: Vec<App>,
    /// Beside `apps`, and dense, since a score reads one for every pod on every candidate.
    characters: Vec<Option<Character>>,
    free: Vec<AppId>,
}

impl Apps {
    /// `None` if it is idle, or no node has a profile of it.
    pub fn character(&self, id: AppId) -> Option<Character> {
        self.characters[id.0]
    }

    pub fn character_of(&self, name: &str) -> Option<Character> {
        self.character(*self.ids.get(name)?)
    }

    /// The id is good until it is released.
    pub(super) fn hold(&mut self, name: &str) -> AppId {
        let id = self.ids.get(name).copied().unwrap_or_else(|| {
            let id = self.free.pop().unwrap_or_else(|| {
                self.apps.push(App::default());
                self.characters.push(None);
                AppId(self.apps.len() - 1)
            });
            self.apps[id.0].name = name.into();
            self.ids.insert(self.apps[id.0].name.clone(), id);
            id
        });
        self.apps[id.0].holders += 1;
        id
    }

    pub(super) fn release(&mut self, id: AppId) {
        let app = &mut self.apps[id.0];
        app.holders -= 1;
        if app.holders == 0 {
            self.ids.remove(&std::mem::take(app).name);
            self.free.push(id);
        }
    }

    pub(super) fn add(&mut self, profile: &AppProfile) -> Part {
        let Intensity { cpu, memory, disk, network } = profile.intensity;
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "clamped")]
        let fixed = |it: f64| (it.clamp(0.0, MAX_COEFFICIENT) * SCALE).round() as u32;
        let part = Part {
            app: self.hold(&profile.name),
            seconds: u32::try_from(profile.seconds).unwrap_or(u32::MAX).clamp(1, MAX_SECONDS),
            coefficients: [cpu, memory, disk, network].map(fixed),
        };
        self.fold(&part, u64::wrapping_add);
        part
    }

    pub(super) fn remove(&mut self, part: Part) {
        self.fold(&part, u64::wrapping_sub);
        self.release(part.app);
    }

    fn fold(&mut self, part: &Part, apply: fn(u64, u64) -> u64) {
        let app = &mut self.apps[part.app.0];
        app.seconds = apply(app.seconds, part.seconds.into());
        for (sum, coefficient) in app.sums.iter_mut().zip(part.coefficients) {
            *sum = apply(*sum, u64::from(coefficient) * u64::from(part.seconds));
        }
        let means = app.sums.map(|sum| sum as f64 / app.seconds.max(1) as f64 / SCALE);
        let [cpu, memory, disk, network] = means;
        let kind = Intensity { cpu, memory, disk, network }.dominant();
        let strength = means.into_iter().fold(0.0, f64::max);
        self.characters[part.app.0] = (kind != Kind::Idle).then_some(Character { kind, strength });
    }

    #[cfg(test)]
    pub(super) fn count(&self) -> usize {
        self.ids.len()
    }
}
