//! The target for `decide`, on a Node with arbitrary annotations.

use chrono::{DateTime, TimeDelta, Utc};
use kube::core::Selector;
use serde_json::json;
use taintsync_api::{
    Effect, Kind, MachineTaint, Propagation,
    names::{self, cluster_api},
    text,
    v1beta2::Rollout,
    validation,
};
use taintsync_core::{
    Mode, Rules, Taint,
    drain::DrainScheduler,
    index::{ClusterIndex, PodIndex, WorkloadObject},
    model::{
        Declaration, DeclarationState, DrainSettings, FreezeCause, ManagedNodeFields, NodeTarget, NodeView, ObjectRef,
        Origin, Provenance, Resources, Scope, ScopeUids, WorkloadKind, WorkloadView,
    },
    reconcile::{AnnotationTrust, ReconcileContext, decide},
};

/// The input's lines are the flags, the Node's taints, and then these annotations. An empty line omits one.
const ANNOTATIONS: [&str; 7] = [
    names::MANAGED_TAINTS,
    names::DECLARED_BY,
    names::DRAIN_STATE,
    names::SET_ONCE,
    names::TALOS_OWNED_TAINTS,
    cluster_api::MANAGED_TAINTS,
    names::OWNER,
];
const NOW: &str = "2026-01-01T00:00:00Z";
const NO_EXECUTE_KEY: &str = "deadly";
const MAX_POLLS: usize = 20;

/// For any annotations, the Node converges and every write passes `check_write`.
pub(crate) fn check_decide(input: &str) {
    let mut lines = input.split('\n');
    let flags = lines.next().unwrap_or_default();
    let has_flag = |flag| flags.contains(flag);
    let Some(managed) = parse_managed_fields(lines) else { return };

    let now: DateTime<Utc> = NOW.parse().unwrap();
    let scope = Scope { namespace: "ns".into(), cluster_name: has_flag('b').then(|| "workload".into()) };
    let rules = Mode::Beside.rules(&scope);
    let scope_uids = ScopeUids {
        namespace: Some("1a2b3c4d".into()),
        crds: Kind::ALL.map(|kind| ((Origin::Taintsync, kind), "5e6f7a8b".into())).into(),
    };
    let freeze_cause = FreezeCause::Paused(build_pool().id);
    let context = ReconcileContext {
        cluster_freeze: has_flag('h').then_some(&freeze_cause),
        scope_uids: Some(&scope_uids),
        trust: if has_flag('v') { AnnotationTrust::OnlyObserved(&[]) } else { AnnotationTrust::Trusted },
        is_move_in_progress: has_flag('m'),
        ..ReconcileContext::new(&rules, now)
    };

    let mut index = ClusterIndex::new(&rules.conventions);
    let created_at = now - TimeDelta::days(i64::from(!has_flag('y')));
    index.insert_node(build_ready_node("a", created_at).with_managed_fields(managed));
    index.insert_node(build_ready_node("spare", created_at));
    if !has_flag('u') {
        index.insert_declaration(build_machine().into());
        let state =
            if has_flag('p') { DeclarationState::Frozen(freeze_cause.clone()) } else { DeclarationState::Active };
        index.insert_declaration(Declaration { state, ..build_pool() }.into());
    }
    let (reader, mut scheduler) = (build_pod_index(), DrainScheduler::default());
    for _ in 0..MAX_POLLS {
        scheduler.take_nodes_to_decide(|_| true, now);
        let node = index.node("a").unwrap();
        let desired = index.compute_desired_state(node);
        let decision = decide(node, &desired, &context, &reader, &mut scheduler.as_policy(&index));
        scheduler.start_evictions(|_| true, usize::MAX, now);
        match decision.update {
            Some(after) => {
                check_write(&node.managed, &after, &rules);
                index.insert_node(node.with_managed_fields(after));
            }
            None if scheduler.next_deadline(now).is_none_or(|deadline| now < deadline) => return,
            None => {}
        }
    }
    panic!("the Node has not converged after {MAX_POLLS} polls: {:#?}", index.node("a").unwrap().managed);
}

fn check_write(before: &ManagedNodeFields, after: &ManagedNodeFields, rules: &Rules) {
    let no_execute = Taint::new(NO_EXECUTE_KEY, Effect::NoExecute);
    let has_no_execute = |managed: &ManagedNodeFields| managed.taints.contains(&no_execute);
    assert!(
        has_no_execute(before) || !has_no_execute(after),
        "the NoExecute taint is added while a Pod that does not tolerate it is on the Node"
    );
    for taint in before.taints.iter().filter(|taint| !after.taints.contains(taint)) {
        let is_managed = before.taint_ids_in(names::MANAGED_TAINTS).any(|taint_id| taint_id == taint.id())
            || [names::STARTUP_TAINT, names::PENDING_TAINT, cluster_api::OUTDATED_TAINT].contains(&&*taint.key)
            || rules.conventions.is_startup_taint(taint)
            || [build_machine(), build_pool()].iter().any(|declaration| declaration.declares(taint.id()));
        assert!(is_managed, "the unmanaged taint {taint} is removed");
    }
    let declared_by = after.annotation(names::DECLARED_BY);
    if declared_by.is_some() && declared_by != before.annotation(names::DECLARED_BY) {
        assert!(
            Provenance::from_node(after, rules.conventions.names()).is_some(),
            "the written `declared-by` does not parse: {declared_by:?}"
        );
    }
}

/// Returns `None` if the API server would reject the taints.
fn parse_managed_fields<'a>(mut lines: impl Iterator<Item = &'a str>) -> Option<ManagedNodeFields> {
    let mut managed = ManagedNodeFields::default();
    for taint in text::parse(lines.next()?, Propagation::Always).ok()?.iter().map(Taint::from) {
        if validation::label(&taint.key, &taint.value).is_err() || managed.taint(taint.id()).is_some() {
            return None;
        }
        managed.taints.push(taint);
    }
    for (name, text) in ANNOTATIONS.into_iter().zip(lines).filter(|(_, text)| !text.is_empty()) {
        managed.set_annotation(name, Some(text.into()));
    }
    Some(managed)
}

fn build_ready_node(name: &str, created_at: DateTime<Utc>) -> NodeView {
    NodeView {
        name: name.into(),
        uid: name.into(),
        created_at,
        labels: [("pool".into(), name.into())].into(),
        conditions: ["Ready".into()].into(),
        allocatable: serde_json::from_value::<Resources>(json!({"pods": "110"})).unwrap().into(),
        ..NodeView::default()
    }
}

fn build_machine() -> Declaration {
    let mut taints = text::parse("team=ml:NoSchedule", Propagation::Always).unwrap();
    taints.extend(text::parse("once:NoSchedule", Propagation::OnInitialization).unwrap());
    Declaration::machine("a", taints)
}

fn build_pool() -> Declaration {
    let id = ObjectRef { kind: Kind::MachinePool, origin: Origin::Taintsync, name: "p".into() };
    Declaration {
        taints: vec![MachineTaint::always(NO_EXECUTE_KEY, Effect::NoExecute)],
        drain: Some(DrainSettings { group: Some(id.to_string().into()), rollout: Rollout::default() }),
        ..Declaration::new(id, NodeTarget::Nodes(Selector::from_iter([("pool", "a")])))
    }
}

/// Returns an index with one Pod on the Node, whose eviction is never answered.
fn build_pod_index() -> PodIndex {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "controller": true});
    let pod = json!({
        "metadata": {"namespace": "ns", "name": "web-1", "uid": "u1", "ownerReferences": [owner]},
        "spec": {"nodeName": "a"},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    let owner = WorkloadView { namespace: "ns".into(), name: "web".into(), replicas: 1, ..WorkloadView::default() };
    let pod = WorkloadObject::Pod(serde_json::from_value(pod).unwrap());
    PodIndex::from_iter([pod, WorkloadObject::Controller(WorkloadKind::ReplicaSet, owner)])
}
