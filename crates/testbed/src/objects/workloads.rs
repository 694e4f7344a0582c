//! Workloads and their Pods. All have the label `app=<name>`, which [`pdb`] selects.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use super::common::{MergePatch, annotated, labelled, object, text};

/// The collection of Pods in the namespace `default`.
pub const PODS: &str = "/api/v1/namespaces/default/pods";
const STUCK_ANNOTATION: &str = "testbed/stuck-terminating";

fn template(app: &str) -> Value {
    labelled("app", app).with(json!({"spec": {"containers": [{"name": "app", "image": "none"}]}}))
}

/// A Pod with the label `app`, bound to `node` unless that is empty. Its image is never pulled.
pub fn pod(name: &str, app: &str, node: &str) -> Value {
    object("v1", "Pod", name).with(template(app)).with(json!({"spec": {"nodeName": node}}))
}

fn workload(api_version: &str, kind: &str, name: &str) -> Value {
    object(api_version, kind, name).with(labelled("app", name)).with(in_template(template(name)))
}

fn long_running(kind: &str, name: &str) -> Value {
    workload("apps/v1", kind, name).with(json!({"spec": {"selector": {"matchLabels": {"app": name}}}}))
}

/// A Deployment.
pub fn deployment(name: &str, replicas: usize) -> Value {
    long_running("Deployment", name).with(json!({"spec": {"replicas": replicas}}))
}

/// A ReplicaSet. Unlike a Deployment's, its template can change without a Pod being replaced.
pub fn replica_set(name: &str, replicas: usize) -> Value {
    long_running("ReplicaSet", name).with(json!({"spec": {"replicas": replicas}}))
}

/// A StatefulSet, whose Pods start one after another.
pub fn stateful_set(name: &str, replicas: usize) -> Value {
    long_running("StatefulSet", name).with(json!({"spec": {"replicas": replicas, "serviceName": name}}))
}

/// A DaemonSet.
pub fn daemon_set(name: &str) -> Value {
    long_running("DaemonSet", name)
}

/// A Job with one Pod and no retries. It runs until its Pod is given [`PodState::Succeeded`].
pub fn job(name: &str) -> Value {
    workload("batch/v1", "Job", name)
        .with(json!({"spec": {"backoffLimit": 0, "template": {"spec": {"restartPolicy": "Never"}}}}))
}

/// Converts a merge patch for a Pod into one for a workload's template.
pub fn in_template(patch: Value) -> Value {
    json!({"spec": Value::from_iter([("template", patch)])})
}

/// A merge patch that makes a Pod tolerate every taint with one of `keys`.
pub fn tolerating_keys(keys: &[&str]) -> Value {
    let tolerations = keys.iter().map(|key| json!({"key": key, "operator": "Exists"}));
    json!({"spec": {"tolerations": tolerations.collect::<Value>()}})
}

/// A PDB for the Pods with the label `app`.
pub fn pdb(app: &str, min_available: usize) -> Value {
    let spec = json!({"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}});
    object("policy/v1", "PodDisruptionBudget", app).with(json!({"spec": spec}))
}

/// A Pod's label `app`.
pub fn app_of(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"]["app"])
}

/// The Node that a Pod is bound to. It is empty until then.
pub fn node_of(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

/// Whether an object is being deleted.
pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// A merge patch for a Pod. While `is_stuck` is true, its kubelet does not finish deleting it.
pub fn stuck_terminating(is_stuck: bool) -> Value {
    annotated(STUCK_ANNOTATION, is_stuck.to_string())
}

pub(crate) fn is_stuck_terminating(pod: &Value) -> bool {
    pod["metadata"]["annotations"][STUCK_ANNOTATION] == "true"
}

/// Whether a Pod is Ready, and not terminating.
pub fn is_ready(pod: &Value) -> bool {
    PodState::reported_by(pod) == Some(PodState::Ready) && !is_terminating(pod)
}

/// What the [`FakeKubelets`](crate::FakeKubelets) report of a Pod once it has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodState {
    /// Running and Ready, which is the default.
    Ready,
    /// Running, but not Ready.
    Unready,
    /// The terminal phase `Succeeded`.
    Succeeded,
    /// The terminal phase `Failed`.
    Failed,
}

impl PodState {
    const ANNOTATION: &str = "testbed/state";

    /// A merge patch that requests this state for a Pod or, through [`in_template`], a workload.
    pub fn annotation(self) -> Value {
        annotated(Self::ANNOTATION, format!("{self:?}"))
    }

    pub(crate) fn requested_by(pod: &Value) -> Self {
        match text(&pod["metadata"]["annotations"][Self::ANNOTATION]) {
            "Unready" => Self::Unready,
            "Succeeded" => Self::Succeeded,
            "Failed" => Self::Failed,
            _ => Self::Ready,
        }
    }

    /// The state in a Pod's status, once it has started.
    pub fn reported_by(pod: &Value) -> Option<Self> {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let is_ready = conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        match text(&pod["status"]["phase"]) {
            "Running" if is_ready => Some(Self::Ready),
            "Running" => Some(Self::Unready),
            "Succeeded" => Some(Self::Succeeded),
            "Failed" => Some(Self::Failed),
            _ => None,
        }
    }

    /// The status of a Pod that enters this state now.
    pub(crate) fn status(self, pod: &Value) -> Value {
        let phase = match self {
            Self::Ready | Self::Unready => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        };
        let (now, is_ready) = (Time(Timestamp::now()), self == Self::Ready);
        let ready = if is_ready { "True" } else { "False" };
        let state = match self {
            Self::Ready | Self::Unready => json!({"running": {}}),
            Self::Succeeded => json!({"terminated": {"exitCode": 0}}),
            Self::Failed => json!({"terminated": {"exitCode": 1}}),
        };
        // kubectl's READY column counts these.
        let containers = pod["spec"]["containers"].as_array().into_iter().flatten();
        let containers = containers.map(|each| json!({"name": each["name"], "ready": is_ready, "state": state}));
        json!({
            "phase": phase,
            "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": now}],
            "containerStatuses": containers.collect::<Value>(),
        })
    }
}
