//! The task that runs one cluster's engine. Each request runs in a task of its own, and its reply becomes an input.

use std::{collections::BTreeMap, panic::resume_unwind, sync::Arc, time::Duration};

use chrono::Utc;
use futures::FutureExt;
use taintsync_core::model::Scope;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    task::{JoinSet, yield_now},
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::Instrument;

use super::{
    connection::Connection, consistent_read::list_cluster_objects, readiness::NODES_COMPONENT, requests,
    shared::Shared, supervisor::Supervisor,
};
use crate::{
    client::WatchEvent,
    engine::{Command, Engine, Gauge, GaugeValues, Input, Now, ReplicaRole, Reply, ReportUpdate, Request, RequestId},
    watched::{WatchState, WatchedKind, WatchedObject},
};

/// How long the requests in flight may take at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// How many inputs the engine handles before it is polled, if they keep arriving.
const BATCH_SIZE: usize = 256;

/// The inputs from the router, and the watch states among them, which a restarted engine needs.
struct Inbox {
    receiver: mpsc::UnboundedReceiver<Input>,
    watch_states: BTreeMap<WatchedKind, WatchState>,
}

impl Inbox {
    /// Returns `None` when the router stops this cluster.
    async fn receive(&mut self) -> Option<Input> {
        let input = self.receiver.recv().await?;
        if let Input::WatchState(kind, state) = &input {
            self.watch_states.insert(*kind, state.clone());
        }
        Some(input)
    }
}

/// Runs the cluster `scope` until `receiver` is closed. After a panic it restarts with a new engine and new lists.
pub(super) async fn run_supervised(
    shared: Arc<Shared>,
    scope: Scope,
    watch_states: BTreeMap<WatchedKind, WatchState>,
    receiver: mpsc::UnboundedReceiver<Input>,
) {
    let (scope, mut inbox) = (Arc::new(scope), Inbox { receiver, watch_states });
    let (mut supervisor, mut initial_inputs) = (Supervisor::default(), Vec::new());
    loop {
        let task = ClusterTask::new(shared.clone(), scope.clone(), inbox.watch_states.clone());
        let Err(mut restart) = supervisor.run(task.run(initial_inputs, &mut inbox)).await else { return };
        let unreachable = GaugeValues::from_iter([Gauge::UnreachableClusters]);
        shared.metrics.add_gauges(unreachable);
        let _restore_gauge =
            std::mem::DropGuard::new((), |()| shared.metrics.add_gauges(GaugeValues::default() - unreachable));
        initial_inputs = loop {
            if shared.settings.local_scope().as_ref() == Some(&scope) {
                shared
                    .readiness
                    .set_failure(NODES_COMPONENT, Some(format!("the Nodes are not reconciled: {}", restart.cause)));
            }
            // The lists below replace every object that arrives before them.
            tokio::select! {
                () = sleep(restart.delay) => {}
                () = async { while inbox.receive().await.is_some() {} } => return,
            }
            match list_cluster_objects(&shared, &scope).await {
                Ok(inputs) => break inputs,
                Err(error) => restart = supervisor.schedule_restart(format!("cannot list the declarations: {error}")),
            }
        };
    }
}

struct ClusterTask {
    shared: Arc<Shared>,
    scope: Arc<Scope>,
    engine: Engine,
    connection: Connection,
    /// With `Reply::NotSent` comes the permit that the request waited for.
    requests: JoinSet<(Input, Option<OwnedSemaphorePermit>)>,
    /// Those permits, kept for the next poll so that the write that is decided again does not queue again.
    reserved_permits: Vec<OwnedSemaphorePermit>,
    /// What this cluster currently contributes to the gauges.
    gauges: GaugeValues,
}

fn read_clocks() -> Now {
    Now { instant: Instant::now().into_std(), wall: Utc::now() }
}

impl ClusterTask {
    fn new(shared: Arc<Shared>, scope: Arc<Scope>, watch_states: BTreeMap<WatchedKind, WatchState>) -> Self {
        let engine =
            Engine::new(shared.settings.clone(), Scope::clone(&scope), watch_states, read_clocks(), fastrand::u64(..));
        let (connection, requests, reserved_permits, gauges) = <_>::default();
        Self { shared, scope, engine, connection, requests, reserved_permits, gauges }
    }

    async fn run(mut self, initial_inputs: Vec<Input>, inbox: &mut Inbox) {
        for input in initial_inputs {
            self.handle_input(input);
        }
        let mut leadership = self.shared.leadership.clone();
        loop {
            self.handle_input(Input::Role(if leadership.is_leader() {
                ReplicaRole::Leader
            } else {
                ReplicaRole::Standby
            }));
            self.poll_engine().await;
            let deadline = self.engine.poll_timeout().map(Instant::from_std);
            tokio::select! {
                input = self.receive_input(inbox) => match input {
                    Some(input) => self.handle_input(input),
                    None => break,
                },
                () = wait_until(deadline) => {}
                () = leadership.wait_for_change() => {}
            }
            for _ in 0..BATCH_SIZE {
                let Some(Some(input)) = self.receive_input(inbox).now_or_never() else { break };
                self.handle_input(input);
            }
        }
        self.reserved_permits.clear();
        drop(timeout(SHUTDOWN_TIMEOUT, async { while self.requests.join_next().await.is_some() {} }).await);
    }

    /// Returns `None` when `inbox` is closed. It is cancel-safe.
    async fn receive_input(&mut self, inbox: &mut Inbox) -> Option<Input> {
        tokio::select! {
            input = inbox.receive() => input,
            input = self.connection.receive_watch_event() => Some(input),
            Some(result) = self.requests.join_next() => {
                // No request is aborted individually, so an error is a panic.
                let (input, permit) = result.unwrap_or_else(|error| resume_unwind(error.into_panic()));
                self.reserved_permits.extend(permit);
                Some(input)
            }
        }
    }

    fn handle_input(&mut self, input: Input) {
        let input = match input {
            Input::Objects(WatchedKind::Kubeconfigs, event) => {
                let secret = match event {
                    WatchEvent::Listed(mut listing) => listing.items.pop(),
                    WatchEvent::Upserted(secret) => Some(secret),
                    _ => None,
                };
                let Some(input) = self.connection.set_kubeconfig(secret.and_then(WatchedObject::into_kubeconfig))
                else {
                    return;
                };
                input
            }
            input => input,
        };
        match &input {
            // A workload cluster does not affect readiness.
            _ if self.scope.cluster_name.is_some() => {}
            Input::Nodes(WatchEvent::Listed(_) | WatchEvent::Resumed) => {
                self.shared.readiness.set_failure(NODES_COMPONENT, None);
            }
            Input::Nodes(WatchEvent::Failed(error)) => {
                self.shared.readiness.set_failure(NODES_COMPONENT, Some(format!("cannot watch the Nodes: {error}")));
            }
            _ => {}
        }
        self.engine.handle_event(input, read_clocks());
    }

    async fn poll_engine(&mut self) {
        loop {
            for command in self.engine.poll_commands(read_clocks()) {
                self.execute_command(command);
            }
            self.reserved_permits.clear();
            if !self.engine.needs_node_watch() {
                self.connection.close();
                break;
            }
            match self.connection.open(&self.shared, &self.scope).await {
                Ok(()) => break,
                Err(error) => self.handle_input(Input::ConnectFailed(error.to_string())),
            }
        }
        self.set_gauges(self.engine.gauges());
    }

    fn execute_command(&mut self, command: Command) {
        match command {
            Command::Request(id, request) => self.spawn_request(id, request),
            Command::SetWatches(targets) => self.connection.set_watches(targets),
            Command::Report(update) => (self.shared.publish_report)(&self.scope, update),
            Command::Metric(metric) => self.shared.metrics.record(metric),
        }
    }

    /// A write must not wait between its decision and the wire. If no permit is free, it is dropped, and the engine is
    /// told so once one is.
    fn spawn_request(&mut self, id: RequestId, request: Request) {
        let (shared, scope, node_client) = (self.shared.clone(), self.scope.clone(), self.connection.client().cloned());
        let write_client = match request {
            Request::PatchNode { .. } | Request::Evict(_) => node_client.as_ref(),
            Request::PatchObject { .. } => Some(&shared.management),
            _ => None,
        };
        let permit = write_client.map(|client| {
            let reserved =
                self.reserved_permits.extract_if(.., |permit| Arc::ptr_eq(permit.semaphore(), &client.permits)).next();
            reserved.or_else(|| client.permits.clone().try_acquire_owned().ok()).ok_or_else(|| client.permits.clone())
        });
        let task = async move {
            match permit.transpose() {
                Ok(permit) => {
                    let reply = requests::execute(request, permit, &shared, &scope, node_client.as_ref()).await;
                    (Input::Reply(id, reply), None)
                }
                Err(permits) => (Input::Reply(id, Reply::NotSent), permits.acquire_owned().await.ok()),
            }
        };
        self.requests.spawn(task.in_current_span());
    }

    fn set_gauges(&mut self, gauges: GaugeValues) {
        self.shared.metrics.add_gauges(gauges - std::mem::replace(&mut self.gauges, gauges));
    }
}

impl Drop for ClusterTask {
    fn drop(&mut self) {
        self.set_gauges(GaugeValues::default());
        (self.shared.publish_report)(&self.scope, ReportUpdate::WithdrawAll);
    }
}

async fn wait_until(deadline: Option<Instant>) {
    match deadline {
        // A timer would round this up to a millisecond.
        Some(deadline) if deadline <= Instant::now() => yield_now().await,
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
