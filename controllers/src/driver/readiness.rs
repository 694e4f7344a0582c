use std::collections::BTreeMap;

use tokio::sync::watch;

/// The key under which the local cluster reports its failure.
pub(crate) const NODES_COMPONENT: &str = "nodes";

/// Whether the caches are complete and being kept current. A standby is ready too; a workload cluster does not count.
#[derive(Clone)]
pub struct Readiness(watch::Sender<BTreeMap<String, String>>);

impl Readiness {
    /// It is not ready until each of `components` has been listed.
    pub(crate) fn new(components: impl Iterator<Item = String>) -> Self {
        let unlisted = components.map(|component| (component.clone(), format!("{component} have not been listed yet")));
        Self(watch::Sender::new(unlisted.collect()))
    }

    /// Returns the failures, one per line, if it is not ready.
    pub fn check(&self) -> Result<(), String> {
        let failures: Vec<_> = self.0.borrow().values().cloned().collect();
        failures.is_empty().ok_or_else(|| failures.join("\n"))
    }

    /// Waits until it is ready.
    pub async fn reached(&self) {
        // The channel cannot close while this handle exists.
        let _ = self.0.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    /// It is never ready again once the result is dropped, whether the controller returns, panics or is cancelled.
    pub(crate) fn fail_on_drop(&self) -> impl Drop + use<> {
        let stop = |readiness: Self| readiness.set_failure("controller", Some("the controller has stopped".into()));
        std::mem::DropGuard::new(self.clone(), stop)
    }

    pub(crate) fn set_failure(&self, component: &str, failure: Option<String>) {
        self.0.send_modify(|failures| {
            failures.remove(component);
            failures.extend(failure.map(|failure| (component.to_owned(), failure)));
        });
    }
}
