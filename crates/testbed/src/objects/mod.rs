//! Builders and accessors for Kubernetes objects as JSON.

mod common;
mod workloads;

pub use self::{common::*, workloads::*};
