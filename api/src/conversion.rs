//! Conversion between v1beta1 and v1beta2, for all four kinds.
//!
//! What v1beta1 cannot hold travels in the annotation `cluster.x-k8s.io/conversion-data`, as JSON in the shape of the
//! v1beta2 object. Fields are moved as JSON, so one that this release does not know passes through.
//!
//! [`Carrier`] does the same for a kind of your own.

use kube::Resource;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::{
    kind::Kind,
    names::{API_VERSION, cluster_api::CONVERSION_DATA},
};

/// The older `apiVersion`.
pub const V1BETA1: &str = "taintsync.dev/v1beta1";

/// Where v1beta2 keeps a v1beta1 `status.nodeRef` that says more than the name.
const FULL_NODE_REF: &str = "taintsync.dev/v1beta1-node-ref";

const NODE_REF: &[&str] = &["status", "nodeRef"];
const CONDITIONS: &[&str] = &["status", "conditions"];
const V1BETA1_CONDITIONS: &[&str] = &["status", "v1beta2", "conditions"];

/// Why an object could not be converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConversionError {
    /// The kind is not ours, or a version is unknown.
    #[error("cannot convert {kind} from {from} to {to}")]
    Unsupported {
        /// The kind of the object.
        kind: String,
        /// Its version.
        from: String,
        /// The version that was asked for.
        to: String,
    },
    /// The annotation is malformed.
    #[error("the annotation {name} is not a JSON object ({source}); repair it, or remove it to drop the taints")]
    Annotation {
        /// The name of the annotation.
        name: String,
        /// What is wrong with its text.
        source: serde_json::Error,
    },
    /// The object does not fit its type.
    #[error("the object does not fit its type: {0}")]
    Shape(#[from] serde_json::Error),
}

/// Converts a typed object to the same kind in another version.
///
/// ```
/// use taintsync_api::{conversion::convert, v1beta1, v1beta2};
///
/// let new = v1beta2::Machine::new("gpu-1", Default::default());
/// let old: v1beta1::Machine = convert(&new)?;
/// assert_eq!(convert::<v1beta2::Machine>(&old)?, new);
/// # Ok::<(), taintsync_api::conversion::ConversionError>(())
/// ```
pub fn convert<To>(object: &impl Serialize) -> Result<To, ConversionError>
where
    To: Resource<DynamicType = ()> + DeserializeOwned,
{
    let mut object = serde_json::to_value(object)?;
    convert_json(&mut object, &To::api_version(&()))?;
    Ok(serde_json::from_value(object)?)
}

/// Converts an object to `api_version`, in place.
pub fn convert_json(object: &mut Value, api_version: &str) -> Result<(), ConversionError> {
    let text = |field: &str| object[field].as_str().unwrap_or_default();
    match (Kind::named(text("kind")), text("apiVersion"), api_version) {
        (Some(_), V1BETA1, V1BETA1) | (Some(_), API_VERSION, API_VERSION) => {}
        (Some(kind), API_VERSION, V1BETA1) => convert_to_v1beta1(kind, object),
        (Some(kind), V1BETA1, API_VERSION) => convert_to_v1beta2(kind, object)?,
        (_, from, to) => {
            return Err(ConversionError::Unsupported { kind: text("kind").into(), from: from.into(), to: to.into() });
        }
    }
    set_field(object, &["apiVersion"], api_version.into());
    Ok(())
}

/// Moves the taints of a v1beta1 object, ours or Cluster API's, out of the annotation and into their fields.
///
/// Cluster API v1.12 puts the whole object in the annotation, of which only the taints are taken. From v1.13 its
/// v1beta1 has the field itself, and a field that is there wins.
#[doc(hidden)]
pub fn restore_taints(kind: Kind, object: &mut Value) -> Result<(), ConversionError> {
    get_carrier(kind).restore(object)
}

/// Carries fields, such as a taint list, through a version of an API that lacks them, in an annotation.
///
/// ```
/// use taintsync_api::{conversion::Carrier, serde_json::json};
///
/// const TAINTS: Carrier = Carrier::new("example.com/conversion-data", &[&["spec", "node", "taints"]]);
///
/// let taints = json!([{"key": "gpu", "effect": "NoSchedule", "propagation": "Always"}]);
/// let mut server = json!({"metadata": {"name": "a"}, "spec": {"node": {"taints": taints}}});
/// TAINTS.stow(&mut server);
/// assert_eq!(server["spec"], json!({"node": {}}));
/// TAINTS.restore(&mut server)?;
/// assert_eq!(server["spec"]["node"]["taints"], taints);
/// # Ok::<(), taintsync_api::conversion::ConversionError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Carrier<'a> {
    annotation: &'a str,
    fields: &'a [&'a [&'a str]],
}

impl<'a> Carrier<'a> {
    /// Carries `fields` in `annotation`, which must hold nothing else. Each field is a path of names from the top of
    /// the newer object. A path cannot lead through a list.
    pub const fn new(annotation: &'a str, fields: &'a [&'a [&'a str]]) -> Self {
        Self { annotation, fields }
    }

    /// Moves the fields into the annotation. Call it on the way to the older version.
    pub fn stow(&self, object: &mut Value) {
        let mut carried = Value::Null;
        for path in self.fields {
            if let Some(value) = remove_field(object, path) {
                set_field(&mut carried, path, value);
            }
        }
        // A stale copy of the annotation would bring back taints that are no longer declared.
        remove_and_prune(object, &get_annotation_path(self.annotation));
        if !carried.is_null() {
            set_field(object, &get_annotation_path(self.annotation), carried.to_string().into());
        }
    }

    /// Moves the fields out of the annotation, and removes it. Call it on the way to the newer version. A field that
    /// the object already has wins. On an error, the object is as it was.
    pub fn restore(&self, object: &mut Value) -> Result<(), ConversionError> {
        let Some(text) = object["metadata"]["annotations"][self.annotation].as_str() else { return Ok(()) };
        let to_error = |source| ConversionError::Annotation { name: self.annotation.into(), source };
        let mut carried = Value::Object(serde_json::from_str(text).map_err(to_error)?);
        remove_and_prune(object, &get_annotation_path(self.annotation));
        for path in self.fields {
            if let Some(value) = remove_field(object, path).or_else(|| remove_field(&mut carried, path)) {
                set_field(object, path, value);
            }
        }
        Ok(())
    }
}

fn get_carrier(kind: Kind) -> Carrier<'static> {
    let fields: &[&[&str]] = match kind {
        Kind::Machine => &[
            &["spec", "taints"],
            &["spec", "absentTaints"],
            &["spec", "lift"],
            &["spec", "rollout"],
            &["status", "taints"],
        ],
        _ => &[
            &["spec", "template", "spec", "taints"],
            &["spec", "template", "spec", "absentTaints"],
            &["spec", "template", "spec", "lift"],
            &["spec", "rollout"],
        ],
    };
    Carrier::new(CONVERSION_DATA, fields)
}

fn convert_to_v1beta1(kind: Kind, object: &mut Value) {
    get_carrier(kind).stow(object);
    // v1beta1 has no template.
    if object["spec"]["template"] == json!({"spec": {}}) {
        remove_field(object, &["spec", "template"]);
    }
    if let Some(conditions) = remove_and_prune(object, CONDITIONS) {
        set_field(object, V1BETA1_CONDITIONS, conditions);
    }
    let annotation = remove_and_prune(object, &get_annotation_path(FULL_NODE_REF));
    let full = annotation.and_then(|text| text.as_str()?.parse::<Value>().ok());
    match (remove_and_prune(object, NODE_REF), full) {
        (Some(short), Some(full)) if full["name"] == short["name"] => set_field(object, NODE_REF, full),
        (Some(short), _) => set_field(object, NODE_REF, build_node_reference(&short["name"])),
        (None, Some(full)) if full["name"].is_null() => set_field(object, NODE_REF, full),
        (None, _) => {}
    }
}

fn convert_to_v1beta2(kind: Kind, object: &mut Value) -> Result<(), ConversionError> {
    restore_taints(kind, object)?;
    if let Some(conditions) = remove_and_prune(object, V1BETA1_CONDITIONS) {
        set_field(object, CONDITIONS, conditions);
    }
    if let Some(full) = remove_and_prune(object, NODE_REF) {
        if full != build_node_reference(&full["name"]) {
            set_field(object, &get_annotation_path(FULL_NODE_REF), full.to_string().into());
        }
        if !full["name"].is_null() {
            set_field(object, NODE_REF, json!({"name": full["name"]}));
        }
    }
    Ok(())
}

fn build_node_reference(name: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "name": name})
}

fn get_annotation_path(name: &str) -> [&str; 3] {
    ["metadata", "annotations", name]
}

fn remove_field(object: &mut Value, path: &[&str]) -> Option<Value> {
    let (name, parents) = path.split_last()?;
    parents.iter().try_fold(object, |parent, name| parent.get_mut(*name))?.as_object_mut()?.remove(*name)
}

/// Removes a field, and the maps that this empties, short of `spec`, `status` and `metadata`.
fn remove_and_prune(object: &mut Value, path: &[&str]) -> Option<Value> {
    fn remove_nested(parent: &mut Value, path: &[&str]) -> Option<Value> {
        let (parent, (name, rest)) = (parent.as_object_mut()?, path.split_first()?);
        if rest.is_empty() {
            return parent.remove(*name);
        }
        let child = parent.get_mut(*name)?;
        let taken = remove_nested(child, rest)?;
        if child.as_object().is_some_and(Map::is_empty) {
            parent.remove(*name);
        }
        Some(taken)
    }
    let (section, rest) = path.split_first()?;
    remove_nested(object.get_mut(*section)?, rest)
}

fn set_field(object: &mut Value, path: &[&str], value: Value) {
    let field = path.iter().fold(object, |parent, name| {
        if !parent.is_object() {
            *parent = Map::new().into();
        }
        &mut parent[*name]
    });
    *field = value;
}
