//! The entries of `lift` that the files add or change. They may matter only to Nodes that have yet to join.

use std::collections::BTreeSet;

use kube::core::Selector;
use serde::Serialize;
use taintsync_api::{Effect, Lift};
use taintsync_core::{
    Taint,
    index::WorkloadReader,
    model::{Declaration, ObjectRef, Workload},
    reconcile::node_predicate,
};

use super::forecast::ClusterForecast;
use crate::output::format_count;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LiftPlan {
    object: String,
    #[serde(flatten)]
    lift: Lift,
    waiting_nodes: usize,
    fault: Option<String>,
}

pub(super) fn plan_lifts(
    before: &ClusterForecast<'_>,
    after: &ClusterForecast<'_>,
    changed: &BTreeSet<ObjectRef>,
    reader: &dyn WorkloadReader,
) -> Vec<LiftPlan> {
    let mut plans = Vec::new();
    for declaration in changed.iter().filter_map(|id| after.cluster.index.declarations().get(id)) {
        let stored = before.cluster.index.declarations().get(&declaration.id).map_or(&[][..], |stored| &stored.lift);
        for lift in declaration.lift.iter().filter(|lift| !stored.contains(lift)) {
            let forecasts =
                after.cluster.index.selected_nodes(&declaration.id).filter_map(|node| after.forecasts.get(node));
            let waiting = forecasts.filter(|forecast| {
                let mut kept = forecast.lifting.iter().filter_map(|diagnostic| diagnostic.taint.as_ref());
                kept.any(|taint| lift.names(&taint.key, taint.effect))
            });
            plans.push(LiftPlan {
                object: declaration.id.to_string(),
                lift: lift.clone(),
                waiting_nodes: waiting.count(),
                fault: find_fault(lift, declaration, reader),
            });
        }
    }
    plans
}

fn find_fault(lift: &Lift, declaration: &Declaration, reader: &dyn WorkloadReader) -> Option<String> {
    let daemon_set = Workload::from(lift.when.daemon_set_ready.as_ref()?);
    // The value of a taint that a kubelet registers is unknown, so only the DaemonSet's existence is checked.
    let declared = declaration.taints.iter().find(|taint| lift.names(&taint.key, taint.effect));
    let taint = declared.map_or_else(|| Taint::new(&lift.key, Effect::PreferNoSchedule), Taint::from);
    node_predicate::check_daemon_set(&daemon_set, &taint, reader)
}

impl LiftPlan {
    pub(super) fn format_line(&self) -> String {
        let Self { object, lift: Lift { key, effect, when }, waiting_nodes, fault } = self;
        let selector = when.node_selector.clone().and_then(|selector| Selector::try_from(selector).ok());
        let conditions = [
            when.daemon_set_ready.as_ref().map(|set| format!("the Pod of DaemonSet {set} is Ready")),
            when.node_condition.as_ref().map(|condition| format!("the condition {condition} is True")),
            selector.map(|selector| format!("the labels match {selector}")),
        ];
        let conditions = conditions.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let effect = effect.map_or_default(|effect| format!(":{}", effect.as_str()));
        let waiting = if *waiting_nodes == 0 {
            String::new()
        } else {
            format!("; {} would wait", format_count(*waiting_nodes, "Node"))
        };
        let fault = fault.as_ref().map_or_default(|fault| format!(". It needs {fault}"));
        format!("{object} lifts {key}{effect} once {conditions}{waiting}{fault}")
    }
}
