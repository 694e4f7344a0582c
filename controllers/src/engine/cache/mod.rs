//! The engine's copy of one cluster's declarations and Nodes. A standby keeps it current, so it can take over at once.

mod change;
mod cluster;
mod declarations;
mod nodes;

pub(super) use self::{change::CacheChange, cluster::ClusterCache, declarations::DeclarationCache};
