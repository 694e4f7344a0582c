//! The built binary against a real control plane, a file per behaviour.
#![cfg(test)]

mod harness;

mod binding;
mod chart;
mod clock_steps;
mod cluster_api_beside;
mod cluster_api_hand_back;
mod cluster_api_instead;
mod clusterctl_move;
mod corrupt_annotations;
mod cost;
mod docs;
mod drain;
mod embedding;
mod failover;
mod files;
mod frozen_nodes;
mod groups;
mod import;
mod initialization;
mod kstatus;
mod lagging_watches;
mod late_declarations;
mod lift;
mod logging;
mod many_machines;
mod orphans;
mod other_managers;
mod pauses;
mod propagation;
mod reference;
mod reports;
mod restore;
mod schema;
mod soak;
mod startup;
mod steady_joins;
mod stuck_writes;
mod throttling;
mod upgrade;
mod webhooks;
mod workload_clusters;
mod workload_policy;
mod write_conflicts;
mod write_failures;
