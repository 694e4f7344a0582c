use std::{
    future::pending,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use anyhow::{Error, Result, anyhow, ensure};
use clap::{ArgAction, Args};
use prometheus_client::registry::Registry;
use taintsync_controllers::{Controller, LeaderElection, Settings};
use taintsync_core::Mode;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing::info;

use super::{
    logging::LogFormat,
    server::{listen, serve_health, serve_metrics},
    webhooks::WebhookFlags,
};
use crate::flags::{ConnectionFlags, RuleFlags, parse_duration};

#[derive(Args)]
pub(crate) struct Run {
    /// Watch declarations in this namespace only
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// Serve declarations with a clusterName, through the Secret NAME-kubeconfig
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(value_name = "BOOL", default_value = "false", default_missing_value = "true", hide_possible_values = true)]
    workload_clusters: bool,
    /// Serve only Clusters with this cluster.x-k8s.io/watch-filter label
    #[arg(long, value_name = "VALUE")]
    watch_filter: Option<String>,
    /// The most requests in flight to one cluster
    #[arg(long, value_name = "COUNT", default_value_t = Settings::MAX_IN_FLIGHT)]
    max_in_flight: usize,
    /// Serve /healthz and /readyz here, such as :9440
    #[arg(long, value_name = "ADDRESS")]
    health_addr: Option<String>,
    /// Serve /metrics here, over plain HTTP, such as :8080
    #[arg(long, value_name = "ADDRESS")]
    diagnostics_address: Option<String>,
    /// How to write the log; `RUST_LOG` sets its level, such as debug
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    logging_format: LogFormat,
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    election: ElectionFlags,
    #[command(flatten)]
    webhooks: WebhookFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Leader election")]
struct ElectionFlags {
    /// Write only while holding a Lease in the Pod's or the context's namespace
    #[arg(long = "leader-elect", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(value_name = "BOOL", default_value = "false", default_missing_value = "true", hide_possible_values = true)]
    is_enabled: bool,
    /// The name of the Lease
    #[arg(long = "leader-elect-resource-name", value_name = "NAME", default_value = "taintsync")]
    name: String,
    /// How long a standby waits for a Lease that is not renewed
    #[arg(long = "leader-elect-lease-duration", value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    lease_duration: Duration,
    /// How long the leader goes on writing without a renewal
    #[arg(long = "leader-elect-renew-deadline", value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    renew_deadline: Duration,
    /// How often to renew, or to try for the Lease
    #[arg(long = "leader-elect-retry-period", value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    retry_period: Duration,
}

impl Run {
    pub(crate) async fn execute(self) -> Result<()> {
        self.logging_format.install()?;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (client, mut settings) = self.rules.connect(&self.connection).await?;
        settings.namespace = self.namespace.filter(|name| !name.is_empty());
        settings.watch_filter = self.watch_filter.filter(|value| !value.is_empty());
        settings.workload_clusters = self.workload_clusters;
        settings.max_in_flight = self.max_in_flight;
        settings.leader_election = self.election.into_settings(client.default_namespace());
        validate_settings(&settings)?;

        let mut tasks = JoinSet::new();
        let certificates = self.webhooks.start(&client, settings.gates, &mut tasks).await?;
        let trusted = settings.local_scope().map(|scope| scope.namespace);
        let controller = Controller::new(client, settings);
        if let Some(address) = self.health_addr.filter(|address| is_address_enabled(address)) {
            tasks.spawn(serve_health(listen(&address).await?, controller.readiness(), certificates));
        }
        if let Some(address) = self.diagnostics_address.filter(|address| is_address_enabled(address)) {
            let mut registry = Registry::default();
            controller.register_metrics(&mut registry);
            tasks.spawn(serve_metrics(listen(&address).await?, registry));
        }
        let readiness = controller.readiness();
        tasks.spawn(async move {
            readiness.reached().await;
            info!(version = env!("CARGO_PKG_VERSION"), trusted_namespace = trusted, "ready");
            pending().await
        });
        let shutdown = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        tokio::select! {
            result = controller.run(shutdown) => Ok(result?),
            error = wait_for_failure(&mut tasks) => Err(error),
        }
    }
}

/// No task in `tasks` may end while the controller runs, even with `Ok`.
async fn wait_for_failure(tasks: &mut JoinSet<Result<()>>) -> Error {
    match tasks.join_next().await {
        Some(Ok(result)) => result.err().unwrap_or_else(|| anyhow!("a background task stopped unexpectedly")),
        Some(Err(panic)) => panic.into(),
        None => pending().await,
    }
}

fn validate_settings(settings: &Settings) -> Result<()> {
    let has_clusters = settings.mode != Mode::Off;
    ensure!(settings.max_in_flight > 0, "--max-in-flight must be at least 1");
    ensure!(settings.watch_filter.is_none() || has_clusters, "--watch-filter requires --cluster-api");
    ensure!(
        settings.local_scope().is_some() || settings.workload_clusters || has_clusters,
        "--namespace excludes the trusted namespace {}, so no declaration would apply; set --trusted-namespace to match",
        settings.trusted_namespace
    );
    Ok(())
}

impl ElectionFlags {
    fn into_settings(self, namespace: &str) -> Option<LeaderElection> {
        let Self { is_enabled, name, lease_duration, renew_deadline, retry_period } = self;
        // A restarted container keeps its host name, and must not mistake the previous process's Lease for its own.
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "taintsync".into());
        let identity = format!("{host}_{:016x}", RandomState::new().hash_one(()));
        let namespace = namespace.into();
        is_enabled.then_some(LeaderElection { namespace, name, identity, lease_duration, renew_deadline, retry_period })
    }
}

/// Cluster API's flags switch a port off with "0".
fn is_address_enabled(address: &str) -> bool {
    !matches!(address, "" | "0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_returns_fails_or_panics_is_an_error() {
        let mut tasks = JoinSet::new();
        tasks.spawn(async { Ok(()) });
        assert!(wait_for_failure(&mut tasks).await.to_string().contains("stopped unexpectedly"));
        tasks.spawn(async { Err(anyhow!("cannot accept")) });
        assert_eq!(wait_for_failure(&mut tasks).await.to_string(), "cannot accept");
        tasks.spawn(async { std::panic::resume_unwind(Box::new(())) });
        assert!(wait_for_failure(&mut tasks).await.to_string().contains("panicked"));
    }
}
