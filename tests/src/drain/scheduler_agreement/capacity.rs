//! Resource requests, the Pod count, host ports, and required Pod affinity and anti-affinity.
//!
//! Each rack has its own Nodes, resident Pods and label values, and one probe Pod to schedule, so no probe's result
//! depends on another's.

use std::sync::Arc;

use taintsync_core::{
    drain::{Capacity, Destinations},
    index::{ClusterIndex, PodIndex, WorkloadObject},
    model::NodeView,
};

use super::*;

const RACK_COUNT: usize = 280;
const GPU: &str = "example.com/gpu";
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
const NAMESPACES: [&str; 2] = ["default", "other"];
/// Parts of the scheduler's messages. Each must occur, so that every rule is tested.
const REFUSALS: [&str; 8] = [
    "Insufficient cpu",
    "Insufficient memory",
    "Insufficient example.com/gpu",
    "Too many pods",
    "free ports",
    "match pod affinity rules",
    "match pod anti-affinity rules",
    "existing pods anti-affinity rules",
];

#[tokio::test]
async fn a_pod_fits_exactly_if_the_scheduler_binds_it() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let overhead = json!({"handler": "sandbox", "overhead": {"podFixed": {"cpu": "500m", "memory": "1Gi"}}});
    cluster.create(&object("node.k8s.io/v1", "RuntimeClass", "sandbox").with(overhead)).await?;
    cluster.create(&object("v1", "Namespace", NAMESPACES[1])).await?;
    let mut generator = Generator(Rng::with_seed(1));
    cluster.create_many((0..RACK_COUNT).flat_map(|rack| generator.generate_rack(rack))).await?;
    for pod in cluster.list("/api/v1/pods?labelSelector=finished").await? {
        cluster.patch(&format!("{}/status", path_of(&pod)), &json!({"status": {"phase": "Succeeded"}})).await?;
    }
    run_scheduler(&cluster).await?;

    let mut cluster_index = ClusterIndex::default();
    for node in list_views::<NodeView>(&cluster, NODES).await? {
        cluster_index.insert_node(node);
    }
    let residents = list_views::<PodView>(&cluster, "/api/v1/pods?labelSelector=!probe").await?;
    let pod_index: PodIndex = residents.into_iter().map(|pod| WorkloadObject::Pod(Arc::new(pod))).collect();
    let destinations = Destinations::new(&cluster_index);
    let mut refusals = Vec::new();
    for probe in list_views::<PodView>(&cluster, "/api/v1/pods?labelSelector=probe").await? {
        let evicted = PodView { node: "elsewhere".into(), ..probe.clone() };
        let fits = Capacity::new(&cluster_index, &destinations, &pod_index).place(&evicted).is_ok();
        if fits == probe.node.is_empty() {
            let selector = format!("?labelSelector=rack%3D{}", probe.template.labels["rack"]);
            let (nodes, pods) = (format!("{NODES}{selector}"), format!("/api/v1/pods{selector}"));
            let (nodes, pods) = (cluster.get(&nodes).await?, cluster.get(&pods).await?);
            anyhow::bail!("the scheduler disagrees with fits={fits} for {probe:?}\n{nodes}\n{pods}");
        }
        refusals.extend(probe.unschedulable);
    }
    assert!((RACK_COUNT / 4..RACK_COUNT * 3 / 4).contains(&refusals.len()), "{} are unschedulable", refusals.len());
    for refusal in REFUSALS {
        let count = refusals.iter().filter(|message| message.contains(refusal)).count();
        assert!(count >= 3, "only {count} refusals contain {refusal:?}");
    }
    Ok(())
}

/// The rule that a rack tests. Mixing them all would make nearly every probe unschedulable.
#[derive(Clone, Copy)]
enum Rule {
    Requests,
    PodCount,
    HostPorts,
    PodAffinity,
}

impl Generator {
    fn generate_rack(&mut self, rack: usize) -> Vec<Value> {
        use Rule::{HostPorts, PodAffinity, PodCount, Requests};
        let rule =
            self.pick(&[Requests, Requests, Requests, PodCount, HostPorts, PodAffinity, PodAffinity, PodAffinity]);
        let mut objects = Vec::new();
        for index in 0..self.pick(&[1, 1, 2]) {
            let node_name = format!("node-{rack}-{index}");
            objects.push(self.generate_capacity_node(&node_name, rack, rule));
            for index in 0..self.pick(&[0, 1, 1, 2]) {
                let resident = self.generate_rack_pod(pod(&format!("{node_name}-{index}"), "", &node_name), rack, rule);
                objects.push(if self.one_in(8) { resident.with(labelled("finished", "")) } else { resident });
            }
        }
        let probe = pod(&format!("probe-{rack}"), "", "").with(labelled("probe", ""));
        let selector = json!({"spec": {"nodeSelector": {"rack": rack.to_string()}}});
        objects.push(self.generate_rack_pod(probe.with(selector), rack, rule));
        objects.into_iter().map(|object| object.with(labelled("rack", rack.to_string()))).collect()
    }

    fn generate_capacity_node(&mut self, node_name: &str, rack: usize, rule: Rule) -> Value {
        let allocatable = json!({
            "cpu": self.pick(&["2", "3500m", "4"]),
            "memory": self.pick(&["4Gi", "6G", "8Gi"]),
            GPU: self.pick(&[None, Some("1"), Some("2"), Some("4")]),
            "pods": if matches!(rule, Rule::PodCount) { self.pick(&["1", "1", "2"]) } else { "110" },
        });
        let zone = (!self.one_in(5)).then(|| format!("zone-{rack}-{}", self.pick(&[0, 0, 1])));
        node(node_name, &[])
            .with(labelled(HOSTNAME_LABEL, node_name))
            .with(labelled("zone", zone))
            .with(json!({"status": {"capacity": allocatable, "allocatable": allocatable}}))
    }

    fn generate_rack_pod(&mut self, pod: Value, rack: usize, rule: Rule) -> Value {
        let spec = match rule {
            Rule::Requests => self.generate_containers(Self::generate_requests).with(json!({
                "runtimeClassName": self.one_in(4).then_some("sandbox"),
            })),
            Rule::PodCount => json!({}),
            Rule::HostPorts => self.generate_host_ports(),
            Rule::PodAffinity => {
                let kind = self.pick(&["podAffinity", "podAntiAffinity", "podAntiAffinity"]);
                let terms = self.generate_list(0, 2, |this| this.generate_pod_affinity_term(rack));
                json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
            }
        };
        pod.with(json!({"spec": spec}))
            .with(in_namespace(NAMESPACES[usize::from(self.one_in(5))]))
            .with(labelled("app", self.generate_app(rack)))
            .with(labelled("version", self.pick(&["1", "2"])))
    }

    /// Generates containers, init containers and sidecars, each with a merge patch from `generate`.
    fn generate_containers(&mut self, mut generate: impl FnMut(&mut Self) -> Value) -> Value {
        let mut count = 0;
        let mut generate_container = |this: &mut Self| {
            count += 1;
            json!({"name": format!("container-{count}"), "image": "none"}).with(generate(this))
        };
        let containers = self.generate_list(1, 2, &mut generate_container);
        let init_containers = self.generate_list(0, 3, |this| {
            generate_container(this).with(json!({"restartPolicy": this.one_in(2).then_some("Always")}))
        });
        json!({"containers": containers, "initContainers": init_containers})
    }

    fn generate_requests(&mut self) -> Value {
        let requests = json!({
            "cpu": self.pick(&[None, Some("250m"), Some("0.5"), Some("500m"), Some("1"), Some("1500m")]),
            "memory": self.pick(&[None, Some("512Mi"), Some("1G"), Some("1Gi"), Some("1.5Gi"), Some("2e9")]),
        });
        // The API server defaults the request of an extended resource to its limit.
        json!({"resources": {"requests": requests, "limits": {GPU: self.one_in(8).then_some("1")}}})
    }

    /// Generates a Pod spec in which one container has a host port.
    fn generate_host_ports(&mut self) -> Value {
        let ports = json!([{
            "containerPort": 80,
            "hostPort": self.pick(&[0, 8080, 8080, 8080, 8080, 9090]),
            "protocol": self.pick(&["TCP", "TCP", "TCP", "UDP"]),
            "hostIP": self.pick(&["", "0.0.0.0", "127.0.0.1", "127.0.0.2"]),
        }]);
        let container = json!({"name": "server", "image": "none", "ports": ports});
        match self.0.usize(..6) {
            0 => json!({"initContainers": [container]}),
            1 => json!({"initContainers": [container.with(json!({"restartPolicy": "Always"}))]}),
            _ => json!({"containers": [container]}),
        }
    }

    fn generate_app(&mut self, rack: usize) -> String {
        format!("{}-{rack}", self.pick(&["web", "web", "db"]))
    }

    fn generate_pod_affinity_term(&mut self, rack: usize) -> Value {
        let app = self.generate_app(rack);
        let selector = if self.one_in(3) {
            let requirement = json!({"key": "app", "operator": self.pick(&["In", "NotIn"]), "values": [app]});
            json!({"matchLabels": {"rack": rack.to_string()}, "matchExpressions": [requirement]})
        } else {
            json!({"matchLabels": {"app": app}})
        };
        let scope = match self.0.usize(..8) {
            0 => json!({"namespaces": [self.pick(&NAMESPACES)]}),
            1 => json!({"namespaceSelector": {}}),
            2 => json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.pick(&NAMESPACES)}}}),
            3 => json!({"matchLabelKeys": ["version"]}),
            _ => json!({}),
        };
        json!({"topologyKey": self.pick(&[HOSTNAME_LABEL, "zone"]), "labelSelector": selector}).with(scope)
    }
}
