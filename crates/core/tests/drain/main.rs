//! Drains, Pod classification and lifts, on a cluster in memory.
#![cfg(test)]

mod capacity;
mod cluster;
mod disruptions;
mod evictions;
mod filters;
mod lifts;
mod queue;
mod releases;
mod upgrade;
