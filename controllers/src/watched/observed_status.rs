//! An object's current status in compact form, and the merge patch that updates it.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde_json::{Value, json};
use taintsync_api::{
    names::{RECONCILING, STALLED, TAINTS_APPLIED},
    v1beta2::{GroupStatus, MachineStatus, NodeRef, Reason},
};
use taintsync_core::status::DeclarationStatus;

#[derive(Clone)]
pub(crate) struct ObservedStatus {
    schema: StatusSchema,
    /// All conditions, as JSON. Those of other controllers are written back unchanged.
    conditions: Box<str>,
    /// The hash of our other fields.
    fields_hash: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StatusSchema {
    Machine,
    Group,
    ClusterApi,
    /// The conditions are under `status.v1beta2`.
    ClusterApiV1beta1,
}

impl ObservedStatus {
    pub(super) fn decode(schema: StatusSchema, status: &Value) -> Self {
        let parent = if schema == StatusSchema::ClusterApiV1beta1 { &status["v1beta2"] } else { status };
        Self { schema, conditions: parent["conditions"].to_string().into(), fields_hash: schema.hash_fields(status) }
    }

    /// The reason and the `observedGeneration` of `TaintsApplied`.
    pub(crate) fn taints_applied(&self) -> Option<(Reason, i64)> {
        let ours = self.parse_conditions().into_iter().find(|condition| condition["type"] == TAINTS_APPLIED)?;
        Some((Reason::deserialize(&ours["reason"]).ok()?, ours["observedGeneration"].as_i64().unwrap_or_default()))
    }

    /// Returns the merge patch for `status`, or `None` if nothing differs. With `nodes` of `None`, the fields that
    /// describe the Nodes are not changed.
    pub(crate) fn diff(
        &self,
        conditions: &[Condition],
        nodes: Option<&DeclarationStatus>,
        generation: i64,
    ) -> Option<Value> {
        let mut patch = nodes.map_or_default(|status| self.schema.build_fields(status, generation));
        let conditions = self.merge_conditions(conditions);
        let has_same_fields = patch.is_null() || self.schema.hash_fields(&patch) == self.fields_hash;
        if has_same_fields && conditions == self.parse_conditions() {
            return None;
        }
        if self.schema.is_native() {
            patch["observedGeneration"] = generation.into();
        }
        let parent = if self.schema == StatusSchema::ClusterApiV1beta1 { &mut patch["v1beta2"] } else { &mut patch };
        parent["conditions"] = conditions.into();
        Some(patch)
    }

    fn parse_conditions(&self) -> Vec<Value> {
        serde_json::from_str(&self.conditions).unwrap_or_default()
    }

    fn merge_conditions(&self, desired: &[Condition]) -> Vec<Value> {
        let mut conditions = self.parse_conditions();
        let our_types: &[_] =
            if self.schema.is_native() { &[TAINTS_APPLIED, RECONCILING, STALLED] } else { &[TAINTS_APPLIED] };
        for &type_ in our_types {
            let index = conditions.iter().position(|condition| condition["type"] == type_);
            match (index, desired.iter().find(|condition| condition.type_ == type_)) {
                (Some(index), Some(new)) => {
                    let mut old = std::mem::replace(&mut conditions[index], json!(new));
                    if old["status"] == new.status {
                        conditions[index]["lastTransitionTime"] = old["lastTransitionTime"].take();
                    }
                }
                (None, Some(new)) => conditions.push(json!(new)),
                (Some(index), None) => drop(conditions.remove(index)),
                (None, None) => {}
            }
        }
        conditions
    }
}

impl StatusSchema {
    fn is_native(self) -> bool {
        matches!(self, Self::Machine | Self::Group)
    }

    /// Returns our fields other than the conditions.
    fn build_fields(self, status: &DeclarationStatus, generation: i64) -> Value {
        let observed_generation = Some(generation);
        match (self, status.node.as_ref().map(|name| NodeRef { name: name.to_string() })) {
            (Self::Machine, node_ref) => {
                let taints = status.taints.clone();
                let mut fields = json!(MachineStatus { node_ref, taints, observed_generation, conditions: Vec::new() });
                // A merge patch clears only the fields that it sets to null.
                for field in ["nodeRef", "taints"] {
                    fields[field] = fields[field].take();
                }
                fields
            }
            (Self::Group, _) => {
                let [nodes, up_to_date_nodes] = [status.node_count, status.up_to_date_count].map(|n| n.try_into().ok());
                json!(GroupStatus { nodes, up_to_date_nodes, observed_generation, conditions: Vec::new() })
            }
            // Cluster API never clears a nodeRef.
            (_, None) => Value::Null,
            (Self::ClusterApi, Some(node_ref)) => json!({"nodeRef": node_ref}),
            (Self::ClusterApiV1beta1, Some(NodeRef { name })) => {
                json!({"nodeRef": {"apiVersion": "v1", "kind": "Node", "name": name}})
            }
        }
    }

    fn hash_fields(self, status: &Value) -> u64 {
        let mut hasher = DefaultHasher::new();
        status["nodeRef"]["name"].hash(&mut hasher);
        if self.is_native() {
            ["taints", "nodes", "upToDateNodes", "observedGeneration"].map(|field| &status[field]).hash(&mut hasher);
        }
        hasher.finish()
    }
}
