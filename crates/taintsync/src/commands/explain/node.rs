//! Explains one Node: the manager of each taint, and why any is missing.

use serde::Serialize;
use taintsync_api::{Effect, names, v1beta2::Reason};
use taintsync_controllers::inspect::DeclarationObject;
use taintsync_core::{
    Problem, Taint,
    drain::has_drain_record,
    index::DesiredTaint,
    model::{Cause, Diagnostic, Name, NodeView, ObjectRef, PodView, TaintId},
    status,
};

use super::taint::{Impact, describe_manager, explain_retention, predict_impact};
use crate::{
    inspect::{
        Cluster, EvictionAction, LazyReader, NodeForecast, NodeForecasts, PodEviction, Session, is_controller_failure,
        predict_evictions, read_condition,
    },
    output::{Page, Report, format_count, format_list},
};

#[derive(Serialize)]
pub(super) struct NodeExplanation {
    node: Name,
    #[serde(rename = "coveredBy")]
    selected_by: Vec<String>,
    taints: Vec<PresentTaint>,
    missing: Vec<MissingTaint>,
    notes: Vec<String>,
    pod: Option<String>,
}

#[derive(Serialize)]
struct PresentTaint {
    #[serde(flatten)]
    taint: Taint,
    #[serde(rename = "heldBy")]
    manager: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<Impact>,
}

#[derive(Serialize)]
struct MissingTaint {
    #[serde(flatten)]
    taint: Taint,
    from: String,
    why: String,
}

struct ExplainContext<'a> {
    cluster: &'a Cluster,
    objects: &'a [DeclarationObject],
    node: &'a NodeView,
    forecast: &'a NodeForecast,
    /// Empty unless the Node is in a rollout.
    evictions: Vec<PodEviction>,
    outage: Option<String>,
}

pub(super) async fn explain_node(
    session: &Session,
    cluster: &Cluster,
    objects: &[DeclarationObject],
    node: &NodeView,
    pod: Option<&PodView>,
) -> NodeExplanation {
    let Cluster { index, rules, scope, .. } = cluster;
    let mut lazy_reader = LazyReader::new(&cluster.client);
    let forecast = lazy_reader.evaluate(|reader| NodeForecast::new(cluster, node, reader)).await;
    let forecasts = NodeForecasts::from([(node.name.clone(), forecast)]);
    let (forecast, desired) = (&forecasts[&node.name], index.compute_desired_state(node));
    let evictions = if node.managed.has_taint_key(names::PENDING_TAINT) {
        lazy_reader.evaluate(|reader| predict_evictions(index, &forecasts, reader)).await
    } else {
        Vec::new()
    };
    let outage = if forecast.changes.is_empty() { None } else { session.detect_outage().await };
    let context = ExplainContext { cluster, objects, node, forecast, evictions, outage };

    let missing = desired.taints.iter().filter(|entry| !node.managed.has_declared_taint(entry.taint));
    let missing = missing.map(|entry| MissingTaint {
        taint: entry.taint.into(),
        from: entry.source.id.to_string(),
        why: context.explain_missing(entry),
    });
    let missing: Vec<_> = missing.collect();
    let freezes = desired.declarations.iter().filter_map(|each| each.freeze_cause());
    let freeze = freezes.min_by_key(|cause| cause.reason()).cloned().map(Cause::Frozen);
    let diagnostics = cluster.freeze.iter().chain(&freeze).chain(forecast.diagnostics.iter().map(|each| &each.cause));
    let retained = node.managed.taints.iter().filter_map(|taint| explain_retention(node, taint, forecast));
    let is_unselected = desired.declarations.is_empty() && rules.conventions.has_startup_taint(node);
    let all_notes = (diagnostics.map(ToString::to_string).chain(retained))
        .chain(is_unselected.then(|| status::describe_unselected_node(rules, &scope.namespace)))
        .chain(context.outage);
    let mut notes = Vec::new();
    for note in all_notes {
        if !notes.contains(&note) && missing.iter().all(|each| each.why != note) {
            notes.push(note);
        }
    }
    let present = |taint: &Taint| PresentTaint {
        taint: taint.clone(),
        manager: describe_manager(node, taint, &desired, rules, forecast),
        pod: pod.map(|pod| predict_impact(pod, taint)),
    };
    NodeExplanation {
        node: node.name.clone(),
        selected_by: desired.declarations.iter().map(|declaration| declaration.id.to_string()).collect(),
        taints: node.managed.taints.iter().map(present).collect(),
        missing,
        notes,
        pod: pod.map(ToString::to_string),
    }
}

impl ExplainContext<'_> {
    fn explain_missing(&self, desired_taint: &DesiredTaint<'_>) -> String {
        let (taint_id, id) = (TaintId::from(desired_taint.taint), &desired_taint.source.id);
        if let Some(pending) =
            self.forecast.changes.iter().filter_map(|each| each.edit.sets()).find(|own| own.id() == taint_id)
        {
            return self.explain_pending(pending, id);
        }
        let is_relevant = |diagnostic: &&Diagnostic| {
            diagnostic.declaration.as_ref().is_none_or(|about| about == id)
                && diagnostic.taint.as_ref().is_none_or(|taint| taint.id() == taint_id)
        };
        let causes = self.forecast.diagnostics.iter().filter(is_relevant).map(|diagnostic| &diagnostic.cause);
        let cause = Cause::most_severe(self.cluster.freeze.iter().chain(causes));
        cause.map_or_else(|| "it is a one-time taint, and has been lifted".into(), ToString::to_string)
    }

    fn explain_pending(&self, taint: &Taint, id: &ObjectRef) -> String {
        if let Some(outage) = &self.outage {
            return outage.clone();
        }
        if let Some(Problem { message, .. }) = self.find_reported_failure(id) {
            return format!("{id} reports: {message}");
        }
        if taint.effect != Effect::NoExecute || !self.node.managed.has_taint_key(names::PENDING_TAINT) {
            return "it has not been written yet; is the controller running?".into();
        }
        let remaining: Vec<_> = self.evictions.iter().filter(|each| each.pod.is_deleted_by(taint)).collect();
        let blocker = |each: &&PodEviction| match &each.action {
            EvictionAction::Blocked(blocker) => Some(format!("Pod {} {blocker}", each.pod)),
            _ => None,
        };
        let blockers: Vec<_> = remaining.iter().filter_map(blocker).collect();
        let (desired, names) =
            (self.cluster.index.compute_desired_state(self.node), self.cluster.rules.conventions.names());
        let is_draining = self.node.managed.has_taint(names.pending, Effect::NoSchedule)
            || desired.paced_taint(taint.id()).is_some_and(|paced| has_drain_record(paced, &self.node.managed, names));
        if !blockers.is_empty() {
            format!("the Node is blocked: {}", format_list(blockers.iter(), 3))
        } else if !is_draining {
            "the Node is queued".into()
        } else if remaining.is_empty() {
            "the Node is draining".into()
        } else {
            format!("the Node is draining; remaining Pods: {}", format_list(remaining.iter().map(|each| &each.pod), 3))
        }
    }

    fn find_reported_failure(&self, id: &ObjectRef) -> Option<Problem> {
        let has_id = |found: &&DeclarationObject| {
            (found.origin, found.kind, &found.object.metadata.name) == (id.origin, id.kind, &id.name)
        };
        let condition = read_condition(&self.objects.iter().find(has_id)?.object)?;
        (condition.reason == Reason::NamespaceNotTrusted || is_controller_failure(condition.reason))
            .then_some(condition)
    }
}

impl Report for NodeExplanation {
    fn write(&self, page: &mut Page) {
        let selected_by = if self.selected_by.is_empty() { "nothing".into() } else { self.selected_by.join(", ") };
        page.add_heading(format!("Node {} is selected by {selected_by}.", self.node));
        if !self.taints.is_empty() {
            let row = |each: &PresentTaint| {
                let note = match each.pod {
                    Some(Impact::KeptOff) => "keeps the Pod off".into(),
                    Some(Impact::Discouraged) => "sends the Pod elsewhere if it can go".into(),
                    Some(Impact::ToleratedFor(seconds)) => format!("deletes the Pod after {seconds} s"),
                    Some(Impact::Tolerated) | None => String::new(),
                };
                ([each.taint.to_string(), each.manager.clone()], note)
            };
            page.add_blank_line();
            page.add_table(["TAINT", "MANAGER"], self.taints.iter().map(row));
        }
        if !self.missing.is_empty() {
            page.add_blank_line();
            let rows = self.missing.iter().map(|each| ([each.taint.to_string(), each.from.clone()], each.why.clone()));
            page.add_table(["MISSING", "DECLARED BY"], rows);
        }
        for note in &self.notes {
            page.add_blank_line();
            page.add_line(0, format!("Note: {note}"));
        }
        let blocking_count = self.taints.iter().filter(|each| each.pod == Some(Impact::KeptOff)).count();
        let pod = match (&self.pod, blocking_count) {
            (None, _) => String::new(),
            (Some(pod), 0) => format!("; none keeps Pod {pod} off"),
            (Some(pod), _) => format!("; Pod {pod} is kept off by {blocking_count}"),
        };
        page.add_heading(format!("{}, {} missing{pod}.", format_count(self.taints.len(), "taint"), self.missing.len()));
    }
}
