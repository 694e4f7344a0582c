//! The drain: a NoExecute taint that would delete Pods is set Node by Node, once those Pods are evicted and replaced.
//!
//! Start at `state`, which has the diagram. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `placement` | Whether Pods fit on other Nodes |
//! | `stateful_set` | When a StatefulSet would not recreate an evicted Pod |
//! | `message` | Why a Node is blocked, and what a drain waits for |
//! | `pod_filter` | What a drain does with one Pod |
//! | `annotation` | What is stored on a Node, so that a restart skips no wait |
//! | `eviction` | The eviction requests, their backoff and their use of PDBs |
//! | `health`, `disruption` | Which workloads lack a Pod because of us |
//! | `policy` | The interface to `reconcile` |
//! | `state`, `queue` | Which Nodes may drain |
//! | `context` | What a Node's Pods and disruptions mean for one taint |
//! | `pacing` | Which Pods to evict now |
//! | `step` | Whether a drain continues, ends or releases its Node |
//! | `planner` | One Node's decision |
//! | `scheduler` | The state of one cluster, and the interface to the engine |

mod annotation;
mod context;
mod disruption;
mod eviction;
mod health;
mod message;
mod pacing;
mod placement;
mod planner;
mod pod_filter;
mod policy;
mod queue;
mod scheduler;
mod state;
mod stateful_set;
mod step;

pub use self::{
    annotation::{DrainFields, has_drain_record},
    eviction::{Eviction, EvictionOutcome},
    message::Blocker,
    placement::{Capacity, Destinations, FitError},
    pod_filter::{EvictionTerms, PodAction, PodContext, classify_pod},
    policy::{DrainDecision, DrainPolicy, DrainRequest, NoDrain, needs_drain},
    scheduler::DrainScheduler,
};
