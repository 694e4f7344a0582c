//! The stored version.

mod group;
mod machine;
mod pod_rule;
mod rollout;
mod serde_defaults;
mod status;

pub use group::{
    GroupSpec, MachineDeployment, MachineDeploymentSpec, MachinePool, MachinePoolSpec, MachineSet, MachineSetSpec,
    Template,
};
pub use machine::{Machine, MachineSpec, NodeTaints};
pub use pod_rule::{MAX_POD_RULES, PodAction, PodRule};
pub use rollout::{CapacityCheck, Rollout, RolloutError, Strategy};
pub use status::{DeclaredTaint, GroupStatus, MachineStatus, NodeRef, Reason};
