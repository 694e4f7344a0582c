//! The state machine of one cluster, without I/O and without a clock. Start at [`Engine`].
//!
//! The driver runs it against real API servers, and the simulation against one in memory.

mod admission_policy;
mod cache;
mod context;
mod drain_clock;
mod event;
mod event_queue;
mod gauges;
mod leader;
mod next_step;
mod node_reconciler;
mod node_state;
mod object_writer;
mod protocol;
mod read_barrier;
mod state_machine;
mod status_writer;
mod template_writer;
#[cfg(test)]
mod tests;
mod uid_cache;
mod watch_catch_up;
mod work_queue;
mod workloads;
pub(crate) mod write_conflict;
mod write_limiter;
mod write_summary;

pub use self::{
    event::Event,
    gauges::{Gauge, GaugeValues},
    protocol::{
        Command, ConsistentRead, Input, Lookup, LookupResponse, Metric, Now, ReplicaRole, Reply, ReportUpdate, Request,
        RequestId, WatchTarget,
    },
    state_machine::Engine,
};
