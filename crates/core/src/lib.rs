//! Every decision of taintsync, as pure functions with no I/O and no clock.
//!
//! [`propagate`] syncs one Node with one list of taints, in memory:
//!
//! ```
//! use k8s_openapi::api::core::v1::Node;
//! use taintsync_api::{Effect, MachineTaint};
//! use taintsync_core::{Rules, chrono::Utc, propagate};
//!
//! let mut node = Node::default();
//! let taints = [MachineTaint::always("example.com/gpu", Effect::NoSchedule)];
//! let synced = propagate(&mut node, &taints, &Rules::default(), Utc::now())?;
//! assert_eq!(synced.edits[0].to_string(), "+ example.com/gpu:NoSchedule");
//!
//! let again = propagate(&mut node, &taints, &Rules::default(), Utc::now())?;
//! assert!(again.is_applied() && !again.is_changed);
//! # Ok::<(), taintsync_core::PropagateError>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Have the controller serve a kind of your own, with drains | [`DeclaresTaints`] |
//! | Put the annotations and the startup taint under your own domain | [`Conventions::under`] |
//! | Copy a template to its children, or detect that only its taints changed | [`inherit`] |

// Each module imports only those above it. The hidden ones are for taintsync's own crates, and may change in any
// release. docs/architecture.md describes them.

#[doc(hidden)]
pub mod support;

#[doc(hidden)]
pub mod model;

#[doc(hidden)]
pub mod decode;
#[doc(hidden)]
pub mod index;

#[doc(hidden)]
pub mod drain;

#[doc(hidden)]
pub mod reconcile;
#[doc(hidden)]
pub mod status;

mod propagate;

// The crates whose types are in our signatures.
pub use {chrono, k8s_openapi, serde_json, taintsync_api};

#[doc(hidden)]
pub use self::propagate::{decide_for_machine, decide_release};
#[doc(inline)]
pub use self::{
    model::{
        Conventions, CustomKind, Declared, DeclaresTaints, DomainError, Edit, Mode, Names, Problem, Rules, Taint,
        inherit,
    },
    propagate::{PropagateError, Synced, propagate},
};
