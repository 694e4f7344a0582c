//! Encodes the simulated objects as Kubernetes JSON, and decodes that into the views that the engine receives.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc};

use chrono::SecondsFormat;
use serde_json::{Value, json};
use taintsync_api::{
    Kind,
    names::{self, cluster_api},
};
use taintsync_controllers::watched::{WatchedKind, WatchedObject};
use taintsync_core::{
    Mode,
    model::{self as product, NodeView, Origin, PodView, WorkloadView},
};

use crate::{
    model::{
        Time,
        apps::{self, APPS, OwnerKind, TOLERATED_KEYS, Tolerates},
        declaration::{Declaration, Lift, TaintSpec, Target},
        node::{self, AMPLE_CPU_COUNT, GROUP_LABEL, Node, TESTED_LABEL},
        taint::{DRIVER, TaintId},
        workload::{self, Controller, Pdb, Phase, Pod},
    },
    mutation::Mutation,
    run::RunConfig,
    simulation::NAMESPACE,
};

pub(crate) trait ToView: Sized {
    type View: Clone;

    fn cached_view(&self) -> &CachedView<Self>;

    fn decode_view(&self, config: &RunConfig) -> Self::View;

    fn to_view(&self, config: &RunConfig) -> Self::View {
        Self::View::clone(self.cached_view().0.get_or_init(|| Box::new(self.decode_view(config))))
    }
}

/// The view of one version of an object, which all lists and watches share. A clone is empty, since an object is cloned
/// in order to be edited.
pub(crate) struct CachedView<T: ToView>(OnceCell<Box<T::View>>);

impl<T: ToView> Default for CachedView<T> {
    fn default() -> Self {
        Self(OnceCell::new())
    }
}

impl<T: ToView> Clone for CachedView<T> {
    fn clone(&self) -> Self {
        Self::default()
    }
}

fn format_time(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

fn format_condition_status(is_true: bool) -> &'static str {
    if is_true { "True" } else { "False" }
}

impl ToView for Node {
    type View = NodeView;

    fn cached_view(&self) -> &CachedView<Self> {
        &self.view
    }

    fn decode_view(&self, config: &RunConfig) -> NodeView {
        let cpu_count = match config.mutation() {
            Some(Mutation::OverstatedCapacity) => AMPLE_CPU_COUNT,
            Some(Mutation::UnderstatedCapacity) => 1,
            _ => self.cpu_count,
        };
        let mut json = self.to_patchable_json();
        json["metadata"]["name"] = (*self.name).into();
        json["metadata"]["creationTimestamp"] = format_time(self.created_at).into();
        json["spec"]["providerID"] = node::format_provider_id(&self.name).into();
        json["status"] = json!({
            "allocatable": {"cpu": cpu_count.to_string(), "pods": "110"},
            "conditions": [{"type": "Ready", "status": format_condition_status(self.is_ready)}],
        });
        serde_json::from_value(json).unwrap()
    }
}

impl ToView for Declaration {
    type View = WatchedObject;

    fn cached_view(&self) -> &CachedView<Self> {
        &self.view
    }

    fn decode_view(&self, config: &RunConfig) -> WatchedObject {
        let Self { id, uid, generation, version, group, status, .. } = self;
        let is_paused = self.is_paused && !config.has_mutation(Mutation::HiddenPause);
        let annotations = if is_paused { format!(r#""{}":"""#, cluster_api::PAUSED) } else { String::new() };
        let (name, created, spec) = (&id.name, format_time(self.created), encode_declaration_spec(self, config));
        let json = format!(
            r#"{{"metadata":{{"name":"{name}","namespace":"{NAMESPACE}","uid":"{uid}","generation":{generation},
            "resourceVersion":"{version}","creationTimestamp":"{created}","labels":{{"{GROUP_LABEL}":"{group}"}},
            "annotations":{{{annotations}}}}},"spec":{spec},"status":{status}}}"#
        );
        WatchedObject::decode(to_watched_kind(id.kind), Mode::Off, &serde_json::from_str(&json).unwrap())
    }
}

pub(crate) fn to_watched_kind(kind: Kind) -> WatchedKind {
    WatchedKind::Declarations(Origin::Taintsync, kind)
}

fn encode_declaration_spec(Declaration { id, spec, .. }: &Declaration, config: &RunConfig) -> Value {
    let mut json = match &spec.target {
        Target::NodeName(node) => json!({"nodeName": **node}),
        Target::ProviderId(node) => json!({"providerID": node::format_provider_id(node)}),
        Target::ProviderIds(nodes) => {
            json!({"providerIDList": nodes.iter().map(|node| node::format_provider_id(node)).collect::<Vec<_>>()})
        }
        Target::NodesIn(group) => json!({"nodeSelector": {"matchLabels": {GROUP_LABEL: group}}}),
        Target::MembersIn(group) => json!({"selector": {"matchLabels": {GROUP_LABEL: group}}}),
    };
    if config.has_pods {
        let rollout = config.rollout;
        json["rollout"] = json!({
            "strategy": if rollout.is_paced { "Paced" } else { "BudgetsOnly" },
            "maxEvictingNodes": rollout.max_evicting_nodes + usize::from(config.has_mutation(Mutation::RaisedLimit)),
            "capacityCheck": if rollout.has_capacity_check { "Enabled" } else { "Disabled" },
            "progressDeadlineSeconds": rollout.progress_deadline_seconds,
            "cordon": rollout.cordons,
        });
    }
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (TaintId { key, effect }, taint_spec) in &spec.taint_specs {
        let (list, item) = match taint_spec {
            TaintSpec::Always(value) => {
                let value = if config.has_mutation(Mutation::ReplacedTaintValue) { "z" } else { value };
                ("taints", json!({"key": key, "value": value, "effect": effect, "propagation": "Always"}))
            }
            TaintSpec::Once => ("taints", json!({"key": key, "effect": effect, "propagation": "OnInitialization"})),
            TaintSpec::Absent => ("absentTaints", json!({"key": key, "effect": effect})),
        };
        lists.entry(list).or_default().push(item);
    }
    if let Some(lift) = spec.lift {
        let mut when = json!({});
        if lift != Lift::Label {
            when["daemonSetReady"] = json!({"namespace": apps::NAMESPACE, "name": APPS[apps::DRIVER].name});
        }
        if lift != Lift::DaemonSet {
            when["nodeSelector"] = json!({"matchLabels": {TESTED_LABEL: "yes"}});
        }
        lists.insert("lift", vec![json!({"key": DRIVER.key, "when": when})]);
    }
    let parent = id.kind.taints_parent()[1..].iter().fold(&mut json, |parent, field| &mut parent[field]);
    if parent.is_null() {
        *parent = json!({});
    }
    for (name, list) in lists {
        parent[name] = list.into();
    }
    json
}

/// Returns the fields of `spec` that a Pod of `app` shares with its template.
fn encode_pod_spec(app: usize, config: &RunConfig) -> String {
    let app = &APPS[app];
    let common = TOLERATED_KEYS.map(|key| format!(r#"{{"key":"{key}","operator":"Exists","effect":"NoSchedule"}}"#));
    let additional = match app.tolerates {
        Tolerates::OneValue if config.has_mutation(Mutation::HiddenTolerations) => String::new(),
        Tolerates::Nothing => String::new(),
        Tolerates::OneValue => {
            r#",{"key":"a","value":"x","effect":"NoExecute"},{"key":"c","value":"x","effect":"NoExecute"}"#.into()
        }
        Tolerates::Temporarily => r#",{"operator":"Exists","effect":"NoExecute","tolerationSeconds":3}"#.into(),
        Tolerates::Pending => format!(r#",{{"key":"{}","operator":"Exists"}}"#, names::PENDING_TAINT),
        Tolerates::Everything => r#",{"operator":"Exists"}"#.into(),
    };
    format!(
        r#""tolerations":[{}{additional}],"containers":[{{"name":"main","resources":{{"requests":{{"cpu":"{}"}}}}}}]"#,
        common.join(","),
        app.cpu_count
    )
}

fn encode_owner_reference(kind: OwnerKind, name: &str) -> String {
    let group = if kind == OwnerKind::Job { "batch" } else { "apps" };
    format!(r#"{{"apiVersion":"{group}/v1","kind":"{kind:?}","name":"{name}","uid":"{name}","controller":true}}"#)
}

impl ToView for Pod {
    type View = Arc<PodView>;

    fn cached_view(&self) -> &CachedView<Self> {
        &self.view
    }

    fn decode_view(&self, config: &RunConfig) -> Arc<PodView> {
        let Self { name, uid, version, node, template_revision, .. } = self;
        let is_forged_running =
            config.has_mutation(Mutation::InstantReadiness) && self.phase == Phase::Pending && !node.is_empty();
        let phase = if is_forged_running { Phase::Running } else { self.phase };
        let (app, namespace, created_at) = (&APPS[self.app], apps::NAMESPACE, format_time(self.created_at));
        let owner_name = workload::format_owner_name(self.app, *template_revision);
        let (owner, revision_label) = match app.owner {
            None => (String::new(), String::new()),
            Some(OwnerKind::Deployment) => (
                encode_owner_reference(OwnerKind::ReplicaSet, &owner_name),
                format!(r#","pod-template-hash":"r{template_revision}""#),
            ),
            Some(kind @ OwnerKind::StatefulSet) => (
                encode_owner_reference(kind, &owner_name),
                format!(r#","controller-revision-hash":"{owner_name}-r{template_revision}""#),
            ),
            Some(kind) => (encode_owner_reference(kind, &owner_name), String::new()),
        };
        let annotations = if config.has_mutation(Mutation::ForgedSafeToEvict) {
            r#""cluster-autoscaler.kubernetes.io/safe-to-evict":"true""#
        } else {
            ""
        };
        let deletion = self.deletion_timestamp.map_or_default(|time| {
            format!(r#","deletionTimestamp":"{}","deletionGracePeriodSeconds":30"#, format_time(time))
        });
        let (app_name, spec, conditions) =
            (app.name, encode_pod_spec(self.app, config), encode_conditions(self, config));
        let json = format!(
            r#"{{"metadata":{{"name":"{name}","namespace":"{namespace}","uid":"{uid}","resourceVersion":"{version}",
            "creationTimestamp":"{created_at}","labels":{{"app":"{app_name}"{revision_label}}},
            "annotations":{{{annotations}}},"ownerReferences":[{owner}]{deletion}}},
            "spec":{{"nodeName":"{node}",{spec}}},"status":{{"phase":"{phase:?}","conditions":[{conditions}]}}}}"#
        );
        Arc::new(serde_json::from_str(&json).unwrap())
    }
}

fn encode_conditions(pod: &Pod, config: &RunConfig) -> String {
    if let Some(since) = pod.unschedulable_since {
        return format!(
            r#"{{"type":"PodScheduled","status":"False","reason":"Unschedulable","message":"no Node fits",
            "lastTransitionTime":"{}"}}"#,
            format_time(since)
        );
    }
    if pod.node.is_empty() {
        return String::new();
    }
    let is_ready = match config.mutation() {
        Some(Mutation::InstantReadiness) => true,
        Some(Mutation::PermanentReadiness) => pod.phase == Phase::Running,
        _ => pod.has_ready_condition,
    };
    format!(
        r#"{{"type":"Ready","status":"{}","lastTransitionTime":"{}"}}"#,
        format_condition_status(is_ready),
        format_time(pod.ready_transition_at)
    )
}

impl ToView for Controller {
    type View = WorkloadView;

    fn cached_view(&self) -> &CachedView<Self> {
        &self.view
    }

    fn decode_view(&self, config: &RunConfig) -> WorkloadView {
        let Self { name, kind, version, generation, replicas, template_revision, .. } = self;
        let (app, namespace) = (&APPS[self.app], apps::NAMESPACE);
        let owner = match app.owner {
            Some(owner) if owner != *kind => encode_owner_reference(owner, app.name),
            _ => String::new(),
        };
        let min_ready_seconds =
            if config.has_mutation(Mutation::HiddenMinReadySeconds) { 0 } else { app.min_ready.num_seconds() };
        let policy = if *kind == OwnerKind::StatefulSet {
            r#""podManagementPolicy":"OrderedReady","updateStrategy":{"type":"OnDelete"},"#
        } else {
            ""
        };
        let status = match kind {
            OwnerKind::StatefulSet => format!(r#","updateRevision":"{name}-r{template_revision}""#),
            _ if self.has_replica_failure => {
                r#","conditions":[{"type":"ReplicaFailure","status":"True","reason":"FailedCreate","message":"exceeded quota"}]"#
                    .into()
            }
            _ => String::new(),
        };
        let annotations = if app.owner == Some(OwnerKind::Deployment) {
            format!(r#""deployment.kubernetes.io/revision":"{}""#, template_revision + 1)
        } else {
            String::new()
        };
        let (app_name, pod_spec) = (app.name, encode_pod_spec(self.app, config));
        let json = format!(
            r#"{{"metadata":{{"name":"{name}","namespace":"{namespace}","uid":"{name}","resourceVersion":"{version}",
            "generation":{generation},"annotations":{{{annotations}}},"ownerReferences":[{owner}]}},
            "spec":{{"replicas":{replicas},"minReadySeconds":{min_ready_seconds},{policy}
            "selector":{{"matchLabels":{{"app":"{app_name}"}}}},"template":{{"spec":{{{pod_spec}}}}}}},
            "status":{{"observedGeneration":{generation}{status}}}}}"#
        );
        serde_json::from_str(&json).unwrap()
    }
}

pub(crate) fn decode_driver_daemon_set(config: &RunConfig) -> WorkloadView {
    let daemon_set = Controller {
        name: APPS[apps::DRIVER].name.into(),
        kind: OwnerKind::DaemonSet,
        app: apps::DRIVER,
        version: 1,
        generation: 1,
        replicas: 0,
        template_revision: 0,
        has_replica_failure: false,
        view: CachedView::default(),
    };
    daemon_set.decode_view(config)
}

impl ToView for Pdb {
    type View = product::Pdb;

    fn cached_view(&self) -> &CachedView<Self> {
        &self.view
    }

    fn decode_view(&self, _: &RunConfig) -> product::Pdb {
        let (name, status) = (APPS[apps::WITH_PDB].name, self.status);
        let json = json!({
            "metadata": {
                "name": name,
                "namespace": apps::NAMESPACE,
                "uid": name,
                "generation": self.generation,
                "resourceVersion": self.version.to_string(),
            },
            "spec": {"maxUnavailable": self.max_unavailable, "selector": {"matchLabels": {"app": name}}},
            "status": {
                "observedGeneration": status.observed_generation,
                "expectedPods": status.expected_pods,
                "currentHealthy": status.current_healthy,
                "desiredHealthy": status.desired_healthy,
                "disruptionsAllowed": status.disruptions_allowed,
            },
        });
        serde_json::from_value(json).unwrap()
    }
}
