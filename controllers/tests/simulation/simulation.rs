//! The state of one simulation run, and its queue of scheduled callbacks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use chrono::{DateTime, TimeDelta, Utc};

use crate::{
    checks::{Invariant, Violation, requests::RequestLimit},
    model::store::Store,
    network::Network,
    replica::Replica,
    rng::Rng,
    run::RunConfig,
};

pub(crate) const NAMESPACE: &str = "taintsync";
pub(crate) const START: DateTime<Utc> = DateTime::from_timestamp(1_800_000_000, 0).unwrap();

type Callback = Box<dyn FnOnce(&mut Simulation)>;

/// Whether each recurring task has a scheduled callback.
#[derive(Default)]
pub(crate) struct ScheduledTasks {
    pub(crate) kubernetes_step: bool,
    pub(crate) installer_step: bool,
    pub(crate) excess_drain_check: bool,
}

pub(crate) struct Simulation {
    pub(crate) config: RunConfig,
    pub(crate) rng: Rng,
    pub(crate) now: DateTime<Utc>,
    pub(crate) store: Store,
    pub(crate) network: Network,
    pub(crate) replicas: Vec<Replica>,
    pub(crate) request_limit: RequestLimit,
    /// The Node's UID and the app of each eviction that the engine has sent, whatever its outcome.
    pub(crate) requested_evictions: BTreeSet<(u64, usize)>,
    pub(crate) is_recovering: bool,
    pub(crate) scheduled: ScheduledTasks,
    pub(crate) violation: Option<Violation>,
    pub(crate) counts: BTreeMap<&'static str, u64>,
    pub(crate) trace: Option<Vec<String>>,
    callbacks: BTreeMap<(DateTime<Utc>, u64), Callback>,
    last_serial: u64,
}

impl Simulation {
    pub(crate) fn new(config: RunConfig, rng: Rng, is_traced: bool) -> Self {
        Self {
            request_limit: RequestLimit::new(&config),
            config,
            rng,
            now: START,
            store: Store::new(),
            network: Network::default(),
            replicas: Vec::new(),
            requested_evictions: BTreeSet::new(),
            is_recovering: false,
            scheduled: ScheduledTasks::default(),
            violation: None,
            counts: BTreeMap::new(),
            trace: is_traced.then(Vec::new),
            callbacks: BTreeMap::new(),
            last_serial: 0,
        }
    }

    /// Returns a number that is unique within the run, even across etcd restores.
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Returns the time truncated to seconds, as Kubernetes stores it.
    pub(crate) fn api_timestamp(&self) -> DateTime<Utc> {
        DateTime::from_timestamp(self.now.timestamp(), 0).unwrap()
    }

    pub(crate) fn schedule(&mut self, delay: TimeDelta, callback: impl FnOnce(&mut Self) + 'static) {
        self.schedule_at(self.now + delay, callback);
    }

    pub(crate) fn schedule_at(&mut self, time: DateTime<Utc>, callback: impl FnOnce(&mut Self) + 'static) {
        let key = (time.max(self.now), self.next_serial());
        self.callbacks.insert(key, Box::new(callback));
    }

    /// Runs the next callback. Returns false if an invariant is violated or none is due by `end`.
    pub(crate) fn run_next_callback(&mut self, end: DateTime<Utc>) -> bool {
        let Some(next) = self.callbacks.first_entry() else { return false };
        if self.violation.is_some() || end < next.key().0 {
            return false;
        }
        let ((time, _), callback) = next.remove_entry();
        self.set_time(time);
        callback(self);
        true
    }

    pub(crate) fn set_time(&mut self, now: DateTime<Utc>) {
        self.now = now;
        self.store.set_time(now);
    }

    pub(crate) fn increment_counter(&mut self, counter: &'static str) {
        *self.counts.entry(counter).or_default() += 1;
    }

    pub(crate) fn log(&mut self, line: fmt::Arguments<'_>) {
        if let (Some(trace), None) = (&mut self.trace, &self.violation) {
            trace.push(format!(
                "{:8.3} #{:<4} {line}",
                (self.now - START).as_seconds_f64(),
                self.store.current_revision()
            ));
        }
    }

    /// Ends the run if `result` is a violation.
    pub(crate) fn record_check(&mut self, result: Result<(), Violation>) {
        if let Err(violation) = result
            && self.config.checks(violation.invariant)
        {
            self.log(format_args!("VIOLATION {violation}"));
            self.violation.get_or_insert(violation);
        }
    }

    pub(crate) fn fail(&mut self, invariant: Invariant, detail: impl Into<String>) {
        self.record_check(Err(Violation { invariant, detail: detail.into() }));
    }
}
