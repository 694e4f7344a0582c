//! The eviction requests: which are in flight, what they were answered, and when the next may be sent.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};

use super::{annotation::PodBaseline, message::Wait};
use crate::{
    index::LookupError,
    model::{Name, ObjectRef, Pdb, PodView, Taint, Workload},
    support::{Backoff, TimerQueue},
};

/// It leaves room for writes to Nodes.
const MAX_IN_FLIGHT: usize = 8;
/// It keeps one declaration's hanging evictions from delaying the others.
const MAX_IN_FLIGHT_PER_DECLARATION: usize = 4;
/// How long an answer is kept. No watch lags so far without failing.
const RETENTION: TimeDelta = TimeDelta::minutes(5);
/// How long a request without an answer may still take effect.
const UNKNOWN_OUTCOME_TIMEOUT: TimeDelta = TimeDelta::minutes(1);
/// How long after our eviction a closed PDB is taken to be closed by it, so that asking is pointless.
const PDB_RECOVERY_TIMEOUT: TimeDelta = TimeDelta::minutes(1);
/// How long capacity is reserved for a replacement that its owner may never create.
const UNTRACKED_TIMEOUT: TimeDelta = TimeDelta::minutes(1);
/// A PDB's watch announces when it opens, so its refusals are retried slowly.
const MIN_PDB_RETRY_DELAY: Duration = Duration::from_secs(2);

/// A request to evict one Pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Eviction {
    pub namespace: Name,
    pub name: Name,
    /// A precondition, because a StatefulSet's replacement has the same name.
    pub uid: Name,
    /// A precondition for a Pod that may be evicted only because it is not Ready.
    pub resource_version: Option<u64>,
    pub node: Name,
    pub taint: Taint,
    pub declaration: ObjectRef,
    pub(super) reservation: Option<Reservation>,
    /// For a Pod whose replacement needs capacity although no disruption waits for it.
    pub(super) untracked: Option<Arc<UntrackedReplacement>>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct UntrackedReplacement {
    pub(super) pod: Arc<PodView>,
    /// Its owner's Pods at the eviction.
    pub(super) baseline: PodBaseline,
}

/// What an eviction uses exclusively while it is in flight.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reservation {
    /// The `disruptionsAllowed` of one version of a PDB.
    Pdb { namespace: Name, name: Name, resource_version: u64 },
    /// An owner whose Pods are evicted one at a time.
    Owner(Workload),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EvictionOutcome {
    Evicted,
    NotFound,
    PreconditionFailed,
    /// It could not be sent at once, so it must be decided again.
    NotSent,
    RefusedByPdb,
    /// RBAC denies evictions.
    Forbidden,
    /// The server or a webhook refused, with this message.
    Refused(String),
    /// The request failed with this error, and may still take effect.
    Unknown(String),
}

#[derive(Debug, Default)]
pub(super) struct Evictions {
    /// By the Pod's UID.
    in_flight: BTreeMap<Name, Eviction>,
    attempts: BTreeMap<Name, Attempt>,
    /// Those of the recently evicted Pods, each with when it stops counting.
    untracked: Vec<(Arc<UntrackedReplacement>, DateTime<Utc>)>,
    expiries: TimerQueue<Name, DateTime<Utc>>,
    /// By namespace and name.
    pdbs: BTreeMap<(Name, Name), PdbUsage>,
}

#[derive(Debug)]
struct Attempt {
    outcome: EvictionOutcome,
    backoff: Backoff,
    retry_at: DateTime<Utc>,
    may_take_effect_until: Option<DateTime<Utc>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct PdbUsage {
    /// The resourceVersion whose `disruptionsAllowed` we have used, or were refused.
    used_version: Option<u64>,
    evicted_at: Option<DateTime<Utc>>,
}

impl Evictions {
    pub(super) fn is_empty(&self) -> bool {
        self.attempts.is_empty() && self.in_flight.is_empty()
    }

    /// Returns true if the Pod is deleted, even if the watch has not delivered that.
    pub(super) fn is_evicted(&self, uid: &str) -> bool {
        let outcome = self.attempts.get(uid).map(|attempt| &attempt.outcome);
        matches!(outcome, Some(EvictionOutcome::Evicted | EvictionOutcome::NotFound))
    }

    pub(super) fn is_in_flight(&self, uid: &str) -> bool {
        self.in_flight.contains_key(uid)
    }

    /// Returns until when an earlier request without an answer may still delete the Pod.
    pub(super) fn may_take_effect_until(&self, uid: &str, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.attempts.get(uid)?.may_take_effect_until.filter(|&until| now < until)
    }

    pub(super) fn is_unanswered(&self, uid: &str, now: DateTime<Utc>) -> bool {
        self.is_in_flight(uid) || self.may_take_effect_until(uid, now).is_some()
    }

    /// Returns `None` if a request may be sent now.
    pub(super) fn retry_at(&self, uid: &str, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.attempts.get(uid).map(|attempt| attempt.retry_at).filter(|&retry_at| now < retry_at)
    }

    /// Returns what a request for `pod` would reserve of `pdb`, or else when to check again.
    ///
    /// A closed PDB is asked too, because for some operators the request is the signal to move the Pod.
    pub(super) fn check_request(
        &self,
        pod: &PodView,
        pdb: Option<&Pdb>,
        now: DateTime<Utc>,
    ) -> Result<Option<Reservation>, DateTime<Utc>> {
        let retry_at = self.retry_at(&pod.uid, now);
        let Some(pdb) = pdb.filter(|pdb| !pdb.exempts(pod)) else { return retry_at.map_or(Ok(None), Err) };
        let (namespace, name) = (pdb.namespace.clone(), pdb.name.clone());
        let usage = self.pdbs.get(&(namespace.clone(), name.clone())).copied().unwrap_or_default();
        if pdb.disruptions_allowed > 0 && usage.used_version != Some(pdb.resource_version) {
            let reservation = Reservation::Pdb { namespace, name, resource_version: pdb.resource_version };
            return retry_at.filter(|_| !self.was_refused_by_pdb(pod)).map_or(Ok(Some(reservation)), Err);
        }
        let recovers_at = usage.evicted_at.map(|time| time + PDB_RECOVERY_TIMEOUT).filter(|&time| now < time);
        retry_at.max(recovers_at).map_or(Ok(None), Err)
    }

    fn was_refused_by_pdb(&self, pod: &PodView) -> bool {
        self.attempts.get(&pod.uid).is_some_and(|attempt| attempt.outcome == EvictionOutcome::RefusedByPdb)
    }

    /// Describes the wait for the eviction of `pod`, with why the last attempt failed.
    pub(super) fn describe_wait<'a>(&self, pod: &'a PodView, pdb: Option<&'a Pdb>) -> Wait<'a> {
        match (self.attempts.get(&pod.uid).map(|attempt| &attempt.outcome), pdb) {
            (Some(EvictionOutcome::Forbidden), _) => {
                Wait::Lookup("an eviction", LookupError::Forbidden("create pods/eviction".into()))
            }
            (Some(EvictionOutcome::Refused(error) | EvictionOutcome::Unknown(error)), _) => {
                Wait::FailedEviction(pod, error.clone())
            }
            (Some(EvictionOutcome::RefusedByPdb), Some(pdb)) => Wait::RefusingPdb(pod, pdb),
            (_, Some(pdb)) if pdb.disruptions_allowed == 0 && !pdb.exempts(pod) => Wait::Pdb(pod, pdb),
            _ => Wait::Eviction(pod),
        }
    }

    /// Returns each with when it stops counting.
    pub(super) fn list_untracked(
        &self,
        now: DateTime<Utc>,
    ) -> impl Iterator<Item = (&UntrackedReplacement, DateTime<Utc>)> {
        let in_flight =
            self.in_flight.values().filter_map(move |it| Some((it.untracked.as_deref()?, now + UNTRACKED_TIMEOUT)));
        in_flight.chain(self.untracked.iter().map(|(each, until)| (&**each, *until)))
    }

    pub(super) fn is_reserved(&self, reservation: &Reservation) -> bool {
        self.in_flight.values().any(|other| other.reservation.as_ref() == Some(reservation))
    }

    pub(super) fn has_capacity_for(&self, declaration: &ObjectRef) -> bool {
        let own_count = self.in_flight.values().filter(|other| other.declaration == *declaration).count();
        self.in_flight.len() < MAX_IN_FLIGHT && own_count < MAX_IN_FLIGHT_PER_DECLARATION
    }

    pub(super) fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// Returns false if the limits or another request's reservation do not allow `eviction` now.
    pub(super) fn try_start(&mut self, eviction: &Eviction) -> bool {
        let can_start = self.has_capacity_for(&eviction.declaration)
            && !self.is_in_flight(&eviction.uid)
            && !eviction.reservation.as_ref().is_some_and(|reservation| self.is_reserved(reservation));
        if can_start {
            self.in_flight.insert(eviction.uid.clone(), eviction.clone());
        }
        can_start
    }

    pub(super) fn finish(&mut self, uid: &Name, outcome: EvictionOutcome, now: DateTime<Utc>) {
        let Some(eviction) = self.in_flight.remove(uid).filter(|_| outcome != EvictionOutcome::NotSent) else { return };
        self.untracked.retain(|(_, until)| now < *until);
        if matches!(outcome, EvictionOutcome::Evicted | EvictionOutcome::Unknown(_)) {
            self.untracked.extend(eviction.untracked.map(|each| (each, now + UNTRACKED_TIMEOUT)));
        }
        if let Some(Reservation::Pdb { namespace, name, resource_version }) = eviction.reservation
            && matches!(outcome, EvictionOutcome::Evicted | EvictionOutcome::RefusedByPdb)
        {
            let usage = self.pdbs.entry((namespace, name)).or_default();
            usage.used_version = Some(resource_version);
            usage.evicted_at = (outcome == EvictionOutcome::Evicted).then_some(now).or(usage.evicted_at);
        }
        let (mut backoff, earlier_until) =
            self.attempts.get(uid).map_or_default(|attempt| (attempt.backoff, attempt.may_take_effect_until));
        let delay = match outcome {
            EvictionOutcome::Forbidden => backoff.next_delay(Backoff::MAX_READ_DELAY),
            EvictionOutcome::RefusedByPdb => backoff.next_delay(Backoff::MAX_WRITE_DELAY).max(MIN_PDB_RETRY_DELAY),
            _ => backoff.next_delay(Backoff::MAX_WRITE_DELAY),
        };
        let may_take_effect_until = match outcome {
            EvictionOutcome::Unknown(_) => Some(now + UNKNOWN_OUTCOME_TIMEOUT),
            EvictionOutcome::Evicted | EvictionOutcome::NotFound => None,
            _ => earlier_until,
        };
        self.attempts.insert(uid.clone(), Attempt { outcome, backoff, retry_at: now + delay, may_take_effect_until });
        self.expiries.set(uid, Some(now + RETENTION));
    }

    pub(super) fn next_expiry(&self) -> Option<DateTime<Utc>> {
        self.expiries.next_deadline()
    }

    /// Drops the old answers, and returns true if there were any.
    pub(super) fn expire(&mut self, now: DateTime<Utc>) -> bool {
        let expired = std::iter::from_fn(|| self.expiries.pop_expired(now));
        let expired_count = expired.map(|uid| self.attempts.remove(&uid)).count();
        if self.is_empty() {
            (self.pdbs, self.untracked) = <_>::default();
        }
        expired_count > 0
    }

    /// Keeps only the requests that may still take effect.
    pub(super) fn forget_answered(&mut self, now: DateTime<Utc>) {
        self.attempts.retain(|_, attempt| attempt.may_take_effect_until > Some(now));
        self.pdbs.clear();
    }
}
