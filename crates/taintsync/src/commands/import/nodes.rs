//! Taints on live Nodes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::{Client, ResourceExt, api::DynamicObject, core::Status};
use taintsync_api::{MachineTaint, names, v1beta2::Machine};
use taintsync_controllers::client::{ApiClient, Collection};
use taintsync_core::{Rules, model::NodeView, reconcile::OtherManagers};

use super::{
    config::{ImportTarget, ImportedTaints},
    managed_elsewhere::find_exclusion_reason,
};
use crate::output::{self, format_count, format_list};

pub(super) async fn import_from_nodes(client: Client) -> Result<BTreeMap<ImportTarget, ImportedTaints>> {
    let client = ApiClient::new(client, 1);
    let nodes = client.list(&Collection::nodes(), None, Some::<NodeView>).await.context("cannot list Nodes")?;
    let mut machines = BTreeMap::new();
    for namespace in nodes.items.iter().filter_map(|node| node.managed.annotation(names::OWNER)) {
        if !is_workload_cluster(namespace) && !machines.contains_key(namespace) {
            machines.insert(namespace, list_machines(&client, namespace).await?);
        }
    }
    let rules = Rules::default();
    let mut imports = BTreeMap::new();
    let mut skipped = BTreeMap::<_, Vec<_>>::new();
    for node in &nodes.items {
        let mut skip = |what: String, reason: String| skipped.entry((what, reason)).or_default().push(&node.name);
        let owner = node.managed.annotation(names::OWNER).unwrap_or_default();
        if is_workload_cluster(owner) {
            skip("all taints".into(), "the Node's declarations are in its management cluster".into());
            continue;
        }
        if node.managed.has_taint_key(names::STARTUP_TAINT) {
            skip("all taints".into(), "a Machine would lift the startup taint".into());
            continue;
        }
        let has_machine = machines.get(owner).into_iter().flatten().any(|machine| conflicts_with_node(machine, node));
        let annotations = [names::MANAGED_TAINTS, names::SET_ONCE];
        let managed: Vec<_> = annotations.into_iter().flat_map(|name| node.managed.taint_ids_in(name)).collect();
        let other_managers = OtherManagers::new(node, &rules);
        let mut imported = ImportedTaints::default();
        for taint in &node.managed.taints {
            let reason = if managed.contains(&taint.id()) {
                "it is already declared".into()
            } else if let Some(manager) = other_managers.find_manager(taint.id()) {
                format!("{manager} manages it")
            } else if let Some(reason) = find_exclusion_reason(&taint.key) {
                reason.into()
            } else if has_machine {
                "a new Machine would replace the one that the Node has; add the taint to that".into()
            } else {
                let value = Some(taint.value.clone()).filter(|value| !value.is_empty());
                imported.taints.push(MachineTaint { value, ..MachineTaint::always(&taint.key, taint.effect) });
                continue;
            };
            skip(taint.id().to_string(), reason);
        }
        imports.insert(ImportTarget::Node(node.name.to_string()), imported);
    }
    for ((what, reason), nodes) in skipped {
        let (total, names) = (format_count(nodes.len(), "Node"), format_list(nodes.iter(), 3));
        output::print_note(&format!("left out {what} on {total} ({names}): {reason}"));
    }
    Ok(imports)
}

/// A Node's owner is `<namespace>`, or `<namespace>/<clusterName>` in a workload cluster.
fn is_workload_cluster(owner: &str) -> bool {
    owner.contains('/')
}

/// Untyped, so that an invalid one counts too. There are none before the CRD is installed.
async fn list_machines(client: &ApiClient, namespace: &str) -> Result<Vec<DynamicObject>> {
    match client.list(&Collection::of::<Machine>(Some(namespace)), None, Some).await {
        Err(error) if error.has_status(Status::is_not_found) => Ok(Vec::new()),
        result => Ok(result.with_context(|| format!("cannot list the Machines in {namespace}"))?.items),
    }
}

/// Returns true if `machine` selects `node`, or has the name that the imported Machine would get.
fn conflicts_with_node(machine: &DynamicObject, node: &NodeView) -> bool {
    let spec = &machine.data["spec"];
    machine.name_any() == *node.name
        || spec["nodeName"] == *node.name
        || node.provider_id.as_ref().is_some_and(|id| spec["providerID"] == **id)
}
