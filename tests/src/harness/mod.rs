//! Fixtures and assertions for all tests. This module only re-exports; its children import from each other directly.

mod assertions;
#[cfg(target_os = "linux")]
mod clock;
pub(crate) mod cluster_api;
mod command;
pub(crate) mod competing_writer;
mod diagnostics;
mod history;
mod idle;
mod objects;
pub(crate) mod scope;
pub(crate) mod shared_cluster;
pub(crate) mod test_case;
mod test_cluster;
mod tests;

pub(crate) use anyhow::{Context, Result, ensure};
pub(crate) use serde_json::{Value, json};
pub(crate) use taintsync_api::names::{CONTROL_PLANE_ROLE, MANAGED_TAINTS, OWNER};
pub(crate) use taintsync_testbed::{
    ApiClient, ControlPlane, Fault, PodDelays, Process, Proxy, RecordedRequest, TempDirectory, Tool, find_free_port,
    objects::*, wait_until,
};

pub(crate) use self::{
    assertions::*,
    command::{CommandOutput, get_executable, run_command, taintsync},
    diagnostics::DiagnosticsClient,
    history::History,
    idle::wait_until_idle,
    objects::*,
    test_cluster::TestCluster,
};
