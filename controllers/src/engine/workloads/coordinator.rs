//! The engine's interface to the drain scheduler and to the Pod caches.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use chrono::{DateTime, Utc};
use taintsync_core::{
    drain::{DrainDecision, DrainPolicy, DrainRequest, DrainScheduler, Eviction, EvictionOutcome},
    index::{ClusterIndex, LookupResult, WorkloadObject, WorkloadReader},
    model::{Name, NodeView, Rules},
    reconcile::{Decision, ReconcileContext, ReconcilePass, decide},
};
use tracing::{debug, info, warn};

use super::{
    lookups::Lookups,
    reader::{Reader, Reads},
    subscriptions::{Subject, Subscriptions},
    watches::{ALL_PODS, Watches},
};
use crate::{
    client::WatchEvent,
    engine::{
        context::{Context, Timer},
        drain_clock::DrainClock,
        event::Event,
        protocol::{Command, Lookup, LookupResponse, Metric, Request, RequestId, WatchTarget},
    },
};

/// For so many Nodes, one list of all Pods is cheaper than a list for each.
const MIN_NODES_FOR_FULL_LIST: usize = 32;

#[derive(Default)]
pub(crate) struct Workloads {
    scheduler: DrainScheduler,
    subscriptions: Subscriptions,
    watches: Watches,
    lookups: Lookups,
    lists_valid_from: DateTime<Utc>,
    evictions: BTreeMap<RequestId, Eviction>,
    clock: Option<DrainClock>,
}

/// Gives the scheduler the time of the [`DrainClock`], and records whether the decision reached it.
struct ScheduledDrain<'a> {
    scheduler: &'a mut DrainScheduler,
    index: &'a ClusterIndex,
    now: DateTime<Utc>,
    was_called: bool,
}

impl DrainPolicy for ScheduledDrain<'_> {
    fn decide_drain(&mut self, request: &DrainRequest<'_>, reader: &dyn WorkloadReader) -> DrainDecision {
        self.was_called = true;
        self.scheduler.as_policy(self.index).decide_drain(&DrainRequest { now: self.now, ..*request }, reader)
    }
}

impl Workloads {
    fn clock(&mut self, cx: &Context) -> DrainClock {
        *self.clock.get_or_insert(DrainClock { started_at: cx.now })
    }

    fn now(&mut self, cx: &Context) -> DateTime<Utc> {
        self.clock(cx).to_time(cx.now.instant)
    }

    /// Decides `node`, and starts the lookups and watches that the decision asked for.
    pub(crate) fn decide(
        &mut self,
        index: &ClusterIndex,
        node: &NodeView,
        context: &ReconcileContext<'_>,
        cx: &Context,
    ) -> Decision {
        let (now, desired) = (self.now(cx), index.compute_desired_state(node));
        let Self { scheduler, watches, lookups, subscriptions, lists_valid_from, .. } = self;
        scheduler.update_destination(&node.name, &desired);
        let (lists_valid_from, reads) = (*lists_valid_from, RefCell::default());
        let reader = Reader { watches, lookups, subscriptions, lists_valid_from, now, reads };
        let mut drain = ScheduledDrain { scheduler, index, now, was_called: false };
        let decision = decide(node, &desired, context, &reader, &mut drain);

        let Reads { mut subjects, missing } = reader.reads.into_inner();
        if context.pass == ReconcilePass::Provisional {
            // The full decision has not been written yet, and still needs what it read.
            subjects.extend(subscriptions.of_node(&node.name).cloned());
        } else if !drain.was_called {
            scheduler.skip_node(index, node, context.rules.conventions.names(), now);
        }
        for lookup in &missing {
            lookups.request(lookup, now);
        }
        self.subscribe(&node.name, subjects, now);
        decision
    }

    /// For a changed Node that is not decided yet, so that no Pod is evicted for room that it is about to lose.
    pub(crate) fn recompute_destination(&mut self, index: &ClusterIndex, node: &NodeView) {
        self.scheduler.recompute_destination(index, node);
    }

    fn subscribe(&mut self, node: &Name, subjects: BTreeSet<Subject>, now: DateTime<Utc>) {
        for subject in &subjects {
            match subject {
                Subject::PodIndex => self.watches.start_pod_index(now),
                Subject::Watch(target) => self.watches.start(target, now),
                Subject::Lookup(_) => {}
            }
        }
        for dropped in self.subscriptions.replace(node, subjects, now) {
            match &dropped {
                // It lingers from now.
                Subject::PodIndex => self.watches.start_pod_index(now),
                Subject::Lookup(lookup) if !self.subscriptions.contains(&dropped) => self.lookups.remove(lookup),
                Subject::Lookup(_) | Subject::Watch(_) => {}
            }
        }
    }

    /// The first step of a poll. `may_evict` says whether an eviction could be sent for a Node now.
    pub(crate) fn take_nodes_to_decide(&mut self, may_evict: impl Fn(&Name) -> bool, cx: &Context) -> BTreeSet<Name> {
        let now = self.now(cx);
        let mut nodes = self.scheduler.take_nodes_to_decide(may_evict, now);
        nodes.append(&mut self.subscriptions.to_decide);
        nodes
    }

    /// The last step, once every Node is decided: starts drains, reads, and evictions up to a total of `max_evictions`.
    pub(crate) fn poll(&mut self, may_evict: impl Fn(&Name) -> bool, max_evictions: usize, cx: &mut Context) {
        let now = self.now(cx);
        for eviction in self.scheduler.start_evictions(may_evict, max_evictions, now) {
            self.evictions.insert(cx.send_request(Request::Evict(Box::new(eviction.clone()))), eviction);
        }
        let is_node_list = |lookup: &Lookup| matches!(lookup, Lookup::PodsOn(_));
        let awaits_full_list = self.watches.lacks_pod_list()
            && self.lookups.list_due(now).filter(|it| is_node_list(it)).nth(MIN_NODES_FOR_FULL_LIST - 1).is_some();
        if awaits_full_list {
            self.watches.start_pod_index(now);
        }
        let deadlines = [
            self.lookups.poll(|it| !(awaits_full_list && is_node_list(it)), &mut self.subscriptions, now, cx),
            self.watches.poll(&mut self.subscriptions, now, cx),
            self.scheduler.next_deadline(now),
            (!self.subscriptions.to_decide.is_empty()).then_some(now),
        ];
        let deadline = deadlines.into_iter().flatten().min();
        cx.timers.set(&Timer::Workloads, deadline.and_then(|time| self.clock?.to_instant(time)));
        // After a step of the wall clock, the drain clock restarts as soon as no timer or timestamp depends on it.
        if self.clock(cx).has_diverged(cx.now)
            && self.scheduler.is_idle()
            && self.subscriptions.is_empty()
            && deadline.is_none()
        {
            *self = Self::default();
        }
    }

    pub(crate) fn handle_watch_event(&mut self, target: &WatchTarget, event: WatchEvent<WorkloadObject>, cx: &Context) {
        let now = self.now(cx);
        match (target, &event) {
            (_, WatchEvent::Upserted(object) | WatchEvent::Deleted(object)) => self.handle_object(target, object, now),
            (&ALL_PODS, WatchEvent::Listed(_)) => {
                for lookup in self.lookups.list_due(now) {
                    self.subscriptions.notify(&Subject::Lookup(lookup.clone()));
                }
            }
            _ => {}
        }
        self.watches.handle_event(target, event, &mut self.subscriptions);
    }

    fn handle_object(&mut self, target: &WatchTarget, object: &WorkloadObject, now: DateTime<Utc>) {
        if let WatchTarget::Cluster(_) = target {
            self.scheduler.handle_object_change(object, now);
        }
        let WorkloadObject::Pod(pod) = object else { return };
        let list = Lookup::PodsOn(pod.node.clone());
        match target {
            // A drain checks the cache too, so a list in flight is still useful to it.
            WatchTarget::Cluster(_) => self.lookups.invalidate(&list),
            WatchTarget::DaemonSetPods { .. } => self.lookups.remove(&list),
        }
        self.subscriptions.notify(&Subject::Lookup(list));
    }

    pub(crate) fn handle_lookup_reply(&mut self, id: RequestId, result: LookupResult<LookupResponse>, cx: &Context) {
        let now = self.now(cx);
        self.lookups.handle_reply(id, result, &mut self.subscriptions, now);
    }

    pub(crate) fn handle_eviction_reply(&mut self, id: RequestId, outcome: EvictionOutcome, cx: &mut Context) {
        if let Some(eviction) = self.evictions.remove(&id) {
            report_eviction(&eviction, &outcome, cx);
            let now = self.now(cx);
            self.scheduler.handle_eviction_reply(&eviction, outcome, now);
        }
    }

    /// For a change to any Node or declaration, which may make room for a blocked Node's Pods.
    pub(crate) fn handle_cluster_change(&mut self, cx: &Context) {
        let now = self.now(cx);
        self.scheduler.handle_cluster_change(now);
    }

    /// Requires a new list of a Node's Pods before it gets a taint that would delete them.
    pub(crate) fn invalidate_pod_lists(&mut self, cx: &Context) {
        self.lists_valid_from = self.now(cx);
    }

    /// Lets other Nodes drain ahead of one whose writes fail or hang.
    pub(crate) fn defer_node(&mut self, node: &Name, retry_at: Instant, cx: &Context) {
        let clock = self.clock(cx);
        self.scheduler.defer_node(node, clock.to_time(retry_at), clock.to_time(cx.now.instant));
    }

    pub(crate) fn remove_node(&mut self, node: &Name, index: &ClusterIndex, cx: &Context) {
        let now = self.now(cx);
        self.scheduler.remove_node(index, node, now);
        self.subscribe(node, BTreeSet::new(), now);
    }

    /// Stops the watches and drops their caches. Every Node must be decided again afterwards.
    pub(crate) fn drop_caches(&mut self, cx: &mut Context) {
        let now = self.now(cx);
        self.scheduler.handle_cache_reset(now);
        (self.subscriptions, self.watches, self.lookups) = <_>::default();
        cx.commands.push(Command::SetWatches(BTreeSet::new()));
    }

    /// Reads the disruptions that another leader has recorded on `node`.
    pub(crate) fn load_drain_state(&mut self, node: &NodeView, rules: &Rules) {
        self.scheduler.load_annotation(node, rules.conventions.names());
    }

    pub(crate) fn is_draining(&self, node: &str) -> bool {
        self.scheduler.is_draining(node)
    }
}

fn report_eviction(eviction: &Eviction, outcome: &EvictionOutcome, cx: &mut Context) {
    let Eviction { namespace, name, uid, node, taint, declaration, .. } = eviction;
    let pod = format!("{namespace}/{name}");
    let result = match outcome {
        EvictionOutcome::Evicted => {
            info!(node = &**node, pod, %taint, %declaration, "evicted");
            let message = format!("Evicted from Node {node}, which is to get the taint {taint} from {declaration}");
            cx.events.push(Event::for_pod(namespace, name, uid, "Evicted", message));
            "evicted"
        }
        EvictionOutcome::NotFound | EvictionOutcome::NotSent => {
            return debug!(node = &**node, pod, ?outcome, "the Pod was not evicted");
        }
        EvictionOutcome::RefusedByPdb | EvictionOutcome::PreconditionFailed => {
            debug!(node = &**node, pod, ?outcome, "the eviction was refused");
            "refused"
        }
        EvictionOutcome::Forbidden | EvictionOutcome::Refused(_) | EvictionOutcome::Unknown(_) => {
            warn!(node = &**node, pod, %taint, %declaration, ?outcome, "the eviction failed");
            "failed"
        }
    };
    cx.commands.push(Command::Metric(Metric::Eviction(result)));
}
