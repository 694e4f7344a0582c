//! Deserializes a Pod into a [`PodView`].

use std::collections::BTreeMap;

use chrono::TimeDelta;
use serde::{Deserialize, Deserializer, de::IgnoredAny};

use crate::{
    model::{
        Condition, EvictionPolicy, HostPort, Metadata, Name, NodeAffinity, POD_COUNT, Placement, PodAffinityTerm,
        PodPhase, PodRole, PodTemplate, PodView, Resources, Toleration, Workload,
    },
    support::time,
};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const MIRROR: &str = "kubernetes.io/config.mirror";

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    node_name: Option<Name>,
    priority: i32,
    preemption_policy: String,
    tolerations: Box<[Toleration]>,
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
    volumes: Vec<Volume>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: ResourceRequirements,
    overhead: Resources,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    resources: ResourceRequirements,
    ports: Vec<HostPort>,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResourceRequirements {
    requests: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Affinity {
    #[serde(rename = "nodeAffinity")]
    to_nodes: Required<Option<NodeAffinity>>,
    #[serde(rename = "podAffinity")]
    to_pods: Required<Vec<PodAffinityTerm>>,
    #[serde(rename = "podAntiAffinity")]
    against_pods: Required<Vec<PodAffinityTerm>>,
}

#[derive(Default, Deserialize)]
struct Required<T: Default> {
    #[serde(default, rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: T,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Volume {
    name: Name,
    empty_dir: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
    persistent_volume_claim: Option<Claim>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Claim {
    claim_name: Name,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
    start_time: Option<String>,
    nominated_node_name: Name,
}

impl<'de> Deserialize<'de> for PodView {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Pod::deserialize(deserializer).map(Self::from)
    }
}

impl From<Pod> for PodView {
    fn from(Pod { metadata, mut spec, status }: Pod) -> Self {
        let role = match metadata.controller() {
            _ if metadata.annotations.contains_key(MIRROR) => PodRole::Static,
            Some(owner) if owner.kind == "DaemonSet" => PodRole::Daemon,
            _ => PodRole::Workload,
        };
        let find_condition = |name| status.conditions.iter().find(|each| each.r#type == name);
        let (ready, node) = (find_condition("Ready"), spec.node_name.take().filter(|name| !name.is_empty()));
        let phase = match &*status.phase {
            // A kubelet reports that a deleted Pod has ended before it unmounts the volumes.
            "Succeeded" | "Failed" if metadata.deletion_timestamp.is_none() => PodPhase::Finished,
            _ if node.is_none() => PodPhase::Unbound,
            "Pending" => PodPhase::Pending,
            _ if ready.is_some_and(|each| each.status == "True") => PodPhase::Ready,
            _ => PodPhase::Unready,
        };
        let unschedulable =
            find_condition("PodScheduled").filter(|each| each.status == "False" && each.reason == "Unschedulable");
        let claims = spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        let created_at = metadata.created_at().unwrap_or_default();
        Self {
            name: metadata.name.clone(),
            uid: metadata.uid.as_str().into(),
            resource_version: metadata.resource_version(),
            created_at,
            phase,
            role,
            readiness_changed_at: ready
                .and_then(|it| it.last_transition_time.as_deref())
                .map_or(created_at, time::parse),
            deletion_timestamp: metadata.deletion_timestamp.as_deref().map(time::parse),
            started_at: status.start_time.as_deref().map(time::parse),
            unschedulable: unschedulable.map(|each| each.message.as_str().into()),
            claims: claims.map(|claim| claim.claim_name.clone()).collect(),
            node: node.unwrap_or(status.nominated_node_name),
            template: to_template(metadata, spec, role).into(),
        }
    }
}

fn to_template(metadata: Metadata, spec: Spec, role: PodRole) -> PodTemplate {
    let namespace = Name::from(&*metadata.namespace);
    let get_annotation = |key| metadata.annotations.get(key).map(String::as_str);
    let duration = get_annotation(DO_NOT_DISRUPT).and_then(|text| text.parse::<kube::core::Duration>().ok());
    let ephemeral_volumes = spec.volumes.iter().filter(|volume| volume.ephemeral.is_some());
    PodTemplate {
        controller: metadata.controller().map(|owner| Workload::from_owner(&namespace, owner)),
        eviction_policy: match get_annotation(SAFE_TO_EVICT) {
            _ if get_annotation(DO_NOT_DISRUPT) == Some("true") => EvictionPolicy::Forbidden(DO_NOT_DISRUPT),
            Some("false") => EvictionPolicy::Forbidden(SAFE_TO_EVICT),
            Some("true") => EvictionPolicy::Allowed,
            Some("on-completion") => EvictionPolicy::OnCompletion,
            _ => EvictionPolicy::Unspecified,
        },
        protected_for: duration.filter(|it| !it.is_negative()).and_then(|it| TimeDelta::from_std(it.into()).ok()),
        priority: spec.priority,
        never_preempts: spec.preemption_policy == "Never",
        has_empty_dir: spec.volumes.iter().any(|volume| volume.empty_dir.is_some()),
        ephemeral_volumes: ephemeral_volumes.map(|volume| volume.name.clone()).collect(),
        placement: to_placement(spec, &namespace, role).into(),
        labels: metadata.labels,
        namespace,
    }
}

fn to_placement(spec: Spec, namespace: &Name, role: PodRole) -> Placement {
    let resolve = |terms: Vec<PodAffinityTerm>| terms.into_iter().filter_map(|it| it.resolve_namespaces(namespace));
    let running = spec.containers.iter().chain(spec.init_containers.iter().filter(|each| each.is_sidecar()));
    Placement {
        requests: sum_requests(&spec),
        host_ports: running.flat_map(|each| &each.ports).filter(|each| each.port != 0).cloned().collect(),
        tolerations: spec.tolerations,
        node_selector: spec.node_selector,
        // A DaemonSet pins each of its Pods to a Node, which would make every template differ.
        affinity: spec.affinity.to_nodes.required.filter(|_| role != PodRole::Daemon),
        pod_affinity: resolve(spec.affinity.to_pods.required).collect(),
        pod_anti_affinity: resolve(spec.affinity.against_pods.required).collect(),
    }
}

/// As the scheduler sums them: the higher of what runs together and what any init container needs, plus the overhead.
fn sum_requests(spec: &Spec) -> Resources {
    let (mut total, mut init_peak) = (Resources::default(), Resources::default());
    for container in &spec.init_containers {
        let mut with_sidecars = total.clone();
        with_sidecars.merge(&container.resources.requests, i64::saturating_add);
        init_peak.merge(&with_sidecars, i64::max);
        if container.is_sidecar() {
            total = with_sidecars;
        }
    }
    for container in &spec.containers {
        total.merge(&container.resources.requests, i64::saturating_add);
    }
    total.merge(&init_peak, i64::max);
    total.merge(&spec.resources.requests, |_, pod_level| pod_level);
    total.merge(&spec.overhead, i64::saturating_add);
    total.set(POD_COUNT, 1000);
    total
}

impl Container {
    fn is_sidecar(&self) -> bool {
        self.restart_policy == "Always"
    }
}
