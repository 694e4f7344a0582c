//! Everything about Pods: what decisions read of them, and the drain scheduler that evicts them.
//!
//! Nothing is fetched until a decision asks for it, and nothing stays cached for long once none does.

mod coordinator;
mod lookups;
mod reader;
mod subscriptions;
mod watches;

pub(super) use self::coordinator::Workloads;
