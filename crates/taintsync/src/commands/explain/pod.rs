//! Explains one Pod: which taints prevent it from being scheduled to which Nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::Serialize;
use taintsync_core::{
    Taint,
    index::{WorkloadReader, WorkloadResource},
    model::{Name, NodeView, PodView},
};

use super::taint::{Impact, describe_manager, explain_retention, predict_impact};
use crate::{
    inspect::{Cluster, LazyReader, NodeForecast},
    output::{Page, Report, format_count, format_list},
};

const MAX_NAMES: usize = 6;
const MAX_GROUPS: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PodExplanation {
    pod: String,
    node: Option<Name>,
    /// Selected Nodes, grouped by their untolerated taints.
    kept_off: Vec<NodeGroup>,
    /// Selected Nodes with no untolerated taint.
    open_nodes: Vec<Name>,
    /// Nodes that the Pod's nodeSelector, affinity or volumes exclude.
    ruled_out_nodes: Vec<Name>,
    /// The scheduler's message, if the Pod is unschedulable.
    scheduler: Option<Box<str>>,
}

#[derive(Serialize)]
struct NodeGroup {
    nodes: Vec<Name>,
    taints: Vec<BlockingTaint>,
}

#[derive(Serialize)]
struct BlockingTaint {
    #[serde(flatten)]
    taint: Taint,
    #[serde(rename = "heldBy")]
    manager: BTreeSet<String>,
    /// Set if the taint is an orphan or awaits a `lift` on one of the Nodes.
    note: Option<String>,
}

pub(super) async fn explain_pod(cluster: &Cluster, pod: &PodView) -> PodExplanation {
    LazyReader::new(&cluster.client).evaluate(|reader| PodExplanation::new(cluster, pod, reader)).await
}

impl PodExplanation {
    fn new(cluster: &Cluster, pod: &PodView, reader: &LazyReader) -> Self {
        let get_affinity = |claim| {
            let storage = reader.get_resources(&[WorkloadResource::Claims, WorkloadResource::Volumes]).ok()?;
            storage.volume_of(pod.namespace(), claim)?.affinity.as_ref()
        };
        let volumes: Vec<_> = pod.claims.iter().filter_map(get_affinity).collect();
        let mut nodes: Vec<_> = cluster.index.nodes().collect();
        nodes.sort_by_key(|node| &node.name);
        let (selected, ruled_out): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| {
            pod.template.placement.selects(node) && volumes.iter().all(|volume| volume.matches(&node.labels, None))
        });
        let mut groups = BTreeMap::<BTreeSet<_>, Vec<_>>::new();
        for node in selected {
            let taints = list_blocking_taints(pod, node).map(|taint| (taint.id(), &taint.value));
            groups.entry(taints.collect()).or_default().push(node);
        }
        let open = groups.remove(&BTreeSet::new()).unwrap_or_default();
        let mut kept_off: Vec<_> = groups.values().map(|nodes| NodeGroup::new(cluster, pod, nodes, reader)).collect();
        kept_off.sort_by_key(|group| Reverse(group.nodes.len()));
        Self {
            pod: pod.to_string(),
            node: Some(pod.node.clone()).filter(|node| !node.is_empty()),
            kept_off,
            open_nodes: collect_names(&open),
            ruled_out_nodes: collect_names(&ruled_out),
            scheduler: pod.unschedulable.clone(),
        }
    }
}

fn collect_names(nodes: &[&NodeView]) -> Vec<Name> {
    nodes.iter().map(|node| node.name.clone()).collect()
}

fn list_blocking_taints<'a>(pod: &PodView, node: &'a NodeView) -> impl Iterator<Item = &'a Taint> {
    node.managed.taints.iter().filter(|taint| predict_impact(pod, taint) == Impact::KeptOff)
}

impl NodeGroup {
    fn new(cluster: &Cluster, pod: &PodView, nodes: &[&NodeView], reader: &dyn WorkloadReader) -> Self {
        let mut taints = BTreeMap::new();
        for node in nodes {
            let (desired, forecast) =
                (cluster.index.compute_desired_state(node), NodeForecast::new(cluster, node, reader));
            for taint in list_blocking_taints(pod, node) {
                let entry = taints.entry(taint.id()).or_insert_with(|| BlockingTaint {
                    taint: Taint { time_added: None, ..taint.clone() },
                    manager: BTreeSet::new(),
                    note: None,
                });
                entry.manager.insert(describe_manager(node, taint, &desired, &cluster.rules, &forecast));
                entry.note = entry.note.take().or_else(|| explain_retention(node, taint, &forecast));
            }
        }
        Self { nodes: collect_names(nodes), taints: taints.into_values().collect() }
    }
}

impl Report for PodExplanation {
    fn write(&self, page: &mut Page) {
        let binding = self.node.as_ref().map_or_else(|| "has no Node".into(), |node| format!("is on Node {node}"));
        page.add_heading(format!("Pod {} {binding}.", self.pod));
        let format_nodes = |title, nodes: &[Name]| {
            format!("{title} {}: {}", format_count(nodes.len(), "Node"), format_list(nodes.iter(), MAX_NAMES))
        };
        for NodeGroup { nodes, taints } in self.kept_off.iter().take(MAX_GROUPS) {
            page.add_heading(format_nodes("Kept off", nodes));
            for BlockingTaint { taint, manager, note } in taints {
                page.add_line(2, format!("{taint}, managed by {}", format_list(manager.iter(), 3)));
                if let Some(note) = note {
                    page.add_paragraph(4, note);
                }
            }
        }
        if let rest @ 1.. = self.kept_off.iter().skip(MAX_GROUPS).map(|group| group.nodes.len()).sum() {
            page.add_heading(format!("Kept off {} by other taints; -o json has them all", format_count(rest, "Node")));
        }
        for (title, nodes) in [
            ("No taint keeps it off", &self.open_nodes),
            ("Its nodeSelector, affinity or volumes rule out", &self.ruled_out_nodes),
        ] {
            if !nodes.is_empty() {
                page.add_heading(format_nodes(title, nodes));
            }
        }
        if let Some(message) = &self.scheduler {
            page.add_blank_line();
            page.add_line(0, format!("The scheduler says: {message}"));
        }
        let kept_off: usize = self.kept_off.iter().map(|group| group.nodes.len()).sum();
        let selected = format_count(kept_off + self.open_nodes.len(), "Node");
        page.add_heading(format!("Taints keep it off {kept_off} of the {selected} that it selects."));
    }
}
