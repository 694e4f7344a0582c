//! The applications that can run in the simulated cluster.

use chrono::TimeDelta;
use taintsync_api::{Effect, names};

use super::taint::Taint;

pub(crate) const NAMESPACE: &str = "apps";
/// The keys of the NoSchedule taints that every app tolerates.
pub(crate) const TOLERATED_KEYS: [&str; 3] = ["a", "b", "theirs"];

pub(crate) struct App {
    pub(crate) name: &'static str,
    /// The top controller of its Pods. `None` for a bare Pod.
    pub(crate) owner: Option<OwnerKind>,
    pub(crate) tolerates: Tolerates,
    /// The CPUs that each Pod requests.
    pub(crate) cpu_count: usize,
    pub(crate) min_ready: TimeDelta,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OwnerKind {
    DaemonSet,
    Deployment,
    ReplicaSet,
    StatefulSet,
    Job,
}

/// What an app tolerates besides `TOLERATED_KEYS`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tolerates {
    Nothing,
    /// The NoExecute taints with the value `x`.
    OneValue,
    /// Every NoExecute taint, with `tolerationSeconds`.
    Temporarily,
    /// The pending taints, so an evicted Pod can be rescheduled to the same Node.
    Pending,
    Everything,
}

const fn define_app(name: &'static str, owner: Option<OwnerKind>, tolerates: Tolerates) -> App {
    App { name, owner, tolerates, cpu_count: 1, min_ready: TimeDelta::zero() }
}

pub(crate) static APPS: [App; 10] = [
    App { cpu_count: 0, ..define_app("driver", Some(OwnerKind::DaemonSet), Tolerates::Everything) },
    define_app("budgeted", Some(OwnerKind::Deployment), Tolerates::Nothing),
    define_app("bare", None, Tolerates::Nothing),
    define_app("cycling", Some(OwnerKind::ReplicaSet), Tolerates::Pending),
    define_app("report", Some(OwnerKind::Job), Tolerates::Nothing),
    App { cpu_count: 2, ..define_app("db", Some(OwnerKind::StatefulSet), Tolerates::Nothing) },
    define_app("web", Some(OwnerKind::Deployment), Tolerates::Nothing),
    App { min_ready: TimeDelta::seconds(5), ..define_app("warmup", Some(OwnerKind::Deployment), Tolerates::Nothing) },
    define_app("team", Some(OwnerKind::ReplicaSet), Tolerates::OneValue),
    define_app("expiring", Some(OwnerKind::ReplicaSet), Tolerates::Temporarily),
];
pub(crate) const DRIVER: usize = 0;
pub(crate) const WITH_PDB: usize = 1;
pub(crate) const BARE: usize = 2;
pub(crate) const TOLERATES_PENDING: usize = 3;
pub(crate) const JOB: usize = 4;
pub(crate) const STATEFUL: usize = 5;

impl App {
    /// Returns true if its Pods can be scheduled to a Node with `taint`, and are never deleted by it.
    pub(crate) fn tolerates_permanently(&self, taint: &Taint) -> bool {
        match (self.tolerates, taint.id.effect) {
            (Tolerates::Everything, _) | (_, Effect::PreferNoSchedule) => true,
            (Tolerates::Pending, _) if taint.id.key == names::PENDING_TAINT => true,
            (_, Effect::NoSchedule) => TOLERATED_KEYS.contains(&taint.id.key),
            (tolerates, Effect::NoExecute) => tolerates == Tolerates::OneValue && taint.value == "x",
        }
    }

    pub(crate) fn is_deleted_by(&self, taint: &Taint) -> bool {
        taint.id.effect == Effect::NoExecute && !self.tolerates_permanently(taint)
    }

    /// Returns true if a built-in controller replaces an evicted Pod on another Node.
    pub(crate) fn is_replicated(&self) -> bool {
        matches!(self.owner, Some(OwnerKind::Deployment | OwnerKind::ReplicaSet | OwnerKind::StatefulSet))
    }
}
