//! When a StatefulSet would not recreate an evicted Pod, or would recreate it from a broken revision.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};

use crate::{
    index::PodIndex,
    model::{PodView, WorkloadKind, WorkloadView},
};

/// Another Pod of the same StatefulSet that must be available first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AwaitedSibling {
    pub(super) name: String,
    pub(super) reason: SiblingReason,
    /// Since when it has been unready. `None` if it is Ready, or is being recreated.
    pub(super) unready_since: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SiblingReason {
    /// With `OrderedReady`, a Pod is created only once those with lower ordinals are available.
    Predecessor,
    /// It has the revision that the evicted Pod would get, which may be broken.
    NewRevision,
}

/// `is_evicted` covers the evictions that the watch has not delivered.
pub(super) fn find_awaited_sibling(
    pod: &PodView,
    pods: &PodIndex,
    is_evicted: impl Fn(&PodView) -> bool,
    now: DateTime<Utc>,
) -> Option<AwaitedSibling> {
    let controller = pod.controller().filter(|controller| controller.kind == WorkloadKind::StatefulSet)?;
    let (set, ordinal) = (pods.controller(controller)?, parse_ordinal(pod)?);
    let siblings: BTreeMap<_, _> =
        pods.pods_of(controller).filter_map(|sibling| Some((parse_ordinal(sibling)?, &**sibling))).collect();
    let is_available =
        |sibling: &PodView| !is_evicted(sibling) && set.available_at(sibling).is_some_and(|at| at <= now);
    let describe = |ordinal: usize, reason| AwaitedSibling {
        name: format!("{}/{}-{ordinal}", set.namespace, set.name),
        reason,
        unready_since: siblings
            .get(&ordinal)
            .filter(|it| it.is_active() && !it.is_ready())
            .map(|it| it.readiness_changed_at),
    };
    let mut predecessors = set.first_ordinal..if set.is_ordered { ordinal } else { 0 };
    if let Some(earlier) = predecessors.find(|earlier| !siblings.get(earlier).is_some_and(|it| is_available(it))) {
        return Some(describe(earlier, SiblingReason::Predecessor));
    }
    let keeps_revision = has_update_revision(pod, set) || ordinal < set.first_ordinal + set.partition;
    let is_broken = |sibling: &PodView| has_update_revision(sibling, set) && sibling.is_active() && !sibling.is_ready();
    let (&updated, _) = siblings.iter().find(|(_, sibling)| pod.is_ready() && !keeps_revision && is_broken(sibling))?;
    Some(describe(updated, SiblingReason::NewRevision))
}

fn parse_ordinal(pod: &PodView) -> Option<usize> {
    pod.name.rsplit_once('-')?.1.parse().ok()
}

fn has_update_revision(pod: &PodView, set: &WorkloadView) -> bool {
    set.update_revision.is_some() && pod.template.labels.get("controller-revision-hash") == set.update_revision.as_ref()
}
