//! Groups predicted evictions by workload, and predicts each workload's downtime.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use taintsync_core::{
    index::PodIndex,
    model::{Name, PodRole, TaintEviction},
};

use crate::inspect::{EvictionAction, PodEviction};

/// An eviction, and that of the same Pod without the files.
pub(super) struct ComparedEviction<'a> {
    pub(super) eviction: &'a PodEviction,
    baseline: Option<&'a PodEviction>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PodPlan {
    namespace: Name,
    name: Name,
    #[serde(flatten)]
    pub(super) outcome: PodOutcome,
    /// True if the baseline has the same outcome.
    pub(super) under_way: bool,
    /// True if it is running, and the baseline has no eviction for it.
    #[serde(skip)]
    pub(super) is_new: bool,
    #[serde(skip)]
    pub(super) newly_blocks: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "fate", content = "seconds", rename_all = "camelCase")]
pub(super) enum PodOutcome {
    Blocked,
    Deleted,
    Evicted,
    DeletedAfter(i64),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WorkloadPlan {
    pub(super) namespace: Name,
    pub(super) kind: String,
    pub(super) name: Name,
    pub(super) pods: Vec<Name>,
    #[serde(flatten)]
    pub(super) outcome: PodOutcome,
    pub(super) how: String,
    pub(super) loses_empty_dir: bool,
    pub(super) downtime: Option<Downtime>,
    pub(super) under_way: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Downtime {
    NoReadyPod,
    /// It loses Pods with nothing to limit how many.
    Unprotected,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PdbPlan {
    pub(super) namespace: Name,
    pub(super) name: Name,
    pub(super) allows: usize,
    /// Evictions wait for the PDB; deletions by the taint ignore it.
    pub(super) evicted_pods: usize,
    pub(super) deleted_pods: usize,
}

impl<'a> ComparedEviction<'a> {
    pub(super) fn new(eviction: &'a PodEviction, baseline: &HashMap<(&str, &str), &'a PodEviction>) -> Self {
        Self { eviction, baseline: baseline.get(&eviction.pod.key()).copied() }
    }

    pub(super) fn node(&self) -> &'a Name {
        &self.eviction.pod.node
    }

    fn is_in_progress(&self) -> bool {
        let PodEviction { action, taint_eviction, .. } = self.eviction;
        self.baseline.is_some_and(|other| other.action == *action && other.taint_eviction == *taint_eviction)
    }
}

impl From<&PodEviction> for PodOutcome {
    fn from(eviction: &PodEviction) -> Self {
        match (&eviction.action, eviction.taint_eviction) {
            (EvictionAction::Blocked(_), _) => Self::Blocked,
            (EvictionAction::ByTaint, TaintEviction::AfterSeconds(seconds)) => Self::DeletedAfter(seconds),
            (EvictionAction::ByTaint, _) => Self::Deleted,
            _ => Self::Evicted,
        }
    }
}

impl From<&ComparedEviction<'_>> for PodPlan {
    fn from(comparison @ &ComparedEviction { eviction, baseline }: &ComparedEviction<'_>) -> Self {
        Self {
            namespace: eviction.pod.namespace().clone(),
            name: eviction.pod.name.clone(),
            outcome: eviction.into(),
            under_way: comparison.is_in_progress(),
            is_new: baseline.is_none() && eviction.pod.is_active(),
            newly_blocks: eviction.is_blocked() && !baseline.is_some_and(PodEviction::is_blocked),
        }
    }
}

/// Sorts blocked workloads first, then those with downtime or data loss.
pub(super) fn plan_workloads(comparisons: &[ComparedEviction<'_>], pods: &PodIndex) -> Vec<WorkloadPlan> {
    let mut by_workload = BTreeMap::<_, Vec<_>>::new();
    for comparison in comparisons {
        let pod = &comparison.eviction.pod;
        by_workload.entry(pods.workload_of(pod).ok_or_else(|| pod.key())).or_default().push(comparison);
    }
    let mut plans = Vec::new();
    for comparisons in by_workload.values() {
        let downtime =
            predict_downtime(&comparisons.iter().map(|comparison| comparison.eviction).collect::<Vec<_>>(), pods);
        let mut groups = BTreeMap::<_, Vec<&PodEviction>>::new();
        for comparison in comparisons {
            let key = (comparison.is_in_progress(), comparison.eviction.describe());
            groups.entry(key).or_default().push(comparison.eviction);
        }
        for ((under_way, how), evictions) in groups {
            let (first, is_evicted) = (evictions[0], !evictions[0].is_blocked());
            let workload = pods.workload_of(&first.pod);
            let (kind, name) = workload.map_or(("Pod", &first.pod.name), |each| (each.kind.as_str(), &each.name));
            plans.push(WorkloadPlan {
                namespace: first.pod.namespace().clone(),
                kind: kind.into(),
                name: name.clone(),
                pods: evictions.iter().map(|each| each.pod.name.clone()).collect(),
                outcome: first.into(),
                how,
                loses_empty_dir: is_evicted && evictions.iter().any(|each| each.pod.template.has_empty_dir),
                downtime: if is_evicted { downtime } else { None },
                under_way,
            });
        }
    }
    plans.sort_by_key(|plan| (plan.outcome != PodOutcome::Blocked, plan.downtime.is_none(), !plan.loses_empty_dir));
    plans
}

fn predict_downtime(evictions: &[&PodEviction], pods: &PodIndex) -> Option<Downtime> {
    let evicted = || evictions.iter().filter(|each| !each.is_blocked() && each.pod.is_active());
    let first = evicted().next()?;
    let ready = match pods.workload_of(&first.pod) {
        Some(workload) => pods.pods_of(workload).filter(|pod| pod.is_ready()).count(),
        None => usize::from(first.pod.is_ready()),
    };
    // The drain waits for replacements, and leaves a workload that wants several Pods its last available one.
    let keeps_one_available = |each: &PodEviction| {
        each.paced_workload
            .as_ref()
            .and_then(|workload| pods.controller(workload))
            .is_some_and(|view| view.replicas > 1)
    };
    let may_evict_last_pod = |each: &&PodEviction| match each.action {
        _ if keeps_one_available(each) => false,
        EvictionAction::WithinPdb(_) => each.list_pdbs(pods).all(|pdb| {
            // The PDB may select other workloads too, whose Pods count as healthy.
            usize::try_from(pdb.current_healthy - pdb.desired_healthy).is_ok_and(|spare| spare >= ready)
        }),
        _ => true,
    };
    let evicted_ready = || evicted().filter(|each| each.pod.is_ready());
    if ready > 0 && evicted_ready().count() == ready && evicted_ready().any(may_evict_last_pod) {
        return Some(Downtime::NoReadyPod);
    }
    // A DaemonSet is expected to lose its Pods on Nodes that it does not tolerate, unless it has a PDB.
    let is_unprotected = |each: &&PodEviction| {
        (each.may_be_rescheduled || matches!(each.action, EvictionAction::ByTaint | EvictionAction::AtOnce))
            && (each.pod.role != PodRole::Daemon || each.list_pdbs(pods).next().is_some())
    };
    evicted().any(is_unprotected).then_some(Downtime::Unprotected)
}

pub(super) fn find_limiting_pdbs(evictions: &[PodEviction], pods: &PodIndex) -> Vec<PdbPlan> {
    let mut plans = BTreeMap::new();
    for eviction in evictions.iter().filter(|each| !each.is_blocked()) {
        for pdb in eviction.list_pdbs(pods) {
            let plan = plans.entry((&pdb.namespace, &pdb.name)).or_insert_with(|| PdbPlan {
                namespace: pdb.namespace.clone(),
                name: pdb.name.clone(),
                allows: pdb.disruptions_allowed.try_into().unwrap_or(0),
                evicted_pods: 0,
                deleted_pods: 0,
            });
            *(if eviction.action == EvictionAction::ByTaint {
                &mut plan.deleted_pods
            } else {
                &mut plan.evicted_pods
            }) += 1;
        }
    }
    plans.into_values().filter(|plan| plan.evicted_pods + plan.deleted_pods > plan.allows).collect()
}

impl WorkloadPlan {
    pub(super) fn count_distinct<'a>(plans: impl Iterator<Item = &'a Self>) -> usize {
        plans.map(|plan| (&plan.namespace, &plan.kind, &plan.name)).collect::<BTreeSet<_>>().len()
    }
}
