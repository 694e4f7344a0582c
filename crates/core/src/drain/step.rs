//! The next step of a draining Node: evict, wait, set the taint, or release the Node.

use std::collections::BTreeSet;

use chrono::TimeDelta;
use taintsync_api::Effect;

use super::{
    annotation::BackoffCause,
    context::{AwaitedReplacement, DrainContext, RemainingPods},
    disruption::Disruption,
    message::{Wait, describe_blockers},
    pacing::{EvictionBatch, choose_evictions},
    pod_filter::PodAction,
    state::Progress,
};
use crate::{
    index::{LookupError, WorkloadReader},
    model::{Cause, Name, PodPhase, PodRole, PodView, Workload},
};

/// How long the taint waits for the evicted Pods' volumes to leave `status.volumesInUse`.
const VOLUME_TIMEOUT: TimeDelta = TimeDelta::minutes(5);
/// How soon the last list is checked again if it has a Pod that the cache lacks.
const RELIST_DELAY: TimeDelta = TimeDelta::seconds(1);

pub(super) enum Step {
    Continue(EvictionBatch, Cause),
    SetTaint,
    Release(Release),
}

pub(super) enum Release {
    Blocked(Cause),
    ReplacementFailed(Workload, BackoffCause),
    DaemonSetPodDeleted(Workload),
}

pub(super) fn choose_step<'a>(
    context: DrainContext<'a>,
    progress: &mut Progress,
    previously_planned: &'a [Disruption],
    reader: &'a dyn WorkloadReader,
) -> Step {
    let (node, taint) = (&context.request.node.name, context.taint);
    let remaining = context.classify_pods(context.health.pods.pods_on(node), Some(progress));
    let replacements = context.list_awaited_replacements();
    if let Some(release) = find_release(context, &remaining, &replacements) {
        return Step::Release(release);
    }
    let (batch, mut waits) = choose_evictions(context, &remaining, progress.started_at, previously_planned);
    // While a replacement is awaited, it may still free capacity or satisfy an affinity.
    let lacks_capacity = replacements.is_empty() && waits.iter().any(|wait| matches!(wait, Wait::Capacity(..)));
    if let Some(blocker) = lacks_capacity.then(|| context.find_unplaceable_pod(&remaining)).flatten() {
        return Step::Release(Release::Blocked(describe_blockers(node, taint, &[blocker])));
    }
    waits.extend(remaining.awaited.iter().map(|(_, wait)| wait.clone()));
    waits.extend(replacements.iter().map(|each| each.wait.clone()));
    if let Some(daemon_set) = track_daemon_sets(context, progress).filter(|_| !waits.is_empty()) {
        return Step::Release(Release::DaemonSetPodDeleted(daemon_set));
    }
    track_pods(context, progress, &remaining, &batch);
    track_progress(context, progress, &remaining, &waits);

    let is_past_deadline = context.timer.check_or_schedule(progress.deadline(context.paced.rollout.progress_deadline));
    let awaits_only_completion = remaining.find_completion_wait().is_some()
        && waits.iter().all(|wait| matches!(wait, Wait::Completion(..) | Wait::EarlierStage(_)));
    progress.is_stalled = !waits.is_empty() && replacements.is_empty() && (is_past_deadline || awaits_only_completion);

    let wait = waits.into_iter().min_by_key(Wait::severity);
    let Some(wait) =
        wait.or_else(|| await_volumes(context, progress)).or_else(|| await_last_list(context, progress, reader))
    else {
        return Step::SetTaint;
    };
    let cause = if is_past_deadline {
        let subject = format!("Node {node} is past rollout.progressDeadlineSeconds in its drain for {taint}");
        Cause::DrainBlocked(format!("{subject}, and waits for {wait}"))
    } else {
        wait.to_cause(format_args!("Node {node} is draining for {taint}, and"))
    };
    Step::Continue(batch, cause)
}

fn find_release(
    context: DrainContext<'_>,
    remaining: &RemainingPods<'_>,
    replacements: &[AwaitedReplacement<'_>],
) -> Option<Release> {
    if let Some(timed_out) = replacements.iter().find(|each| each.has_scheduling_timed_out) {
        let workload = context.health.pods.top_controller(&timed_out.disruption.record.workload);
        Some(Release::ReplacementFailed(workload.clone(), BackoffCause::Unschedulable))
    } else if let Some(workload) = remaining.rescheduled {
        Some(Release::ReplacementFailed(workload.clone(), BackoffCause::Rescheduled))
    } else if remaining.blocking.is_empty() {
        None
    } else {
        Some(Release::Blocked(describe_blockers(&context.request.node.name, context.taint, &remaining.blocking)))
    }
}

/// Returns a DaemonSet that has lost its Pod during this drain, and creates no other while the Node is closed.
fn track_daemon_sets(context: DrainContext<'_>, progress: &mut Progress) -> Option<Workload> {
    let (node, pending) = (context.request.node, context.request.names().pending);
    let daemons = context.health.pods.pods_on(&node.name).iter();
    let daemons: Vec<_> =
        daemons.filter(|pod| pod.role == PodRole::Daemon && pod.phase != PodPhase::Finished).collect();
    for &pod in &daemons {
        let mut others =
            node.managed.taints.iter().filter(|it| it.key != pending && it.effect != Effect::PreferNoSchedule);
        let is_kept_out_by_us =
            !pod.tolerates(&context.get_unschedulable_taint()) && others.all(|taint| pod.tolerates(taint));
        let stays = || matches!(context.classify_pod(pod, None), PodAction::Ignore | PodAction::Skip);
        if is_kept_out_by_us && context.health.is_live(pod) && stays() {
            progress.daemon_sets.extend(pod.controller().cloned());
        }
    }
    progress.daemon_sets.iter().find(|&set| daemons.iter().all(|pod| pod.controller() != Some(set))).cloned()
}

/// Remembers what later shows an operator's consent, and a Pod that was recreated on this Node.
fn track_pods(
    context: DrainContext<'_>,
    progress: &mut Progress,
    remaining: &RemainingPods<'_>,
    batch: &EvictionBatch,
) {
    let pods = context.health.pods;
    for (pod, terms) in &remaining.evictable {
        let (Some(controller), Some(workload)) = (pod.controller(), pods.workload_of(pod)) else { continue };
        if let Some(pdb) =
            terms.pdb.filter(|_| !controller.kind.replaces_pods() && !progress.pods_with_own_pdb.contains(&pod.uid))
            && pods.pods_in(|namespace| *namespace == *pdb.namespace).filter(|it| pdb.selects(it)).nth(1).is_none()
        {
            progress.pods_with_own_pdb.insert(pod.uid.clone());
        }
        if batch.evictions.iter().any(|eviction| eviction.uid == pod.uid) {
            progress
                .first_evictions
                .entry(workload.clone())
                .or_insert_with(|| (context.health.now, context.health.take_baseline(workload)));
        }
    }
}

/// It is progress when a Pod leaves, or a disruption that the Node waits for ends. So is a toleration or a grace period.
fn track_progress(
    context: DrainContext<'_>,
    progress: &mut Progress,
    remaining: &RemainingPods<'_>,
    waits: &[Wait<'_>],
) {
    let DrainContext { health, disruptions, request, .. } = context;
    let workloads: BTreeSet<_> = remaining.evictable.iter().filter_map(|(_, terms)| terms.workload).collect();
    let awaited = disruptions.iter().filter(|each| {
        (each.node.as_ref() == Some(&request.node.name) || workloads.contains(&each.record.workload))
            && !each.is_pod_live(health)
    });
    let current: BTreeSet<Name> =
        remaining.pods().map(|pod| &pod.uid).chain(awaited.map(|each| &each.record.pod)).cloned().collect();
    if !progress.remaining.is_subset(&current) {
        progress.progressed_at = health.now;
    }
    progress.remaining = current;
    let busy_until = waits.iter().filter_map(|wait| match wait {
        Wait::Toleration(_, ends_at) => Some(*ends_at),
        Wait::Deletion(_) => Some(health.now),
        _ => None,
    });
    progress.progressed_at = busy_until.fold(progress.progressed_at, Ord::max);
}

/// The taint deletes the storage driver, so it waits for each volume in use that no remaining Pod mounts.
fn await_volumes<'a>(context: DrainContext<'a>, progress: &Progress) -> Option<Wait<'a>> {
    let (node, pods) = (context.request.node, context.health.pods);
    let is_mounted_by = |pod: &PodView, volume: &Name| {
        let ephemeral = pod.template.ephemeral_volumes.iter().map(|name| format!("{}-{name}", pod.name).into());
        let mut claims = pod.claims.iter().cloned().chain(ephemeral);
        claims.any(|claim| {
            pods.volume_of(pod.namespace(), &claim).is_some_and(|it| it.unique_name.as_ref() == Some(volume))
        })
    };
    let is_needed = |volume| pods.pods_on(&node.name).iter().any(|pod| pod.is_active() && is_mounted_by(pod, volume));
    let volume = node.volumes_in_use.iter().find(|&volume| pods.has_volume(volume) && !is_needed(volume))?;
    (!context.timer.check_or_schedule(progress.deadline(VOLUME_TIMEOUT))).then_some(Wait::Volume(volume))
}

/// The cache may lag, and a slow scheduler may have bound a Pod just as the Node was closed.
fn await_last_list<'a>(
    context: DrainContext<'a>,
    progress: &Progress,
    reader: &'a dyn WorkloadReader,
) -> Option<Wait<'a>> {
    let unschedulable_since = progress.unschedulable_since.ok_or(LookupError::Pending);
    let error = match unschedulable_since.and_then(|time| reader.list_pods_on(&context.request.node.name, Some(time))) {
        Ok(pods) => {
            context.classify_pods(pods, Some(progress)).pods().next()?;
            context.timer.check_or_schedule(context.health.now + RELIST_DELAY);
            LookupError::Pending
        }
        Err(error) => error,
    };
    Some(Wait::Lookup("a last list of its Pods", error))
}
