use std::{error::Error, time::Duration};

use kube::core::Status;
use taintsync_core::index::LookupError;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The server answered with an error.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// A PodDisruptionBudget does not allow the eviction now. The server's message names it.
    #[error("{0}")]
    Budget(String),
    /// The server answered 429.
    #[error("the API server asks for fewer requests: {message}")]
    Throttled {
        /// The server's message.
        message: String,
        /// The `Retry-After` for this resource.
        pause: Duration,
    },
    /// The request timed out.
    #[error("the API server did not answer in time")]
    Timeout(#[from] tokio::time::error::Elapsed),
    /// The connection failed.
    #[error("cannot reach the API server: {}", find_root_cause(&**.0))]
    Connection(#[source] Box<dyn Error + Send + Sync>),
    /// The response is malformed. Its content is omitted, since it may be a Secret's.
    #[error("cannot decode the API server's answer")]
    Decode,
    /// A list had a lower resourceVersion than one seen before.
    #[error("the API server's resourceVersion has decreased, as after a restore of etcd")]
    VersionDecreased,
    /// A name is not valid in a URL.
    #[error("cannot build the request: {0}")]
    Request(#[from] kube::core::request::Error),
    /// This replica does not hold the Lease.
    #[error("this replica is not the leader")]
    NotLeading,
}

impl CallError {
    /// The HTTP status code of a refusal.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    /// Returns true for a refusal that matches `predicate`, such as [`Status::is_not_found`].
    pub fn has_status(&self, predicate: impl Fn(&Status) -> bool) -> bool {
        matches!(self, Self::Refused(status) if predicate(status))
    }

    /// `permission` is what the request needed, such as `list pods`.
    #[doc(hidden)]
    pub fn to_lookup_error(&self, permission: &str) -> LookupError {
        if self.has_status(Status::is_forbidden) {
            LookupError::Forbidden(permission.into())
        } else {
            LookupError::Failed(self.to_string())
        }
    }

    /// Zero unless the server answered 429.
    pub(crate) fn retry_after(&self) -> Duration {
        if let Self::Throttled { pause, .. } = self { *pause } else { Duration::ZERO }
    }
}

/// The outer errors only say that a request failed.
fn find_root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error)
}

/// A webhook can deny a request with any status code, and only the message identifies it.
pub(crate) fn is_webhook_denial(status: &Status) -> bool {
    status.message.starts_with("admission webhook")
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        match causes.find(|cause| cause.reason == "DisruptionBudget") {
            Some(cause) => Self::Budget(cause.message.clone()),
            None if status.code == 429 && !is_webhook_denial(&status) => {
                Self::Throttled { message: status.message, pause: Duration::from_secs(1) }
            }
            None => Self::Refused(status.boxed()),
        }
    }
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from(*status),
            error => Self::Connection(error.into()),
        }
    }
}

impl From<serde_json::Error> for CallError {
    fn from(_: serde_json::Error) -> Self {
        Self::Decode
    }
}
