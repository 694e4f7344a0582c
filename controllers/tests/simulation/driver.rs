//! Executes the engine's commands, as the real driver does.

use serde_json::Value;
use taintsync_api::Kind;
use taintsync_controllers::{
    client::{CallError, PatchKind, PatchOutcome},
    engine::{Command, Input, Lookup, Reply, Request, RequestId},
};
use taintsync_core::{
    drain::{Eviction, EvictionOutcome},
    index::{LookupError, WorkloadResource},
    reconcile::patch,
};

use crate::{
    checks::{Invariant, ObservedRevisions},
    model::{Name, apps::APPS, declaration::DeclarationId, taint::TaintId, workload::EvictionRecord},
    mutation::Mutation,
    network::{self, Failure},
    replica, server,
    simulation::Simulation,
    watch::{self, WatchedResource},
};

pub(crate) fn execute_command(simulation: &mut Simulation, replica_index: usize, command: Command) {
    match command {
        Command::Request(request_id, request) => send_request(simulation, replica_index, request_id, request),
        Command::SetWatches(targets) => {
            simulation.log(format_args!("{replica_index}: sets {} workload watches", targets.len()));
            if watch::set_targets(simulation, replica_index, targets) {
                count_request(simulation, replica_index, "sent: the lists of new watches");
            }
        }
        Command::Metric(_) | Command::Report(_) => {}
    }
}

/// Returns the revisions that the replica has observed so far, for a request about `node`.
fn get_observed_revisions(simulation: &Simulation, replica_index: usize, node: &str) -> ObservedRevisions {
    let (replica, sent_at) = (&simulation.replicas[replica_index], simulation.store.current_revision());
    // A watch that has not delivered its first list is at revision 0.
    let find_revision =
        |resource| Some(replica.watches.get(&resource)?.observed_revision).filter(|revision| *revision > 0);
    let pods = find_revision(WatchedResource::Cluster(WorkloadResource::Pods))
        .filter(|_| !simulation.config.has_mutation(Mutation::StalePodLists));
    let controllers = [WorkloadResource::Deployments, WorkloadResource::ReplicaSets, WorkloadResource::StatefulSets];
    ObservedRevisions {
        term: replica.term,
        node_list_id: replica.term.max(replica.node_list_id),
        sent_at,
        sent_time: simulation.now,
        kinds: Kind::ALL.map(|kind| find_revision(WatchedResource::Declarations(kind)).unwrap_or(0)),
        nodes: find_revision(WatchedResource::Nodes).unwrap_or(0),
        own_node_write: replica.node_written_at.get(node).copied().unwrap_or(0),
        node_pods: replica.pods_listed_at.get(node).copied().max(pods).unwrap_or(0),
        pods: pods.unwrap_or(sent_at),
        driver_pods: find_revision(WatchedResource::DriverPods).or(pods).unwrap_or(sent_at),
        controllers: controllers
            .into_iter()
            .filter_map(|each| find_revision(WatchedResource::Cluster(each)))
            .min()
            .unwrap_or(sent_at),
    }
}

fn count_request(simulation: &mut Simulation, replica_index: usize, request_name: &'static str) {
    simulation.increment_counter(request_name);
    if simulation.replicas[replica_index].term == 0 {
        simulation.fail(Invariant::OnlyLeaderSendsRequests, request_name);
    }
    let result = simulation.request_limit.record_request(request_name);
    simulation.record_check(result);
}

fn send_request(simulation: &mut Simulation, replica_index: usize, request_id: RequestId, request: Request) {
    let node = match &request {
        Request::PatchNode { node, .. } => &*node.name,
        Request::Evict(eviction) => &*eviction.node,
        _ => "",
    };
    let observed = get_observed_revisions(simulation, replica_index, node);
    let is_write = matches!(request, Request::PatchNode { .. } | Request::Evict(_) | Request::PatchObject { .. });
    if is_write && !simulation.is_recovering && simulation.rng.gen_bool_percent(simulation.config.failure_rate / 3) {
        return reject_without_permit(simulation, replica_index, request_id);
    }
    let call = Call { replica_index, request_id };
    match request {
        Request::PatchNode { node, update, precondition } => {
            simulation.log(format_args!("{replica_index}: {request_id:?} patches {} with {precondition:?}", node.name));
            let patch = patch::build_patch(&node, &update, precondition);
            send_node_patch(simulation, call, &Name::from(&*node.name), patch, observed);
        }
        Request::ConsistentRead { queries, crds } => {
            simulation.log(format_args!(
                "{replica_index}: {request_id:?} requests a consistent read of {} lists, with UIDs: {}",
                queries.len(),
                crds.is_some()
            ));
            let serve =
                move |simulation: &mut Simulation| server::read_consistently(simulation, queries, crds, observed);
            call.send(simulation, "sent: a consistent read", serve, Reply::ConsistentRead);
        }
        Request::MaxNodeVersion { selector } => {
            simulation.log(format_args!(
                "{replica_index}: {request_id:?} requests the highest Node resourceVersion for {selector:?}"
            ));
            let serve = move |simulation: &mut Simulation| Ok(server::get_max_node_version(simulation, &selector));
            call.send(simulation, "sent: a list of Nodes", serve, Reply::MaxNodeVersion);
        }
        Request::PatchObject { id, kind, patch, .. } => {
            assert_eq!(kind, PatchKind::Status, "only a status is written in this mode");
            let id = DeclarationId { kind: id.kind, name: (*id.name).into() };
            simulation.log(format_args!("{replica_index}: {request_id:?} sends the status of {id}"));
            let serve = move |simulation: &mut Simulation| server::patch_status(simulation, &id, &patch, observed);
            call.send(simulation, "sent: a status", serve, Reply::PatchObject);
        }
        Request::CreateEvent(_) => {
            assert!(!simulation.config.has_mutation(Mutation::DriverPanic), "the mutation DriverPanic is enabled");
            call.send(simulation, "sent: an Event", |_| Ok(()), Reply::CreateEvent);
        }
        Request::Lookup(lookup) => send_lookup(simulation, replica_index, request_id, lookup),
        Request::Evict(eviction) => send_eviction(simulation, replica_index, request_id, eviction, observed),
        Request::EnsurePolicy => panic!("only a workload cluster gets the policy"),
    }
}

#[derive(Clone, Copy)]
struct Call {
    replica_index: usize,
    request_id: RequestId,
}

impl Call {
    fn send<T: 'static>(
        self,
        simulation: &mut Simulation,
        request_name: &'static str,
        serve: impl FnOnce(&mut Simulation) -> Result<T, CallError> + 'static,
        reply: fn(Result<T, CallError>) -> Reply,
    ) {
        let Self { replica_index, request_id } = self;
        count_request(simulation, replica_index, request_name);
        let process_id = simulation.replicas[replica_index].process_id;
        network::send_request(simulation, None, serve, move |simulation, outcome| {
            if simulation.replicas[replica_index].process_id == process_id {
                let result = outcome.unwrap_or_else(|failure| Err(failure.to_error()));
                simulation.log(format_args!(
                    "{replica_index}: {request_id:?} returns {:?}",
                    result.as_ref().map(drop).map_err(CallError::code)
                ));
                replica::handle_inputs(simulation, replica_index, vec![Input::Reply(request_id, reply(result))]);
            }
        });
    }
}

fn send_node_patch(simulation: &mut Simulation, call: Call, name: &Name, patch: Value, observed: ObservedRevisions) {
    let Call { replica_index, request_id } = call;
    count_request(simulation, replica_index, "sent: a write to a Node");
    let (process_id, served_name, acknowledged_name) =
        (simulation.replicas[replica_index].process_id, name.clone(), name.clone());
    let serve = move |simulation: &mut Simulation| {
        (server::patch_node(simulation, &served_name, &patch, observed), simulation.store.current_revision())
    };
    network::send_request(simulation, Some(name), serve, move |simulation, outcome| {
        let replica = &mut simulation.replicas[replica_index];
        if replica.process_id != process_id {
            return;
        }
        if let Ok((PatchOutcome::Written(_), revision)) = outcome
            && replica.term.max(replica.node_list_id) == observed.node_list_id
        {
            replica.node_written_at.insert(acknowledged_name, revision);
        }
        simulation.log(format_args!("{replica_index}: {request_id:?} returns {:?}", outcome.as_ref().map(drop)));
        let result = outcome.map(|(outcome, _)| outcome).map_err(Failure::to_error);
        replica::handle_inputs(simulation, replica_index, vec![Input::Reply(request_id, Reply::PatchNode(result))]);
    });
}

fn reject_without_permit(simulation: &mut Simulation, replica_index: usize, request_id: RequestId) {
    simulation.increment_counter("request: not sent");
    simulation.log(format_args!("{replica_index}: {request_id:?} is not sent"));
    let (process_id, delay) = (simulation.replicas[replica_index].process_id, network::sample_latency(simulation));
    simulation.schedule(delay, move |simulation| {
        if simulation.replicas[replica_index].process_id == process_id {
            replica::handle_inputs(simulation, replica_index, vec![Input::Reply(request_id, Reply::NotSent)]);
        }
    });
}

fn send_lookup(simulation: &mut Simulation, replica_index: usize, id: RequestId, lookup: Lookup) {
    simulation.log(format_args!("{replica_index}: {id:?} looks up {lookup:?}"));
    let node = if let Lookup::PodsOn(node) = &lookup { Some(Name::from(&**node)) } else { None };
    let request_name = if node.is_some() { "sent: a list of a Node's Pods" } else { "sent: a read of a DaemonSet" };
    if node.is_none() {
        simulation.request_limit.record_daemon_set_read(simulation.now);
    }
    count_request(simulation, replica_index, request_name);
    let process_id = simulation.replicas[replica_index].process_id;
    let serve = move |simulation: &mut Simulation| server::look_up(simulation, &lookup);
    network::send_request(simulation, None, serve, move |simulation, outcome| {
        if simulation.replicas[replica_index].process_id != process_id {
            return;
        }
        let listed_at = outcome.as_ref().map(|(_, revision)| *revision).map_err(|failure| *failure);
        simulation.log(format_args!("{replica_index}: {id:?} returns {listed_at:?}"));
        simulation.replicas[replica_index].pods_listed_at.extend(node.zip(listed_at.ok()));
        let result =
            outcome.map(|(response, _)| response).map_err(|failure| LookupError::Failed(format!("{failure:?}")));
        replica::handle_inputs(simulation, replica_index, vec![Input::Reply(id, Reply::Lookup(result))]);
    });
}

fn send_eviction(
    simulation: &mut Simulation,
    replica_index: usize,
    id: RequestId,
    eviction: Box<Eviction>,
    observed: ObservedRevisions,
) {
    simulation.log(format_args!("{replica_index}: {id:?} evicts {} for {}", eviction.uid, eviction.taint));
    count_request(simulation, replica_index, "sent: an eviction");
    let node = simulation.store.list_node_versions(observed.nodes, &eviction.node).next();
    let record = EvictionRecord {
        node_uid: node.map_or(0, |node| node.uid),
        taint_id: TaintId::parse(&eviction.taint.key, eviction.taint.effect.as_str()),
        term: observed.term,
    };
    let app = APPS.iter().position(|app| eviction.name.starts_with(app.name)).unwrap();
    simulation.requested_evictions.insert((record.node_uid, app));
    let process_id = simulation.replicas[replica_index].process_id;
    let serve = move |simulation: &mut Simulation| server::evict(simulation, &eviction, record, observed);
    network::send_request(simulation, None, serve, move |simulation, outcome| {
        let outcome = outcome.unwrap_or_else(|failure| match failure {
            Failure::Throttled => EvictionOutcome::Refused(format!("{failure:?}")),
            _ => EvictionOutcome::Unknown(format!("{failure:?}")),
        });
        if simulation.replicas[replica_index].process_id == process_id {
            simulation.log(format_args!("{replica_index}: {id:?} returns {outcome:?}"));
            replica::handle_inputs(simulation, replica_index, vec![Input::Reply(id, Reply::Evict(outcome))]);
        }
    });
}
