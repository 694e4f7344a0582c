//! Runs the real engine against an API server in memory, from a seed, in virtual time.
//!
//! A simulation run has a fault phase of random edits and faults, then a recovery phase in which the cluster must
//! converge. To run other seeds than the default ones, or to replay a failure with its trace:
//!
//! ```sh
//! TAINTSYNC_SIMULATION_RUNS=100000 TAINTSYNC_SEED=0 cargo test -p taintsync-controllers --test simulation -- --nocapture every
//! ```
#![cfg(test)]

mod actions;
mod checks;
mod disruptions;
mod driver;
mod installer;
mod kubernetes;
mod model;
mod mutation;
mod mutation_tests;
mod network;
mod oracle;
mod replica;
mod rng;
mod run;
mod server;
mod simulation;
mod views;
mod watch;
mod watch_inputs;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::mpsc,
    thread,
};

use run::SimulationRun;

const DEFAULT_RUN_COUNT: u64 = 700;

fn read_seeds() -> Range<u64> {
    let read_variable = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
    let first = read_variable("TAINTSYNC_SEED", 0);
    first..first + read_variable("TAINTSYNC_SIMULATION_RUNS", DEFAULT_RUN_COUNT)
}

#[test]
fn every_run_is_safe_and_converges() {
    let (mut totals, mut failures) = (BTreeMap::<_, u64>::new(), Vec::new());
    let (sender, results) = mpsc::channel();
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    for (thread_index, sender) in std::iter::repeat_n(sender, thread_count).enumerate() {
        thread::spawn(move || {
            for seed in read_seeds().skip(thread_index).step_by(thread_count) {
                let result = SimulationRun::run(seed, None, false);
                sender.send((seed, result.counts, result.violation)).unwrap();
            }
        });
    }
    let mut unfinished: BTreeSet<_> = read_seeds().collect();
    for (seed, counts, violation) in results {
        unfinished.remove(&seed);
        for (counter, count) in counts {
            *totals.entry(counter).or_default() += count;
        }
        if let Some(violation) = violation {
            println!("seed {seed}: {violation}");
            failures.push(seed);
        }
    }
    assert_eq!(unfinished.first(), None, "the run with this seed panicked");
    for (counter, count) in &totals {
        println!("{count:>10} {counter}");
    }
    if let Some(first) = failures.first() {
        println!("{}", SimulationRun::run(*first, None, true).trace.join("\n"));
        panic!("seeds {failures:?} failed; replay one with TAINTSYNC_SIMULATION_RUNS=1 TAINTSYNC_SEED={first}");
    }
    // A check proves nothing unless enough runs reach the event that it checks.
    if read_seeds().count() as u64 >= DEFAULT_RUN_COUNT {
        for counter in checks::REQUIRED_EVENTS {
            assert!(totals.get(counter).is_some_and(|count| *count >= 10), "fewer than 10 occurrences of: {counter}");
        }
    }
}

/// Each engine's hash maps have their own random seed, so this fails if their iteration order affects its commands.
#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| SimulationRun::run(seed, None, true).trace);
        assert!(!first.is_empty(), "seed {seed} has an empty trace");
        assert_eq!(first.iter().zip(&second).find(|(one, other)| one != other), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
}
