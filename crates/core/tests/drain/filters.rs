//! What a drain does with each kind of Pod.

use serde_json::{Value, json};
use taintsync_api::Effect;
use taintsync_core::{
    Taint,
    drain::{PodAction, PodContext, classify_pod},
    index::WorkloadObject,
    model::{Pdb, WorkloadView},
};

use crate::cluster::{READY, START, TestCluster, build_pdb, build_pod, owned_by, parse};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// Returns the name of the action's variant, or of the blocker's.
fn classify(cluster: &TestCluster, overrides: &Value) -> String {
    let (pod, pods) = (&build_pod("web-1", "a", overrides), &cluster.build_pod_index());
    let desired = cluster.index.compute_desired_state(cluster.index.node("a").unwrap());
    let (taints, rollout) = ([Taint::new("team", Effect::NoExecute)], &desired.paced_taints[0].rollout);
    let (taint, final_taints, now) = (&taints[0], &taints[..], cluster.now);
    let text = match classify_pod(&PodContext {
        pod,
        taint,
        final_taints,
        rollout,
        pods,
        had_own_pdb: false,
        is_disrupted: false,
        now,
    }) {
        PodAction::Block(blocker) => format!("{blocker:?}"),
        action => format!("{action:?}"),
    };
    text.split(['(', ' ']).next().unwrap().into()
}

fn build_cluster(rollout: Value) -> TestCluster {
    TestCluster::new(rollout, &[("web-1", "a", READY)])
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}, "status": {"startTime": "2025-12-31T23:00:00Z"}})
}

#[test]
fn each_kind_of_pod_has_its_action() {
    let bare = |annotations: Value| json!({"metadata": {"ownerReferences": [], "annotations": annotations}});
    let labeled = |value| json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": value}}});
    for (overrides, paced, budgets_only) in [
        (READY, "Evict", "Evict"),
        (owned_by("apps/v1", "StatefulSet"), "MissingController", "Evict"),
        (owned_by("apps/v1", "DaemonSet"), "Skip", "Skip"),
        (owned_by("apps.kruise.io/v1", "DaemonSet"), "Skip", "Skip"),
        (owned_by("apps.kruise.io/v1", "StatefulSet"), "UnknownController", "Evict"),
        (owned_by("batch/v1", "Job"), "WaitCompleted", "Evict"),
        (bare(json!({})), "NoController", "Evict"),
        (bare(json!({SAFE_TO_EVICT: "true"})), "Evict", "Evict"),
        (bare(json!({SAFE_TO_EVICT: "true", DO_NOT_DISRUPT: "true"})), "OptedOut", "Evict"),
        (bare(json!({"kubernetes.io/config.mirror": "x"})), "Ignore", "Ignore"),
        (annotated(SAFE_TO_EVICT, "false"), "OptedOut", "Evict"),
        (annotated(SAFE_TO_EVICT, "on-completion"), "WaitCompleted", "Evict"),
        (annotated(DO_NOT_DISRUPT, "1h1m"), "WaitCompleted", "Evict"),
        (annotated(DO_NOT_DISRUPT, "59m"), "Evict", "Evict"),
        (annotated(DO_NOT_DISRUPT, "yes"), "Evict", "Evict"),
        (labeled("wait-completed"), "WaitCompleted", "Evict"),
        (labeled("WaitCompleted"), "WaitCompleted", "Evict"),
        (labeled("Skip"), "Skip", "Skip"),
        (json!({"metadata": {"deletionTimestamp": START}}), "WaitDeleted", "WaitDeleted"),
        (json!({"status": {"phase": "Succeeded"}}), "Skip", "Skip"),
    ] {
        let actions = ["Paced", "BudgetsOnly"].map(|it| classify(&build_cluster(json!({"strategy": it})), &overrides));
        assert_eq!(actions, [paced, budgets_only], "{overrides}");
    }
}

#[test]
fn the_first_matching_rule_wins_but_not_over_an_opt_out() {
    let cluster = build_cluster(json!({"podRules": [
        {"ownerKind": "VirtualMachineInstance.kubevirt.io", "action": "Evict"},
        {"ownerKind": "ReplicationController", "action": "Skip"},
        {"ownerKind": "ReplicaSet.apps", "namespace": "other", "action": "Skip"},
        {"labelSelector": {"matchLabels": {"app": "batch"}}, "action": "WaitCompleted"},
        {"namespace": "ns", "action": "Evict"},
    ]}));
    for (overrides, expected) in [
        (owned_by("kubevirt.io/v1", "VirtualMachineInstance"), "Evict"),
        (owned_by("v1", "ReplicationController"), "Skip"),
        (json!({"metadata": {"labels": {"app": "batch"}}}), "WaitCompleted"),
        (owned_by("batch/v1", "Job"), "Evict"),
        (READY, "Evict"),
        (annotated(SAFE_TO_EVICT, "false"), "OptedOut"),
    ] {
        assert_eq!(classify(&cluster, &overrides), expected, "{overrides}");
    }
}

#[test]
fn a_pdb_that_can_never_allow_the_eviction_blocks() {
    let needs_every_pod = Pdb { desired_healthy: 1, expected_pods: 1, ..build_pdb("web", 0, 1) };
    let sync_failed = Pdb { sync_failure: Some("no scale subresource".into()), ..build_pdb("web", 0, 1) };
    let two = vec![build_pdb("web", 1, 1), Pdb { name: "second".into(), ..build_pdb("web", 1, 1) }];
    for (pdbs, overrides, cordon, expected) in [
        (vec![build_pdb("web", 0, 1)], READY, false, "Evict"),
        (vec![needs_every_pod.clone()], READY, false, "PdbNeedsEveryPod"),
        (vec![needs_every_pod.clone()], READY, true, "Evict"),
        (vec![needs_every_pod], owned_by("example.com/v1", "Database"), false, "Evict"),
        (vec![sync_failed], READY, true, "PdbSyncFailed"),
        (two.clone(), READY, false, "TwoPdbs"),
        (two, json!({"status": {"phase": "Pending"}}), false, "Evict"),
    ] {
        let cluster = TestCluster { pdbs, ..build_cluster(json!({"cordon": cordon})) };
        assert_eq!(classify(&cluster, &overrides), expected, "{overrides} under {:?}", cluster.pdbs);
    }
}

#[test]
fn a_pod_whose_replacement_could_not_start_elsewhere_blocks() {
    let mut cluster = build_cluster(json!({}));
    let claim = json!({"metadata": {"namespace": "ns", "name": "data", "deletionTimestamp": START}});
    cluster.other_objects.push(WorkloadObject::Claim(parse(claim)));
    let with_claim = json!({"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}});
    assert_eq!(classify(&cluster, &with_claim), "ClaimDeleted");
    cluster.edit_replica_set = |view| view.is_pinned = true;
    assert_eq!(classify(&cluster, &READY), "PinnedTemplate");
}

#[test]
fn a_controllers_selector_is_read_in_both_its_forms() {
    for selector in [json!({"app": "web"}), json!({"matchLabels": {"app": "web"}})] {
        let view: WorkloadView = parse(json!({"metadata": {}, "spec": {"selector": selector}}));
        assert_eq!(view.selector.to_string(), "app=web");
    }
}
