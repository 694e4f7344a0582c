//! A real Kubernetes control plane on loopback, for the tests, the demo and the benchmark.
//!
//! ```text
//! ControlPlane: store + kube-apiserver <-- Proxy (faults) <-- taintsync
//!                         ^-- ApiClient: reads, writes and waits, as JSON
//!                         ^-- WorkloadControllers: kube-scheduler, kube-controller-manager and FakeKubelets
//! ```
//!
//! Nothing here reads the user's kubeconfig, and no process outlives the one that started it.

mod api;
mod assets;
mod cargo;
pub mod cluster_api;
mod control_plane;
mod fake_kubelets;
mod latency_proxy;
mod multi_cluster_proxy;
pub mod objects;
mod port;
mod process;
mod proxy;
mod store;
mod tls;
mod wait;
mod webhook;

pub use api::ApiClient;
pub use assets::{KubernetesVersion, Tool};
pub use cargo::{Profile, build_executable, cargo_command, workspace_root};
pub use control_plane::{ControlPlane, WorkloadControllers};
pub use fake_kubelets::{FakeKubelets, PodDelays};
pub use latency_proxy::start_latency_proxy;
pub use multi_cluster_proxy::MultiClusterProxy;
pub use port::find_free_port;
pub use process::{Process, TempDirectory};
pub use proxy::{BlockGuard, Fault, Proxy, RecordedRequest};
pub use store::{Snapshot, Store};
pub use tls::TlsIdentity;
pub use wait::wait_until;
pub use webhook::HangingWebhook;
