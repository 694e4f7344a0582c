//! `taintsync-fetch FILE SHA256 DIRECTORY` unpacks a linux-64 package of conda-forge, and fails if its checksum differs.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig};
use rattler_package_streaming::read;
use ureq::tls::{RootCerts, TlsConfig};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [file, sha256, directory] = &arguments[..] else { bail!("usage: taintsync-fetch FILE SHA256 DIRECTORY") };
    let channel = Channel::from_str("conda-forge", &ChannelConfig::default_with_root_dir(directory.into()))?;
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(std::time::Duration::from_mins(15)));
    let url = format!("{}linux-64/{file}", channel.base_url);
    let body =
        agent.build().new_agent().get(url).call().with_context(|| format!("cannot download {file}"))?.into_body();

    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")?;
    let progress = ProgressBar::new(body.content_length().unwrap_or_default()).with_style(style);
    let (reader, directory) = (progress.wrap_read(body.into_reader()), Path::new(directory));
    let unpacked = if file.ends_with(".tar.bz2") {
        read::extract_tar_bz2(reader, directory)?
    } else {
        read::extract_conda_via_buffering(reader, directory)?
    };
    progress.finish_and_clear();
    let actual = unpacked.sha256.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat();
    ensure!(actual == *sha256, "{file} has checksum {actual}, not {sha256}");
    Ok(())
}
