//! Which field manager owns the taints that are copied from a template.
//!
//! Cluster API copies by server-side apply, which removes an entry only if no other manager owns it. So for it to be
//! able to take over again, the copies that we write must end up owned by its manager, and not by ours.

use serde_json::{Map, Value, json};
use taintsync_api::{Effect, Kind};

use super::object::RawObject;
use crate::model::{TaintId, taint_id_list};

/// The field manager of all our writes.
pub const FIELD_MANAGER: &str = "taintsync";

/// The field manager under which Cluster API writes objects of a kind.
fn cluster_api_manager(kind: Kind) -> &'static str {
    if kind == Kind::Machine { "capi-machineset" } else { "capi-machinedeployment" }
}

/// Whether an entry of `managedFields` is for one of Cluster API's controllers.
pub fn is_cluster_api_manager(entry: &Value) -> bool {
    entry["manager"].as_str().is_some_and(|name| name.starts_with("capi-"))
}

/// Returns the JSON pointer to the taints within an entry of `managedFields`.
fn build_taints_pointer(kind: Kind) -> String {
    let fields: Vec<_> = kind.taints_parent().iter().chain(&["taints"]).map(|field| format!("/f:{field}")).collect();
    format!("/fieldsV1{}", fields.concat())
}

/// The entries that Cluster API's manager owns, as a [`taint_id_list`].
pub(super) fn list_cluster_api_taints(kind: Kind, object: &RawObject) -> String {
    let managers = object.managed_fields();
    let theirs =
        managers.as_array().into_iter().flatten().filter(|entry| entry["manager"] == cluster_api_manager(kind));
    let lists = theirs.filter_map(|entry| entry.pointer(&build_taints_pointer(kind))?.as_object());
    let keys: Vec<Value> = lists.flat_map(Map::keys).filter_map(|key| key.strip_prefix("k:")?.parse().ok()).collect();
    taint_id_list::format(
        keys.iter().filter_map(|key| {
            Some(TaintId { key: key["key"].as_str()?, effect: Effect::named(key["effect"].as_str()?)? })
        }),
    )
}

/// Returns new `managedFields` in which Cluster API's manager owns the taints that ours does, or `None` if ours owns none.
pub fn transfer_to_cluster_api(kind: Kind, object: &RawObject) -> Option<Value> {
    let Value::Array(mut managers) = object.managed_fields() else { return None };
    let pointer = build_taints_pointer(kind);
    let (parent, field) = pointer.rsplit_once('/')?;
    let mut ours = managers.iter_mut().filter(|entry| entry["manager"] == FIELD_MANAGER);
    let mut list = ours.find_map(|entry| entry.pointer_mut(parent)?.as_object_mut()?.remove(field))?;
    list.as_object_mut()?.remove(".");
    // A map that is left empty would say that we own the map itself.
    for entry in managers.iter_mut().filter(|entry| entry["manager"] == FIELD_MANAGER && entry["subresource"].is_null())
    {
        entry["fieldsV1"].as_object_mut()?.remove("f:spec");
    }
    let is_theirs = |entry: &Value| {
        entry["manager"] == cluster_api_manager(kind) && entry["operation"] == "Apply" && entry["subresource"].is_null()
    };
    let index = managers.iter().position(is_theirs).unwrap_or_else(|| {
        let (manager, version) = (cluster_api_manager(kind), &object.api_version);
        managers
            .push(json!({"manager": manager, "operation": "Apply", "apiVersion": version, "fieldsType": "FieldsV1"}));
        managers.len() - 1
    });
    merge_fields(pointer.split('/').skip(1).fold(&mut managers[index], |value, field| &mut value[field]), list);
    Some(managers.into())
}

fn merge_fields(fields: &mut Value, other: Value) {
    if !fields.is_object() {
        *fields = json!({});
    }
    if let Value::Object(other) = other {
        for (name, children) in other {
            merge_fields(&mut fields[name], children);
        }
    }
}
