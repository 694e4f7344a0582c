//! Properties of every Node and every set of declarations.
#![cfg(test)]

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use chrono::DateTime;
use kube::core::Selector;
use proptest::{
    collection::{btree_map, btree_set, vec},
    option::{of, weighted},
    prelude::*,
    sample::select,
    test_runner::RngSeed,
};
use taintsync_api::{
    AbsentTaint, Effect, Kind, MachineTaint, Propagation,
    names::{DECLARED_BY, MANAGED_TAINTS, STARTUP_TAINT, cluster_api},
    v1beta2::Rollout,
};
use taintsync_core::{
    Rules, Taint,
    drain::DrainScheduler,
    index::{Affected, ClusterIndex, DesiredState, PodIndex, WorkloadObject},
    model::{
        Declaration, DrainSettings, FreezeCause, ManagedNodeFields, NodeTarget, NodeView, ObjectRef, Origin, PodPhase,
        PodView, Profile, Provenance, ProvenanceEntry, ScopeUids, TaintId, taint_id_list,
    },
    reconcile::{ReconcileContext, decide},
};

const KEYS: [&str; 4] = ["a", "b", "example.com/c", "B"];

fn arb_taint_id(keys: Vec<&'static str>) -> impl Strategy<Value = TaintId<'static>> {
    (select(keys), select(&Effect::ALL)).prop_map(|(key, effect)| TaintId { key, effect })
}

fn arb_node_and_rules() -> impl Strategy<Value = (NodeView, Rules)> {
    let keys = || {
        [&KEYS[..], &["theirs", "node.kubernetes.io/unreachable", STARTUP_TAINT, cluster_api::STARTUP_TAINT]].concat()
    };
    let taints = btree_map(arb_taint_id(keys()), (select(&["", "x", "y"]), any::<bool>()), 0..8);
    let taints = taints.prop_map(|taints| taints.into_iter().collect::<Vec<_>>()).prop_shuffle();
    let rules = select(vec![Rules { owner: Some("us".into()), ..Rules::default() }, Rules::cluster_api()]);
    (taints, of(vec(arb_taint_id(keys()), 0..4)), rules).prop_map(|(taints, listed, rules)| {
        let mut managed = ManagedNodeFields::default();
        managed.set_annotation(rules.conventions.names().managed_taints, listed.map(taint_id_list::format));
        managed.taints.extend(taints.into_iter().map(|(taint_id, (value, has_time_added))| Taint {
            value: value.into(),
            time_added: has_time_added.then(|| "1970-01-01T00:00:00Z".into()),
            ..Taint::new(taint_id.key, taint_id.effect)
        }));
        (NodeView { conditions: ["Ready".into()].into(), managed: managed.into(), ..NodeView::default() }, rules)
    })
}

fn arb_declarations() -> impl Strategy<Value = Vec<Declaration>> {
    let taint_spec =
        (of(select(&["x", "y"])), select(&[Some(Propagation::Always), Some(Propagation::OnInitialization), None]));
    let taint_specs = btree_map(arb_taint_id(KEYS.into()), taint_spec, 0..5);
    vec(taint_specs, 0..4).prop_map(|all| {
        let declare = |(kind, taint_specs): (Kind, BTreeMap<TaintId<'_>, (Option<&str>, _)>)| {
            let mut declaration = Declaration::new(build_object_ref(kind, 0), NodeTarget::Unknown);
            let group = (kind != Kind::Machine).then(|| kind.as_str().into());
            declaration.drain = Some(DrainSettings { group, rollout: Rollout::default() });
            for (TaintId { key, effect }, (value, propagation)) in taint_specs {
                match propagation {
                    Some(propagation) => declaration.taints.push(MachineTaint {
                        key: key.into(),
                        value: value.map(Into::into),
                        effect,
                        propagation,
                    }),
                    None => declaration.absent_taints.push(AbsentTaint { key: key.into(), effect: Some(effect) }),
                }
            }
            declaration
        };
        Kind::ALL.into_iter().zip(all).map(declare).collect()
    })
}

fn build_object_ref(kind: Kind, number: u8) -> ObjectRef {
    ObjectRef { kind, origin: Origin::Taintsync, name: number.to_string().into() }
}

/// Returns the UIDs of the namespace and the CRDs. Those at the indexes in `recreated` differ from the initial ones.
fn build_scope_uids(recreated: &[usize]) -> ScopeUids {
    let uid = |uid_index: usize| format!("{uid_index}{}000000-0000", u8::from(recreated.contains(&uid_index)));
    let crds = Kind::ALL.into_iter().zip(1..).map(|(kind, uid_index)| ((Origin::Taintsync, kind), uid(uid_index)));
    ScopeUids { namespace: Some(uid(0)), crds: crds.collect() }
}

/// Returns the Node after one decision. With `has_pod`, it has a Pod that tolerates nothing.
fn apply_decision(
    node: &NodeView,
    declarations: &[Declaration],
    context: &ReconcileContext<'_>,
    has_pod: bool,
) -> NodeView {
    let (cluster_index, mut scheduler) = (ClusterIndex::default(), DrainScheduler::default());
    let node = &NodeView { name: "node".into(), ..node.clone() };
    let pod = PodView { node: node.name.clone(), phase: PodPhase::Ready, ..PodView::default() };
    let reader = PodIndex::from_iter(has_pod.then(|| WorkloadObject::Pod(pod.into())));
    let decision = decide(
        node,
        &DesiredState::from_declarations(declarations),
        context,
        &reader,
        &mut scheduler.as_policy(&cluster_index),
    );
    decision.update.map_or_else(|| node.clone(), |after| node.with_managed_fields(after))
}

/// Returns the Node after one reconcile under `rules`.
fn reconcile_node(
    node: &NodeView,
    declarations: &[Declaration],
    rules: &Rules,
    has_pod: bool,
    cluster_freeze: Option<&FreezeCause>,
) -> NodeView {
    let uids = build_scope_uids(&[]);
    let scope_uids = rules.conventions.profile.ne(&Profile::ClusterApi).then_some(&uids);
    apply_decision(
        node,
        declarations,
        &ReconcileContext { cluster_freeze, scope_uids, ..ReconcileContext::new(rules, DateTime::UNIX_EPOCH) },
        has_pod,
    )
}

/// Returns an empty Node after one reconcile, with the namespace and the CRDs at the indexes in `recreated` recreated.
fn reconcile_after_reinstall(node: &NodeView, declarations: &[Declaration], recreated: &[usize]) -> NodeView {
    let (rules, uids) = (Rules::default(), build_scope_uids(recreated));
    apply_decision(
        node,
        declarations,
        &ReconcileContext { scope_uids: Some(&uids), ..ReconcileContext::new(&rules, DateTime::UNIX_EPOCH) },
        false,
    )
}

/// Generates declarations and a Node that is in sync with them.
fn arb_synced_node() -> impl Strategy<Value = (Vec<Declaration>, NodeView)> {
    arb_declarations().prop_map(|declarations| {
        let node = reconcile_after_reinstall(&NodeView::default(), &declarations, &[]);
        (declarations, node)
    })
}

/// Generates the index of the namespace, or the indexes of all CRDs.
fn arb_recreated_indexes() -> impl Strategy<Value = Vec<usize>> {
    select(vec![vec![0], vec![1, 2, 3, 4]])
}

fn list_managed_taints(node: &NodeView) -> Vec<&Taint> {
    node.managed.taint_ids_in(MANAGED_TAINTS).filter_map(|taint_id| node.managed.taint(taint_id)).collect()
}

fn arb_provenance() -> impl Strategy<Value = Provenance<'static>> {
    let taint_ids = || {
        let sort_ids = |taint_ids: BTreeSet<TaintId<'static>>| {
            let mut taint_ids: Vec<_> = taint_ids.into_iter().collect();
            taint_ids.sort_by_key(ToString::to_string);
            taint_ids
        };
        btree_set(arb_taint_id(KEYS.into()), 0..3).prop_map(sort_ids)
    };
    let name = select(&["Machine.cluster.x-k8s.io/a", "Machine/a", "MachinePool/joining", "unknown"]);
    let entries = btree_map((name, select(&["1a2b3c4d.5e6f7a8b", "gone"])), taint_ids(), 0..4);
    (entries, any::<bool>(), taint_ids(), taint_ids()).prop_map(
        |(entries, is_joining, overwritable_taints, overriding_taints)| {
            let to_entry = |((name, uid_chain), taint_ids): ((&'static str, &'static str), _)| ProvenanceEntry {
                name: name.into(),
                uid_chain: uid_chain.into(),
                taint_ids,
            };
            Provenance {
                entries: entries.into_iter().map(to_entry).collect(),
                is_joining,
                overwritable_taints,
                overriding_taints,
            }
        },
    )
}

#[derive(Clone, Debug)]
enum Step {
    Node(u8, Option<(u8, Option<u8>)>),
    Declaration(ObjectRef, Option<(u8, u8, Option<Kind>)>),
}

fn arb_steps() -> impl Strategy<Value = Vec<Step>> {
    let number = || 0..3_u8;
    let node = (number(), of((number(), of(number())))).prop_map(|(name, node)| Step::Node(name, node));
    let parts = (number(), number(), of(select(&[Kind::MachineSet, Kind::MachineDeployment])));
    let declaration = (select(&Kind::ALL), 0..2_u8, weighted(0.8, parts));
    vec(
        prop_oneof![
            node,
            declaration.prop_map(|(kind, name, parts)| Step::Declaration(build_object_ref(kind, name), parts))
        ],
        1..40,
    )
}

fn apply_step(cluster_index: &mut ClusterIndex, step: &Step) -> Affected {
    let labels = |number: u8| BTreeMap::from([("l".to_owned(), (number % 2).to_string())]);
    let provider_id = |number: u8| format!("p://{number}/same");
    match step.clone() {
        Step::Node(name, None) => cluster_index.remove_node(&name.to_string().into()),
        Step::Node(name, Some((label, provider))) => cluster_index.insert_node(NodeView {
            name: name.to_string().into(),
            labels: labels(label),
            provider_id: provider.map(provider_id),
            ..NodeView::default()
        }),
        Step::Declaration(object_ref, None) => cluster_index.remove_declaration(&object_ref),
        Step::Declaration(object_ref, Some((target, label, owner))) => {
            let selector = Selector::from_iter(labels(target));
            let node_target = match object_ref.kind {
                Kind::Machine if label == 0 => NodeTarget::Node { name: None, provider_id: Some(provider_id(target)) },
                Kind::Machine => NodeTarget::Node { name: Some(target.to_string()), provider_id: None },
                Kind::MachinePool if label == 0 => NodeTarget::ProviderIds([provider_id(target)].into()),
                Kind::MachinePool => NodeTarget::Nodes(selector),
                _ => NodeTarget::Members(Some(selector)),
            };
            let owner = owner.filter(|kind| object_ref.kind < *kind).map(|kind| build_object_ref(kind, 0));
            cluster_index.insert_declaration(Arc::new(Declaration {
                labels: labels(label).into(),
                owner,
                ..Declaration::new(object_ref, node_target)
            }))
        }
    }
}

/// Returns a Node's declarations without their targets, which depend on other Nodes, and the rest of its desired state.
fn get_desired_state<'a>(cluster_index: &'a ClusterIndex, node: &NodeView) -> (Vec<Declaration>, DesiredState<'a>) {
    let mut desired_state = cluster_index.compute_desired_state(node);
    let declarations =
        desired_state.declarations.drain(..).map(|each| Declaration { target: NodeTarget::Unknown, ..each.clone() });
    (declarations.collect(), desired_state)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn reconcile_is_idempotent((node, rules) in arb_node_and_rules(), declarations in arb_declarations(), has_pod: bool) {
        let once = reconcile_node(&node, &declarations, &rules, has_pod, None);
        prop_assert_eq!(reconcile_node(&once, &declarations, &rules, has_pod, None), once);
    }

    #[test]
    fn foreign_taints_keep_their_value_time_and_order((node, rules) in arb_node_and_rules(), declarations in arb_declarations(), has_pod: bool) {
        let desired_state = DesiredState::from_declarations(&declarations);
        let listed = taint_id_list::parse(node.managed.annotation(rules.conventions.names().managed_taints).unwrap_or_default()).filter(|taint_id| !taint_id.key.starts_with("node.kubernetes.io/"));
        let managed_ids: Vec<_> = listed.chain(desired_state.taints.iter().map(|desired| desired.taint.into())).chain(desired_state.absent_taints.iter().map(|(taint_id, _)| *taint_id)).collect();
        let list_foreign_taints = |node: &NodeView| {
            let is_foreign = |taint: &&Taint| !managed_ids.contains(&taint.id()) && !rules.conventions.is_startup_taint(taint) && !taint.key.ends_with("/pending");
            node.managed.taints.iter().filter(is_foreign).cloned().collect::<Vec<_>>()
        };
        prop_assert_eq!(list_foreign_taints(&reconcile_node(&node, &declarations, &rules, has_pod, None)), list_foreign_taints(&node));
    }

    #[test]
    fn a_frozen_node_keeps_every_taint_unchanged((node, rules) in arb_node_and_rules(), declarations in arb_declarations()) {
        let after = reconcile_node(&node, &declarations, &rules, false, Some(&FreezeCause::ScopeDeleted("the namespace".into())));
        prop_assert!(after.managed.taints.starts_with(&node.managed.taints));
        let is_managed = |node: &NodeView, taint: &Taint| node.managed.taint_ids_in(rules.conventions.names().managed_taints).any(|taint_id| taint_id == taint.id());
        prop_assert!(node.managed.taints.iter().all(|taint| is_managed(&node, taint) || !is_managed(&after, taint)), "a frozen Node's taint was adopted");
    }

    #[test]
    fn a_node_with_a_pod_gets_no_no_execute_taint_without_a_drain((mut node, rules) in arb_node_and_rules(), declarations in arb_declarations()) {
        node.edit_managed_fields(|managed| managed.taints.retain(|taint| !rules.conventions.is_startup_taint(taint)));
        let after = reconcile_node(&node, &declarations, &rules, true, None);
        for desired in DesiredState::from_declarations(&declarations).taints.iter().filter(|desired| desired.taint.effect == Effect::NoExecute) {
            let has_taint = |node: &NodeView| node.managed.taints.iter().any(|taint| taint.id() == desired.taint.into() && taint.has_value_of(desired.taint));
            prop_assert_eq!(has_taint(&after), has_taint(&node));
        }
    }

    #[test]
    fn declared_by_round_trips(provenance in arb_provenance(), others in vec(arb_taint_id(KEYS.into()), 0..2)) {
        let managed_taints = taint_id_list::format(provenance.entries.iter().flat_map(|each| each.taint_ids.clone()).chain(others));
        let text = provenance.format(&managed_taints);
        prop_assert_eq!(Provenance::parse(&text, &managed_taints), Some(provenance));
    }

    #[test]
    fn declared_by_attributes_each_taint_to_all_its_declarations((declarations, node) in arb_synced_node()) {
        let provenance = Provenance::from_node(&node.managed, Rules::default().conventions.names()).unwrap_or_default();
        prop_assert_eq!(provenance.entries.len(), declarations.len());
        for taint in list_managed_taints(&node) {
            let mut expected: Vec<_> = declarations.iter().filter(|each| each.declares(taint.id())).map(|each| each.id.to_string()).collect();
            expected.sort();
            prop_assert_eq!(provenance.entries_declaring(taint.id()).map(|each| each.name.to_string()).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn deleting_declarations_removes_their_taints_unless_the_namespace_or_crd_was_deleted((_, node) in arb_synced_node(), recreated in arb_recreated_indexes()) {
        let deleted = reconcile_after_reinstall(&node, &[], &[]);
        prop_assert!(list_managed_taints(&node).iter().all(|taint| deleted.managed.taint(taint.id()).is_none()));
        let orphaned = reconcile_after_reinstall(&node, &[], &recreated);
        prop_assert_eq!(&orphaned.managed.taints, &node.managed.taints);
        prop_assert_eq!(&reconcile_after_reinstall(&orphaned, &[], &recreated), &orphaned);
    }

    #[test]
    fn declarations_recreated_in_any_order_lose_no_taint_and_manage_them_again(
        (declarations, installed) in arb_synced_node(), recreated in arb_recreated_indexes(), order in Just(vec![0, 1, 2]).prop_shuffle()
    ) {
        let (mut node, mut restored) = (reconcile_after_reinstall(&installed, &[], &recreated), Vec::new());
        for declaration in order.into_iter().filter_map(|index| declarations.get(index)) {
            restored.push(declaration.clone());
            node = reconcile_after_reinstall(&node, &restored, &recreated);
            // `absentTaints` removes an orphan, even if a declaration that is not yet recreated would override it.
            let is_declared_absent = |taint: &Taint| declarations.iter().flat_map(|each| &each.absent_taints).any(|absent| absent.names(&taint.key, taint.effect));
            for taint in list_managed_taints(&installed).into_iter().filter(|taint| !is_declared_absent(taint)) {
                prop_assert_eq!(node.managed.taint(taint.id()), Some(taint));
            }
        }
        prop_assert_eq!(list_managed_taints(&node), list_managed_taints(&installed));
        let deleted = reconcile_after_reinstall(&node, &[], &recreated);
        prop_assert_eq!(deleted.managed.annotation(MANAGED_TAINTS).unwrap_or_default(), "");
    }

    #[test]
    fn an_orphan_is_removed_when_its_declarations_are_recreated_without_it((mut declarations, node) in arb_synced_node(), recreated in arb_recreated_indexes()) {
        let orphaned = reconcile_after_reinstall(&node, &[], &recreated);
        for declaration in &mut declarations {
            (declaration.taints, declaration.absent_taints) = (Vec::new(), Vec::new());
        }
        let after = reconcile_after_reinstall(&orphaned, &declarations, &recreated);
        prop_assert!(list_managed_taints(&node).iter().all(|taint| after.managed.taint(taint.id()).is_none()));
    }

    #[test]
    fn a_damaged_declared_by_removes_nothing_and_is_repaired((_, mut node) in arb_synced_node(), damage in "(v2|v1 [a-z=*,]{1,4}|[ -u]{0,8})") {
        node.edit_managed_fields(|managed| managed.set_annotation(DECLARED_BY, Some(damage)));
        let after = reconcile_after_reinstall(&node, &[], &[]);
        prop_assert_eq!(&after.managed.taints, &node.managed.taints);
        prop_assert_eq!(&reconcile_after_reinstall(&after, &[], &[]), &after);
        if !list_managed_taints(&node).is_empty() {
            prop_assert!(Provenance::from_node(&after.managed, Rules::default().conventions.names()).is_some());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_index_is_independent_of_insertion_order_and_reports_affected_nodes(steps in arb_steps()) {
        let mut cluster_index = ClusterIndex::default();
        for step in &steps {
            let before = cluster_index.clone();
            let affected = apply_step(&mut cluster_index, step);
            for node in cluster_index.nodes().filter(|node| !affected.nodes.contains(&node.name)) {
                prop_assert_eq!(get_desired_state(&cluster_index, node), get_desired_state(&before, node));
            }
        }
        let mut rebuilt = ClusterIndex::default();
        for step in steps.iter().filter(|step| matches!(step, Step::Declaration(..))) {
            apply_step(&mut rebuilt, step);
        }
        for node in cluster_index.nodes() {
            rebuilt.insert_node(node.clone());
        }
        for node in cluster_index.nodes() {
            prop_assert_eq!(cluster_index.compute_desired_state(node), rebuilt.compute_desired_state(node));
        }
    }
}
