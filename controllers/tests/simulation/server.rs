//! The API server's request handlers. Each of the engine's writes is checked as it is applied.

use std::rc::Rc;

use serde_json::Value;
use taintsync_api::names;
use taintsync_controllers::{
    client::{CallError, Listing, PatchOutcome},
    engine::{ConsistentRead, Lookup, LookupResponse},
    watched::{FetchedUids, Filter, Query, WatchedKind},
};
use taintsync_core::{
    drain::{Eviction, EvictionOutcome},
    model::PodView,
};

use crate::{
    actions::faults,
    checks::{self, ObservedRevisions},
    disruptions,
    kubernetes::pods,
    model::{
        apps::{STATEFUL, WITH_PDB},
        declaration::{Declaration, DeclarationId, Target},
        node,
        store::{Revision, ScopeObject},
        taint::{DRIVER, ONCE, TaintEdit},
        workload::{EvictionRecord, Pdb, PdbStatus, Phase, Pod},
    },
    mutation::Mutation,
    network,
    simulation::Simulation,
    views::{self, ToView},
};

pub(crate) fn patch_node(
    simulation: &mut Simulation,
    name: &str,
    patch: &Value,
    observed: ObservedRevisions,
) -> PatchOutcome {
    let Some(before) = simulation.store.current().nodes.get(name).cloned() else {
        return PatchOutcome::PreconditionFailed(None);
    };
    let runs_tests = !simulation.config.has_mutation(Mutation::IgnoredPrecondition);
    let Some(mut after) = before.apply_patch(patch, runs_tests) else {
        simulation.increment_counter("event: a patch's precondition fails");
        simulation.log(format_args!("the write to {name} is stale"));
        return PatchOutcome::PreconditionFailed(Some(before.to_view(&simulation.config)));
    };
    let starts_drain = after.is_draining() && !before.is_draining();
    match simulation.config.mutation() {
        Some(Mutation::DroppedManagedTaints) if before.annotations.contains_key(names::MANAGED_TAINTS) => {
            after.annotations.remove(names::MANAGED_TAINTS);
        }
        Some(Mutation::ForcedUncordon) => after.cordon = None,
        Some(Mutation::LostDrainStart) if starts_drain => {
            return PatchOutcome::Written(simulation.store.push_state().version);
        }
        _ => {}
    }
    simulation.log(format_args!("the engine writes {after}"));
    let edits = TaintEdit::list_between(&before.taints, &after.taints);
    checks::check_node_write(simulation, &before, &after, &edits, observed);
    after.writer_node_list_id = observed.node_list_id;
    if starts_drain {
        after.drain_start_revision = observed.min_revision();
    }
    let written_ids = edits.iter().filter_map(TaintEdit::written_taint).map(|taint| taint.id);
    after.added_one_time_taints.extend(written_ids.filter(|taint_id| [ONCE, DRIVER].contains(taint_id)));
    simulation.store.set_node(after, true);
    PatchOutcome::Written(simulation.store.current().version)
}

/// All lists are at one revision since the request was sent. The UIDs are read after them.
pub(crate) fn read_consistently(
    simulation: &mut Simulation,
    queries: Vec<Query>,
    crds: Option<Vec<WatchedKind>>,
    observed: ObservedRevisions,
) -> Result<ConsistentRead, CallError> {
    let kind_of =
        |source| if let WatchedKind::Declarations(_, kind) = source { kind } else { panic!("{source} is not served") };
    let revision = simulation.rng.gen_range(observed.sent_at..=simulation.store.current_revision());
    simulation.log(format_args!("the lists are at #{revision}"));
    let mut listings = Vec::new();
    for query in queries {
        let kind = kind_of(query.served.kind);
        let is_stale = simulation.config.has_mutation(Mutation::StaleConsistentRead);
        let state = simulation.store.state_at(if is_stale { observed.kinds[kind as usize] } else { revision });
        if state.scope_object(Some(kind)) == ScopeObject::Deleted {
            return Err(network::build_status_error(404));
        }
        let matching =
            state.declarations.values().filter(|each| each.id.kind == kind && matches_filter(each, &query.filter));
        let items = matching.map(|each| each.to_view(&simulation.config)).collect();
        listings.push((query, Listing { resource_version: state.version, items }));
    }
    let revision = if simulation.config.has_mutation(Mutation::StaleUids) {
        simulation.network.first_snapshot
    } else {
        simulation.store.current_revision()
    };
    let uid = |kind| simulation.store.state_at(revision).scope_object(kind).uid();
    let with_uid = |source| (source, uid(Some(kind_of(source))));
    let uids = crds.map(|crds| FetchedUids { namespace: uid(None), crds: crds.into_iter().map(with_uid).collect() });
    Ok(ConsistentRead { listings, uids })
}

fn matches_filter(declaration: &Declaration, filter: &Filter) -> bool {
    match (filter, &declaration.spec.target) {
        (Filter::All, _) => true,
        (Filter::Name(name), _) => *declaration.id.name == **name,
        (Filter::MachinesOfNode { name, .. }, Target::NodeName(own)) => **own == **name,
        (Filter::MachinesOfNode { provider_id, .. }, Target::ProviderId(own)) => {
            *provider_id == Some(node::format_provider_id(own))
        }
        (Filter::MachinesOfNode { .. } | Filter::MachinesOfPool(_), _) => false,
    }
}

pub(crate) fn get_max_node_version(simulation: &Simulation, selector: &str) -> u64 {
    if simulation.config.has_mutation(Mutation::ZeroMaxNodeVersion) {
        return 0;
    }
    let nodes = simulation.store.current().nodes.values();
    let matching = nodes.filter(|node| {
        selector.is_empty() || node.labels.iter().any(|(key, value)| format!("{key}={value}") == selector)
    });
    matching.map(|node| node.version).max().unwrap_or(0)
}

pub(crate) fn patch_status(
    simulation: &mut Simulation,
    id: &DeclarationId,
    patch: &Value,
    observed: ObservedRevisions,
) -> Result<u64, CallError> {
    let before =
        simulation.store.current().declarations.get(id).cloned().ok_or_else(|| network::build_status_error(404))?;
    if patch["metadata"]["resourceVersion"].as_str() != Some(&before.version.to_string()) {
        return Err(network::build_status_error(409));
    }
    let mut after = Declaration::clone(&before);
    apply_merge_patch(&mut after.status, &patch["status"]);
    if after.status == before.status {
        return Ok(before.version);
    }
    if let Some(condition) = after.applied_condition() {
        simulation.log(format_args!(
            "{id} reports {} for generation {}: {}",
            condition["reason"], condition["observedGeneration"], condition["message"]
        ));
    }
    if after.is_reported_applied() && !before.is_reported_applied() {
        simulation.increment_counter("event: a generation is reported as Applied");
        simulation.record_check(checks::status::check_applied_not_early(&simulation.store, &after, observed));
    }
    simulation.store.set_declaration(after, true);
    Ok(simulation.store.current().version)
}

/// Applies a JSON Merge Patch.
fn apply_merge_patch(value: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return value.clone_from(patch) };
    for (name, field) in fields {
        apply_merge_patch(&mut value[name], field);
    }
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null());
    }
}

/// Also returns the revision that was read.
pub(crate) fn look_up(simulation: &Simulation, lookup: &Lookup) -> (LookupResponse, Revision) {
    let (store, config) = (&simulation.store, &simulation.config);
    let revision = if config.has_mutation(Mutation::StalePodLists) {
        simulation.network.first_snapshot
    } else {
        store.current_revision()
    };
    let response = match lookup {
        Lookup::PodsOn(node) => {
            let pods = store.state_at(revision).list_pods_on(node).filter(|pod| config.shows_pod(pod));
            LookupResponse::Pods(pods.map(|pod| PodView::clone(&pod.to_view(config))).collect())
        }
        Lookup::DaemonSet(_) => LookupResponse::DaemonSet(Some(views::decode_driver_daemon_set(config).into())),
    };
    (response, revision)
}

pub(crate) fn evict(
    simulation: &mut Simulation,
    eviction: &Eviction,
    record: EvictionRecord,
    observed: ObservedRevisions,
) -> EvictionOutcome {
    let Some(pod) = simulation.store.current().pods.get(&*eviction.name).cloned() else {
        return EvictionOutcome::NotFound;
    };
    if *pod.uid != *eviction.uid || eviction.resource_version.is_some_and(|version| version != pod.version) {
        return EvictionOutcome::PreconditionFailed;
    }
    if pod.deletion_timestamp.is_some() {
        return EvictionOutcome::Evicted;
    }
    if !reserve_pdb_disruption(simulation, &pod) {
        simulation.increment_counter("event: a PDB refuses an eviction");
        simulation.request_limit.record_pdb_refusal(&pod.uid, simulation.now);
        return EvictionOutcome::RefusedByPdb;
    }
    simulation.increment_counter("event: a Pod is evicted");
    if !pod.is_ready() {
        simulation.increment_counter("event: an unready Pod is evicted");
    }
    if pod.app != STATEFUL
        && simulation
            .store
            .current()
            .list_pods_of(pod.app)
            .any(|other| other.template_revision != pod.template_revision)
    {
        simulation.increment_counter("event: a Pod is evicted during a Deployment update");
    }
    checks::evictions::check_eviction(simulation, &pod, observed);
    faults::inject_fault_during_drain(simulation, &pod.node);
    pods::delete_pod(simulation, Pod { eviction: Some(record), ..Pod::clone(&pod) });
    disruptions::record_eviction(simulation, &pod, record, observed);
    EvictionOutcome::Evicted
}

/// Returns false if the PDB refuses the eviction of `pod`. It has the default `unhealthyPodEvictionPolicy`.
fn reserve_pdb_disruption(simulation: &mut Simulation, pod: &Pod) -> bool {
    let Some(pdb) = simulation.store.current().pdb.clone().map(Rc::unwrap_or_clone) else { return true };
    let PdbStatus { current_healthy, desired_healthy, disruptions_allowed, observed_generation, .. } = pdb.status;
    if pod.app != WITH_PDB
        || pod.phase == Phase::Pending
        || (!pod.is_ready() && desired_healthy > 0 && current_healthy >= desired_healthy)
    {
        return true;
    }
    let is_allowed = disruptions_allowed > 0 && observed_generation == pdb.generation;
    if is_allowed {
        simulation.increment_counter("event: a Pod is evicted within its PDB");
        let status = PdbStatus { disruptions_allowed: disruptions_allowed - 1, ..pdb.status };
        simulation.store.set_pdb(Pdb { status, ..pdb });
    }
    is_allowed
}
