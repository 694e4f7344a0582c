//! Evaluates `lift[].when` for a Node.

use kube::core::{Selector, SelectorExt};
use taintsync_api::{Effect, LiftWhen};

use crate::{
    index::{LookupError, WorkloadReader},
    model::{NodeView, PodView, Taint, Workload},
};

/// Returns the unmet parts of `when` for lifting `taint` from `node`, each worded to follow "waits for".
pub fn list_unmet(when: &LiftWhen, node: &NodeView, taint: &Taint, reader: &dyn WorkloadReader) -> Vec<String> {
    let mut unmet = Vec::new();
    if let Some(condition) = when.node_condition.as_ref().filter(|condition| !node.has_condition(condition)) {
        unmet.push(format!("the Node's condition {condition} to be True"));
    }
    match when.node_selector.clone().map(Selector::try_from) {
        Some(Ok(selector)) if !selector.matches(&node.labels) => {
            unmet.push(format!("the Node's labels to match {selector}"));
        }
        Some(Err(error)) => unmet.push(format!("a valid nodeSelector: {error}")),
        _ => {}
    }
    if let Some(daemon_set) = when.daemon_set_ready.as_ref().map(Workload::from) {
        // Pods are checked last, so that they are not watched while the Node waits for something else.
        unmet.extend(if unmet.is_empty() {
            check_daemon_set_pod(&daemon_set, node, taint, reader)
        } else {
            check_daemon_set(&daemon_set, taint, reader)
        });
    }
    unmet
}

fn check_daemon_set_pod(
    daemon_set: &Workload,
    node: &NodeView,
    taint: &Taint,
    reader: &dyn WorkloadReader,
) -> Option<String> {
    let pods = match reader.daemon_set_pods(daemon_set, &node.name) {
        Ok(pods) => pods,
        Err(LookupError::Pending) => Vec::new(),
        Err(error) => return Some(format!("the Pod of {daemon_set} to be Ready, but {error}")),
    };
    // A Pod from before the Node registered again says nothing about the machine's current state.
    let is_current = |pod: &PodView| pod.created_at >= node.created_at || pod.readiness_changed_at >= node.created_at;
    if pods.iter().any(|pod| pod.is_ready() && is_current(pod)) {
        return None;
    }
    if let Some(stale) = pods.iter().find(|pod| pod.is_ready()) {
        return Some(format!(
            "a new Pod of {daemon_set}: Pod {stale} is from before the Node registered, so delete it"
        ));
    }
    let obstacle =
        if pods.iter().any(|pod| pod.is_active()) { None } else { check_daemon_set(daemon_set, taint, reader) };
    Some(obstacle.unwrap_or_else(|| format!("the Pod of {daemon_set} to be Ready")))
}

/// Returns why `daemon_set` can never have a Pod on a Node with `taint`.
pub fn check_daemon_set(daemon_set: &Workload, taint: &Taint, reader: &dyn WorkloadReader) -> Option<String> {
    let Some(owner) = reader.daemon_set(daemon_set).ok()? else {
        return Some(format!("{daemon_set}, which does not exist"));
    };
    // Kubernetes adds tolerations for its own taints, which the template does not show.
    let is_schedulable = taint.effect == Effect::PreferNoSchedule
        || taint.key.starts_with("node.kubernetes.io/")
        || owner.tolerations.iter().any(|toleration| toleration.matches(taint));
    (!is_schedulable).then(|| format!("{daemon_set}, which does not tolerate {taint}; give it a toleration"))
}
