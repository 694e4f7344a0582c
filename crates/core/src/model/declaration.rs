use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use internment::ArcIntern;
use kube::core::{Selector, SelectorExt};
use taintsync_api::{AbsentTaint, Effect, Kind, Lift, MachineTaint, reserved::OUT_OF_SERVICE, v1beta2::Rollout};

use super::{
    diagnostic::FreezeCause,
    metadata::Name,
    node::NodeView,
    object_ref::{ObjectRef, Origin},
    taint::TaintId,
};

/// The taints that one object declares and the Nodes that it selects, whatever its kind and API group.
#[derive(Clone, Debug, PartialEq)]
pub struct Declaration {
    pub id: ObjectRef,
    /// Of two declarations of the same kind, the older has priority.
    pub created_at: DateTime<Utc>,
    /// Interned, because the Machines of a set mostly have the same labels.
    pub labels: ArcIntern<BTreeMap<String, String>>,
    /// The MachineSet or MachineDeployment that controls it.
    pub owner: Option<ObjectRef>,
    /// A member whose revision is lower than its group's is outdated.
    pub revision: Option<u64>,
    pub target: NodeTarget,
    pub state: DeclarationState,
    pub taints: Vec<MachineTaint>,
    pub taint_source: TaintSource,
    pub absent_taints: Vec<AbsentTaint>,
    pub lift: Vec<Lift>,
    /// `None` if its NoExecute taints are set without a drain.
    pub drain: Option<DrainSettings>,
    pub external_manager: Option<ExternalManager>,
}

/// The Nodes that a declaration selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeTarget {
    /// One Node. Every field that is set must match; if neither is set, no Node matches.
    Node { name: Option<String>, provider_id: Option<String> },
    /// The Nodes of the declarations that it owns, and of those without an owner that match the selector.
    Members(Option<Selector>),
    /// The Nodes with matching labels.
    Nodes(Selector),
    /// The Nodes with these providerIDs.
    ProviderIds(BTreeSet<String>),
    /// The object is too malformed to determine its Nodes.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeclarationState {
    Active,
    /// Its Nodes are not drained, but are otherwise reconciled.
    DrainPaused,
    /// It adds and removes no taint, and its Nodes are frozen.
    Frozen(FreezeCause),
}

/// Where [`Declaration::taints`] comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaintSource {
    /// The object's own list. A Node gets the union of the lists of all declarations that select it.
    Own,
    /// The object does not mention taints, so it is no reason to start managing a Node.
    Unspecified,
    /// The owner's template is copied into the list, and a Node gets only its Machine's list. The string is the
    /// [`taint_id_list`](super::taint_id_list) of the entries that are copies.
    CopiedFromOwner(String),
}

/// How a declaration's Nodes are drained for its NoExecute taints.
#[derive(Clone, Debug, PartialEq)]
pub struct DrainSettings {
    /// The Nodes of one group share `maxEvictingNodes`. `None` groups all Machines that declare the same taint ID.
    pub group: Option<Name>,
    pub rollout: Rollout,
}

/// Another controller that sets taints on the declaration's Nodes from the same object, as Cluster API does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExternalManager {
    /// The taints that it manages or is about to. They are never removed.
    pub taints: Vec<MachineTaint>,
    /// Whether it removes its startup taint by overwriting all of `spec.taints`, which can erase ours.
    pub overwrites_taints: bool,
}

impl NodeTarget {
    /// Returns true if it selects `node` directly, not through members.
    pub(crate) fn matches(&self, node: &NodeView) -> bool {
        match self {
            Self::Node { name: None, provider_id: None } | Self::Members(_) | Self::Unknown => false,
            Self::Node { name, provider_id } => {
                name.as_deref().is_none_or(|name| name == &*node.name)
                    && (provider_id.is_none() || *provider_id == node.provider_id)
            }
            Self::Nodes(selector) => selector.matches(&node.labels),
            Self::ProviderIds(ids) => node.provider_id.as_ref().is_some_and(|id| ids.contains(id)),
        }
    }

    pub(crate) fn provider_ids(&self) -> impl Iterator<Item = &String> {
        let (one, many) = match self {
            Self::Node { provider_id, .. } => (provider_id.as_ref(), None),
            Self::ProviderIds(ids) => (None, Some(ids)),
            _ => (None, None),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

impl DrainSettings {
    /// Each group kind is its own drain group.
    pub(crate) fn new(id: &ObjectRef, rollout: Rollout) -> Self {
        Self { group: (id.kind != Kind::Machine).then(|| id.to_string().into()), rollout }
    }
}

impl Declaration {
    /// An active declaration without taints.
    pub fn new(id: ObjectRef, target: NodeTarget) -> Self {
        Self {
            id,
            created_at: DateTime::<Utc>::MAX_UTC,
            labels: ArcIntern::default(),
            owner: None,
            revision: None,
            target,
            state: DeclarationState::Active,
            taints: Vec::new(),
            taint_source: TaintSource::Own,
            absent_taints: Vec::new(),
            lift: Vec::new(),
            drain: None,
            external_manager: None,
        }
    }

    /// A Machine for the Node `node_name`.
    pub fn machine(node_name: &str, taints: Vec<MachineTaint>) -> Self {
        let id = ObjectRef { kind: Kind::Machine, origin: Origin::Taintsync, name: node_name.into() };
        Self { taints, ..Self::new(id, NodeTarget::Node { name: Some(node_name.into()), provider_id: None }) }
    }

    pub fn freeze_cause(&self) -> Option<&FreezeCause> {
        if let DeclarationState::Frozen(cause) = &self.state { Some(cause) } else { None }
    }

    pub fn is_frozen(&self) -> bool {
        self.freeze_cause().is_some()
    }

    /// Returns true if any of `taints`, `absentTaints` and `lift` has an entry.
    pub fn declares_anything(&self) -> bool {
        !self.taints.is_empty() || !self.absent_taints.is_empty() || !self.lift.is_empty()
    }

    pub fn declares(&self, taint_id: TaintId<'_>) -> bool {
        self.taints.iter().any(|taint| TaintId::from(taint) == taint_id)
    }

    pub(crate) fn declares_absent(&self, taint_id: TaintId<'_>) -> bool {
        self.absent_taints.iter().any(|absent| absent.names(taint_id.key, taint_id.effect))
    }

    /// See [`TaintSource::CopiedFromOwner`].
    pub fn copied_taint_ids(&self) -> Option<&str> {
        if let TaintSource::CopiedFromOwner(ids) = &self.taint_source { Some(ids) } else { None }
    }

    /// Returns the name of the drain group for `taint_id`, or `None` if that taint is set without a drain.
    pub(crate) fn drain_group(&self, taint_id: TaintId<'_>) -> Option<Name> {
        // An administrator sets out-of-service on a dead Node, to delete its Pods at once.
        if taint_id.effect != Effect::NoExecute || taint_id.key == OUT_OF_SERVICE {
            return None;
        }
        Some(self.drain.as_ref()?.group.clone().unwrap_or_else(|| format!("Machines with {taint_id}").into()))
    }

    /// Returns true if this group owns or selects `member`.
    pub(crate) fn has_member(&self, member: &Self) -> bool {
        match (&member.owner, &self.target) {
            (Some(owner), _) => *owner == self.id,
            (None, NodeTarget::Members(Some(selector))) => {
                self.id.origin.is_same_api(member.id.origin) && selector.matches(&member.labels)
            }
            (None, _) => false,
        }
    }

    /// Returns true if both select the same Nodes and are members of the same groups.
    pub(crate) fn has_same_selection(&self, other: &Self) -> bool {
        (&self.target, &self.owner, &self.labels, self.is_frozen())
            == (&other.target, &other.owner, &other.labels, other.is_frozen())
    }

    /// Returns true for two versions of a MachinePool that differ only in which Nodes they select.
    pub(crate) fn differs_only_in_nodes(&self, other: &Self) -> bool {
        let without_target = |declaration: &Self| Self { target: NodeTarget::Unknown, ..declaration.clone() };
        // Two Nodes with one providerID are ambiguous for a `providerIDList`, but not for a `nodeSelector`.
        let is_same_variant = std::mem::discriminant(&self.target) == std::mem::discriminant(&other.target);
        self.id.kind == Kind::MachinePool && is_same_variant && without_target(self) == without_target(other)
    }
}
