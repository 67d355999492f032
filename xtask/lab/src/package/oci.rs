//! Writes images as an OCI archive, with no container engine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::fixture::Output;

const MEDIA: &str = "application/vnd.oci.image";
const BLOBS: &str = "blobs/sha256";

pub struct Image<'a> {
    /// Full names, each with its registry.
    pub tags: &'a [&'a str],
    pub command: &'a [&'a str],
}

/// A `tar` that writes the same bytes whoever runs it, and whenever. Add the files' names.
pub fn tar(archive: &Path, epoch: u64) -> Command {
    let mut tar = Command::new("tar");
    tar.args(["--create", "--format=gnu", "--sort=name", "--mode=u=rwX,go=rX"])
        .args(["--owner=0", "--group=0", "--numeric-owner", &format!("--mtime=@{epoch}")])
        .arg("--file")
        .arg(archive);
    tar
}

/// All the images have one layer, which holds `root`, and find programs in `/usr/local/bin`.
pub fn write(archive: &Path, root: &Path, arch: &str, epoch: u64, images: &[Image]) -> Result<()> {
    let work = tempfile::tempdir_in(archive.parent().context("the archive has no directory")?)?;
    let layout = Layout(work.path());
    fs::create_dir_all(work.path().join(BLOBS))?;
    Output::of(tar(&layout.draft(), epoch).arg(".").current_dir(root))?.success()?;
    let (layer, layer_file) = layout.keep_draft("layer.v1.tar")?;

    let created = jiff::Timestamp::from_second(epoch.try_into()?)?;
    let (mut manifests, mut for_docker) = (Vec::new(), Vec::new());
    for Image { tags, command } in images {
        let config = json!({
            "created": created,
            "architecture": arch,
            "os": "linux",
            "config": {"Cmd": command, "Env": ["PATH=/usr/local/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let (config, config_file) = layout.add("config.v1+json", &config)?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let (mut manifest, _) = layout.add("manifest.v1+json", &manifest)?;
        for tag in *tags {
            manifest["annotations"] =
                json!({"io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag});
            manifests.push(manifest.clone());
        }
        for_docker.push(json!({"Config": config_file, "RepoTags": tags, "Layers": [layer_file]}));
    }

    let mut tar = tar(archive, epoch);
    for (name, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": manifests})),
        // What `docker load` reads.
        ("manifest.json", for_docker.into()),
    ] {
        fs::write(work.path().join(name), content.to_string())?;
        tar.arg(name);
    }
    Output::of(tar.arg("blobs").current_dir(&work))?.success().map(drop)
}

struct Layout<'a>(&'a Path);

impl Layout<'_> {
    fn draft(&self) -> PathBuf {
        self.0.join("draft")
    }

    fn add(&self, kind: &str, content: &Value) -> Result<(Value, String)> {
        fs::write(self.draft(), content.to_string())?;
        self.keep_draft(kind)
    }

    /// Names the draft by its digest. Returns its descriptor, and its path in the archive.
    fn keep_draft(&self, kind: &str) -> Result<(Value, String)> {
        let sum = Output::of(Command::new("sha256sum").arg("draft").current_dir(self.0))?;
        let sum = sum.success()?;
        let sum = sum.split(' ').next().context("sha256sum printed nothing")?;
        let descriptor = json!({
            "mediaType": format!("{MEDIA}.{kind}"),
            "digest": format!("sha256:{sum}"),
            "size": self.draft().metadata()?.len(),
        });
        let file = format!("{BLOBS}/{sum}");
        fs::rename(self.draft(), self.0.join(&file))?;
        Ok((descriptor, file))
    }
}
