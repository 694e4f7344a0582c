//! Turns the lists and events of a watch into the engine's inputs.

use taintsync_controllers::{
    client::{CallError, Listing, WatchEvent},
    engine::{Input, WatchTarget},
    watched::WatchState,
};
use taintsync_core::{
    index::WorkloadObject,
    model::{FreezeCause, WorkloadKind},
};

use crate::{
    model::{
        apps::OwnerKind,
        store::{Object, State},
    },
    mutation::Mutation,
    run::RunConfig,
    views::{ToView, to_watched_kind},
    watch::WatchedResource,
};

const FAILURE_MESSAGE: &str = "the watch is disconnected";

pub(crate) struct InputEncoder<'a> {
    pub(crate) resource: WatchedResource,
    pub(crate) driver_pods_target: Option<&'a WatchTarget>,
    pub(crate) config: &'a RunConfig,
}

impl InputEncoder<'_> {
    pub(crate) fn encode_list(&self, state: &State) -> Input {
        fn to_list_event<T>(state: &State, items: impl Iterator<Item = T>) -> WatchEvent<T> {
            WatchEvent::Listed(Listing { resource_version: state.version, items: items.collect() })
        }
        match self.resource {
            WatchedResource::Declarations(kind) => {
                let matching = state.declarations.values().filter(|each| each.id.kind == kind);
                Input::Objects(
                    to_watched_kind(kind),
                    to_list_event(state, matching.map(|each| each.to_view(self.config))),
                )
            }
            WatchedResource::Nodes => {
                Input::Nodes(to_list_event(state, state.nodes.values().map(|node| node.to_view(self.config))))
            }
            resource => {
                let pods = state.pods.values().filter(|pod| self.config.shows_pod(pod)).cloned().map(Object::Pod);
                let controllers = state.controllers.values().cloned().map(Object::Controller);
                let objects = pods.chain(controllers).chain(state.pdb.clone().map(Object::Pdb));
                let matching = objects.filter(|object| resource.matches_object(object));
                self.to_workloads_input(to_list_event(state, matching.map(|object| self.to_workload_object(&object))))
            }
        }
    }

    /// Returns `None` if a mutation drops the event.
    pub(crate) fn encode_event(&self, object: &Object, exists: bool) -> Option<Input> {
        fn to_event<T>(view: T, exists: bool) -> WatchEvent<T> {
            if exists { WatchEvent::Upserted(view) } else { WatchEvent::Deleted(view) }
        }
        Some(match object {
            Object::Node(_) if self.config.has_mutation(Mutation::SilentNodeWatch) => return None,
            Object::Pod(_)
                if matches!(self.config.mutation(), Some(Mutation::SilentPodWatch | Mutation::StalePodLists)) =>
            {
                return None;
            }
            Object::Declaration(declaration) => {
                Input::Objects(to_watched_kind(declaration.id.kind), to_event(declaration.to_view(self.config), exists))
            }
            Object::Node(node) => Input::Nodes(to_event(node.to_view(self.config), exists)),
            Object::Pod(pod) => {
                self.to_workloads_input(to_event(self.to_workload_object(object), exists && self.config.shows_pod(pod)))
            }
            Object::Pdb(_) | Object::Controller(_) => {
                self.to_workloads_input(to_event(self.to_workload_object(object), exists))
            }
        })
    }

    pub(crate) fn encode_failure(&self) -> Input {
        let error = CallError::Connection(FAILURE_MESSAGE.into());
        match self.resource {
            WatchedResource::Declarations(kind) => {
                let cause = FreezeCause::WatchFailed {
                    resource: to_watched_kind(kind).to_string(),
                    error: FAILURE_MESSAGE.into(),
                };
                Input::WatchState(to_watched_kind(kind), WatchState::Failed(cause))
            }
            WatchedResource::Nodes => Input::Nodes(WatchEvent::Failed(error)),
            _ => self.to_workloads_input(WatchEvent::Failed(error)),
        }
    }

    pub(crate) fn encode_resumption(&self) -> Input {
        match self.resource {
            WatchedResource::Declarations(kind) => {
                let watched_kind = to_watched_kind(kind);
                Input::WatchState(watched_kind, WatchState::Watching(watched_kind.versions().next().unwrap()))
            }
            WatchedResource::Nodes => Input::Nodes(WatchEvent::Resumed),
            _ => self.to_workloads_input(WatchEvent::Resumed),
        }
    }

    /// Only a workload watch announces that it lists again.
    pub(crate) fn encode_expiry(&self) -> Option<Input> {
        matches!(self.resource, WatchedResource::Cluster(_) | WatchedResource::DriverPods)
            .then(|| self.to_workloads_input(WatchEvent::Expired))
    }

    fn to_workloads_input(&self, event: WatchEvent<WorkloadObject>) -> Input {
        let target = match self.resource {
            WatchedResource::Cluster(resource) => WatchTarget::Cluster(resource),
            _ => self.driver_pods_target.unwrap().clone(),
        };
        Input::Workloads(target, event)
    }

    fn to_workload_object(&self, object: &Object) -> WorkloadObject {
        match object {
            Object::Pod(pod) => WorkloadObject::Pod(pod.to_view(self.config)),
            Object::Pdb(pdb) => WorkloadObject::Pdb(pdb.to_view(self.config)),
            Object::Controller(controller) => {
                let kind = match controller.kind {
                    OwnerKind::Deployment => WorkloadKind::Deployment,
                    OwnerKind::StatefulSet => WorkloadKind::StatefulSet,
                    _ => WorkloadKind::ReplicaSet,
                };
                WorkloadObject::Controller(kind, controller.to_view(self.config))
            }
            Object::Node(_) | Object::Declaration(_) => unreachable!("no workload watch matches this object"),
        }
    }
}
