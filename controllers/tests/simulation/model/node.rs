//! A Node as the server stores it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde_json::{Value, json};

use super::{
    Name, Time,
    apps::App,
    store::Revision,
    taint::{DRAINING, QUEUED, Taint, TaintId},
};
use crate::views::CachedView;

/// A Node that no declaration selects, so that evicted Pods can be rescheduled.
pub(crate) const SPARE: &str = "spare";
/// The label by which pools select Nodes, and groups their members.
pub(crate) const GROUP_LABEL: &str = "group";
/// The label that a `lift` can wait for.
pub(crate) const TESTED_LABEL: &str = "tested";
/// The allocatable CPUs of a Node on which all Pods fit together.
pub(crate) const AMPLE_CPU_COUNT: usize = 64;

#[derive(Clone, Default)]
pub(crate) struct Node {
    pub(crate) name: Name,
    pub(crate) uid: u64,
    pub(crate) version: u64,
    pub(crate) created_at: Time,
    pub(crate) labels: BTreeMap<&'static str, &'static str>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) taints: Vec<Taint>,
    pub(crate) cordon: Option<CordonOwner>,
    pub(crate) is_ready: bool,
    pub(crate) cpu_count: usize,
    /// The one-time taints that the engine has added, regardless of the annotations.
    pub(crate) added_one_time_taints: BTreeSet<TaintId>,
    /// The `node_list_id` of the leader that last patched it.
    pub(crate) writer_node_list_id: u64,
    /// The oldest revision that the engine had observed when it last started a drain on it.
    pub(crate) drain_start_revision: Revision,
    pub(crate) view: CachedView<Self>,
}

/// Who has set `spec.unschedulable`. Invisible to the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CordonOwner {
    Engine,
    User,
}

pub(crate) fn format_provider_id(node: &str) -> String {
    format!("metal://{node}")
}

impl Node {
    pub(crate) fn find_taint(&self, taint_id: TaintId) -> Option<&Taint> {
        self.taints.iter().find(|taint| taint.id == taint_id)
    }

    pub(crate) fn has_taint(&self, taint_id: TaintId) -> bool {
        self.find_taint(taint_id).is_some()
    }

    pub(crate) fn has_taint_value(&self, taint_id: TaintId, value: &str) -> bool {
        self.find_taint(taint_id).is_some_and(|taint| taint.value == value)
    }

    pub(crate) fn remove_taint(&mut self, taint_id: TaintId) {
        self.taints.retain(|taint| taint.id != taint_id);
    }

    /// Returns true if it has the engine's taints, or its cordon, for a drain. With `cordon: true`, a Node that a user
    /// has cordoned can be draining too.
    pub(crate) fn is_draining(&self) -> bool {
        self.has_taint(QUEUED) && (self.has_taint(DRAINING) || self.cordon == Some(CordonOwner::Engine))
    }

    /// Returns true if a new Pod of `app` can be bound to it, given enough free CPUs.
    pub(crate) fn admits(&self, app: &App) -> bool {
        self.is_ready && self.cordon.is_none() && self.taints.iter().all(|taint| app.tolerates_permanently(taint))
    }

    /// Returns the fields that a patch can test or set. Empty ones are omitted, as the API server does.
    pub(crate) fn to_patchable_json(&self) -> Value {
        let mut json =
            json!({"metadata": {"uid": self.uid.to_string(), "resourceVersion": self.version.to_string()}, "spec": {}});
        if !self.labels.is_empty() {
            json["metadata"]["labels"] = json!(self.labels);
        }
        if !self.annotations.is_empty() {
            json["metadata"]["annotations"] = json!(self.annotations);
        }
        if !self.taints.is_empty() {
            json["spec"]["taints"] = self.taints.iter().map(Taint::to_json).collect();
        }
        if self.cordon.is_some() {
            json["spec"]["unschedulable"] = true.into();
        }
        json
    }

    /// Returns the Node after a JSON Patch of the engine, or `None` if a `test` fails. A test against null passes for a
    /// missing field.
    pub(crate) fn apply_patch(&self, patch: &Value, runs_tests: bool) -> Option<Self> {
        let mut json = self.to_patchable_json();
        for operation in patch.as_array().unwrap() {
            let path = operation["path"].as_str().unwrap().split('/').skip(1);
            let field = path.fold(&mut json, |parent, name| &mut parent[name.replace("~1", "/")]);
            if operation["op"] != "test" {
                *field = operation["value"].clone();
            } else if runs_tests && *field != operation["value"] {
                return None;
            }
        }
        let annotations = json["metadata"]["annotations"].as_object().into_iter().flatten();
        Some(Self {
            annotations: annotations.filter_map(|(key, text)| Some((key.clone(), text.as_str()?.into()))).collect(),
            taints: json["spec"]["taints"].as_array().into_iter().flatten().map(Taint::from_json).collect(),
            cordon: (json["spec"]["unschedulable"] == true).then(|| self.cordon.unwrap_or(CordonOwner::Engine)),
            ..self.clone()
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, uid, labels, cpu_count, .. } = self;
        let taints: Vec<_> = self.taints.iter().map(ToString::to_string).collect();
        write!(f, "{name}({uid}) {labels:?} {cpu_count} CPUs [{}]", taints.join(" "))?;
        if !self.is_ready {
            f.write_str(" NotReady")?;
        }
        if let Some(owner) = self.cordon {
            write!(f, " cordoned by {owner:?}")?;
        }
        self.annotations
            .iter()
            .filter_map(|(key, text)| Some((key.strip_prefix("taintsync.dev/")?, text)))
            .try_for_each(|(name, text)| write!(f, " {name}<{text}>"))
    }
}
