//! A declaration as the server stores it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde_json::Value;
use taintsync_api::{Kind, names};

use super::{Name, Time, taint::TaintId};
use crate::views::CachedView;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DeclarationId {
    pub(crate) kind: Kind,
    pub(crate) name: Name,
}

impl fmt::Display for DeclarationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.as_str(), self.name)
    }
}

#[derive(Clone)]
pub(crate) struct Declaration {
    pub(crate) id: DeclarationId,
    pub(crate) uid: u64,
    pub(crate) created: Time,
    pub(crate) generation: i64,
    /// The value of its own label, which groups select.
    pub(crate) group: &'static str,
    pub(crate) is_paused: bool,
    pub(crate) spec: Spec,
    pub(crate) status: Value,
    pub(crate) version: u64,
    pub(crate) view: CachedView<Self>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Spec {
    pub(crate) target: Target,
    pub(crate) taint_specs: BTreeMap<TaintId, TaintSpec>,
    pub(crate) lift: Option<Lift>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    NodeName(Name),
    ProviderId(Name),
    ProviderIds(BTreeSet<Name>),
    NodesIn(&'static str),
    MembersIn(&'static str),
}

/// What a declaration specifies for one taint ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaintSpec {
    Always(&'static str),
    Once,
    Absent,
}

/// The condition on which the driver's taint is lifted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lift {
    DaemonSet,
    Label,
    LabelAndDaemonSet,
}

/// `spec.rollout`, which all declarations of one run share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rollout {
    /// The strategy is `Paced` if this is true, and otherwise `BudgetsOnly`.
    pub(crate) is_paced: bool,
    pub(crate) max_evicting_nodes: usize,
    pub(crate) has_capacity_check: bool,
    pub(crate) progress_deadline_seconds: u32,
    pub(crate) cordons: bool,
}

impl Declaration {
    pub(crate) fn declares_always(&self, taint_id: TaintId) -> bool {
        matches!(self.spec.taint_specs.get(&taint_id), Some(TaintSpec::Always(_)))
    }

    /// Returns true if the status is `Applied` for the current generation.
    pub(crate) fn is_reported_applied(&self) -> bool {
        self.applied_condition().is_some_and(|condition| {
            condition["status"] == "True" && condition["observedGeneration"] == self.generation
        })
    }

    pub(crate) fn applied_condition(&self) -> Option<&Value> {
        self.status["conditions"].as_array()?.iter().find(|condition| condition["type"] == names::TAINTS_APPLIED)
    }
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, generation, group, spec: Spec { target, taint_specs, lift, .. }, .. } = self;
        write!(f, "{id} generation {generation} in {group}, {target:?}, lift {lift:?}")?;
        taint_specs.iter().try_for_each(|(taint_id, taint_spec)| write!(f, ", {taint_id} {taint_spec:?}"))?;
        f.write_str(if self.is_paused { ", paused" } else { "" })
    }
}
