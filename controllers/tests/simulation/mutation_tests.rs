//! Shows that each invariant is violated under some mutation.

use crate::{
    checks::Invariant,
    mutation::{Mutation, MutationTest},
    run::{Profile, SimulationRun},
};

/// Asserts that `test.invariant` is violated by a seed that passes without `test.mutation`.
fn assert_violates(test: MutationTest) {
    let MutationTest { invariant, mutation, .. } = test;
    let find_violation = |seed, test| SimulationRun::run(seed, Some(test), false).violation;
    let seed = (0..1000).find(|&seed| {
        find_violation(seed, test).is_some_and(|violation| violation.invariant == invariant)
            && find_violation(seed, MutationTest { mutation: None, ..test }).is_none()
    });
    assert!(seed.is_some(), "no run with {mutation:?} violated {invariant:?}");
    println!("{mutation:?} violates {invariant:?} with seed {seed:?}");
}

/// Defines one test for each invariant, and fails to compile if an invariant has none. The strings are
/// `MutationTest::favored_actions`.
macro_rules! define_mutation_tests {
    ($($test_name:ident: $invariant:ident by $($mutation:ident)and+, $profile:ident $actions:expr;)+) => {
        const _: fn(Invariant) = |invariant| match invariant { $(Invariant::$invariant)|+ => {} };
        $(
            #[test]
            fn $test_name() {
                for mutation in [$(Mutation::$mutation),+] {
                    assert_violates(MutationTest {
                        invariant: Invariant::$invariant,
                        mutation: Some(mutation),
                        profile: Profile::$profile,
                        favored_actions: &$actions,
                    });
                }
            }
        )+
    };
}

define_mutation_tests! {
    detects_lost_foreign_taint: ForeignTaintIsKept by IgnoredPrecondition, Taints ["sets or removes"];
    detects_removed_declared_taint: DeclaredTaintIsKept by StaleConsistentRead, Taints ["taint moves", "lags"];
    detects_write_to_frozen_node: FrozenNodeKeepsItsTaints by HiddenPause, Taints ["paused"];
    detects_removed_orphan: OrphanIsKept by StaleUids, Taints [];
    detects_unlisted_managed_taint: ManagedTaintStaysListed by DroppedManagedTaints, Taints [];
    detects_undeclared_taint_value: DisruptiveTaintIsDeclared by ReplacedTaintValue, Taints [];
    detects_early_startup_taint_removal:
        StartupTaintIsRemovedLast by StaleConsistentRead, Taints ["joins", "lags", "taints change"];
    detects_repeated_one_time_taint:
        OneTimeTaintIsSetOnce by IgnoredPrecondition, Taints ["joins", "gets a lift", "sets or removes"];
    detects_lift_for_unready_driver:
        LiftConditionIsMet by PermanentReadiness, Pods ["joins", "gets a lift", "driver crashes"];
    detects_pod_deleted_by_taint: TaintDeletesNoPod by EmptyPodLists and StalePodLists, Drains ["taints change", "is scaled", "joins"];
    detects_taint_before_pod_deletion: TaintWaitsForPodDeletion by HiddenTermination, Drains [];
    detects_taint_before_replacement:
        TaintWaitsForReplacement by InstantReadiness and HiddenMinReadySeconds, Drains [];
    detects_removed_foreign_cordon: ForeignCordonIsKept by ForcedUncordon, Drains ["cordoned"];
    detects_drain_start_above_limit: DrainsAreLimited by RaisedLimit, Drains [];
    detects_lasting_excess_drain: ExcessDrainEnds by RaisedLimit, Drains ["cannot start", "pod: crashes"];
    detects_unnecessary_eviction: EvictionIsRequired by HiddenTolerations and HiddenPause, Drains ["paused"];
    detects_eviction_outside_drain: EvictionIsPartOfDrain by LostDrainStart, Drains [];
    detects_eviction_without_controller: EvictedPodHasController by ForgedSafeToEvict, Drains [];
    detects_early_eviction_of_unready_pod: UnreadyPodIsAwaited by PermanentReadiness, Drains ["pod: crashes"];
    detects_eviction_without_capacity: EvictedPodFitsElsewhere by OverstatedCapacity, Drains [];
    detects_second_open_disruption: AtMostOneOpenDisruption by InstantReadiness and HiddenMinReadySeconds, Drains [];
    detects_eviction_of_last_available_pod: LastAvailablePodIsKept by PermanentReadiness, Drains ["pod: crashes"];
    detects_stalled_rollout: RolloutProgresses by SilentPodWatch, Drains [];
    detects_false_blocker: BlockedCauseExists by UnderstatedCapacity, Drains [];
    detects_early_applied_status:
        AppliedIsNotEarly by ZeroMaxNodeVersion, Taints ["lags", "relabelled", "taints change"];
    detects_request_from_standby: OnlyLeaderSendsRequests by HiddenLeaseLoss, Taints ["Lease"];
    detects_missing_convergence: ClusterConverges by SilentNodeWatch, Taints [];
    detects_unbounded_requests: RequestsAreBounded by SkippedBackoff, Taints ["webhook"];
    detects_panic: NothingPanics by DriverPanic, Taints [];
}
