//! Whether Pods fit on other Nodes. The tests on a real cluster compare these rules with the scheduler's.

use serde_json::{Value, json};
use taintsync_api::Effect;
use taintsync_core::{
    Taint,
    drain::{Capacity, Destinations, FitError},
    index::WorkloadObject,
};

use crate::cluster::{NONE, READY, TestCluster, build_node, build_pdb, build_pod, owned_by, parse, requesting};

fn place(cluster: &TestCluster, overrides: &Value) -> Result<(), FitError> {
    let (pod, pods) = (build_pod("web-1", "a", overrides), cluster.build_pod_index());
    Capacity::new(&cluster.index, &Destinations::new(&cluster.index), &pods).place(&pod)
}

fn build_pod_affinity(kind: &str, app: &str, topology_key: &str) -> Value {
    let term = json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": topology_key});
    json!({"spec": {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}})
}

#[test]
fn another_node_must_match_the_pod_and_keep_it() {
    let requiring = |term: Value| {
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
        json!({"spec": {"affinity": {"nodeAffinity": required}}})
    };
    let labeled = |key, operator, values: &[&str]| {
        requiring(json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]}))
    };
    let named =
        |name| requiring(json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}));
    let mut cluster = TestCluster::with_pods(&[]);
    cluster.edit_node("spare", |node| drop(node.labels.insert("cores".into(), "008".into())));
    for (overrides, fits) in [
        (json!({"spec": {"nodeSelector": {"pool": "other"}}}), true),
        // Node b fits now, but not once it has the taint.
        (json!({"spec": {"nodeSelector": {"pool": "team"}}}), false),
        (labeled("pool", "NotIn", &["other"]), false),
        (labeled("rack", "NotIn", &["x"]), true),
        (labeled("rack", "Exists", &[]), false),
        (labeled("cores", "Gt", &["7"]), true),
        (labeled("cores", "Lt", &["8"]), false),
        (named("spare"), true),
        (named("a"), false),
        (requiring(json!({})), false),
    ] {
        assert_eq!(place(&cluster, &overrides), fits.ok_or(FitError::NoMatchingNode), "{overrides}");
    }
    let taint = Taint { value: "0950".into(), ..Taint::new("gpu", Effect::NoExecute) };
    cluster.edit_managed_fields("spare", |managed| managed.taints.push(taint));
    for (toleration, fits) in [
        (json!({"key": "gpu", "operator": "Exists"}), true),
        (json!({"key": "gpu", "operator": "Exists", "tolerationSeconds": 300}), false),
        (json!({"key": "gpu", "operator": "Gt", "value": "900"}), false),
    ] {
        assert_eq!(place(&cluster, &json!({"spec": {"tolerations": [toleration]}})).is_ok(), fits, "{toleration}");
    }
}

#[test]
fn a_volume_ties_a_pod_to_its_nodes() {
    for (pool, fits) in [("other", true), ("team", false)] {
        let mut cluster = TestCluster::with_pods(&[]);
        let terms = json!([{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]}]);
        let claim = json!({"metadata": {"namespace": "ns", "name": "data"}, "spec": {"volumeName": "pv"}});
        let volume =
            json!({"metadata": {"name": "pv"}, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}});
        cluster.other_objects = vec![WorkloadObject::Claim(parse(claim)), WorkloadObject::Volume(parse(volume))];
        let overrides = json!({"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}});
        assert_eq!(place(&cluster, &overrides).is_ok(), fits);
    }
}

#[test]
fn pods_on_the_destination_count_unless_they_have_finished_or_would_be_preempted() {
    let with = |mut pod: Value, part: &str, field: &str, value: Value| {
        pod[part][field] = value;
        pod
    };
    let host_port = json!({"spec": {"containers": [{"ports": [{"hostPort": 80}]}]}});
    let avoiding = |app| build_pod_affinity("podAntiAffinity", app, "host");
    for (existing, evicted, expected) in [
        (requesting("3"), requesting("1"), Ok(())),
        (requesting("3"), requesting("1001m"), Err(FitError::Insufficient("cpu".into()))),
        (with(requesting("3"), "spec", "priority", json!(-1)), requesting("4"), Ok(())),
        (with(requesting("3"), "status", "phase", json!("Succeeded")), requesting("4"), Ok(())),
        (
            with(requesting("3"), "spec", "priority", json!(-1)),
            with(requesting("4"), "spec", "preemptionPolicy", json!("Never")),
            Err(FitError::Insufficient("cpu".into())),
        ),
        (host_port.clone(), host_port, Err(FitError::HostPort(80))),
        (READY, avoiding("db"), Err(FitError::PodAffinity)),
        (avoiding("web"), READY, Err(FitError::PodAffinity)),
        (READY, build_pod_affinity("podAffinity", "db", "host"), Ok(())),
        (READY, build_pod_affinity("podAffinity", "cache", "host"), Err(FitError::PodAffinity)),
        // Its own copy on Node a, in the same zone, will be gone.
        (READY, build_pod_affinity("podAntiAffinity", "web", "zone"), Ok(())),
    ] {
        let cluster = TestCluster::with_pods(&[("db-1", "spare", existing.clone()), ("web-1", "a", evicted.clone())]);
        assert_eq!(place(&cluster, &evicted), expected, "{evicted} beside {existing}");
    }
}

#[test]
fn all_pods_of_a_node_must_fit_together() {
    let mut cluster = TestCluster::with_pods(&[("db-1", "a", requesting("3")), ("web-1", "a", requesting("2"))]);
    assert_eq!((cluster.run().len(), cluster.is_draining("a")), (0, false));
    cluster.assert_status("a", "Blocked", "insufficient cpu");
    cluster.assert_status("a", "Blocked", "rollout.capacityCheck");
    cluster.index.insert_node(build_node("new", "other"));
    cluster.run();
    cluster.scheduler.handle_cluster_change(cluster.now);
    assert_eq!(cluster.run_after(1), ["db-1", "web-1"]);
}

#[test]
fn capacity_for_an_open_disruption_is_not_given_out_twice() {
    let pods = [("db-1", "a", requesting("3")), ("web-1", "b", requesting("3"))];
    let mut cluster = TestCluster::new(json!({"maxEvictingNodes": 2}), &pods);
    assert_eq!(cluster.run(), ["db-1"]);
    cluster.delete_pod("db-1");
    assert_eq!(cluster.run(), NONE, "its replacement does not exist yet");
    cluster.assert_status("b", "Blocked", "insufficient cpu");
}

#[test]
fn capacity_is_checked_again_before_each_eviction() {
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("web-2", "a", READY)]);
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.replace_pod("web-1");
    cluster.edit_managed_fields("spare", |managed| managed.is_cordoned = true);
    assert_eq!((cluster.run().len(), cluster.is_draining("a"), cluster.get_record("a")), (0, false, None));
    cluster.assert_status("a", "Blocked", "Pod ns/web-2 has nowhere to go");
}

#[test]
fn capacity_is_reserved_for_the_replacement_of_an_operators_pod() {
    let mut operator = requesting("3");
    operator["metadata"] = owned_by("example.com/v1", "Database")["metadata"].clone();
    let mut cluster = TestCluster::with_pods(&[("db-1", "a", operator), ("web-1", "b", requesting("3"))]);
    cluster.pdbs = vec![build_pdb("db", 1, 1)];
    assert_eq!(cluster.run(), ["db-1"]);
    cluster.delete_pod("db-1");
    assert_eq!((cluster.run().len(), cluster.is_tainted("a")), (0, true));
    cluster.assert_status("b", "Blocked", "insufficient cpu");
    assert_eq!(cluster.run_after(60), ["web-1"]);
}
