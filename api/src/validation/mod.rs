//! Checks an object by every rule, and reports all errors at once.
//!
//! For a list in a kind of your own, use [`taints`], or [`taints_update`] in an admission webhook.

// The JSON is checked against the CRD's schema (`schema`), then by garde, then across fields (`cross_field`).

mod checks;
mod cross_field;
mod error;
mod schema;

pub(crate) use checks::decode_rollout;
pub use checks::{Checked, gate, lists, spec, taints, taints_update};
pub use error::FieldError;

#[doc(hidden)]
pub use self::{checks::target, error::summary};
#[doc(hidden)]
pub use crate::syntax::{is_dns_name, label};
