//! Remembers each resource's `Retry-After`. Until it has passed, requests for that resource fail without being sent.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use tokio::time::{Duration, Instant};

use super::{collection::Collection, error::CallError};

/// The end of each resource's pause, and the server's message. Clones share the map.
#[derive(Clone, Default)]
pub(super) struct RetryAfter(Arc<Mutex<HashMap<String, Pause>>>);

type Pause = (Instant, String);

impl RetryAfter {
    pub(super) fn check(&self, collection: &Collection) -> Result<(), CallError> {
        let pauses = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match pauses.get(collection.resource()).filter(|(until, _)| Instant::now() < *until) {
            Some((until, message)) => {
                Err(CallError::Throttled { message: message.clone(), pause: *until - Instant::now() })
            }
            None => Ok(()),
        }
    }

    pub(super) fn record(&self, collection: &Collection, pause: Duration, message: &str) {
        let mut pauses = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pauses.insert(collection.resource().into(), (Instant::now() + pause, message.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_applies_to_one_resource_of_one_api_group_in_every_namespace() {
        let retry_after = RetryAfter::default();
        let machines = |api_version, namespace| Collection::dynamic(api_version, "machines", namespace);
        retry_after.record(&machines("taintsync.dev/v1beta2", None), Duration::from_secs(30), "not ready");
        let paused = retry_after.check(&machines("taintsync.dev/v1beta2", Some("a")));
        std::assert_matches!(paused, Err(CallError::Throttled { message, .. }) if message == "not ready");
        assert!(retry_after.check(&machines("cluster.x-k8s.io/v1beta2", Some("a"))).is_ok());
        assert!(retry_after.check(&Collection::nodes()).is_ok());
    }
}
