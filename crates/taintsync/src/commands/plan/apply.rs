//! Simulates applying a manifest to a stored object.
//!
//! An apply removes only fields that an earlier apply set. Fields of other managers mostly stay, such as a strategy set
//! with `kubectl patch`.

use serde_json::Value;
use taintsync_controllers::inspect::DeclarationObject;
use taintsync_core::{
    decode::{RawObject, managed_fields::is_cluster_api_manager},
    model::Origin,
};

use crate::manifest::TAINT_ANNOTATIONS;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub(super) fn simulate_apply(old: &DeclarationObject, new: RawObject) -> RawObject {
    let mut object = old.object.clone();
    let (mut spec, old_spec, managers) = (new.spec(), object.spec(), object.managed_fields());
    let last_applied: Value =
        object.metadata.annotations.get(LAST_APPLIED).and_then(|text| text.parse().ok()).unwrap_or_default();
    let managers = managers.as_array().map_or(&[][..], Vec::as_slice);
    let applier = find_applier(managers, &spec, !last_applied.is_null());
    let is_server_side = applier.is_some_and(|applier| applier["operation"] == "Apply");

    // Cluster API fills these in, so its manifests lack them.
    if let (Origin::ClusterApi, Some(fields)) = (old.origin, spec.as_object_mut()) {
        for field in ["providerID", "providerIDList"] {
            fields.entry(field).or_insert_with(|| old_spec[field].clone());
        }
    }
    let (own, others): (Vec<_>, Vec<_>) =
        managers.iter().partition(|manager| applier.is_some_and(|applier| removes_fields_of(applier, manager)));
    // Helm 3 patches as client-side apply does, but keeps its last manifest elsewhere.
    let last_spec = applier.map_or_else(|| last_applied["spec"].clone(), |it| to_field_tree(&it["fieldsV1"]["f:spec"]));
    for other in others {
        retain_fields(&other["fieldsV1"]["f:spec"], &old_spec, &last_spec, is_server_side, &mut spec);
    }
    object.set_spec(&spec);

    let was_applied = |section: &str, name: &str| {
        let owns = |manager: &&Value| {
            manager["fieldsV1"]["f:metadata"][format!("f:{section}")][format!("f:{name}")].is_object()
        };
        !last_applied["metadata"][section][name].is_null() || own.iter().any(owns)
    };
    let meta = &mut object.metadata;
    meta.labels.retain(|name, _| !was_applied("labels", name));
    meta.annotations.retain(|name, _| !was_applied("annotations", name) && !TAINT_ANNOTATIONS.contains(&name.as_str()));
    meta.labels.extend(new.metadata.labels);
    meta.annotations.extend(new.metadata.annotations);
    object
}

/// Returns the `managedFields` entry of the tool that applies the manifests: among server-side appliers and the
/// object's creator, the one that owns most fields of `spec`. Client-side apply uses its annotation instead.
fn find_applier<'a>(managers: &'a [Value], spec: &Value, has_last_applied: bool) -> Option<&'a Value> {
    let ranked = managers.iter().filter(|manager| !is_cluster_api_manager(manager)).filter_map(|manager| {
        let (owned, is_server_side) = (&manager["fieldsV1"]["f:spec"], manager["operation"] == "Apply");
        let field_count = spec.as_object()?.keys().filter(|field| owned[format!("f:{field}")].is_object()).count();
        let is_candidate = field_count > 0 && (is_server_side || owned["."].is_object());
        is_candidate.then_some((field_count, is_server_side, manager))
    });
    let (_, is_server_side, first) =
        ranked.max_by_key(|(field_count, is_server_side, _)| (*field_count, *is_server_side))?;
    (is_server_side || !has_last_applied).then_some(first)
}

fn to_field_tree(owned: &Value) -> Value {
    let segments = owned.as_object().into_iter().flatten();
    segments.filter_map(|(segment, children)| Some((segment.strip_prefix("f:")?, to_field_tree(children)))).collect()
}

/// Whether the applier removes a manager's fields if the manifest lacks them. Flux undoes what kubectl has done, too.
fn removes_fields_of(applier: &Value, manager: &Value) -> bool {
    let name = manager["manager"].as_str().unwrap_or_default();
    let is_kubectl = name.starts_with("kubectl") || name == "before-first-apply";
    (applier["manager"] == name && applier["operation"] == manager["operation"])
        || (applier["manager"] == "kustomize-controller" && is_kubectl)
}

/// Copies to `new` the missing fields of `old` that another manager has `owned`, unless they are in `last_applied`.
fn retain_fields(owned: &Value, old: &Value, last_applied: &Value, is_server_side: bool, new: &mut Value) {
    if !new.is_object() && !new.is_null() {
        return;
    }
    for (segment, children) in owned.as_object().into_iter().flatten() {
        let Some((name, old)) = segment.strip_prefix("f:").and_then(|name| Some((name, old.get(name)?))) else {
            continue;
        };
        let mut field = new[name].clone();
        match old {
            // Client-side apply removes it whole.
            _ if !is_server_side && field.is_null() && !last_applied[name].is_null() => {}
            Value::Array(entries) if is_server_side && is_granular(children) => {
                retain_entries(children, entries, &mut field);
            }
            Value::Object(_) if is_granular(children) => {
                retain_fields(children, old, &last_applied[name], is_server_side, &mut field);
            }
            _ if field.is_null() => field = old.clone(),
            _ => {}
        }
        if !field.is_null() {
            new[name] = field;
        }
    }
}

/// An atomic value, such as a selector, is not granular.
fn is_granular(owned: &Value) -> bool {
    owned.as_object().is_some_and(|parts| !parts.is_empty())
}

/// Server-side apply merges a list of taints by key and effect, so the entries that another manager added stay.
fn retain_entries(owned: &Value, old: &[Value], new: &mut Value) {
    let added = owned.as_object().into_iter().flatten().filter(|(_, fields)| fields["."].is_object());
    let mut entries = new.as_array().cloned().unwrap_or_default();
    for key in added.filter_map(|(segment, _)| segment.strip_prefix("k:")?.parse::<Value>().ok()) {
        let has_key =
            |entry: &&Value| key.as_object().into_iter().flatten().all(|(field, value)| entry[field] == *value);
        if !entries.iter().any(|entry| has_key(&entry)) {
            entries.extend(old.iter().find(has_key).cloned());
        }
    }
    if !entries.is_empty() {
        *new = entries.into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use taintsync_api::Kind;

    use super::*;

    /// `tool` applies a manifest without `rollout`, after `other` has set a strategy.
    fn get_rollout_after_apply(tool: (&str, &str), other: (&str, &str), last_applied: Option<&Value>) -> Value {
        let entry = |(manager, operation), spec| json!({"manager": manager, "operation": operation, "fieldsV1": {"f:spec": spec}});
        let managers = [
            entry(tool, json!({".": {}, "f:nodeName": {}, "f:rollout": {"f:maxEvictingNodes": {}}})),
            entry(other, json!({"f:rollout": {"f:strategy": {}}})),
        ];
        let annotations =
            last_applied.map_or(json!({}), |spec| json!({LAST_APPLIED: json!({"spec": spec}).to_string()}));
        let read = |object: Value| serde_json::from_str(&object.to_string()).unwrap();
        let object = read(json!({
            "metadata": {"managedFields": managers, "annotations": annotations},
            "spec": {"nodeName": "a", "rollout": {"maxEvictingNodes": 3, "strategy": "Immediate"}},
        }));
        let old = DeclarationObject { origin: Origin::Taintsync, kind: Kind::Machine, object };
        simulate_apply(&old, read(json!({"metadata": {}, "spec": {"nodeName": "a"}}))).spec()["rollout"].take()
    }

    #[test]
    fn each_tool_removes_only_the_fields_that_it_manages() {
        let (manual_patch, kept) = (("kubectl-patch", "Update"), json!({"strategy": "Immediate"}));
        for (tool, other, expected) in [
            (("argocd-controller", "Apply"), manual_patch, &kept),
            (("helm", "Update"), ("oncall", "Apply"), &Value::Null),
            (("helm", "Apply"), ("helm", "Apply"), &Value::Null),
            (("kustomize-controller", "Apply"), manual_patch, &Value::Null),
            (("kustomize-controller", "Apply"), ("oncall", "Apply"), &kept),
        ] {
            assert_eq!(get_rollout_after_apply(tool, other, None), *expected, "{tool:?} after {other:?}");
        }
        let with_rollout = json!({"nodeName": "a", "rollout": {"maxEvictingNodes": 3}});
        let kubectl = ("kubectl-client-side-apply", "Update");
        assert_eq!(get_rollout_after_apply(kubectl, manual_patch, Some(&with_rollout)), Value::Null);
    }
}
