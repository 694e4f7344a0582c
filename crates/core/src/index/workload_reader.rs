use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::pod_index::PodIndex;
use crate::model::{Name, PodView, Workload, WorkloadView};

pub type LookupResult<T> = Result<T, LookupError>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    /// The request is in flight, or about to be sent.
    #[error("the API server has not answered yet")]
    Pending,
    /// RBAC denies this permission, such as `list pods`.
    #[error("taintsync lacks the permission to {0}")]
    Forbidden(String),
    /// The request failed or is slow.
    #[error("{0}")]
    Failed(String),
}

impl LookupError {
    /// Names the `subject` of the lookup in the message of a failure.
    #[must_use]
    pub fn about(&self, subject: impl std::fmt::Display) -> Self {
        if let Self::Failed(error) = self {
            Self::Failed(format!("{subject} cannot be read: {error}"))
        } else {
            self.clone()
        }
    }
}

/// Gives decisions access to Pods and the objects related to them.
///
/// Few decisions need these, so they are fetched lazily: an implementation returns [`LookupError::Pending`], fetches
/// the objects, and has the Node reconciled again.
pub trait WorkloadReader {
    /// The whole cluster's Pods, PDBs, controllers and volumes. Only a drain needs them.
    fn pod_index(&self) -> LookupResult<&PodIndex>;

    /// The Pods on `node` in that index, if it has them already. This starts no request.
    fn cached_pods_on(&self, _node: &Name) -> Option<&[Arc<PodView>]> {
        None
    }

    /// The Pods that are bound to `node` or nominated for it, from a list that is only seconds old and started no
    /// earlier than `after`. A NoExecute taint also deletes the Pods that a lagging watch has not delivered.
    fn list_pods_on(&self, node: &Name, after: Option<DateTime<Utc>>) -> LookupResult<&[Arc<PodView>]>;

    /// Returns `None` if it does not exist.
    fn daemon_set(&self, daemon_set: &Workload) -> LookupResult<Option<&WorkloadView>>;

    fn daemon_set_pods(&self, daemon_set: &Workload, node: &Name) -> LookupResult<Vec<&PodView>>;
}

/// Every lookup is pending. For callers that neither drain nor lift by a DaemonSet.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoWorkloadReader;

impl WorkloadReader for NoWorkloadReader {
    fn pod_index(&self) -> LookupResult<&PodIndex> {
        Err(LookupError::Pending)
    }

    fn list_pods_on(&self, _: &Name, _: Option<DateTime<Utc>>) -> LookupResult<&[Arc<PodView>]> {
        Err(LookupError::Pending)
    }

    fn daemon_set(&self, _: &Workload) -> LookupResult<Option<&WorkloadView>> {
        Err(LookupError::Pending)
    }

    fn daemon_set_pods(&self, _: &Workload, _: &Name) -> LookupResult<Vec<&PodView>> {
        Err(LookupError::Pending)
    }
}

/// An index that was listed once, and so needs no further request.
impl WorkloadReader for PodIndex {
    fn pod_index(&self) -> LookupResult<&PodIndex> {
        Ok(self)
    }

    fn cached_pods_on(&self, node: &Name) -> Option<&[Arc<PodView>]> {
        Some(self.pods_on(node))
    }

    fn list_pods_on(&self, node: &Name, _: Option<DateTime<Utc>>) -> LookupResult<&[Arc<PodView>]> {
        Ok(self.pods_on(node))
    }

    fn daemon_set(&self, daemon_set: &Workload) -> LookupResult<Option<&WorkloadView>> {
        Ok(self.controller(daemon_set))
    }

    fn daemon_set_pods(&self, daemon_set: &Workload, node: &Name) -> LookupResult<Vec<&PodView>> {
        Ok(daemon_set_pods_among(self.pods_on(node), daemon_set))
    }
}

pub fn daemon_set_pods_among<'a>(pods: &'a [Arc<PodView>], daemon_set: &Workload) -> Vec<&'a PodView> {
    pods.iter().map(|pod| &**pod).filter(|pod| pod.controller() == Some(daemon_set)).collect()
}
