//! dpkg and rpm, behind the same few verbs.

use std::process::Command;

use anyhow::Result;

use super::{HOST_ROOT, PACKAGES};
use crate::fixture::{Output, sh};

#[derive(Clone, Copy)]
pub enum Manager {
    Dpkg,
    Rpm,
}

impl Manager {
    /// Installs this revision, or changes to it.
    pub fn install(self, revision: u32) -> Result<Output> {
        self.run(&match self {
            Self::Dpkg => format!("--install {PACKAGES}/{revision}/*.deb"),
            // The guest's own programs are not in rpm's database.
            Self::Rpm => format!("--upgrade --nodeps {PACKAGES}/{revision}/*.rpm"),
        })
    }

    pub fn remove(self) -> Result<Output> {
        self.run(match self {
            Self::Dpkg => "--remove colo",
            Self::Rpm => "--erase colo",
        })
    }

    /// The installed files that differ from the package's.
    pub fn changed_files(self) -> Result<Vec<String>> {
        let report = self.run(match self {
            Self::Dpkg => "--verify colo",
            Self::Rpm => "--verify --nodeps colo",
        })?;
        let files = report.stdout.lines().filter_map(|line| line.rsplit(' ').next());
        Ok(files.map(Into::into).collect())
    }

    pub fn run(self, args: &str) -> Result<Output> {
        let program = match self {
            Self::Dpkg => "dpkg".to_owned(),
            // The guest has no rpm, so it borrows the host's.
            Self::Rpm => {
                sh(format!("ln -sfn {HOST_ROOT}/usr/lib/rpm /usr/lib/rpm"))?;
                format!(
                    "/lib64/ld-linux-x86-64.so.2 --library-path {HOST_ROOT}/usr/lib/x86_64-linux-gnu \
                     {HOST_ROOT}/usr/bin/rpm --noplugins --dbpath /var/tmp/rpm"
                )
            }
        };
        Output::of(Command::new("sh").args(["-c", &format!("{program} {args}")]))
    }
}
