//! Node selectors, node affinity, tolerations and volumes.
//!
//! The rules are deliberately stricter about Nodes that are not Ready, timed tolerations and cordons, even tolerated ones. Only
//! the last are generated.

use taintsync_api::Effect;
use taintsync_core::{
    Taint,
    drain::{Capacity, Destinations},
    index::{ClusterIndex, PodIndex, WorkloadObject},
    model::NodeView,
};

use super::*;

const POD_COUNT: usize = 400;
const VOLUME_COUNT: usize = 30;
/// Most Pods select one rack of two Nodes, so that a single rule often decides.
const RACK_COUNT: usize = 16;
const KEYS: [&str; 3] = ["a", "b", "example.com/c"];
const VALUES: [&str; 6] = ["", "x", "2", "10", "010", "99999999999999999999"];
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[tokio::test]
async fn a_pod_has_a_destination_exactly_if_the_scheduler_binds_it() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let (mut generator, has_invalid_values) = (Generator(Rng::with_seed(1)), accepts_invalid_values(&cluster).await);
    let mut objects: Vec<_> = (0..2 * RACK_COUNT).map(|index| generator.generate_node(index)).collect();
    objects.extend((0..VOLUME_COUNT).flat_map(|index| generator.generate_bound_volume(index, has_invalid_values)));
    objects.extend((0..POD_COUNT).map(|index| generator.generate_pod(index, has_invalid_values)));
    cluster.create_many(objects).await?;
    run_scheduler(&cluster).await?;

    let nodes: Vec<NodeView> = list_views(&cluster, NODES).await?;
    let claims = list_views(&cluster, "/api/v1/persistentvolumeclaims").await?.into_iter().map(WorkloadObject::Claim);
    let volumes = list_views(&cluster, "/api/v1/persistentvolumes").await?.into_iter().map(WorkloadObject::Volume);
    let pod_index: PodIndex = claims.chain(volumes).collect();
    let cordon = Taint::new("node.kubernetes.io/unschedulable", Effect::NoSchedule);
    let (mut bound, mut refused) = (0, 0);
    for pod in list_views::<PodView>(&cluster, PODS).await? {
        let volumes: Vec<_> = pod.claims.iter().map(|claim| pod_index.volume_of(pod.namespace(), claim)).collect();
        if let Some(node) = nodes.iter().find(|node| node.name == pod.node) {
            let tolerates_cordon = node.managed.is_cordoned && pod.tolerates(&cordon);
            assert_eq!(is_destination(node, &pod, &pod_index), !tolerates_cordon, "{pod:?}\n{volumes:?}\n{node:?}");
            bound += usize::from(!tolerates_cordon);
        } else {
            let destination = nodes.iter().find(|node| is_destination(node, &pod, &pod_index));
            assert_eq!(destination, None, "refused: {pod:?}\n{volumes:?}");
            refused += 1;
        }
    }
    assert!(bound.min(refused) >= POD_COUNT / 4, "one outcome is rare: {bound} bound, {refused} refused");
    Ok(())
}

/// Whether `node` is a destination for `pod`.
fn is_destination(node: &NodeView, pod: &PodView, pod_index: &PodIndex) -> bool {
    let mut cluster_index = ClusterIndex::default();
    cluster_index.insert_node(node.clone());
    let (destinations, evicted) =
        (Destinations::new(&cluster_index), PodView { node: "elsewhere".into(), ..pod.clone() });
    Capacity::new(&cluster_index, &destinations, pod_index).place(&evicted).is_ok()
}

/// Older API servers let node affinity name a value that no label can have. What they stored outlives an upgrade.
async fn accepts_invalid_values(api: &ApiClient) -> bool {
    let term = json!({"matchExpressions": [{"key": "a", "operator": "Gt", "values": ["-1"]}]});
    let probe = pod("probe", "probe", "").with(required_node_affinity(&json!({"nodeSelectorTerms": [term]})));
    let result = api.dry_run_create(&probe).await;
    result.is_ok() || {
        assert_contains(&unwrap_api_error(result).message, "a valid label must");
        false
    }
}

fn required_node_affinity(affinity: &Value) -> Value {
    json!({"spec": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": affinity}}}})
}

impl Generator {
    fn generate_node(&mut self, index: usize) -> Value {
        let mut node = node(&format!("node-{index}"), &[]).with(labelled("rack", (index % RACK_COUNT).to_string()));
        let mut taints = Vec::new();
        for key in KEYS {
            if !self.one_in(4) {
                node = node.with(labelled(key, self.pick(&VALUES)));
            }
            if self.one_in(3) {
                taints.push(json!({"key": key, "value": self.pick(&VALUES[..2]), "effect": self.pick(&EFFECTS)}));
            }
        }
        node.with(json!({"spec": {"taints": taints, "unschedulable": self.one_in(6)}}))
    }

    /// A volume, and the claim of the same name that is bound to it.
    fn generate_bound_volume(&mut self, index: usize, has_invalid_values: bool) -> [Value; 2] {
        let (name, size, modes) = (format!("disk-{index}"), json!({"storage": "1Gi"}), ["ReadWriteMany"]);
        let affinity = (!self.one_in(8))
            .then(|| json!({"required": self.generate_affinity(index % RACK_COUNT, has_invalid_values)}));
        let volume = json!({"spec": {
            "accessModes": modes,
            "capacity": size,
            "claimRef": {"namespace": "default", "name": name},
            "hostPath": {"path": "/data"},
            "nodeAffinity": affinity,
        }});
        let claim = json!({"spec": {"accessModes": modes, "resources": {"requests": size}, "volumeName": name}});
        let is_bound = annotated("pv.kubernetes.io/bind-completed", "yes");
        [
            object("v1", "PersistentVolume", &name).with(volume),
            object("v1", "PersistentVolumeClaim", &name).with(claim).with(is_bound),
        ]
    }

    fn generate_pod(&mut self, index: usize, has_invalid_values: bool) -> Value {
        let rack = self.0.usize(..RACK_COUNT);
        let mut selector = json!({}).with(json!({"rack": (!self.one_in(8)).then(|| rack.to_string())}));
        if self.one_in(8) {
            selector[self.pick(&KEYS)] = self.pick(&VALUES).into();
        }
        let claims = if self.one_in(4) { self.0.usize(1..=2) } else { 0 };
        let volumes: Vec<_> = (0..claims)
            .map(|index| {
                let claim = json!({"claimName": format!("disk-{}", self.0.usize(..VOLUME_COUNT))});
                json!({"name": format!("data-{index}"), "persistentVolumeClaim": claim})
            })
            .collect();
        let tolerations = self.generate_list(0, 4, Self::generate_toleration);
        let pod = pod(&format!("pod-{index}"), "generated", "")
            .with(json!({"spec": {"nodeSelector": selector, "tolerations": tolerations, "volumes": volumes}}));
        if self.one_in(3) {
            pod
        } else {
            pod.with(required_node_affinity(&self.generate_affinity(rack, has_invalid_values)))
        }
    }

    fn generate_toleration(&mut self) -> Value {
        let effect = if self.one_in(2) { "" } else { self.pick(&EFFECTS) };
        match self.0.usize(..10) {
            0 => json!({"operator": "Exists", "effect": effect}),
            1..5 => json!({"key": self.pick(&KEYS), "operator": "Exists", "effect": effect}),
            _ => {
                let (key, operator) = (self.pick(&KEYS), self.pick(&["", "Equal"]));
                json!({"key": key, "operator": operator, "value": self.pick(&VALUES[..2]), "effect": effect})
            }
        }
    }

    fn generate_affinity(&mut self, rack: usize, has_invalid_values: bool) -> Value {
        json!({"nodeSelectorTerms": self.generate_list(1, 2, |this| this.generate_term(rack, has_invalid_values))})
    }

    /// The term is sometimes empty.
    fn generate_term(&mut self, rack: usize, has_invalid_values: bool) -> Value {
        let fields =
            if self.one_in(3) { self.generate_list(1, 2, |this| this.generate_field(rack)) } else { Vec::new() };
        let count = [0, 1, 1, 1, 1, 2][self.0.usize(..6)];
        json!({"matchExpressions": self.generate_list(count, count, |this| this.generate_expression(has_invalid_values)), "matchFields": fields})
    }

    fn generate_field(&mut self, rack: usize) -> Value {
        let node = format!("node-{}", rack + RACK_COUNT * self.0.usize(..2));
        json!({"key": "metadata.name", "operator": self.pick(&["In", "NotIn"]), "values": [node]})
    }

    fn generate_expression(&mut self, has_invalid_values: bool) -> Value {
        let operator = self.pick(&["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
        let values = match operator {
            "In" | "NotIn" => self.generate_list(1, 3, |this| this.generate_value(has_invalid_values)),
            "Gt" | "Lt" => vec![self.generate_value(has_invalid_values)],
            _ => Vec::new(),
        };
        json!({"key": self.pick(&KEYS), "operator": operator, "values": values})
    }

    fn generate_value(&mut self, has_invalid_values: bool) -> Value {
        let is_invalid = has_invalid_values && self.one_in(8);
        self.pick(if is_invalid { &["-1", "+11", "x y"] } else { &VALUES }).into()
    }
}
