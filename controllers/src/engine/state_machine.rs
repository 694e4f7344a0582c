use std::{collections::BTreeSet, sync::Arc, time::Instant};

use taintsync_core::model::Scope;

use super::{
    cache::ClusterCache,
    context::Context,
    gauges::GaugeValues,
    leader::Leader,
    protocol::{Command, Input, Now, ReplicaRole, ReportUpdate},
};
use crate::{
    settings::Settings,
    watched::{WatchState, WatchedKind},
};

/// Decides every request for one cluster. Call it in a loop:
///
/// 1. [`handle_event`](Self::handle_event) for every input that has arrived, so that no write is already obsolete.
/// 2. [`poll_commands`](Self::poll_commands), and execute them at once.
/// 3. Start or stop the Node watch according to [`needs_node_watch`](Self::needs_node_watch).
/// 4. Wait for an input, or until [`poll_timeout`](Self::poll_timeout).
pub struct Engine {
    cache: ClusterCache,
    /// `None` on a standby, which only keeps `cache` current.
    leader: Option<Box<Leader>>,
    cx: Context,
    needs_node_watch: bool,
    /// Whether this is a workload cluster without declarations whose Nodes are known to have no taints of ours left.
    is_cleaned_up: bool,
}

impl Engine {
    /// Creates a standby with empty caches. `seed` determines the jitter of retries.
    pub fn new(
        settings: Arc<Settings>,
        scope: Scope,
        watches: impl IntoIterator<Item = (WatchedKind, WatchState)>,
        now: Now,
        seed: u64,
    ) -> Self {
        let cache = ClusterCache::new(settings, scope, watches);
        Self { cache, leader: None, cx: Context::new(now, seed), needs_node_watch: false, is_cleaned_up: false }
    }

    pub fn handle_event(&mut self, input: Input, now: Now) {
        let Self { cache, leader, cx, .. } = self;
        cx.now = now;
        match (input, leader.as_mut()) {
            (Input::Role(ReplicaRole::Leader), None) => {
                (*leader, self.is_cleaned_up) = (Some(Box::new(Leader::new(cache, cx))), false);
            }
            (Input::Role(ReplicaRole::Standby), Some(_)) => {
                (*leader, cx.timers, cx.events) = <_>::default();
                cx.commands.extend([Command::Report(ReportUpdate::WithdrawAll), Command::SetWatches(BTreeSet::new())]);
            }
            (Input::WatchState(kind, state), _) => cache.declarations.set_watch_state(kind, state, &mut cache.index),
            (Input::Objects(kind, event), _) => {
                cache.declarations.handle_event(kind, event, &mut cache.index, now.instant);
            }
            (Input::Reconnecting { has_kubeconfig }, _) => {
                self.is_cleaned_up = false;
                cache.nodes.handle_reconnect(has_kubeconfig, &mut cache.index);
            }
            (Input::ConnectFailed(error), _) => cache.nodes.set_failure(Some(error), &mut cache.index),
            (Input::Nodes(event), _) => cache.nodes.handle_event(event, &mut cache.index),
            (Input::Workloads(target, event), Some(leader)) => leader.workloads.handle_watch_event(&target, event, cx),
            (Input::Reply(id, reply), Some(leader)) => leader.handle_reply(id, reply, cache, cx),
            (Input::Role(_) | Input::Workloads(..) | Input::Reply(..), _) => {}
        }
        self.is_cleaned_up &= self.cache.declarations.is_empty();
        self.dispatch_changes();
    }

    pub fn poll_commands(&mut self, now: Now) -> Vec<Command> {
        self.cx.now = now;
        self.is_cleaned_up |=
            self.leader.as_ref().is_none_or(|leader| leader.is_idle(now)) && self.cache.is_cleaned_up();
        let needs_node_watch = self.cache.needs_node_watch() || (self.cache.may_need_cleanup() && !self.is_cleaned_up);
        if std::mem::replace(&mut self.needs_node_watch, needs_node_watch) && !needs_node_watch {
            self.cache.nodes.clear(&mut self.cache.index);
            self.dispatch_changes();
        }
        if let Some(leader) = &mut self.leader {
            leader.handle_timeouts(&mut self.cx);
            leader.poll(&self.cache, self.needs_node_watch, &mut self.cx);
        }
        std::mem::take(&mut self.cx.commands)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.cx.timers.next_deadline()
    }

    pub fn needs_node_watch(&self) -> bool {
        self.needs_node_watch
    }

    pub fn gauges(&self) -> GaugeValues {
        self.leader.as_ref().map_or_default(|leader| leader.gauges(&self.cache))
    }

    fn dispatch_changes(&mut self) {
        match &mut self.leader {
            Some(leader) => leader.handle_changes(&mut self.cache, &mut self.cx),
            None => self.cache.index.changes.clear(),
        }
    }
}
