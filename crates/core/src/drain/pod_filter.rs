//! Classifies a Pod on a Node that is to get a NoExecute taint. A new rule is a new entry in one of the two lists.

use chrono::{DateTime, TimeDelta, Utc};
use kube::core::{Selector, SelectorExt};
use taintsync_api::{
    Effect,
    v1beta2::{CapacityCheck, PodAction as RuleAction, PodRule, Strategy},
};

use super::{message::Blocker, stateful_set::find_awaited_sibling};
use crate::{
    index::{EffectiveRollout, PodIndex},
    model::{EvictionPolicy, Pdb, PodPhase, PodRole, PodView, Taint, Workload, WorkloadKind},
    support::time,
};

/// The first filter that returns an action decides. Without one, the Pod is evicted.
const FILTERS: [for<'a> fn(&PodContext<'a>) -> Option<PodAction<'a>>; 9] = [
    filter_unaffected,
    filter_by_rules,
    filter_daemon_set,
    filter_by_opt_out,
    filter_by_skip_label,
    filter_safe_to_evict,
    filter_job,
    filter_operator_consent,
    filter_by_controller,
];

/// Any of these blocks a Pod that would be evicted.
const EVICTION_CHECKS: [fn(&PodContext<'_>, &EvictionTerms<'_>) -> Option<Blocker>; 6] =
    [check_pdb_count, check_pdb_status, check_timed_toleration, check_claims, check_template, check_stateful_set];

const DRAIN_LABEL: &str = "cluster.x-k8s.io/drain";
/// A StatefulSet's Pod that has been unready for so long blocks those that depend on it.
pub(super) const SIBLING_TIMEOUT: TimeDelta = TimeDelta::seconds(30);

#[derive(Clone, Copy)]
pub struct PodContext<'a> {
    pub pod: &'a PodView,
    pub taint: &'a Taint,
    /// The Node's declared taints. Any other may be gone by the time a replacement is scheduled.
    pub final_taints: &'a [Taint],
    pub rollout: &'a EffectiveRollout<'a>,
    pub pods: &'a PodIndex,
    /// Whether a PDB has selected this Pod alone during this drain.
    pub had_own_pdb: bool,
    /// Whether its workload has an open disruption.
    pub is_disrupted: bool,
    pub now: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodAction<'a> {
    /// It tolerates the taint, or is static.
    Ignore,
    /// The taint deletes it, after all other Pods are gone.
    Skip,
    /// It is terminating.
    WaitDeleted,
    /// `reason` is a phrase that follows "it". After `until` it is classified differently.
    WaitCompleted {
        reason: &'static str,
        until: Option<DateTime<Utc>>,
    },
    Evict(EvictionTerms<'a>),
    Block(Blocker),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EvictionTerms<'a> {
    pub pdb: Option<&'a Pdb>,
    pub stage: Stage,
    /// Whether a Pod rule or its operator asks for it, so that it is evicted even with nowhere to go.
    pub is_forced: bool,
    /// The workload whose replacement is awaited.
    pub workload: Option<&'a Workload>,
    /// Whether its replacement must fit on another Node.
    pub needs_capacity: bool,
}

/// A Pod is evicted once the Pods of all earlier stages are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Regular,
    /// Other Pods may depend on it, as on a storage driver.
    Critical,
    /// It would be left to the taint, but that would ignore its PDB.
    Skipped,
}

pub fn classify_pod<'a>(context: &PodContext<'a>) -> PodAction<'a> {
    let action = FILTERS.iter().find_map(|filter| filter(context)).unwrap_or_else(|| context.evict());
    let PodAction::Evict(terms) = &action else { return action };
    EVICTION_CHECKS.iter().find_map(|check| check(context, terms)).map_or(action, PodAction::Block)
}

impl Stage {
    pub(super) fn of(pod: &PodView) -> Self {
        if pod.is_critical() { Self::Critical } else { Self::Regular }
    }
}

impl<'a> PodContext<'a> {
    fn is_paced(&self) -> bool {
        self.rollout.strategy == Strategy::Paced
    }

    /// The Eviction API checks no PDB for a Pending Pod.
    fn list_pdbs(&self) -> impl Iterator<Item = &'a Pdb> {
        self.pods.pdbs_of(self.pod).filter(|_| !matches!(self.pod.phase, PodPhase::Unbound | PodPhase::Pending))
    }

    fn find_replicated_workload(&self) -> Option<&'a Workload> {
        let controller = self.pod.controller().filter(|controller| controller.kind.replaces_pods())?;
        Some(self.pods.top_controller(controller))
    }

    fn default_terms(&self) -> EvictionTerms<'a> {
        let is_live = |workload: &&Workload| self.pods.controller(workload).is_some_and(|view| !view.is_deleted);
        EvictionTerms {
            pdb: self.list_pdbs().next(),
            stage: Stage::of(self.pod),
            is_forced: false,
            workload: self.find_replicated_workload().filter(is_live).filter(|_| self.is_paced()),
            needs_capacity: self.is_paced() && self.rollout.capacity_check == CapacityCheck::Enabled,
        }
    }

    fn evict(&self) -> PodAction<'a> {
        PodAction::Evict(self.default_terms())
    }

    fn force_eviction(&self) -> PodAction<'a> {
        PodAction::Evict(EvictionTerms { is_forced: true, needs_capacity: false, ..self.default_terms() })
    }

    fn skip(&self) -> PodAction<'a> {
        match self.default_terms() {
            terms @ EvictionTerms { pdb: Some(_), .. } if self.pod.role != PodRole::Daemon => {
                PodAction::Evict(EvictionTerms {
                    stage: Stage::Skipped,
                    is_forced: true,
                    needs_capacity: false,
                    ..terms
                })
            }
            _ => PodAction::Skip,
        }
    }

    /// Cluster API matches the value in any case, with or without the hyphen.
    fn has_drain_label(&self, value: &str) -> bool {
        self.pod.template.labels.get(DRAIN_LABEL).is_some_and(|own| own.replace('-', "").eq_ignore_ascii_case(value))
    }

    fn matches(&self, rule: &PodRule) -> bool {
        let has_kind = |kind: &str| {
            let controllers = self.pod.controller().into_iter().chain(self.pods.workload_of(self.pod));
            controllers.into_iter().any(|controller| controller.kind.has_qualified_name(kind))
        };
        let has_labels = |selector| Selector::try_from(selector).is_ok_and(|it| it.matches(&self.pod.template.labels));
        rule.namespace.as_deref().is_none_or(|namespace| *namespace == **self.pod.namespace())
            && rule.owner_kind.as_deref().is_none_or(has_kind)
            && rule.label_selector.clone().is_none_or(has_labels)
    }

    fn find_opt_out(&self) -> Option<PodAction<'a>> {
        let template = &self.pod.template;
        let started_at = self.pod.started_at.unwrap_or(self.now);
        let until = template.protected_for.map(|duration| time::saturating_add(started_at, duration));
        match template.eviction_policy {
            EvictionPolicy::Forbidden(annotation) => Some(PodAction::Block(Blocker::OptedOut(annotation))),
            EvictionPolicy::OnCompletion => Some(wait_completed("has safe-to-evict: on-completion")),
            EvictionPolicy::Unspecified if self.has_drain_label("waitcompleted") => {
                Some(wait_completed("has the label cluster.x-k8s.io/drain=wait-completed"))
            }
            _ if until > Some(self.now) => {
                Some(PodAction::WaitCompleted { reason: "has karpenter.sh/do-not-disrupt with a duration", until })
            }
            _ => None,
        }
    }
}

fn wait_completed<'a>(reason: &'static str) -> PodAction<'a> {
    PodAction::WaitCompleted { reason, until: None }
}

fn filter_unaffected<'a>(PodContext { pod, taint, .. }: &PodContext<'a>) -> Option<PodAction<'a>> {
    if !pod.is_deleted_by(taint) {
        Some(PodAction::Ignore)
    } else if pod.deletion_timestamp.is_some() {
        Some(if pod.role == PodRole::Daemon { PodAction::Ignore } else { PodAction::WaitDeleted })
    } else {
        (pod.phase == PodPhase::Finished).then_some(PodAction::Skip)
    }
}

fn filter_by_rules<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    Some(match context.rollout.pod_rules.iter().find(|rule| context.matches(rule))?.action {
        RuleAction::Evict => filter_by_opt_out(context).unwrap_or_else(|| context.force_eviction()),
        RuleAction::Skip => context.skip(),
        RuleAction::WaitCompleted => wait_completed("matches a Pod rule with WaitCompleted"),
    })
}

fn filter_daemon_set<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    (context.pod.role == PodRole::Daemon).then_some(PodAction::Skip)
}

fn filter_by_opt_out<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    context.find_opt_out().filter(|_| context.is_paced())
}

fn filter_by_skip_label<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    context.has_drain_label("skip").then(|| context.skip())
}

/// The filters after this one protect a Pod that might not be recreated.
fn filter_safe_to_evict<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    let is_allowed = context.pod.template.eviction_policy == EvictionPolicy::Allowed;
    (!context.is_paced() || (is_allowed && context.find_replicated_workload().is_none())).then(|| context.evict())
}

fn filter_job<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    (context.pod.controller()?.kind == WorkloadKind::Job).then(|| wait_completed("belongs to a Job"))
}

/// Longhorn deletes a Pod's own PDB once it is safe to evict it.
fn filter_operator_consent<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    (context.had_own_pdb && context.list_pdbs().next().is_none()).then(|| context.force_eviction())
}

fn filter_by_controller<'a>(context: &PodContext<'a>) -> Option<PodAction<'a>> {
    let blocker = match (context.pod.controller(), context.find_replicated_workload()) {
        (None, _) => Some(Blocker::NoController),
        (_, Some(workload)) => {
            context.pods.controller(workload).is_none().then(|| Blocker::MissingController(workload.clone()))
        }
        (Some(controller), None) => {
            let has_pdb = context.pods.pdbs_of(context.pod).next().is_some();
            (!has_pdb).then(|| Blocker::UnknownController(controller.kind.clone()))
        }
    };
    blocker.map(PodAction::Block)
}

fn check_pdb_count(context: &PodContext<'_>, terms: &EvictionTerms<'_>) -> Option<Blocker> {
    Some(Blocker::TwoPdbs(terms.pdb?.name.clone(), context.list_pdbs().nth(1)?.name.clone()))
}

fn check_pdb_status(context: &PodContext<'_>, terms: &EvictionTerms<'_>) -> Option<Blocker> {
    let pdb = terms.pdb.filter(|pdb| pdb.disruptions_allowed == 0 && !pdb.exempts(context.pod))?;
    if let Some(failure) = &pdb.sync_failure {
        return Some(Blocker::PdbSyncFailed(pdb.name.clone(), failure.clone()));
    }
    // `expectedPods` can be too low while a Pod is being recreated.
    let replicas = context.pods.controller(context.find_replicated_workload()?)?.replicas;
    let pod_count = pdb.expected_pods.max(replicas.try_into().ok()?);
    let needs_every_pod = pdb.desired_healthy > 0 && pdb.desired_healthy >= pod_count;
    (needs_every_pod && !context.rollout.cordon).then(|| Blocker::PdbNeedsEveryPod(pdb.name.clone()))
}

/// The scheduler ignores `tolerationSeconds`.
fn check_timed_toleration(context: &PodContext<'_>, terms: &EvictionTerms<'_>) -> Option<Blocker> {
    let allows_scheduling = |taint: &Taint| taint.effect == Effect::PreferNoSchedule || context.pod.tolerates(taint);
    let pdb = terms.pdb.filter(|_| context.final_taints.iter().all(allows_scheduling))?;
    Some(Blocker::TimedToleration(pdb.name.clone()))
}

fn check_claims(context: &PodContext<'_>, terms: &EvictionTerms<'_>) -> Option<Blocker> {
    let is_deleted = |claim: &&_| context.pods.claim(context.pod.namespace(), claim).is_some_and(|it| it.is_deleted);
    let claim = context.pod.claims.iter().find(is_deleted).filter(|_| context.is_paced() && !terms.is_forced)?;
    Some(Blocker::ClaimDeleted(claim.clone()))
}

fn check_template(context: &PodContext<'_>, terms: &EvictionTerms<'_>) -> Option<Blocker> {
    let workload = terms.workload.filter(|_| !terms.is_forced)?;
    context.pods.controller(context.pod.controller()?)?.is_pinned.then(|| Blocker::PinnedTemplate(workload.clone()))
}

/// During a disruption the sibling is probably our own replacement, which the drain waits for.
fn check_stateful_set(context: &PodContext<'_>, terms: &EvictionTerms<'_>) -> Option<Blocker> {
    terms.workload.filter(|_| !context.is_disrupted)?;
    let sibling = find_awaited_sibling(context.pod, context.pods, |_| false, context.now)?;
    (context.now - sibling.unready_since? >= SIBLING_TIMEOUT).then_some(Blocker::StatefulSetSibling(sibling))
}
