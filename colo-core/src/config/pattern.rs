//! Cgroup paths as people type them, and globs over them.
//!
//! A path here is relative to the cgroup root, with no leading slash; the root itself is "".

use std::{fmt, str::FromStr};

use globset::{GlobBuilder, GlobSet};
use serde::{Serialize, Serializer};

use crate::text::is_invisible;

const MAX_DEPTH: usize = 16;
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4096;

/// Normalises a path copied from a shell, `systemctl status` or `/proc/PID/cgroup`.
pub fn cgroup_path(text: &str) -> Result<String, String> {
    let text = text.trim();
    let text = text.strip_prefix("0::").unwrap_or(text);
    let all: Vec<&str> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let names = match all.as_slice() {
        ["sys", "fs", "cgroup", "unified", rest @ ..] | ["sys", "fs", "cgroup", rest @ ..] => rest,
        names => names,
    };
    let problem = if names.is_empty() {
        "the root cgroup holds the whole machine; name one below it, such as batch.slice"
    } else if names.contains(&"..") {
        "`..` is not allowed; give the path from the cgroup root"
    } else if text.contains(['\0', '\n']) {
        "a cgroup's name cannot hold a line break or NUL; retype it"
    } else if text.len() > MAX_PATH_BYTES || names.iter().any(|name| name.len() > MAX_NAME_BYTES) {
        "too long; keep the path within 4096 bytes and each name within 255"
    } else {
        return Ok(names.join("/"));
    };
    Err(problem.to_owned())
}

/// A glob over the components of a cgroup path.
#[derive(Clone)]
pub struct Pattern {
    text: String,
    parts: Vec<Part>,
}

#[derive(Clone)]
enum Part {
    /// `**`: any number of components, none included.
    AnyDepth,
    /// One component: these very characters, or what they match as a glob.
    Name(String, Option<GlobSet>),
}

impl Part {
    fn new(name: &str) -> Result<Self, globset::Error> {
        if name == "**" {
            return Ok(Self::AnyDepth);
        }
        if !name.contains(['*', '?', '[', '{']) {
            return Ok(Self::Name(name.to_owned(), None));
        }
        // systemd writes a dash as `\x2d`, so a backslash has to stand for itself.
        let glob = GlobBuilder::new(name).backslash_escape(false).empty_alternates(true).build()?;
        Ok(Self::Name(name.to_owned(), Some(GlobSet::builder().add(glob).build()?)))
    }
}

impl Pattern {
    pub fn matches(&self, path: &str) -> bool {
        self.positions_after(path) & (1 << self.parts.len()) != 0
    }

    /// Whether a strict descendant of `path` could match, so that a walk must go on below it.
    pub fn may_match_below(&self, path: &str) -> bool {
        self.positions_after(path) & !(1 << self.parts.len()) != 0
    }

    /// Bit `i` is set if the first `i` parts can account for `path`. Following all positions at
    /// once keeps the work linear, however many `**` there are.
    fn positions_after(&self, path: &str) -> u32 {
        let names = path.split('/').filter(|name| !name.is_empty());
        names.fold(self.skip_any_depth(1), |positions, name| {
            let live = self.parts.iter().enumerate().filter(|(i, _)| positions & (1 << i) != 0);
            self.skip_any_depth(live.fold(0, |next, (i, part)| match part {
                Part::AnyDepth => next | (1 << i),
                Part::Name(text, glob) => {
                    let hit = text == name || glob.as_ref().is_some_and(|glob| glob.is_match(name));
                    next | (u32::from(hit) << (i + 1))
                }
            }))
        })
    }

    fn skip_any_depth(&self, positions: u32) -> u32 {
        self.parts.iter().enumerate().fold(positions, |positions, (i, part)| match part {
            Part::AnyDepth => positions | ((positions & (1 << i)) << 1),
            Part::Name(..) => positions,
        })
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = cgroup_path(text)?;
        // Pasted along by accident, it would make a rule that looks right and never matches.
        if text.contains(is_invisible) {
            return Err("it holds an invisible character; retype it, or match that with *".into());
        }
        if text.split('/').count() > MAX_DEPTH {
            return Err(format!("deeper than the limit of {MAX_DEPTH} components; use `**`"));
        }
        let parts = text.split('/').map(Part::new).collect::<Result<_, _>>().map_err(|error| {
            let fix =
                "close each bracket before the next `/`, and write [[] or [{] for a plain one";
            format!("bad glob ({}); {fix}", error.kind())
        })?;
        Ok(Self { text, parts })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Pattern {}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pattern").field(&self.text).finish()
    }
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}
