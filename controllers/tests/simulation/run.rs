//! One simulation run, from its random configuration to its final checks.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
};

use chrono::TimeDelta;

use crate::{
    actions::{self, Action, faults, users, workloads},
    checks::{self, Invariant, Violation},
    installer, kubernetes,
    model::{declaration::Rollout, workload::Pod},
    mutation::{Mutation, MutationTest},
    replica,
    rng::Rng,
    simulation::Simulation,
    watch,
};

/// The number of edits and faults in the fault phase.
const ACTION_COUNT: usize = 24;
/// About as much as all other actions of a run have together.
const FAVORED_ACTION_WEIGHT: usize = 40;
/// By this time after the last fault, no status may report it.
const RECOVERY_TIMEOUT: TimeDelta = TimeDelta::minutes(4);
/// By this time after that, each rollout must have finished or be blocked. It covers the wait for an unready Pod and
/// the progress deadline, several times.
const PROGRESS_TIMEOUT: TimeDelta = TimeDelta::minutes(40);
/// By this time after the last blocker is removed, the cluster must have converged and the workload watches have ended.
const CONVERGENCE_TIMEOUT: TimeDelta = TimeDelta::minutes(15);
/// The first backoff of a workload whose replacement was unschedulable.
const WORKLOAD_BACKOFF: TimeDelta = TimeDelta::hours(1);
/// How long the controller must send no request after it has converged.
const IDLE_DURATION: TimeDelta = TimeDelta::hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Profile {
    /// There are no Pods. Edits and faults follow each other within seconds.
    Taints,
    /// The same, with Pods.
    Pods,
    /// A pool starts with a NoExecute taint, and the fault phase is long enough for the drain's timeouts to expire.
    Drains,
}

/// The parameters that are constant during one run.
pub(crate) struct RunConfig {
    mutation_test: Option<MutationTest>,
    pub(crate) profile: Profile,
    pub(crate) node_count: usize,
    /// Machines without a Node. With many, the engine makes its consistent reads per Node.
    pub(crate) idle_machine_count: usize,
    pub(crate) has_pods: bool,
    /// If true, the Pods may not all fit on the Nodes.
    pub(crate) has_small_nodes: bool,
    /// Without leader election both replicas write, so the Pod invariants do not apply.
    pub(crate) has_election: bool,
    pub(crate) rollout: Rollout,
    pub(crate) initialization_window: TimeDelta,
    /// The percentage of requests that fail in the fault phase.
    pub(crate) failure_rate: u32,
    /// The maximum latency of a message, except for outliers.
    pub(crate) max_latency_ms: i64,
    /// Each run omits some actions, so that the others interact more often.
    actions: Vec<Action>,
}

pub(crate) struct SimulationRun {
    pub(crate) violation: Option<Violation>,
    pub(crate) counts: BTreeMap<&'static str, u64>,
    pub(crate) trace: Vec<String>,
}

impl RunConfig {
    pub(crate) fn mutation(&self) -> Option<Mutation> {
        self.mutation_test?.mutation
    }

    pub(crate) fn has_mutation(&self, mutation: Mutation) -> bool {
        self.mutation() == Some(mutation)
    }

    /// Returns false if a mutation hides `pod` from the engine.
    pub(crate) fn shows_pod(&self, pod: &Pod) -> bool {
        match self.mutation() {
            Some(Mutation::EmptyPodLists) => false,
            Some(Mutation::HiddenTermination) => pod.deletion_timestamp.is_none(),
            _ => true,
        }
    }

    /// A mutation violates several invariants, and the most frequent violation must not hide the expected one.
    pub(crate) fn checks(&self, invariant: Invariant) -> bool {
        self.mutation_test.is_none_or(|test| {
            test.mutation.is_none() || [test.invariant, Invariant::RequestsAreBounded].contains(&invariant)
        })
    }

    fn new(rng: &mut Rng, mutation_test: Option<MutationTest>) -> Self {
        let random_profile =
            rng.choose_from_array([Profile::Taints, Profile::Taints, Profile::Pods, Profile::Drains, Profile::Drains]);
        let profile = mutation_test.map_or(random_profile, |test| test.profile);
        let (is_large, has_pods) = (mutation_test.is_none() && rng.gen_bool_percent(4), profile != Profile::Taints);
        let workload_actions = workloads::ACTIONS.iter().filter(|_| has_pods);
        let mut actions = Vec::new();
        for &action @ (name, weight, _) in users::ACTIONS.iter().chain(faults::ACTIONS).chain(workload_actions) {
            if mutation_test.is_some_and(|test| test.favored_actions.iter().any(|part| name.contains(part))) {
                actions.extend(std::iter::repeat_n(action, FAVORED_ACTION_WEIGHT));
            } else if rng.gen_bool_percent(60) {
                actions.extend(std::iter::repeat_n(action, weight));
            }
        }
        let min_node_count = if profile == Profile::Drains { 2 } else { 1 };
        Self {
            mutation_test,
            profile,
            node_count: if is_large { rng.gen_range(3..=11) } else { rng.gen_range(min_node_count..=4) },
            idle_machine_count: if is_large { 31 } else { 0 },
            has_pods,
            has_small_nodes: has_pods && rng.gen_bool_percent(35),
            has_election: has_pods || rng.gen_bool_percent(80),
            rollout: Rollout {
                is_paced: rng.gen_bool_percent(80),
                max_evicting_nodes: rng.choose_from_array([1, 1, 2]),
                has_capacity_check: rng.gen_bool_percent(85),
                progress_deadline_seconds: rng.choose_from_array([60, 600]),
                cordons: rng.gen_bool_percent(25),
            },
            initialization_window: TimeDelta::seconds(rng.choose_from_array([10, 600])),
            failure_rate: rng.choose_from_array([0, 3, 12]),
            max_latency_ms: rng.choose_from_array([10, 100, 600]),
            actions,
        }
    }
}

impl SimulationRun {
    pub(crate) fn run(seed: u64, mutation_test: Option<MutationTest>, is_traced: bool) -> Self {
        let mut rng = Rng::new(seed);
        let mut simulation = Simulation::new(RunConfig::new(&mut rng, mutation_test), rng, is_traced);
        if catch_unwind(AssertUnwindSafe(|| run_phases(&mut simulation))).is_err() {
            simulation.fail(Invariant::NothingPanics, "see the panic above");
        }
        Self { violation: simulation.violation, counts: simulation.counts, trace: simulation.trace.unwrap_or_default() }
    }
}

fn run_phases(simulation: &mut Simulation) {
    let RunConfig { profile, rollout, .. } = simulation.config;
    simulation.log(format_args!("{profile:?}, {rollout:?}"));
    users::populate_cluster(simulation);
    replica::start_replicas(simulation);
    let initial_delay = simulation.rng.gen_delay(8000);
    run_for(simulation, initial_delay);
    for _ in 0..ACTION_COUNT {
        if simulation.violation.is_some() {
            return;
        }
        if let Some(action) = simulation.rng.choose(&simulation.config.actions).copied() {
            actions::run_action(simulation, action);
        }
        let delay = simulation.rng.gen_delay(if simulation.config.profile == Profile::Drains { 30_000 } else { 5000 });
        run_for(simulation, delay);
    }
    run_recovery_phase(simulation);
}

fn run_recovery_phase(simulation: &mut Simulation) {
    simulation.log(format_args!("the recovery phase begins"));
    simulation.is_recovering = true;
    users::repair_cluster(simulation);
    workloads::end_workload_changes(simulation);
    simulation.request_limit.record_change();
    run_for(simulation, RECOVERY_TIMEOUT);
    simulation.record_check(checks::convergence::check_no_stale_failure(simulation.store.current()));
    run_for(simulation, PROGRESS_TIMEOUT);
    checks::progress::check_progress(simulation);

    simulation.log(format_args!("the blockers are removed"));
    users::unblock_nodes(simulation);
    simulation.request_limit.record_change();
    run_for(simulation, TimeDelta::minutes(1));
    workloads::unblock_workloads(simulation);
    simulation.request_limit.record_change();
    if simulation.rng.gen_bool_percent(70) {
        workloads::edit_evicted_workloads(simulation);
    } else {
        run_for(simulation, WORKLOAD_BACKOFF);
    }
    run_for(simulation, CONVERGENCE_TIMEOUT);
    simulation.record_check(checks::convergence::check_convergence(simulation));
    simulation.request_limit.close();
    run_for(simulation, IDLE_DURATION);
}

fn run_for(simulation: &mut Simulation, duration: TimeDelta) {
    let end = simulation.now + duration;
    let mut last_revision = None;
    loop {
        if last_revision.replace(simulation.store.current_revision()) != last_revision {
            kubernetes::schedule_step(simulation);
            installer::schedule_step(simulation);
            watch::schedule_deliveries(simulation);
        }
        if !simulation.run_next_callback(end) {
            break;
        }
    }
    simulation.set_time(end);
}
