//! Mutations, which show that each check can fail.

use crate::{checks::Invariant, run::Profile};

/// The configuration of the runs that search for a violation of `invariant`.
#[derive(Clone, Copy)]
pub(crate) struct MutationTest {
    pub(crate) invariant: Invariant,
    /// `None` for the control run, which must pass with the same seed.
    pub(crate) mutation: Option<Mutation>,
    pub(crate) profile: Profile,
    /// Substrings of the names of the actions that make a violation likely. They get a higher weight.
    pub(crate) favored_actions: &'static [&'static str],
}

/// Disables one of the engine's safeguards from outside: by changing its inputs, or the execution of its commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mutation {
    /// A consistent read returns only what the watch has delivered.
    StaleConsistentRead,
    /// The server ignores the `test` operations of a JSON Patch.
    IgnoredPrecondition,
    /// The engine's clock jumps to each deadline at once.
    SkippedBackoff,
    /// The server returns the initial UIDs of the namespace and the CRDs.
    StaleUids,
    /// The server reports 0 as the highest resourceVersion of the Nodes.
    ZeroMaxNodeVersion,
    /// No declaration has the pause annotation.
    HiddenPause,
    /// Each declared taint has the value `z`.
    ReplacedTaintValue,
    /// A Node patch removes the managed-taints annotation if the Node has it.
    DroppedManagedTaints,
    /// The engine is not told that it has lost the Lease.
    HiddenLeaseLoss,
    /// The Node watch delivers only lists.
    SilentNodeWatch,
    /// The driver panics on an Event.
    DriverPanic,
    /// Every Pod list is empty, and no Pod event is delivered.
    EmptyPodLists,
    /// Each Pod list has the initial Pods, and no Pod event is delivered.
    StalePodLists,
    /// The Pod watch delivers only lists.
    SilentPodWatch,
    /// A terminating Pod is reported as deleted.
    HiddenTermination,
    /// A Pod is reported as Ready as soon as it is bound.
    InstantReadiness,
    /// A Pod that has been Ready once is always reported as Ready.
    PermanentReadiness,
    /// Every workload has `minReadySeconds: 0`.
    HiddenMinReadySeconds,
    /// No Pod tolerates a value of a NoExecute taint.
    HiddenTolerations,
    /// Every Pod has `safe-to-evict: "true"`.
    ForgedSafeToEvict,
    /// Every Node has room for all Pods.
    OverstatedCapacity,
    /// Every Node has one allocatable CPU.
    UnderstatedCapacity,
    /// `maxEvictingNodes` is one higher.
    RaisedLimit,
    /// The server acknowledges a patch that starts a drain, but does not store it.
    LostDrainStart,
    /// Each Node patch removes the cordon.
    ForcedUncordon,
}
