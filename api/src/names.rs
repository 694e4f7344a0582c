//! Names that users' manifests and scripts depend on.

/// Our API group.
pub const GROUP: &str = "taintsync.dev";
/// The `apiVersion` that is stored.
pub const API_VERSION: &str = "taintsync.dev/v1beta2";
/// The condition that every declaration reports.
pub const TAINTS_APPLIED: &str = "TaintsApplied";
/// The condition that tells kstatus tools, such as Flux and Helm, that a change is in progress.
pub const RECONCILING: &str = "Reconciling";
/// The condition by which kstatus tools tell that waiting will not help.
pub const STALLED: &str = "Stalled";

/// Taint: the kubelet registers with it, and the write that sets the declared taints removes it.
pub const STARTUP_TAINT: &str = "taintsync.dev/uninitialized";
/// Taint: the Node is queued in a paced rollout (`PreferNoSchedule`), or is draining (`NoSchedule`).
pub const PENDING_TAINT: &str = "taintsync.dev/pending";

/// Node annotation: the `Always` taints that taintsync manages.
pub const MANAGED_TAINTS: &str = "taintsync.dev/taints-from-machine";
/// Node annotation: the `<namespace>` or `<namespace>/<clusterName>` that declares the managed taints.
pub const OWNER: &str = "taintsync.dev/owner";
/// Node annotation: the one-time taints that were set, which tells a lifted one from a skipped one.
pub const SET_ONCE: &str = "taintsync.dev/taints-set-once";
/// Node annotation: the declarations that select the Node, and those that each managed taint comes from.
pub const DECLARED_BY: &str = "taintsync.dev/declared-by";
/// Node annotation: its drain state in a paced rollout, so that a restart skips no wait.
pub const DRAIN_STATE: &str = "taintsync.dev/turn";

/// Annotation on Cluster API's objects: `Always` taints, as text.
pub const TAINTS_ANNOTATION: &str = "taintsync.dev/taints";
/// Annotation on Cluster API's objects: one-time taints, as text.
pub const ONE_TIME_ANNOTATION: &str = "taintsync.dev/taints-on-initialization";
/// Annotation on Cluster API's objects: a strategy, a number of Nodes, or both with a comma between them.
pub const ROLLOUT_ANNOTATION: &str = "taintsync.dev/rollout";
/// Annotation on Cluster API's objects: the entries that were copied down from a template.
pub const INHERITED_ANNOTATION: &str = "taintsync.dev/inherited-taints";

/// Label: the Node runs the control plane. Also the key of the taint that keeps workloads off it.
#[doc(hidden)]
pub const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";
/// Taint: the Node waits for its cloud provider.
#[doc(hidden)]
pub const CLOUD_PROVIDER_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// The suffix of every managed-taints annotation: taintsync's, Cluster API's and each embedder's.
#[doc(hidden)]
pub const MANAGED_TAINTS_SUFFIX: &str = "/taints-from-machine";
/// Node annotation: the keys of the taints that Talos manages, as a JSON list.
#[doc(hidden)]
pub const TALOS_OWNED_TAINTS: &str = "talos.dev/owned-taints";

/// Names that Cluster API defines.
#[doc(hidden)]
pub mod cluster_api {
    /// Its API group.
    pub const GROUP: &str = "cluster.x-k8s.io";
    /// Node annotation: the taints that Cluster API manages.
    pub const MANAGED_TAINTS: &str = "cluster.x-k8s.io/taints-from-machine";
    /// Taint: its startup taint.
    pub const STARTUP_TAINT: &str = "node.cluster.x-k8s.io/uninitialized";
    /// Taint: the Node's MachineSet is being replaced.
    pub const OUTDATED_TAINT: &str = "node.cluster.x-k8s.io/outdated-revision";
    /// Annotation: reconciliation of this object is paused.
    pub const PAUSED: &str = "cluster.x-k8s.io/paused";
    /// Annotation: the revision of a MachineSet or MachineDeployment.
    pub const REVISION: &str = "machinedeployment.clusters.x-k8s.io/revision";
    /// Annotation: what an older version of an object cannot hold.
    pub const CONVERSION_DATA: &str = "cluster.x-k8s.io/conversion-data";
    /// Label: the Machine belongs to the control plane.
    pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
    /// Label: the cluster that an object belongs to.
    pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
    /// Label: the MachinePool that a Machine belongs to.
    pub const POOL_NAME: &str = "cluster.x-k8s.io/pool-name";
    /// Label: the controller that serves a Cluster.
    pub const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
    /// Label: `clusterctl move` takes this object along.
    pub const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
    /// Annotation: `clusterctl move` has copied this object to its target, and is about to delete it here.
    pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
}
