//! Flags that several commands share.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};
use k8s_openapi::jiff::SignedDuration;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use taintsync_api::FeatureGates;
use taintsync_controllers::{Settings, client};
use taintsync_core::Mode;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct ConnectionFlags {
    /// The kubeconfig to use, in place of KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use, in place of the current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl ConnectionFlags {
    pub(crate) async fn create_client(&self) -> Result<Client> {
        let client = self.load_config().await.and_then(|mut config| {
            client::configure_dedicated(&mut config);
            Ok(Client::try_from(config)?)
        });
        let hint = "name a working one with --kubeconfig or KUBECONFIG";
        client.map_err(|error| anyhow!("cannot use the kubeconfig: {error}; {hint}"))
    }

    async fn load_config(&self) -> Result<Config> {
        let is_explicit = self.kubeconfig.is_some()
            || self.context.is_some()
            || env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty());
        let kubeconfig = match self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
            Ok(kubeconfig) => kubeconfig,
            Err(_) if !is_explicit && env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                return Ok(Config::incluster()?);
            }
            // The parser would quote the file, credentials and all.
            Err(KubeconfigError::Parse(_)) => return Err(anyhow!("it is not a valid kubeconfig")),
            Err(error) => return Err(error.into()),
        };
        let options = KubeConfigOptions { context: self.context.clone(), ..<_>::default() };
        Ok(Config::from_custom_kubeconfig(kubeconfig, &options).await?)
    }
}

/// `plan`, `explain` and `status` default to the flags of the installed controller.
#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Rules")]
pub(crate) struct RuleFlags {
    /// The namespace whose declarations may taint this cluster's Nodes [default: the Pod's or the context's]
    #[arg(long, value_name = "NAME", env = "TAINTSYNC_TRUSTED_NAMESPACE")]
    pub(crate) trusted_namespace: Option<String>,
    /// How to relate to Cluster API [default: off]
    #[arg(long, value_name = "MODE")]
    cluster_api: Option<ClusterApi>,
    /// MachineTaintPropagation=true|false [default: true]
    #[arg(long, value_name = "GATES")]
    feature_gates: Option<String>,
    /// For how long a Node with no startup taint counts as new [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    initialization_window: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ClusterApi {
    Off,
    Beside,
    Instead,
}

impl RuleFlags {
    /// Reads the flags of another process. `get_value` takes a flag's name without the leading dashes.
    pub(crate) fn from_values(get_value: impl Fn(&str) -> Option<String>) -> Self {
        Self {
            trusted_namespace: get_value("trusted-namespace"),
            cluster_api: get_value("cluster-api").and_then(|mode| ClusterApi::from_str(&mode, false).ok()),
            feature_gates: get_value("feature-gates").filter(|gates| gates.parse::<FeatureGates>().is_ok()),
            initialization_window: get_value("initialization-window").and_then(|text| parse_duration(&text).ok()),
        }
    }

    pub(crate) fn or(self, others: Self) -> Self {
        Self {
            trusted_namespace: self.trusted_namespace.or(others.trusted_namespace),
            cluster_api: self.cluster_api.or(others.cluster_api),
            feature_gates: self.feature_gates.or(others.feature_gates),
            initialization_window: self.initialization_window.or(others.initialization_window),
        }
    }

    /// Validates the flags before loading the kubeconfig.
    pub(crate) async fn connect(&self, connection: &ConnectionFlags) -> Result<(Client, Settings)> {
        self.to_settings("")?;
        let client = connection.create_client().await?;
        let settings = self.to_settings(client.default_namespace())?;
        Ok((client, settings))
    }

    pub(crate) fn to_settings(&self, default_namespace: &str) -> Result<Settings> {
        let mut settings = Settings::new(self.trusted_namespace.as_deref().unwrap_or(default_namespace));
        if let Some(gates) = &self.feature_gates {
            settings.gates = gates.parse().context("--feature-gates")?;
        }
        if let Some(window) = self.initialization_window {
            settings.initialization_window = chrono::TimeDelta::from_std(window).context("--initialization-window")?;
        }
        settings.mode = match self.cluster_api {
            None | Some(ClusterApi::Off) => Mode::Off,
            Some(ClusterApi::Beside) => Mode::Beside,
            Some(ClusterApi::Instead) => Mode::Instead,
        };
        settings.is_from_flags = true;
        Ok(settings)
    }
}

pub(crate) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
    parsed.ok().and_then(|duration| duration.try_into().ok()).ok_or("write a duration such as 90s, 10m or 1h30m")
}

#[derive(Args)]
pub(crate) struct FileFlags {
    /// YAML or JSON files, directories of them, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1.., required = true)]
    pub(crate) files: Vec<PathBuf>,
}
