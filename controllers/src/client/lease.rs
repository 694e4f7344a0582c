//! Leader election on a Lease, compatible with client-go's.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::core::Status;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tracing::{info, warn};

use super::{collection::Collection, error::CallError, leadership::Leadership, request::ApiClient};

/// Which Lease to hold, and for how long.
#[derive(Clone, Debug)]
pub struct LeaderElection {
    /// The namespace of the Lease.
    pub namespace: String,
    /// Its name. Replicas that serve the same declarations share one.
    pub name: String,
    /// The `holderIdentity`, unique to this replica.
    pub identity: String,
    /// How long others wait for a Lease that is not renewed.
    pub lease_duration: Duration,
    /// How long the leader keeps writing without a renewal. It must be shorter than `lease_duration`.
    pub renew_deadline: Duration,
    /// How often to renew or try to acquire the Lease. It must be shorter than `renew_deadline`.
    pub retry_period: Duration,
}

pub(crate) struct LeaderElector {
    election: LeaderElection,
    client: ApiClient,
    leases: Collection,
    /// See [`Leadership::Elected`].
    deadline: watch::Sender<Option<Instant>>,
    /// The Lease as last read, and when we first saw it in that state.
    observed: Option<(Lease, Instant)>,
}

impl LeaderElector {
    pub(crate) fn new(election: LeaderElection, client: ApiClient) -> (Self, Leadership) {
        let (deadline, receiver) = watch::channel(None);
        let leases = Collection::of::<Lease>(Some(&election.namespace));
        (Self { election, client, leases, deadline, observed: None }, Leadership::Elected(receiver))
    }

    pub(crate) async fn run(&mut self) -> ! {
        let LeaderElection { renew_deadline, retry_period, .. } = self.election;
        let mut last_error = None;
        loop {
            let (started_at, old_deadline) = (Instant::now(), *self.deadline.borrow());
            // At most half of `renew_deadline`, so that one stalled request does not lose the Lease.
            let attempt_deadline =
                old_deadline.unwrap_or(started_at + renew_deadline).min(started_at + renew_deadline / 2);
            let result = timeout_at(attempt_deadline, self.try_acquire_or_renew()).await;
            let result = result.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| error.to_string());
            let new_deadline = match result {
                Ok(is_held) => is_held.then_some(started_at + renew_deadline),
                Err(_) => old_deadline.filter(|&deadline| Instant::now() < deadline),
            };
            let error = result.err();
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                warn!("cannot acquire or renew Lease {}: {error}", self.election.name);
            }
            last_error = error;
            match (old_deadline, new_deadline) {
                (None, Some(_)) => info!("leading, as {}", self.election.identity),
                (Some(_), None) => warn!("lost the Lease; standing by"),
                _ => {}
            }
            self.deadline.send_if_modified(|deadline| std::mem::replace(deadline, new_deadline) != new_deadline);
            let next_attempt = started_at + retry_period;
            sleep_until(new_deadline.map_or(next_attempt, |deadline| deadline.min(next_attempt))).await;
        }
    }

    /// Releases the Lease, so that a standby can acquire it at once.
    pub(crate) async fn release(mut self) {
        if self.deadline.send_replace(None).is_none() {
            return;
        }
        let release = async {
            match self.clear_holder().await {
                // Our last renewal was still in flight.
                Err(error) if error.has_status(Status::is_conflict) => self.clear_holder().await,
                result => result,
            }
        };
        if !matches!(timeout(Duration::from_secs(5), release).await, Ok(Ok(()))) {
            warn!("cannot release the Lease; it will expire instead");
        }
    }

    async fn clear_holder(&mut self) -> Result<(), CallError> {
        self.read_lease().await?;
        let Some((lease, _)) = self.observed.clone().filter(|(lease, _)| self.is_holder(lease)) else { return Ok(()) };
        let spec = LeaseSpec { holder_identity: None, ..lease.spec.clone().unwrap_or_default() };
        self.write_lease(Lease { spec: Some(spec), ..lease }).await
    }

    async fn try_acquire_or_renew(&mut self) -> Result<bool, CallError> {
        self.read_lease().await?;
        let (mut lease, observed_at) = self.observed.clone().unwrap_or_else(|| (Lease::default(), Instant::now()));
        let (is_holder, now) = (self.is_holder(&lease), Some(MicroTime(Timestamp::now())));
        let spec = lease.spec.get_or_insert_default();
        let duration = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        if !is_holder {
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
                && observed_at.elapsed() < duration
            {
                return Ok(false);
            }
            spec.holder_identity = Some(self.election.identity.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time.clone_from(&now);
        }
        spec.lease_duration_seconds = i32::try_from(self.election.lease_duration.as_millis().div_ceil(1000)).ok();
        spec.renew_time = now;
        match self.write_lease(lease).await {
            Err(error)
                if !is_holder && error.has_status(|status| status.is_conflict() || status.is_already_exists()) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    async fn read_lease(&mut self) -> Result<(), CallError> {
        match self.client.get::<Lease>(&self.leases, &self.election.name).await? {
            Some(lease) if self.observed.as_ref().is_none_or(|(observed, _)| *observed != lease) => {
                self.observed = Some((lease, Instant::now()));
            }
            Some(_) => {}
            // The holder of a deleted Lease may still be writing, so it must expire like any other.
            None => self.observed.iter_mut().for_each(|(lease, _)| lease.metadata = <_>::default()),
        }
        Ok(())
    }

    /// The resourceVersion in `lease` makes this a compare-and-swap.
    async fn write_lease(&self, mut lease: Lease) -> Result<(), CallError> {
        lease.metadata.name = Some(self.election.name.clone());
        match lease.metadata.resource_version {
            Some(_) => self.client.replace(&self.leases, &self.election.name, &json!(lease)).await,
            None => self.client.create(&self.leases, &json!(lease)).await,
        }
    }

    fn is_holder(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()) == Some(&self.election.identity)
    }
}
