//! A small cluster in memory, in which nothing happens to a Pod unless a test says so.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use kube::core::Selector;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use taintsync_api::{Effect, Kind, MachineTaint, names};
use taintsync_core::{
    Rules,
    drain::{DrainScheduler, Eviction, EvictionOutcome},
    index::{ClusterIndex, PodIndex, WorkloadObject},
    model::{
        Cause, Declaration, Diagnostic, DrainSettings, ManagedNodeFields, Name, NodeTarget, NodeView, ObjectRef,
        Origin, Pdb, PodView, WorkloadKind, WorkloadView,
    },
    reconcile::{ReconcileContext, decide},
};

pub(crate) const START: &str = "2026-01-01T00:00:00Z";
pub(crate) const READY: Value = Value::Null;
pub(crate) const NONE: [&str; 0] = [];

pub(crate) fn parse<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

/// A Ready Node with 4 CPUs.
pub(crate) fn build_node(name: &str, pool: &str) -> NodeView {
    let labels = json!({"pool": pool, "host": name, "zone": "one"});
    parse(json!({
        "metadata": {"name": name, "uid": name, "creationTimestamp": "2025-01-01T00:00:00Z", "labels": labels},
        "status": {"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"pods": "110", "cpu": "4"}},
    }))
}

/// A Ready Pod of the ReplicaSet that its name begins with. `overrides` replaces fields of its three parts.
pub(crate) fn build_pod(name: &str, node: &str, overrides: &Value) -> PodView {
    let app = name.split('-').next().unwrap();
    let mut pod = json!({
        "metadata": {
            "namespace": "ns", "name": name, "uid": format!("{name}/1"), "resourceVersion": "7",
            "creationTimestamp": START, "labels": {"app": app},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "controller": true}],
        },
        "spec": {"nodeName": node},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": START}]},
    });
    for (part, fields) in overrides.as_object().into_iter().flatten() {
        pod[part].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    parse(pod)
}

pub(crate) fn owned_by(api_version: &str, kind: &str) -> Value {
    json!({"metadata": {"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": "it", "controller": true}]}})
}

pub(crate) fn unready() -> Value {
    json!({"status": {"conditions": []}})
}

pub(crate) fn unschedulable() -> Value {
    let condition =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no room."});
    json!({"status": {"phase": "Pending", "conditions": [condition]}})
}

pub(crate) fn tolerating(key: &str) -> Value {
    json!({"spec": {"tolerations": [{"key": key, "operator": "Exists"}]}})
}

pub(crate) fn requesting(cpu: &str) -> Value {
    json!({"spec": {"containers": [{"resources": {"requests": {"cpu": cpu}}}]}})
}

/// A PDB that allows a disruption once all its Pods are healthy.
pub(crate) fn build_pdb(app: &str, disruptions_allowed: i32, resource_version: u64) -> Pdb {
    parse(json!({
        "metadata": {"namespace": "ns", "name": app, "resourceVersion": resource_version.to_string()},
        "spec": {"selector": {"matchLabels": {"app": app}}},
        "status": {"disruptionsAllowed": disruptions_allowed, "currentHealthy": 1, "desiredHealthy": 2, "expectedPods": 9},
    }))
}

/// A MachinePool that gives the Nodes of `selected_pool` a NoExecute taint whose key is `name`.
pub(crate) fn build_pool(name: &str, selected_pool: &'static str, rollout: Value) -> Declaration {
    let id = ObjectRef { kind: Kind::MachinePool, origin: Origin::Taintsync, name: name.into() };
    Declaration {
        taints: vec![MachineTaint::always(name, Effect::NoExecute)],
        drain: Some(DrainSettings { group: Some(name.into()), rollout: parse(rollout) }),
        ..Declaration::new(id, NodeTarget::Nodes(Selector::from_iter([("pool", selected_pool)])))
    }
}

pub(crate) fn team_pool(rollout: Value) -> Declaration {
    build_pool("team", "team", rollout)
}

pub(crate) struct TestCluster {
    pub(crate) index: ClusterIndex,
    pub(crate) scheduler: DrainScheduler,
    pub(crate) pods: Vec<PodView>,
    pub(crate) pdbs: Vec<Pdb>,
    /// The `replicas` of each ReplicaSet, by name.
    pub(crate) replicas: BTreeMap<&'static str, usize>,
    pub(crate) edit_replica_set: fn(&mut WorkloadView),
    pub(crate) other_objects: Vec<WorkloadObject>,
    /// A Node whose writes are refused.
    pub(crate) unwritable: Option<&'static str>,
    pub(crate) now: DateTime<Utc>,
    pub(crate) in_flight: Vec<Eviction>,
    pub(crate) diagnostics: BTreeMap<Name, Vec<Diagnostic>>,
    pub(crate) rules: Rules,
}

impl TestCluster {
    /// Nodes `a` and `b` in the pool `team`, and `spare` outside it. Each ReplicaSet wants the Pods that it has.
    pub(crate) fn new(rollout: Value, pods: &[(&'static str, &str, Value)]) -> Self {
        let (index, scheduler, pdbs, replicas, other_objects, in_flight, diagnostics, rules) = <_>::default();
        let mut cluster = Self {
            pods: pods.iter().map(|(name, node, overrides)| build_pod(name, node, overrides)).collect(),
            edit_replica_set: |_| {},
            unwritable: None,
            now: START.parse().unwrap(),
            index,
            scheduler,
            pdbs,
            replicas,
            other_objects,
            in_flight,
            diagnostics,
            rules,
        };
        for (name, ..) in pods {
            *cluster.replicas.entry(name.split('-').next().unwrap()).or_default() += 1;
        }
        for (name, pool) in [("a", "team"), ("b", "team"), ("spare", "other")] {
            cluster.index.insert_node(build_node(name, pool));
        }
        cluster.declare(team_pool(rollout));
        cluster
    }

    /// With the default rollout.
    pub(crate) fn with_pods(pods: &[(&'static str, &str, Value)]) -> Self {
        Self::new(json!({}), pods)
    }

    /// One Pod of `web` on each Node of the pool.
    pub(crate) fn with_two_replicas() -> Self {
        Self::with_pods(&[("web-1", "a", READY), ("web-2", "b", READY)])
    }

    pub(crate) fn declare(&mut self, declaration: Declaration) {
        self.index.insert_declaration(declaration.into());
    }

    pub(crate) fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut NodeView)) {
        let mut node = self.index.node(name).unwrap().clone();
        edit(&mut node);
        self.index.insert_node(node);
    }

    pub(crate) fn edit_managed_fields(&mut self, name: &str, edit: impl FnOnce(&mut ManagedNodeFields)) {
        self.edit_node(name, |node| node.edit_managed_fields(edit));
    }

    pub(crate) fn delete_node(&mut self, name: &str) {
        self.index.remove_node(&name.into());
        self.scheduler.remove_node(&self.index, &name.into(), self.now);
    }

    pub(crate) fn restart(&mut self) {
        self.scheduler = DrainScheduler::default();
    }

    /// Advances the clock, and then calls [`Self::run`].
    pub(crate) fn run_after(&mut self, seconds: i64) -> Vec<String> {
        self.now += TimeDelta::seconds(seconds);
        self.run()
    }

    pub(crate) fn build_pod_index(&self) -> PodIndex {
        let replica_sets = self.replicas.iter().map(|(name, &replicas)| {
            let mut view = WorkloadView { namespace: "ns".into(), name: (*name).into(), replicas, ..<_>::default() };
            (self.edit_replica_set)(&mut view);
            WorkloadObject::Controller(WorkloadKind::ReplicaSet, view)
        });
        let pods = self.pods.iter().map(|pod| WorkloadObject::Pod(pod.clone().into()));
        let pdbs = self.pdbs.iter().cloned().map(WorkloadObject::Pdb);
        replica_sets.chain(pods).chain(pdbs).chain(self.other_objects.clone()).collect()
    }

    /// Polls as the engine does until nothing changes, and returns the Pods whose eviction was requested.
    pub(crate) fn run(&mut self) -> Vec<String> {
        let (reader, mut requested) = (self.build_pod_index(), Vec::new());
        let mut to_decide: Vec<_> = self.index.nodes().map(|node| node.name.clone()).collect();
        for _ in 0..50 {
            to_decide.extend(self.scheduler.take_nodes_to_decide(|_| true, self.now));
            to_decide.sort();
            to_decide.dedup();
            to_decide.retain(|name| self.reconcile(name, &reader));
            let evictions = self.scheduler.start_evictions(|_| true, usize::MAX, self.now);
            requested.extend(evictions.iter().map(|eviction| eviction.name.to_string()));
            self.in_flight.extend(evictions);
            if to_decide.is_empty() && self.scheduler.next_deadline(self.now).is_none_or(|time| self.now < time) {
                return requested;
            }
        }
        panic!("the scheduler is still busy after 50 polls");
    }

    /// Returns true if the Node was written.
    fn reconcile(&mut self, name: &Name, reader: &PodIndex) -> bool {
        let Some(node) = self.index.node(name).cloned() else { return false };
        let (context, desired) =
            (ReconcileContext::new(&self.rules, self.now), self.index.compute_desired_state(&node));
        self.scheduler.update_destination(name, &desired);
        let mut decide = || decide(&node, &desired, &context, reader, &mut self.scheduler.as_policy(&self.index));
        let (first, decision) = (decide(), decide());
        assert!(first.update == decision.update || self.unwritable.is_some(), "{first:?} is followed by {decision:?}");
        self.diagnostics.insert(name.clone(), decision.diagnostics);
        let Some(update) = decision.update else { return false };
        if self.unwritable == Some(name) {
            self.scheduler.defer_node(name, self.now + TimeDelta::seconds(1), self.now);
            return false;
        }
        self.index.insert_node(node.with_managed_fields(update));
        true
    }

    pub(crate) fn reply(&mut self, outcome: &EvictionOutcome) {
        for eviction in self.in_flight.drain(..) {
            self.scheduler.handle_eviction_reply(&eviction, outcome.clone(), self.now);
        }
    }

    /// Accepts the evictions in flight, and removes the Pod `name`.
    pub(crate) fn delete_pod(&mut self, name: &str) {
        self.reply(&EvictionOutcome::Evicted);
        self.pods.retain(|pod| &*pod.name != name);
    }

    pub(crate) fn set_pod(&mut self, name: &str, node: &str, overrides: &Value) {
        self.pods.retain(|pod| &*pod.name != name);
        self.pods.push(build_pod(name, node, overrides));
    }

    /// Deletes an evicted Pod, and adds its Ready replacement on `spare`.
    pub(crate) fn replace_pod(&mut self, name: &str) {
        self.delete_pod(name);
        self.set_pod(&format!("{name}n"), "spare", &READY);
    }

    pub(crate) fn get_node(&self, name: &str) -> &ManagedNodeFields {
        &self.index.node(name).unwrap().managed
    }

    pub(crate) fn is_tainted(&self, node: &str) -> bool {
        self.get_node(node).has_taint_key("team")
    }

    pub(crate) fn is_draining(&self, node: &str) -> bool {
        self.get_node(node).has_taint(names::PENDING_TAINT, Effect::NoSchedule)
    }

    pub(crate) fn get_record(&self, node: &str) -> Option<&str> {
        self.get_node(node).annotation(names::DRAIN_STATE)
    }

    pub(crate) fn list_reporting_declarations(&self, node: &str) -> Vec<String> {
        self.diagnostics[node].iter().map(|each| each.declaration.as_ref().unwrap().to_string()).collect()
    }

    #[track_caller]
    pub(crate) fn assert_status(&self, node: &str, reason: &str, text: &str) {
        let cause = Cause::most_severe(self.diagnostics[node].iter().map(|each| &each.cause));
        let status = cause.map_or_default(|cause| format!("{}: {cause}", cause.reason()));
        assert!(status.starts_with(reason) && status.contains(text), "{status:?}");
    }
}
