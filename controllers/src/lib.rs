//! taintsync's controller, to run inside a binary of your own and for kinds of your own.
//!
//! ```no_run
//! use taintsync_api::{Kind, Taints};
//! use taintsync_controllers::{Controller, CustomKind, Declared, DeclaresTaints, Settings};
//!
//! #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema, kube::CustomResource)]
//! #[kube(group = "example.com", version = "v1", kind = "Server", namespaced)]
//! struct ServerSpec {
//!     node_name: Option<String>,
//!     taints: Option<Taints>,
//! }
//!
//! impl DeclaresTaints for Server {
//!     const ROLE: Kind = Kind::Machine;
//!
//!     fn declared(self) -> Declared {
//!         Declared::by_node_name(self.spec.node_name).taints(self.spec.taints)
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let settings = Settings::for_kinds("servers", "example.com", [CustomKind::of::<Server>()])?;
//! let controller = Controller::new(kube::Client::try_default().await?, settings);
//! let reports = controller.reports(); // for your reconciler, which writes the status
//! controller.run(async { drop(tokio::signal::ctrl_c().await) }).await?;
//! # Ok(()) }
//! ```
//!
//! [`NodeSync`] does one Node at a time from your own reconciler. It does not drain, so it suits only taints that delete no
//! Pods. Its helpers and [`Report`] need no cluster:
//!
//! ```
//! use taintsync_controllers::{Report, SyncError};
//!
//! let mut conditions = Vec::new();
//! Report::of(&Err(SyncError::NoNode("gpu-1".into())), Some(1)).set_condition(&mut conditions);
//! assert_eq!([&conditions[0].status, &conditions[0].reason], ["False", "WaitingForNode"]);
//! ```

// Each module imports only those above it. The hidden ones are for taintsync's own crates, and may change in any
// release. docs/architecture.md describes them.

#[doc(hidden)]
pub mod client;

mod settings;

#[doc(hidden)]
pub mod watched;

#[doc(hidden)]
pub mod engine;

mod driver;

mod embed;
#[doc(hidden)]
pub mod inspect;

#[doc(hidden)]
pub use client::kubeconfig::KubeconfigError;
#[doc(inline)]
pub use client::{CallError, lease::LeaderElection};
pub use driver::Readiness;
pub use embed::{
    Controller, NodeSync, ObjectName, Report, Reports, StartError, SyncError, ignoring_heartbeats, node_by_provider_id,
    sync_node,
};
pub use settings::Settings;
pub use taintsync_core::{Conventions, CustomKind, Declared, DeclaresTaints, Rules, Synced};
// The crates whose types are in our signatures.
pub use {chrono, futures, k8s_openapi, kube, prometheus_client, taintsync_api, taintsync_core, tokio};
