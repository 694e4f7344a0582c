//! Merge patches and objects that several drain tests use.

use chrono::{SecondsFormat, TimeDelta, Utc};

use crate::harness::{
    test_case::{TestCase, Workload},
    *,
};

pub(super) const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub(super) const CSI_DRIVER: &str = "disk.example.com";
/// The Node outside the pool that runs the unready Pod of [`deploy_with_closed_pdb`].
const UNREADY_POD_NODE: &str = "reserved";

/// A merge patch that sets `spec.rollout`.
pub(super) fn rollout(settings: &Value) -> Value {
    json!({"spec": {"rollout": settings}})
}

pub(super) fn strategy(name: &str) -> Value {
    rollout(&json!({"strategy": name}))
}

pub(super) fn max_evicting_nodes(count: usize) -> Value {
    rollout(&json!({"maxEvictingNodes": count}))
}

pub(super) fn toleration(toleration: &Value) -> Value {
    json!({"spec": {"tolerations": [toleration]}})
}

pub(super) fn timed_toleration(seconds: u64) -> Value {
    toleration(&json!({"key": "deadly", "effect": "NoExecute", "tolerationSeconds": seconds}))
}

/// A merge patch for a Pod that requests `count` CPUs. A Node has 8.
pub(super) fn cpu_request(count: usize) -> Value {
    let resources = json!({"requests": {"cpu": count.to_string()}});
    json!({"spec": {"containers": [{"name": "app", "image": "none", "resources": resources}]}})
}

/// A merge patch for a Pod that stays terminating, with a grace period longer than any test.
pub(super) fn slow_termination() -> Value {
    stuck_terminating(true).with(json!({"spec": {"terminationGracePeriodSeconds": 600}}))
}

pub(super) fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

/// Creates an owner that is no built-in workload. Returns the merge patch that makes it a Pod's controller.
pub(super) async fn create_custom_owner(case: &TestCase) -> Result<Value> {
    Ok(cluster_api::owned_by(&case.apply_in_namespace(object("v1", "ConfigMap", "operator")).await?))
}

/// Lets the Pods of `app`, from [`TestCase::deploy_pinned_workload`], be scheduled to `node` too.
pub(super) async fn allow_on_node(case: &TestCase, app: &str, node: &str) -> Result<()> {
    case.patch_node(node, &labelled(&case.full_name(app), "allowed")).await
}

/// Runs the Deployment `web` on `nodes`, under the PDB `web-pdb`, whose `disruptionsAllowed` is 0 until [`open_pdb`].
///
/// A PDB that needs every replica would be a blocker, so one more replica runs unready on another Node.
pub(super) async fn deploy_with_closed_pdb(case: &TestCase, nodes: &[&str]) -> Result<Workload> {
    deploy_app_with_closed_pdb(case, "web", json!({}), nodes).await
}

/// Like [`deploy_with_closed_pdb`], for the Deployment `app` with `pod_patch` in its template.
pub(super) async fn deploy_app_with_closed_pdb(
    case: &TestCase,
    app: &str,
    pod_patch: Value,
    nodes: &[&str],
) -> Result<Workload> {
    assert!(nodes.len() >= 2, "a single Pod would wait as its workload's last available one, not for the PDB");
    case.apply(&case.unpooled_node(UNREADY_POD_NODE, &["reserved:NoSchedule"])).await?;
    let object = deployment(app, nodes.len() + 1).with(in_template(pod_patch));
    let mut workload = case.deploy_workload(object, &[nodes, &[UNREADY_POD_NODE]].concat()).await?;
    for pod in workload.pods.extract_if(.., |pod| node_of(pod) == case.full_name(UNREADY_POD_NODE)) {
        case.set_pod_state(&pod, PodState::Unready).await?;
    }
    case.create_pdb(app, nodes.len()).await?;
    Ok(workload)
}

/// Makes the unready replica of `app` Ready, so that its PDB allows one disruption at a time.
pub(super) async fn open_pdb(case: &TestCase, app: &str) -> Result<()> {
    let pods = case.wait_for_case_pods(app, 1, |pod| node_of(pod) == case.full_name(UNREADY_POD_NODE)).await?;
    case.set_pod_state(&pods[0], PodState::Ready).await.map(drop)
}

/// Makes each running, unready Pod of `app` Ready.
pub(super) async fn make_pods_ready(case: &TestCase, app: &str) -> Result<()> {
    for pod in case.list_case_pods(app).await? {
        if PodState::reported_by(&pod) == Some(PodState::Unready) && !is_terminating(&pod) {
            case.patch(&path_of(&pod), &PodState::Ready.annotation()).await?;
        }
    }
    Ok(())
}

/// Rewrites the status of an unready Pod to say that it has been unready for `seconds`.
pub(super) async fn backdate_unready_pod(case: &TestCase, pod: &Value, seconds: i64) -> Result<()> {
    let since = (Utc::now() - TimeDelta::seconds(seconds)).to_rfc3339_opts(SecondsFormat::Secs, true);
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": since}]}});
    let path = format!("{}/status", path_of(pod));
    case.send_request(http::Method::PATCH, &path, "application/strategic-merge-patch+json", &patch).await.map(drop)
}

/// Creates a CSI volume with `node_affinity`, and binds the claim `data` to it. Returns the merge patch for a Pod that
/// mounts it.
pub(super) async fn create_bound_volume(case: &TestCase, node_affinity: &Value) -> Result<Value> {
    let (size, modes, volume_name) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"], case.full_name("disk"));
    let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": volume_name});
    let claim = object("v1", "PersistentVolumeClaim", "data").with(annotated("pv.kubernetes.io/bind-completed", "yes"));
    let claim = case.apply_in_namespace(claim.with(json!({"spec": spec}))).await?;
    case.patch(&format!("{}/status", path_of(&claim)), &json!({"status": {"phase": "Bound"}})).await?;
    case.create(&object("v1", "PersistentVolume", &volume_name).with(json!({"spec": {
        "accessModes": modes,
        "capacity": size,
        "claimRef": {"namespace": case.name, "name": "data", "uid": claim["metadata"]["uid"]},
        "csi": {"driver": CSI_DRIVER, "volumeHandle": volume_name},
        "nodeAffinity": {"required": node_affinity},
    }})))
    .await?;
    Ok(json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}}))
}

/// A node affinity that every Node of a test case matches.
pub(super) fn any_node_affinity() -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "test-case", "operator": "Exists"}]}]})
}
