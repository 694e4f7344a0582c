//! Delivers requests and replies, with latency and failures.

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};
use kube::core::Status;
use taintsync_controllers::client::CallError;

use crate::{
    model::{Name, store::Revision},
    simulation::Simulation,
};

/// How long the driver waits for a reply.
const TIMEOUT: TimeDelta = TimeDelta::seconds(20);

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) down_since: DateTime<Utc>,
    pub(crate) down_until: DateTime<Utc>,
    /// How every request fails, and until when.
    pub(crate) overload: Option<(Failure, DateTime<Utc>)>,
    /// How the writes to a Node fail, and until when.
    pub(crate) webhooks: BTreeMap<Name, (Failure, DateTime<Utc>)>,
    /// When the engine last saw, or will see, a write to each Node fail or be reverted by a competing writer.
    pub(crate) node_write_failed_at: BTreeMap<Name, DateTime<Utc>>,
    /// When the last fault of any kind has ended, or will end.
    pub(crate) last_fault_end: DateTime<Utc>,
    /// The earliest revision that etcd can be restored to.
    pub(crate) first_snapshot: Revision,
}

impl Network {
    /// Records a fault that lasts until `end`. `node` is the Node whose writes it affects, if any.
    pub(crate) fn record_fault(&mut self, end: DateTime<Utc>, node: Option<&Name>) {
        self.last_fault_end = self.last_fault_end.max(end);
        if let Some(node) = node {
            let failed_at = self.node_write_failed_at.entry(node.clone()).or_default();
            *failed_at = end.max(*failed_at);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Rejected,
    Throttled,
    /// The request does not arrive.
    Dropped,
    /// The request is applied, possibly after the engine has seen it fail.
    ReplyLost,
    /// The request times out. It may be applied at any time before that.
    TimedOut,
}

impl Failure {
    pub(crate) fn to_error(self) -> CallError {
        match self {
            Self::Rejected => build_status_error(500),
            Self::Throttled => {
                CallError::Throttled { message: "too many requests".into(), pause: Duration::from_secs(1) }
            }
            Self::Dropped | Self::ReplyLost => CallError::Connection("connection reset".into()),
            Self::TimedOut => build_timeout_error(),
        }
    }

    fn counter_name(self) -> &'static str {
        match self {
            Self::Rejected => "request: rejected",
            Self::Throttled => "request: 429",
            Self::Dropped => "request: dropped",
            Self::ReplyLost => "request: reply lost",
            Self::TimedOut => "request: timed out",
        }
    }
}

pub(crate) fn build_status_error(code: u16) -> CallError {
    Status::failure("refused", "Refused").with_code(code).into()
}

/// Only tokio can construct `Elapsed`.
fn build_timeout_error() -> CallError {
    let expired_deadline = tokio::time::Instant::now();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime
        .block_on(async { tokio::time::timeout_at(expired_deadline, std::future::pending::<()>()).await })
        .unwrap_err()
        .into()
}

/// Returns the latency of one message. The fault phase has outliers.
pub(crate) fn sample_latency(simulation: &mut Simulation) -> TimeDelta {
    let max_ms = if !simulation.is_recovering && simulation.rng.gen_bool_percent(3) {
        3000
    } else {
        simulation.config.max_latency_ms
    };
    simulation.rng.gen_millis(1..=max_ms)
}

/// Runs `serve` on the server and passes its outcome to `reply`. `node` is the Node that the request patches, if any.
pub(crate) fn send_request<T: 'static>(
    simulation: &mut Simulation,
    node: Option<&Name>,
    serve: impl FnOnce(&mut Simulation) -> T + 'static,
    reply: impl FnOnce(&mut Simulation, Result<T, Failure>) + 'static,
) {
    let (sent, request_latency, reply_latency) =
        (simulation.now, sample_latency(simulation), sample_latency(simulation));
    let was_interrupted = move |simulation: &Simulation| {
        sent < simulation.network.down_until && simulation.network.down_since <= simulation.now
    };
    let Some(failure) = choose_failure(simulation, node) else {
        let node = node.cloned();
        return simulation.schedule(request_latency, move |simulation| {
            let outcome = if was_interrupted(simulation) { Err(Failure::Dropped) } else { Ok(serve(simulation)) };
            if outcome.is_err() {
                simulation.network.record_fault(simulation.now + reply_latency, node.as_ref());
            }
            simulation.schedule(reply_latency, |simulation| reply(simulation, outcome));
        });
    };
    simulation.increment_counter(failure.counter_name());
    let reply_delay = if failure == Failure::TimedOut { TIMEOUT } else { request_latency + reply_latency };
    simulation.network.record_fault(sent + reply_delay, node);
    let arrival_delay = match failure {
        Failure::ReplyLost => Some(request_latency + simulation.rng.gen_delay(2000)),
        Failure::TimedOut if simulation.rng.gen_bool_percent(50) => {
            Some(simulation.rng.gen_millis(0..=TIMEOUT.num_milliseconds()))
        }
        _ => None,
    };
    if let Some(delay) = arrival_delay {
        simulation.schedule(delay, move |simulation| {
            if !was_interrupted(simulation) {
                serve(simulation);
            }
        });
    }
    simulation.schedule(reply_delay, move |simulation| reply(simulation, Err(failure)));
}

fn choose_failure(simulation: &mut Simulation, node: Option<&Name>) -> Option<Failure> {
    let network = &simulation.network;
    let outage = (Failure::Dropped, network.down_until);
    let mut lasting_failures =
        [&outage].into_iter().chain(&network.overload).chain(node.and_then(|node| network.webhooks.get(node)));
    if let Some((failure, _)) = lasting_failures.find(|(_, until)| simulation.now < *until) {
        return Some(*failure);
    }
    if simulation.is_recovering || !simulation.rng.gen_bool_percent(simulation.config.failure_rate) {
        return None;
    }
    simulation.request_limit.record_small_change();
    let common_failure = simulation.rng.choose_from_array([
        Failure::Rejected,
        Failure::Throttled,
        Failure::Dropped,
        Failure::ReplyLost,
        Failure::ReplyLost,
    ]);
    Some(if simulation.rng.gen_bool_percent(5) { Failure::TimedOut } else { common_failure })
}
