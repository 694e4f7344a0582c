//! The manager of a taint on a Node, and the taint's impact on a Pod.

use serde::Serialize;
use taintsync_api::{Effect, names, reserved};
use taintsync_core::{
    Rules, Taint,
    index::DesiredState,
    model::{NodeView, PodView, TaintEviction},
    reconcile::OtherManagers,
};

use crate::inspect::NodeForecast;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "impact", content = "seconds", rename_all = "camelCase")]
pub(super) enum Impact {
    Tolerated,
    ToleratedFor(i64),
    Discouraged,
    KeptOff,
}

pub(super) fn predict_impact(pod: &PodView, taint: &Taint) -> Impact {
    match pod.predict_eviction([taint]) {
        TaintEviction::AfterSeconds(seconds) => Impact::ToleratedFor(seconds),
        TaintEviction::Never if pod.tolerates(taint) => Impact::Tolerated,
        _ if taint.effect == Effect::PreferNoSchedule => Impact::Discouraged,
        _ => Impact::KeptOff,
    }
}

pub(super) fn describe_manager(
    node: &NodeView,
    taint: &Taint,
    desired: &DesiredState<'_>,
    rules: &Rules,
    forecast: &NodeForecast,
) -> String {
    let taint_id = taint.id();
    let is_managed =
        node.managed.taint_ids_in(rules.conventions.names().managed_taints).any(|listed| listed == taint_id);
    let was_set_once = node.managed.taint_ids_in(rules.conventions.names().set_once).any(|set| set == taint_id);
    let absent = desired.absent_taints.iter().find(|(absent, _)| *absent == taint_id);
    let lifter =
        desired.declarations.iter().find(|each| each.lift.iter().any(|lift| lift.names(taint_id.key, taint_id.effect)));
    let may_be_orphan =
        forecast.changes.iter().any(|change| change.may_be_orphan && change.edit.taint().id() == taint_id);
    match (OtherManagers::new(node, rules).find_manager(taint_id), desired.taint(taint_id), absent, lifter) {
        (Some(manager), ..) => manager.to_string(),
        _ if forecast.orphans.iter().any(|orphan| orphan.taint.id() == taint_id) => "nobody; it is an orphan".into(),
        _ if may_be_orphan => "taintsync; perhaps an orphan".into(),
        (_, Some(desired_taint), ..) if desired_taint.is_always() => desired_taint.source.id.to_string(),
        (.., Some(lifter)) if !is_managed => format!("nobody; {} lifts it", lifter.id),
        (_, Some(desired_taint), ..) => format!("nobody; {} set it once", desired_taint.source.id),
        (_, _, Some((_, from)), _) => format!("someone else; {} removes it", from.id),
        _ if rules.conventions.is_startup_taint(taint) => "taintsync, until initialized".into(),
        _ if taint.key == names::PENDING_TAINT => "taintsync, during a rollout".into(),
        _ if is_managed && taint.key == names::cluster_api::OUTDATED_TAINT => "taintsync, for an old revision".into(),
        _ if reserved::has_reserved_prefix(&taint.key) => "Kubernetes".into(),
        _ if is_managed && node.managed.has_taint_key(names::PENDING_TAINT) => {
            "taintsync, until the Node drains".into()
        }
        _ if is_managed => "taintsync; not declared here".into(),
        _ if was_set_once => "nobody; it was set once, and is no longer declared".into(),
        _ => "someone else".into(),
    }
}

/// Returns why `taint` is still on the Node, if it is an orphan or awaits a `lift`.
pub(super) fn explain_retention(node: &NodeView, taint: &Taint, forecast: &NodeForecast) -> Option<String> {
    let taint_id = taint.id();
    let orphan = forecast.orphans.iter().find(|orphan| orphan.taint.id() == taint_id);
    let lifting =
        forecast.lifting.iter().find(|diagnostic| diagnostic.taint.as_ref().is_some_and(|own| own.id() == taint_id));
    let possible_orphan =
        forecast.changes.iter().find(|change| change.may_be_orphan && change.edit.taint().id() == taint_id);
    (orphan.map(ToString::to_string))
        .or_else(|| lifting.map(|diagnostic| diagnostic.cause.to_string()))
        .or_else(|| possible_orphan.map(|change| change.describe_possible_orphan(&node.name)))
}
