//! The `taintsync.dev` API: types by version, validation, conversion, CRDs and the feature gate.
//!
//! There is no client and no async runtime here. Give a kind of your own a field of the type [`Taints`], and its CRD
//! enforces the list's rules:
//!
//! ```
//! use kube::{CustomResource, CustomResourceExt};
//! use taintsync_api::{Propagation, Taints, text, validation};
//!
//! #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema, CustomResource)]
//! #[kube(group = "example.com", version = "v1", kind = "Server", namespaced)]
//! struct ServerSpec {
//!     taints: Option<Taints>,
//! }
//!
//! assert!(serde_json::to_string(&Server::crd())?.contains("x-kubernetes-validations"));
//!
//! let taints = Taints::from(text::parse("gpu=true:NoSchedule, gpu:NoSchedule", Propagation::Always)?);
//! let errors = validation::taints(&taints, "spec.taints", false);
//! assert_eq!(errors[0].path, "spec.taints[1]");
//! assert!(errors[0].message.ends_with("keep one of the two"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Check an update in your admission webhook | [`validation::taints_update`] |
//! | Carry a list through an older version of your API | [`conversion::Carrier`] |
//! | Keep kubelets away from your annotations | [`policy::manifests_for`] |
//! | Read and write taintsync's own kinds | [`v1beta2`], [`crd`] |

pub mod conversion;
pub mod crd;
mod gate;
#[doc(hidden)]
pub mod hint;
mod kind;
mod lift;
pub mod names;
mod pod_selector;
pub mod policy;
#[doc(hidden)]
pub mod reserved;
mod rollout_annotation;
mod rules;
mod spec;
mod syntax;
mod taint;
pub mod text;
pub mod v1beta1;
pub mod v1beta2;
pub mod validation;

pub use gate::{FeatureGates, GateError};
pub use kind::Kind;
pub use lift::{DaemonSetRef, Lift, LiftWhen};
pub use spec::{Spec, Target};
pub use taint::{AbsentTaint, Effect, MAX_TAINTS, MachineTaint, Propagation, Taints};

// The crates whose types are in our signatures.
pub use {k8s_openapi, kube, schemars, serde_json};
