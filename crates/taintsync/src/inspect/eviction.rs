//! Predicts what new NoExecute taints do to Pods, with the controller's own Pod filters and capacity check.

use std::{borrow::Cow, sync::Arc};

use chrono::Utc;
use taintsync_api::{Effect, v1beta2::Strategy};
use taintsync_core::{
    Taint,
    drain::{Blocker, Capacity, Destinations, EvictionTerms, PodAction, PodContext, classify_pod},
    index::{ClusterIndex, PodIndex, WorkloadReader},
    model::{Name, NodeView, Pdb, PodPhase, PodView, TaintEviction, Workload},
};

use super::forecast::{NodeForecast, NodeForecasts};

/// A Pod that does not tolerate a taint that its Node is to get.
pub(crate) struct PodEviction {
    pub(crate) pod: Arc<PodView>,
    pub(crate) action: EvictionAction,
    pub(crate) taint_eviction: TaintEviction,
    /// Its workload, if that is paced.
    pub(crate) paced_workload: Option<Workload>,
    /// The scheduler ignores `tolerationSeconds`, so it may put the replacement on a tainted Node, where Kubernetes
    /// deletes it.
    pub(crate) may_be_rescheduled: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) enum EvictionAction {
    ByTaint,
    WithinPdb(Name),
    OneAtATime,
    AtOnce,
    /// With a phrase that follows the Pod's name.
    Blocked(String),
}

/// Returns the evictions in Node order, or none while a lookup is pending or has failed.
pub(crate) fn predict_evictions(
    index: &ClusterIndex,
    forecasts: &NodeForecasts,
    reader: &dyn WorkloadReader,
) -> Vec<PodEviction> {
    let has_affected_pod = |(node, forecast): &(&Name, &NodeForecast)| {
        let is_affected = |pod: &Arc<PodView>| forecast.no_execute_taints.iter().any(|(it, _)| pod.is_deleted_by(it));
        !forecast.no_execute_taints.is_empty()
            && reader.list_pods_on(node, None).unwrap_or_default().iter().any(is_affected)
    };
    let affected: Vec<_> = forecasts.iter().filter(has_affected_pod).collect();
    let Some(Ok(pods)) = affected.first().map(|_| reader.pod_index()) else { return Vec::new() };
    let index = apply_unpaced_changes(index, forecasts);
    let destinations = Destinations::new(&index);
    // The Nodes use up the capacity in the order in which they would drain.
    let mut capacity = Capacity::new(&index, &destinations, pods);
    let mut nodes: Vec<_> = affected.into_iter().filter_map(|(name, it)| Some((index.node(name)?, it))).collect();
    nodes.sort_by_key(|(node, _)| node.created_at);
    let mut evictions: Vec<_> =
        nodes.into_iter().flat_map(|(node, it)| predict_for_node(node, it, &index, pods, &mut capacity)).collect();
    evictions.sort_by(|one, other| one.pod.node.cmp(&other.pod.node));
    evictions
}

/// A Node that gets no NoExecute taint changes at once, and may become a destination for evicted Pods.
fn apply_unpaced_changes<'a>(index: &'a ClusterIndex, forecasts: &NodeForecasts) -> Cow<'a, ClusterIndex> {
    let mut changed = Cow::Borrowed(index);
    for (name, forecast) in
        forecasts.iter().filter(|(_, each)| each.no_execute_taints.is_empty() && !each.changes.is_empty())
    {
        if let Some((node, after)) = index.node(name).zip(forecast.after.clone()) {
            changed.to_mut().insert_node(node.with_managed_fields(after));
        }
    }
    changed
}

fn predict_for_node<'a>(
    node: &NodeView,
    forecast: &NodeForecast,
    index: &ClusterIndex,
    pods: &'a PodIndex,
    capacity: &mut Capacity<'a>,
) -> Vec<PodEviction> {
    let desired = index.compute_desired_state(node);
    let final_taints = desired.list_always_taints();
    let (mut evictions, mut to_place, mut forced, mut has_blocker) = (Vec::new(), Vec::new(), Vec::new(), false);
    for pod in pods.pods_on(&node.name).iter().filter(|pod| pod.is_bound() && pod.deletion_timestamp.is_none()) {
        // Of several taints, the one with the least cautious strategy evicts the Pod.
        let deleting = forecast.no_execute_taints.iter().filter(|(taint, _)| pod.is_deleted_by(taint));
        let Some((taint, strategy)) =
            deleting.max_by_key(|(taint, strategy)| (strategy, std::cmp::Reverse(pod.predict_eviction([taint]))))
        else {
            continue;
        };
        let action = desired.paced_taint(taint.id()).map_or(PodAction::Skip, |paced| {
            let (rollout, final_taints, now) = (&paced.rollout, &final_taints[..], Utc::now());
            classify_pod(&PodContext {
                pod,
                taint,
                final_taints,
                rollout,
                pods,
                had_own_pdb: false,
                is_disrupted: false,
                now,
            })
        });
        let action = match action {
            PodAction::Evict(terms) if terms.needs_capacity => {
                capacity.check(pod).map_or_else(|error| PodAction::Block(Blocker::NoCapacity(error)), |_| action)
            }
            _ => action,
        };
        let mut paced_workload = None;
        has_blocker |= matches!(action, PodAction::Block(_));
        if let PodAction::Evict(terms) = &action {
            to_place.extend(terms.needs_capacity.then_some(&**pod));
            paced_workload = terms.workload.cloned();
            forced.extend(terms.is_forced.then_some(&**pod));
        }
        let allows_scheduling = |taint: &Taint| taint.effect == Effect::PreferNoSchedule || pod.tolerates(taint);
        let may_be_rescheduled = matches!(action, PodAction::Evict(_))
            && pod.controller().is_some()
            && forecast.get_final_taints(node).iter().all(allows_scheduling);
        let (action, taint_eviction) = (to_eviction_action(action, pod, *strategy), pod.predict_eviction([taint]));
        evictions.push(PodEviction { pod: pod.clone(), action, taint_eviction, paced_workload, may_be_rescheduled });
    }
    if !has_blocker
        && let Err((unplaceable, fit_error)) = capacity.place_all(&forced, to_place)
        && let Some(eviction) = evictions.iter_mut().find(|each| each.pod.uid == unplaceable.uid)
    {
        eviction.action = EvictionAction::Blocked(Blocker::NoCapacity(fit_error).to_string());
    }
    evictions
}

fn to_eviction_action(action: PodAction<'_>, pod: &PodView, strategy: Strategy) -> EvictionAction {
    match action {
        PodAction::Ignore | PodAction::Skip | PodAction::WaitDeleted => EvictionAction::ByTaint,
        PodAction::WaitCompleted { reason, .. } => {
            EvictionAction::Blocked(format!("{reason}, and is left to complete"))
        }
        PodAction::Block(blocker) => EvictionAction::Blocked(blocker.to_string()),
        PodAction::Evict(EvictionTerms { pdb: Some(pdb), .. }) => EvictionAction::WithinPdb(pdb.name.clone()),
        PodAction::Evict(_) if strategy == Strategy::Paced && pod.controller().is_some() => EvictionAction::OneAtATime,
        PodAction::Evict(_) => EvictionAction::AtOnce,
    }
}

impl PodEviction {
    pub(crate) fn is_blocked(&self) -> bool {
        matches!(self.action, EvictionAction::Blocked(_))
    }

    pub(crate) fn list_pdbs<'a>(&'a self, pods: &'a PodIndex) -> impl Iterator<Item = &'a Pdb> {
        // Matching every selector in the namespace is slow, so it is skipped if the action shows that none matches.
        let may_have_pdb =
            !matches!(self.action, EvictionAction::OneAtATime | EvictionAction::AtOnce) && self.pod.is_active();
        may_have_pdb.then(|| pods.pdbs_of(&self.pod)).into_iter().flatten()
    }

    /// Returns a phrase to follow the Pod's name.
    pub(crate) fn describe(&self) -> String {
        let mut suffix = match self.taint_eviction {
            TaintEviction::AfterSeconds(seconds) => format!(", after a toleration of {seconds} s"),
            TaintEviction::Immediate | TaintEviction::Never => String::new(),
        };
        if self.may_be_rescheduled {
            suffix += "; a replacement can be rescheduled there and deleted by the taint, unless you declare a \
                      NoSchedule taint too";
        }
        match &self.action {
            EvictionAction::ByTaint if self.pod.phase == PodPhase::Finished => {
                format!("finished, and deleted with its logs by the taint{suffix}")
            }
            EvictionAction::ByTaint => format!("deleted by the taint regardless of PDBs{suffix}"),
            EvictionAction::WithinPdb(pdb) => format!("evicted within PDB {pdb}{suffix}"),
            EvictionAction::OneAtATime => format!("evicted one at a time{suffix}"),
            EvictionAction::AtOnce => format!("evicted with no PDB{suffix}"),
            EvictionAction::Blocked(reason) => format!("blocked: it {reason}"),
        }
    }
}
