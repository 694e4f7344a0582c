//! The client and the watches for the cluster that has the Nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    task::Poll,
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use taintsync_core::{
    index::WorkloadObject,
    model::{NodeView, Scope},
};

use super::shared::Shared;
use crate::{
    client::{
        ApiClient, Collection,
        kubeconfig::{self, KubeconfigError},
        list_watch::{WatchStream, list_and_watch},
        workloads::{to_pod_object, watch_workload_objects},
    },
    engine::{Input, WatchTarget},
};

#[derive(Default)]
pub(super) struct Connection {
    state: State,
    kubeconfig: Option<Vec<u8>>,
    nodes: Option<WatchStream<NodeView>>,
    workloads: BTreeMap<WatchTarget, WatchStream<WorkloadObject>>,
}

#[derive(Default)]
enum State {
    #[default]
    Closed,
    Open(ApiClient),
    /// It is not retried until the kubeconfig changes.
    Failed,
}

impl Connection {
    pub(super) fn client(&self) -> Option<&ApiClient> {
        if let State::Open(client) = &self.state { Some(client) } else { None }
    }

    /// If `kubeconfig` is new, closes the connection and returns the input for the engine.
    pub(super) fn set_kubeconfig(&mut self, kubeconfig: Option<Vec<u8>>) -> Option<Input> {
        let has_kubeconfig = kubeconfig.is_some();
        (self.kubeconfig != kubeconfig).then(|| {
            *self = Self { kubeconfig, ..Self::default() };
            Input::Reconnecting { has_kubeconfig }
        })
    }

    pub(super) fn close(&mut self) {
        *self = Self { kubeconfig: self.kubeconfig.take(), ..Self::default() };
    }

    /// Creates the client and starts the Node watch, unless that has been tried.
    pub(super) async fn open(&mut self, shared: &Shared, scope: &Scope) -> Result<(), KubeconfigError> {
        let State::Closed = self.state else { return Ok(()) };
        self.state = State::Failed;
        let max_in_flight = shared.settings.max_in_flight;
        let client = match (&scope.cluster_name, &self.kubeconfig) {
            // Writes to the management cluster's Nodes must not compete with every workload cluster's lists and statuses.
            (None, _) => shared.management.with_separate_permits(max_in_flight),
            (Some(name), None) => return Err(KubeconfigError::Missing(name.clone())),
            (Some(_), Some(kubeconfig)) => ApiClient::new(kubeconfig::connect(kubeconfig).await?, max_in_flight)
                .with_leadership(shared.leadership.clone()),
        };
        self.nodes = Some(list_and_watch(client.clone(), Collection::nodes(), Some));
        self.state = State::Open(client);
        Ok(())
    }

    pub(super) fn set_watches(&mut self, targets: BTreeSet<WatchTarget>) {
        self.workloads.retain(|target, _| targets.contains(target));
        let State::Open(client) = &self.state else { return };
        for target in targets {
            self.workloads.entry(target).or_insert_with_key(|target| match target {
                WatchTarget::Cluster(resource) => watch_workload_objects(client.clone(), *resource),
                WatchTarget::DaemonSetPods { daemon_set, selector } => {
                    let pods = Collection::of::<Pod>(Some(&daemon_set.namespace)).with_labels(selector);
                    list_and_watch(client.clone(), pods, to_pod_object)
                }
            });
        }
    }

    /// It is cancel-safe, and stays pending while no watch is open. The Nodes go first, and the busy Pod watch last.
    pub(super) async fn receive_watch_event(&mut self) -> Input {
        std::future::poll_fn(|context| {
            if let Some(Poll::Ready(Some(event))) = self.nodes.as_mut().map(|nodes| nodes.poll_next_unpin(context)) {
                return Poll::Ready(Input::Nodes(event));
            }
            for (target, events) in self.workloads.iter_mut().rev() {
                if let Poll::Ready(Some(event)) = events.poll_next_unpin(context) {
                    return Poll::Ready(Input::Workloads(target.clone(), event));
                }
            }
            Poll::Pending
        })
        .await
    }
}
