//! Cluster API's objects, on minimal CRDs or, if `TAINTSYNC_REFERENCE` is set, on its real ones.

use std::path::PathBuf;

use anyhow::Result;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{
    api::ApiClient,
    objects::{MergePatch, annotated, declared, labelled, name, node, object, path_of, taint},
};

/// The directory with Cluster API's CRDs and recorded answers, if there is one.
pub fn reference_directory() -> Option<PathBuf> {
    std::env::var_os("TAINTSYNC_REFERENCE").map(Into::into)
}

/// The name of the workload cluster.
pub const CLUSTER_NAME: &str = "prod";
/// The annotation in which Cluster API lists the taints that it manages.
pub const CAPI_MANAGED_TAINTS: &str = "cluster.x-k8s.io/taints-from-machine";
/// Cluster API's startup taint.
pub const CAPI_STARTUP_TAINT: &str = "node.cluster.x-k8s.io/uninitialized:NoSchedule";
/// The label that makes `clusterctl move` include an object.
pub const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";
const KINDS: [&str; 5] = ["Cluster", "Machine", "MachineSet", "MachineDeployment", "MachinePool"];

/// A CRD with a schema for the taint list, which preserves all other fields.
pub fn minimal_crd(kind: &str, version: &str) -> Value {
    let open = |properties: Value| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties});
    let text = json!({"type": "string"});
    let taints = json!({"taints": {
        "type": "array",
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["key", "effect"],
        "items": open(json!({"key": text, "effect": text})).with(json!({"required": ["key", "effect"]})),
    }});
    let spec = if kind == "Machine" { taints } else { json!({"template": open(json!({"spec": open(taints)}))}) };
    let plural = format!("{}s", kind.to_lowercase());
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.cluster.x-k8s.io")).with(
        json!({"spec": {
            "group": "cluster.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": open(json!({"spec": open(spec)}))},
            }],
        }}),
    )
}

/// Installs Cluster API's CRDs, unless they exist.
pub async fn install_capi_crds(api: &ApiClient) -> Result<()> {
    if api.get("/apis/cluster.x-k8s.io/v1beta2/machinepools").await.is_ok() {
        return Ok(());
    }
    for kind in KINDS {
        let crd = match reference_directory() {
            Some(directory) => std::fs::read_to_string(directory.join(format!("crds/{}s.yaml", kind.to_lowercase())))?,
            None => minimal_crd(kind, "v1beta2").to_string(),
        };
        api.apply_manifests(&crd).await?;
    }
    Ok(())
}

/// The Secret with a cluster's kubeconfig.
pub fn kubeconfig_secret(cluster: &str, kubeconfig: &Value) -> Value {
    object("v1", "Secret", &format!("{cluster}-kubeconfig"))
        .with(labelled("cluster.x-k8s.io/cluster-name", cluster))
        .with(json!({"data": {"value": ByteString(kubeconfig.to_string().into())}}))
}

fn capi_object(kind: &str, name: &str, spec: Value) -> Value {
    object("cluster.x-k8s.io/v1beta2", kind, name).with(Value::from_iter([("spec", spec)]))
}

/// The Cluster object named [`CLUSTER_NAME`].
pub fn capi_cluster() -> Value {
    capi_object("Cluster", CLUSTER_NAME, json!({"paused": false}))
}

fn machine_spec(taints: &[&str]) -> Value {
    json!({
        "clusterName": CLUSTER_NAME,
        "bootstrap": {"dataSecretName": "bootstrap"},
        "infrastructureRef": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "Server", "name": "server"},
    })
    .with(json!({"taints": declared(taints)}))
}

/// The providerID that ties a Machine to the Node of the same name.
pub fn provider_id(node: &str) -> String {
    format!("metal://{node}")
}

/// A Node that Cluster API has annotated.
pub fn capi_node(name: &str, taints: &[&str]) -> Value {
    node(name, taints)
        .with(json!({"spec": {"providerID": provider_id(name)}}))
        .with(annotated("cluster.x-k8s.io/machine", name))
}

/// A Machine for the Node of the same name.
pub fn capi_machine(name: &str, taints: &[&str]) -> Value {
    capi_object("Machine", name, machine_spec(taints).with(json!({"providerID": provider_id(name)})))
}

/// A MachineSet, MachineDeployment or MachinePool.
pub fn capi_group(kind: &str, name: &str, taints: &[&str]) -> Value {
    let selector = (kind != "MachinePool").then(|| json!({"matchLabels": {"pool": name}}));
    let spec = json!({"clusterName": CLUSTER_NAME, "template": {"spec": machine_spec(taints)}})
        .with(json!({"selector": selector}));
    capi_object(kind, name, spec)
}

/// A patch that sets `owner`, which must have a UID, as an object's controller.
pub fn owned_by(owner: &Value) -> Value {
    json!({"metadata": {"ownerReferences": [{
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": name(owner),
        "uid": owner["metadata"]["uid"],
        "controller": true,
    }]}})
}

/// The revision annotation.
pub fn revision(number: &str) -> Value {
    annotated("machinedeployment.clusters.x-k8s.io/revision", number)
}

/// Copies the template's taints from `owner` to `child` as Cluster API does: by server-side apply, with its field
/// manager.
pub async fn copy_template_taints(api: &ApiClient, owner: &Value, child: &Value) -> Result<Value> {
    let owner = api.get(&path_of(owner)).await?;
    let spec = json!({"spec": {"taints": owner["spec"]["template"]["spec"]["taints"]}});
    let (manager, taints) = if child["kind"] == "Machine" {
        ("capi-machineset", spec)
    } else {
        ("capi-machinedeployment", json!({"spec": {"template": spec}}))
    };
    api.apply_as(manager, &child.clone().with(owned_by(&owner)).with(taints)).await
}

/// Removes Cluster API's startup taint as its MachinePool controller does: it writes back the other taints of
/// `stale_node`, with no optimistic lock.
pub async fn remove_startup_taint_unlocked(api: &ApiClient, stale_node: &Value) -> Result<Value> {
    let taints = stale_node["spec"]["taints"].as_array().into_iter().flatten();
    let others: Vec<_> = taints.filter(|each| **each != taint(CAPI_STARTUP_TAINT)).collect();
    api.patch(&path_of(stale_node), &json!({"spec": {"taints": others}})).await
}

/// Deletes an object as `clusterctl move` does, once it has been copied.
pub async fn delete_for_move(api: &ApiClient, object: &Value) -> Result<Value> {
    api.patch(&path_of(object), &annotated("clusterctl.cluster.x-k8s.io/delete-for-move", "")).await?;
    api.delete(&path_of(object)).await
}

/// Simulates `clusterctl move` for the namespace `default`: moves each object of a discovered CRD, if the object or the
/// CRD has [`MOVE_LABEL`].
pub async fn move_labelled_objects(source: &ApiClient, target: &ApiClient) -> Result<()> {
    let has_label = |object: &Value| !object["metadata"]["labels"][MOVE_LABEL].is_null();
    let crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions?labelSelector=clusterctl.cluster.x-k8s.io";
    let mut moving = Vec::new();
    for crd in source.list(crds).await? {
        let (plural, group) = name(&crd).split_once('.').unwrap_or_default();
        let objects = source.list(&format!("/apis/{group}/v1beta2/namespaces/default/{plural}")).await?;
        moving.extend(objects.into_iter().filter(|object| has_label(&crd) || has_label(object)));
    }
    for object in &moving {
        target.create(&strip_server_metadata(object)).await?;
    }
    for object in &moving {
        delete_for_move(source, object).await?;
    }
    Ok(())
}

/// Returns `object` without the metadata that the API server sets.
pub fn strip_server_metadata(object: &Value) -> Value {
    let server_fields = ["uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"];
    object.clone().with(json!({"metadata": Value::from_iter(server_fields.map(|field| (field, Value::Null)))}))
}
