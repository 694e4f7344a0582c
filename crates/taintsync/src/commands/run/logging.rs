//! Log format and filtering.

use std::{env, io::IsTerminal};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use tracing_subscriber::{
    EnvFilter, Layer, Registry,
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

const TARGET_PREFIX: &str = "taintsync";

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    pub(super) fn install(self) -> Result<()> {
        let rust_log = env::var_os("RUST_LOG").unwrap_or_default();
        let filtered = tracing_subscriber::registry().with(build_filter(&rust_log.to_string_lossy())?);
        let layer = fmt::layer().with_writer(std::io::stderr).with_target(false);
        let color = std::io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
        match self {
            Self::Text => filtered.with(layer.with_ansi(color)).init(),
            Self::Json => filtered.with(layer.json().flatten_event(true)).init(),
        }
        Ok(())
    }
}

/// A directive without a target applies only to taintsync: libraries log requests, which may contain credentials.
fn build_filter(rust_log: &str) -> Result<impl Layer<Registry> + use<>> {
    let directives = rust_log.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    // Of two directives for one target, the later counts.
    let targeted = std::iter::once("info").chain(directives).map(|directive| {
        if directive.parse::<LevelFilter>().is_ok() {
            format!("{TARGET_PREFIX}={directive}")
        } else if directive.starts_with('[') {
            format!("{TARGET_PREFIX}{directive}")
        } else {
            directive.to_owned()
        }
    });
    let targeted: Vec<_> = targeted.collect();
    let levels = EnvFilter::builder().parse(targeted.join(",")).map_err(|error| {
        anyhow!("cannot read RUST_LOG={rust_log:?}: {error}; write a level such as debug, or info,kube_client=debug")
    })?;
    // Alone, a directive for a span would also let through what libraries log inside that span.
    let named = targeted.iter().filter_map(|directive| directive.split(['[', '=']).next());
    Ok(levels.and_then(named.map(|target| (target.to_owned(), LevelFilter::TRACE)).collect::<Targets>()))
}

#[cfg(test)]
mod tests {
    use tracing::{Level, enabled, info_span, subscriber::with_default};

    use super::*;

    #[test]
    fn a_bare_level_applies_only_to_taintsync_targets() -> Result<()> {
        for (rust_log, own_info, own_debug, library) in [
            ("", true, false, false),
            ("warn", false, false, false),
            ("off", false, false, false),
            ("trace", true, true, false),
            (" DEBUG, ", true, true, false),
            ("taintsync_controllers=debug", true, true, false),
            ("[write{node=a}]=trace", true, true, false),
            ("[write{node=b}]=trace", true, false, false),
            ("kube_client=debug", true, false, true),
            ("warn, kube_client=debug", false, false, true),
        ] {
            let actual = with_default(tracing_subscriber::registry().with(build_filter(rust_log)?), || {
                let _span = info_span!(target: "taintsync_controllers", "write", node = "a").entered();
                (
                    enabled!(target: "taintsync_controllers::cluster", Level::INFO),
                    enabled!(target: "taintsync_controllers::cluster", Level::DEBUG),
                    enabled!(target: "kube_client::client", Level::ERROR),
                )
            });
            assert_eq!(actual, (own_info, own_debug, library), "{rust_log:?}");
        }
        Ok(())
    }
}
