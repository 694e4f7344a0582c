//! In-memory indexes of one cluster, so that the cost of a change depends only on what it affects.

mod cluster_index;
mod declaration_index;
mod desired_state;
mod pod_index;
mod provider_id_index;
mod rollout_index;
mod workload_reader;

pub use self::{
    cluster_index::{Affected, ClusterIndex},
    declaration_index::DeclarationIndex,
    desired_state::{DesiredState, DesiredTaint, DrainGroup, EffectiveRollout, PacedTaint},
    pod_index::{PodIndex, WorkloadObject, WorkloadResource},
    workload_reader::{LookupError, LookupResult, NoWorkloadReader, WorkloadReader, daemon_set_pods_among},
};
