//! Pods, their controllers and the PodDisruptionBudget, as the server stores them.

use super::{
    Name, Time,
    apps::{APPS, OwnerKind},
    store::Revision,
};
use crate::views::CachedView;

#[derive(Clone, Default)]
pub(crate) struct Pod {
    pub(crate) name: Name,
    pub(crate) uid: Name,
    pub(crate) version: u64,
    /// An index into `APPS`.
    pub(crate) app: usize,
    pub(crate) template_revision: usize,
    pub(crate) created_at: Time,
    pub(crate) created_revision: Revision,
    /// Empty until it is bound.
    pub(crate) node: Name,
    pub(crate) bound_at: Time,
    pub(crate) bound_revision: Revision,
    pub(crate) unschedulable_since: Option<Time>,
    pub(crate) phase: Phase,
    /// The Ready condition, which stays True while the Pod terminates.
    pub(crate) has_ready_condition: bool,
    pub(crate) ready_transition_at: Time,
    pub(crate) deletion_timestamp: Option<Time>,
    /// When the kubelet next changes it: starts it, completes it or removes it.
    pub(crate) kubelet_due_at: Time,
    /// It never becomes Ready or, if it is a Job's, never completes.
    pub(crate) is_stuck: bool,
    /// Set once the engine has evicted it.
    pub(crate) eviction: Option<EvictionRecord>,
    pub(crate) view: CachedView<Self>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
}

/// The drain for which a Pod was evicted. Invisible to the engine.
#[derive(Clone, Copy)]
pub(crate) struct EvictionRecord {
    /// The Node as the engine had observed it. It may have registered again since.
    pub(crate) node_uid: u64,
    pub(crate) taint_id: super::taint::TaintId,
    /// The term of the leader that sent the eviction.
    pub(crate) term: u64,
}

impl Pod {
    /// Returns true unless it has completed or is terminating.
    pub(crate) fn is_active(&self) -> bool {
        self.phase != Phase::Succeeded && self.deletion_timestamp.is_none()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.is_active() && self.has_ready_condition
    }

    pub(crate) fn is_available(&self, now: Time) -> bool {
        self.is_ready() && self.ready_transition_at + APPS[self.app].min_ready <= now
    }
}

/// A Deployment, a ReplicaSet or a StatefulSet.
#[derive(Clone)]
pub(crate) struct Controller {
    pub(crate) name: Name,
    pub(crate) kind: OwnerKind,
    pub(crate) app: usize,
    pub(crate) version: u64,
    pub(crate) generation: i64,
    pub(crate) replicas: usize,
    pub(crate) template_revision: usize,
    /// A ReplicaSet's `ReplicaFailure` condition.
    pub(crate) has_replica_failure: bool,
    pub(crate) view: CachedView<Self>,
}

/// Returns the name of the controller that directly owns the Pods of `app` at `template_revision`.
pub(crate) fn format_owner_name(app: usize, template_revision: usize) -> Name {
    match APPS[app].owner {
        Some(OwnerKind::Deployment) => format!("{}-r{template_revision}", APPS[app].name).into(),
        _ => APPS[app].name.into(),
    }
}

/// The PodDisruptionBudget of the app `WITH_PDB`.
#[derive(Clone, Default)]
pub(crate) struct Pdb {
    pub(crate) version: u64,
    pub(crate) generation: i64,
    pub(crate) max_unavailable: usize,
    pub(crate) status: PdbStatus,
    pub(crate) view: CachedView<Self>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PdbStatus {
    pub(crate) observed_generation: i64,
    pub(crate) expected_pods: usize,
    pub(crate) current_healthy: usize,
    pub(crate) desired_healthy: usize,
    pub(crate) disruptions_allowed: usize,
}

/// What a user has specified for an app, and what prevents its Pods from starting.
#[derive(Clone, Copy, Default)]
pub(crate) struct AppState {
    pub(crate) replicas: usize,
    pub(crate) template_revision: usize,
    /// No Pod that is created from now on becomes Ready.
    pub(crate) are_new_pods_stuck: bool,
    /// Admission refuses each new Pod.
    pub(crate) is_creation_refused: bool,
}
