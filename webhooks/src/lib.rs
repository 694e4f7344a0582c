//! The admission and conversion webhooks of the `taintsync.dev` kinds: review in, review out.
//!
//! Call [`admission::review`] and [`conversion::review`] from an HTTP server of your own, or let [`serve`] answer both
//! over TLS. [`configuration::with_webhooks`] gives the objects that send the API server there.
//!
//! ```
//! use taintsync_webhooks::{
//!     admission,
//!     serde_json::{self, Value, json},
//!     taintsync_api::FeatureGates,
//! };
//!
//! let taint = json!({"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule", "propagation": "Always"});
//! let machine = json!({"apiVersion": "taintsync.dev/v1beta2", "kind": "Machine", "spec": {"taints": [taint]}});
//! let request = json!({"request": {"uid": "1", "operation": "CREATE", "object": machine}});
//!
//! let reply = admission::review(&serde_json::to_vec(&request)?, FeatureGates::default())?;
//! let response = &serde_json::from_slice::<Value>(&reply)?["response"];
//! assert_eq!(response["allowed"], false);
//! assert_eq!(response["status"]["details"]["causes"][0]["field"], "spec.taints[0].key");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For a taint list in a kind of your own, your webhooks need only [`taintsync_api::validation::taints_update`] and
//! [`taintsync_api::conversion::Carrier`].

pub mod admission;
mod certificates;
pub mod configuration;
pub mod conversion;
mod review;
mod server;

pub use certificates::{CertificateError, Certificates};
pub use review::BadReview;
pub use server::{ADMISSION_LIMIT, CONVERSION_LIMIT, serve};

// The crates whose types are in our signatures.
pub use {rustls, serde_json, taintsync_api, tokio};
