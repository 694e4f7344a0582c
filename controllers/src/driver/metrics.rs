//! Prometheus metrics. No label names an object, so their number is bounded.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::engine::{Gauge, GaugeValues, Metric};

const GAUGES: [(Gauge, &str, &str); 7] = [
    (Gauge::OutOfSync, "nodes_out_of_step", "Nodes that are not as declared"),
    (Gauge::WithStartupTaint, "nodes_with_startup_taint", "Nodes that still have the startup taint"),
    (Gauge::InRollout, "nodes_in_rollout", "Nodes that are queued or draining"),
    (Gauge::Blocked, "nodes_blocked", "Nodes whose drain is blocked"),
    (
        Gauge::WithOrphans,
        "nodes_with_orphaned_taints",
        "Nodes with a taint whose declaration was deleted with a namespace or a CRD",
    ),
    (
        Gauge::WithOverdueTaint,
        "nodes_with_overdue_one_time_taint",
        "Nodes with a one-time taint older than the initialization window",
    ),
    (
        Gauge::UnreachableClusters,
        "clusters_unreachable",
        "Clusters that have declarations but cannot be watched, or whose task is restarting",
    ),
];

type ByResult = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Clone)]
pub(crate) struct Metrics {
    writes: ByResult,
    evictions: ByResult,
    removals: Counter,
    propagation: Histogram,
    pub(crate) leader: gauge::Gauge,
    gauges: [gauge::Gauge; GAUGES.len()],
}

impl Metrics {
    pub(crate) fn new() -> Self {
        // A series that starts at its first failure would hide that failure from `rate`.
        let create_family = |results: &[&'static str]| {
            let family = ByResult::default();
            for result in results {
                drop(family.get_or_create(&[("result", *result)]));
            }
            family
        };
        Self {
            writes: create_family(&["written", "stale", "throttled", "refused", "failed"]),
            evictions: create_family(&["evicted", "refused", "failed"]),
            removals: Counter::default(),
            propagation: Histogram::new(exponential_buckets(0.005, 2.5, 11)),
            leader: <_>::default(),
            gauges: <_>::default(),
        }
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("taintsync");
        registry.register("node_writes", "Writes to Nodes, by result", self.writes.clone());
        registry.register("evictions", "Eviction requests, by result", self.evictions.clone());
        registry.register(
            "taints_removed",
            "Taints removed from Nodes, our startup and pending taints excluded",
            self.removals.clone(),
        );
        registry.register(
            "propagation_seconds",
            "Time from seeing a change to writing the Node",
            self.propagation.clone(),
        );
        registry.register("leader", "Whether this replica writes", self.leader.clone());
        for ((_, name, help), gauge) in GAUGES.into_iter().zip(&self.gauges) {
            registry.register(name, help, gauge.clone());
        }
    }

    pub(crate) fn record(&self, metric: Metric) {
        match metric {
            Metric::NodeWrite(result) => drop(self.writes.get_or_create(&[("result", result)]).inc()),
            Metric::Eviction(result) => drop(self.evictions.get_or_create(&[("result", result)]).inc()),
            Metric::TaintRemoved => drop(self.removals.inc()),
            Metric::Propagation(duration) => self.propagation.observe(duration.as_secs_f64()),
        }
    }

    pub(crate) fn add_gauges(&self, delta: GaugeValues) {
        for ((id, ..), gauge) in GAUGES.into_iter().zip(&self.gauges) {
            gauge.inc_by(delta.get(id).into());
        }
    }
}
