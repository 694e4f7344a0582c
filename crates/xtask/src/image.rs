//! The container image, as an OCI archive. It is reproducible for a given binary.

use std::{
    env::consts::ARCH,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use taintsync_testbed::{Profile, build_executable, objects::MergePatch, workspace_root};
use tar::{EntryType, Header};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

#[derive(Args)]
pub(crate) struct Image {
    /// Where to write it [default: target/taintsync.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Use a debug build, which only shows that the image works
    #[arg(long)]
    debug: bool,
}

impl Image {
    pub(crate) fn run(&self) -> Result<()> {
        let architecture = match ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            _ => bail!("on {ARCH}, build the image with the Dockerfile"),
        };
        let target = format!("{ARCH}-unknown-linux-musl");
        let profile = if self.debug { Profile::Debug } else { Profile::Release };
        let binary = build_executable("taintsync", profile, &["--package=taintsync", "--target", &target])
            .with_context(|| format!("the image needs musl-gcc, and: rustup target add {target}"))?;
        let (archive, digest) = build_archive(&build_root_fs(&binary)?, architecture)?;

        let output = self.output.clone().unwrap_or_else(|| workspace_root().join("target/taintsync.tar"));
        output.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&output, archive).with_context(|| format!("cannot write {}", output.display()))?;
        println!("Binary: {}\nImage:  {}\nDigest: {digest}", binary.display(), output.display());
        Ok(())
    }
}

/// Builds the root file system, as a tar. The public CA certificates are for kubeconfigs that have no CA.
fn build_root_fs(binary: &Path) -> Result<Vec<u8>> {
    let authorities: Vec<_> =
        webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|der| pem::Pem::new("CERTIFICATE", der.to_vec())).collect();
    let mut root = Tar::new();
    root.add_directories(&["etc", "etc/ssl", "etc/ssl/certs"])?;
    root.add_file("etc/ssl/certs/ca-certificates.crt", 0o644, pem::encode_many(&authorities).as_bytes())?;
    root.add_file("taintsync", 0o755, &fs::read(binary)?)?;
    root.finish()
}

/// The archive of an image with one layer, and the digest of that image.
fn build_archive(root: &[u8], architecture: &str) -> Result<(Vec<u8>, String)> {
    let mut layer = GzEncoder::new(Vec::new(), Compression::default());
    layer.write_all(root)?;
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "config": {"User": "65532:65532", "Entrypoint": ["/taintsync"], "Cmd": ["run"]},
        "rootfs": {"type": "layers", "diff_ids": [digest(root)]},
    });
    let mut archive = Tar::new();
    archive.add_directories(&["blobs", "blobs/sha256"])?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": archive.add_blob("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes())?,
        "layers": [archive.add_blob("application/vnd.oci.image.layer.v1.tar+gzip", &layer.finish()?)?],
    })
    .to_string();
    let tag = json!({"annotations": {"org.opencontainers.image.ref.name": VERSION}});
    let index = json!({"schemaVersion": 2, "manifests": [archive.add_blob(MANIFEST, manifest.as_bytes())?.with(tag)]});
    archive.add_file("index.json", 0o644, index.to_string().as_bytes())?;
    archive.add_file("oci-layout", 0o644, br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    Ok((archive.finish()?, digest(manifest.as_bytes())))
}

fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

/// A tar whose entries belong to root and have no timestamp.
struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    fn add_directories(&mut self, paths: &[&str]) -> Result<()> {
        paths.iter().try_for_each(|path| self.add(path, EntryType::Directory, 0o755, &[]))
    }

    fn add_file(&mut self, path: &str, mode: u32, content: &[u8]) -> Result<()> {
        self.add(path, EntryType::Regular, mode, content)
    }

    /// Stores content under its digest, and returns the descriptor that refers to it.
    fn add_blob(&mut self, media_type: &str, content: &[u8]) -> Result<Value> {
        let digest = digest(content);
        self.add_file(&format!("blobs/{}", digest.replace(':', "/")), 0o644, content)?;
        Ok(json!({"mediaType": media_type, "digest": digest, "size": content.len()}))
    }

    fn add(&mut self, path: &str, kind: EntryType, mode: u32, content: &[u8]) -> Result<()> {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(content.len().try_into()?);
        Ok(self.0.append_data(&mut header, path, content)?)
    }

    fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?)
    }
}
