use std::sync::Arc;

use kube::Client;
use prometheus_client::registry::Registry;
use taintsync_core::{Mode, model::Origin};
use tokio::sync::watch;

use super::reports::Reports;
use crate::{
    client::{ApiClient, CallError, leadership::Leadership, lease::LeaderElector},
    driver::{self, Metrics, NODES_COMPONENT, Readiness, Shared},
    settings::Settings,
    watched::WatchedKind,
};

/// The whole controller, to run inside a binary of your own: for taintsync's kinds with [`Settings::new`], or for yours
/// with [`Settings::for_kinds`]. The [crate's front page](crate) has an example.
pub struct Controller {
    client: Client,
    settings: Settings,
    metrics: Metrics,
    readiness: Readiness,
    reports: Reports,
    leadership: Option<Leadership>,
}

/// Why the controller did not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// One of our CRDs is not installed.
    #[error("the CRD {0} is not installed; run: taintsync manifests | kubectl apply --server-side -f -")]
    MissingCrd(String),
    /// The CRD of one of your kinds is not installed, or does not serve your version of it.
    #[error("the CRD {0} is not installed, or does not serve {1}")]
    MissingCustomCrd(String, &'static str),
    /// Kinds of your own were given together with a mode for Cluster API.
    #[error("a controller for kinds of your own cannot serve Cluster API's too; leave its mode Off")]
    ModeWithCustomKinds,
    /// The request for a CRD failed.
    #[error("cannot look for the CRD {0}: {1}; check the kubeconfig and its permissions")]
    Discovery(String, #[source] CallError),
    /// The leader would still be writing when its Lease expired.
    #[error("leader election needs retry period < renew deadline < lease duration, and a retry period above zero")]
    LeaseDurations,
    /// A task failed and could not be restarted, which is a bug.
    #[error("a controller crashed: {0}")]
    Crashed(#[from] tokio::task::JoinError),
}

impl Controller {
    /// A controller that will use this client. It can be the one that you use yourself.
    pub fn new(client: Client, settings: Settings) -> Self {
        let kinds = WatchedKind::all(&settings).into_iter().map(|kind| kind.to_string());
        let readiness = Readiness::new(kinds.chain(settings.local_scope().map(|_| NODES_COMPONENT.into())));
        Self { client, settings, metrics: Metrics::new(), readiness, reports: Reports::default(), leadership: None }
    }

    /// Makes it write only while your signal is true, in place of [`Settings::leader_election`]. It keeps its caches
    /// current meanwhile. Dropping the sender counts as false.
    #[must_use]
    pub fn led_by(self, is_leading: watch::Receiver<bool>) -> Self {
        Self { leadership: Some(Leadership::External(is_leading)), ..self }
    }

    /// A handle for the status of the objects of your own kinds.
    pub fn reports(&self) -> Reports {
        self.reports.clone()
    }

    /// Adds the metrics, all named `taintsync_*`, to a registry.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
    }

    /// A handle for a readiness probe.
    pub fn readiness(&self) -> Readiness {
        self.readiness.clone()
    }

    /// Runs until `shutdown` completes. It then finishes the writes in flight and releases the Lease.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), StartError> {
        let Self { client, settings, metrics, readiness, reports, leadership } = self;
        let _running = readiness.fail_on_drop();
        let management = ApiClient::new(client.clone(), settings.max_in_flight);
        let mut shutdown = std::pin::pin!(shutdown);
        tokio::select! {
            checked = check_preconditions(&management, &settings) => checked?,
            () = &mut shutdown => return Ok(()),
        }
        // The Lease has a client of its own, so that a renewal never queues behind other requests.
        let election = if leadership.is_none() { settings.leader_election.clone() } else { None };
        let (elector, elected) =
            election.map(|election| LeaderElector::new(election, ApiClient::new(client, 1))).unzip();
        let leadership = leadership.or(elected).unwrap_or(Leadership::Always);
        let management = management.with_leadership(leadership.clone());
        let publish_report = Box::new(move |scope: &_, update| reports.apply_update(scope, update));
        let shared = Arc::new(Shared {
            settings: Arc::new(settings),
            management,
            leadership,
            metrics,
            readiness,
            publish_report,
        });
        let controller = driver::run(shared, shutdown);
        let Some(mut elector) = elector else { return Ok(controller.await?) };
        let result = tokio::select! {
            result = controller => result,
            never = elector.run() => never,
        };
        elector.release().await;
        Ok(result?)
    }
}

async fn check_preconditions(client: &ApiClient, settings: &Settings) -> Result<(), StartError> {
    if let Some(election) = &settings.leader_election {
        let durations = [<_>::default(), election.retry_period, election.renew_deadline, election.lease_duration];
        if !durations.is_sorted_by(|shorter, longer| shorter < longer) {
            return Err(StartError::LeaseDurations);
        }
    }
    if settings.has_custom_kinds() && settings.mode != Mode::Off {
        return Err(StartError::ModeWithCustomKinds);
    }
    for kind in WatchedKind::all(settings) {
        let missing = match kind.origin() {
            Some(Origin::Taintsync) => StartError::MissingCrd(kind.to_string()),
            Some(Origin::Custom(custom)) => StartError::MissingCustomCrd(kind.to_string(), custom.api_version()),
            Some(Origin::ClusterApi) | None => continue,
        };
        let served = kind.discover(client).await.map_err(|error| StartError::Discovery(kind.to_string(), error))?;
        served.ok_or(missing)?;
    }
    Ok(())
}
