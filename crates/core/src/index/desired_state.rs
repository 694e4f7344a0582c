//! Merges the declarations that select a Node into its desired state.

use chrono::TimeDelta;
use foldhash::{HashMap, HashMapExt};
use taintsync_api::{
    Effect, Kind, MachineTaint, Propagation,
    v1beta2::{CapacityCheck, PodRule, Rollout, Strategy},
};

use crate::model::{Cause, Declaration, Diagnostic, FreezeCause, Name, ObjectRef, Taint, TaintId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DesiredTaint<'a> {
    pub taint: &'a MachineTaint,
    /// The declaration of highest priority that declares it.
    pub source: &'a Declaration,
}

impl<'a> DesiredTaint<'a> {
    pub fn id(&self) -> TaintId<'a> {
        self.taint.into()
    }

    /// Returns false for a one-time taint.
    pub fn is_always(&self) -> bool {
        self.taint.propagation == Propagation::Always
    }

    /// Returns true if `declaration` is its source, or declares an identical taint.
    pub fn is_declared_by(&self, declaration: &Declaration) -> bool {
        declaration.id == self.source.id || declaration.taints.contains(self.taint)
    }
}

/// Nodes that share one `maxEvictingNodes`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrainGroup {
    pub name: Name,
    /// How many of its Nodes may drain at once.
    pub limit: usize,
}

/// A NoExecute taint that is set only after the Node is drained of the Pods that it would delete.
#[derive(Clone, Debug, PartialEq)]
pub struct PacedTaint<'a> {
    pub desired: DesiredTaint<'a>,
    pub rollout: EffectiveRollout<'a>,
    /// The drain starts only when each of these is below its limit.
    pub groups: Vec<DrainGroup>,
}

/// The `rollout` of one taint on one Node. Of its declarations, the most cautious sets `strategy` and `capacity_check`,
/// and the one of highest priority sets each other field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EffectiveRollout<'a> {
    pub strategy: Strategy,
    pub capacity_check: CapacityCheck,
    pub progress_deadline: TimeDelta,
    pub cordon: bool,
    pub pod_rules: &'a [PodRule],
}

const DEFAULT_PROGRESS_DEADLINE_SECONDS: i32 = 600;

/// A drain group, and the declarations that determine its strategy and limit for one taint.
pub(super) struct DrainPeers<'a> {
    pub(super) group: Name,
    pub(super) declarations: Vec<&'a Declaration>,
}

/// Everything that is declared for one Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DesiredState<'a> {
    /// The declarations that select the Node, highest priority first.
    pub declarations: Vec<&'a Declaration>,
    /// The Node's [former](super::ClusterIndex) declarations that still exist.
    pub former_declarations: Vec<&'a Declaration>,
    pub taints: Vec<DesiredTaint<'a>>,
    /// The subset of `taints` that needs a drain.
    pub paced_taints: Vec<PacedTaint<'a>>,
    /// The taints that the Node must not have, each with the declaration that says so.
    pub absent_taints: Vec<(TaintId<'a>, &'a Declaration)>,
    /// One entry for each declaration that is overridden on a taint.
    pub conflicts: Vec<Diagnostic>,
    /// Whether the Node should have the outdated-revision taint. `None` leaves it unchanged.
    pub is_outdated: Option<bool>,
    /// Set if Machines and Nodes do not match one to one. The Node's taints are then not changed.
    pub ambiguity: Option<Cause>,
    /// Applies until the Node's first initialization ends: more declarations may select it once it has a providerID.
    pub freeze_if_new: Option<FreezeCause>,
    /// Applies afterwards: a declaration is too malformed to determine whether it selects the Node.
    pub freeze_if_initialized: Option<&'a FreezeCause>,
}

impl<'a> DesiredState<'a> {
    /// Merges declarations without an index, so each has only its own taints and its own rollout.
    pub fn from_declarations(declarations: impl IntoIterator<Item = &'a Declaration>) -> Self {
        let get_taints = |declaration: &'a Declaration| declaration.taints.iter().collect();
        Self::merge(declarations.into_iter().collect(), get_taints, |declaration, taint_id| {
            Some(DrainPeers { group: declaration.drain_group(taint_id)?, declarations: vec![declaration] })
        })
    }

    pub(super) fn merge(
        mut declarations: Vec<&'a Declaration>,
        get_taints: impl Fn(&'a Declaration) -> Vec<&'a MachineTaint>,
        get_drain_peers: impl Fn(&'a Declaration, TaintId<'a>) -> Option<DrainPeers<'a>>,
    ) -> Self {
        declarations.sort_by_key(|declaration| (declaration.id.kind, declaration.created_at, &declaration.id));
        let mut state = Self::default();
        // Per taint ID: the winning value (`None` is absent), its declaration, and whether it is in `state` yet.
        let mut winners = HashMap::with_capacity(declarations.iter().map(|each| each.taints.len()).sum());
        for &source in &declarations {
            let present = get_taints(source).into_iter().map(|taint| (TaintId::from(taint), Some(taint)));
            let absent = source.absent_taints.iter().flat_map(|absent| {
                let effects = Effect::ALL.into_iter().filter(|&effect| absent.names(&absent.key, effect));
                effects.map(|effect| (TaintId { key: &absent.key, effect }, None))
            });
            for (taint_id, value) in present.chain(absent) {
                // A frozen declaration still wins, so that pausing it does not activate one of lower priority.
                let (winning_value, winner, is_merged) = winners.entry(taint_id).or_insert((value, source, false));
                match value {
                    _ if source.is_frozen() => {}
                    _ if *winning_value != value => {
                        state.conflicts.push(describe_conflict(taint_id, *winning_value, &winner.id, &source.id));
                    }
                    _ if std::mem::replace(is_merged, true) => {}
                    Some(taint) => state.taints.push(DesiredTaint { taint, source }),
                    None => state.absent_taints.push((taint_id, source)),
                }
            }
        }
        let no_execute = state.taints.iter().filter(|desired| desired.taint.effect == Effect::NoExecute);
        let paced_taints = no_execute.filter_map(|&desired| {
            let declaring = declarations.iter().filter(|each| each.declares(desired.id()));
            let peers = declaring.clone().filter_map(|each| get_drain_peers(each, desired.id())).collect();
            to_paced_taint(desired, &declaring.copied().collect::<Vec<_>>(), peers)
        });
        Self { paced_taints: paced_taints.collect(), declarations, ..state }
    }

    pub fn taint(&self, taint_id: TaintId<'_>) -> Option<DesiredTaint<'a>> {
        self.taints.iter().copied().find(|desired| desired.id() == taint_id)
    }

    pub fn list_always_taints(&self) -> Vec<Taint> {
        self.taints.iter().filter(|each| each.is_always()).map(|each| each.taint.into()).collect()
    }

    pub fn paced_taint(&self, taint_id: TaintId<'_>) -> Option<&PacedTaint<'a>> {
        self.paced_taints.iter().find(|paced| paced.desired.id() == taint_id)
    }

    /// The source of `desired`, and each declaration of an identical taint.
    pub fn declarers(&self, desired: DesiredTaint<'a>) -> impl Iterator<Item = &'a Declaration> {
        self.declarations.iter().copied().filter(move |each| desired.is_declared_by(each))
    }

    /// Returns one diagnostic for each declarer of `desired`, so that no other declaration reports `cause`.
    pub fn diagnose(&self, desired: DesiredTaint<'a>, cause: &Cause) -> Vec<Diagnostic> {
        self.declarers(desired)
            .map(|each| Diagnostic::for_taint(cause.clone(), desired.taint, Some(&each.id)))
            .collect()
    }

    pub(crate) fn is_externally_declared(&self, taint_id: TaintId<'_>) -> bool {
        let managers = self.declarations.iter().filter_map(|each| each.external_manager.as_ref());
        managers.flat_map(|manager| &manager.taints).any(|taint| TaintId::from(taint) == taint_id)
    }
}

/// `declaring` is sorted by priority. Returns `None` if no declaration asks for a drain.
fn to_paced_taint<'a>(
    desired: DesiredTaint<'a>,
    declaring: &[&'a Declaration],
    peers: Vec<DrainPeers<'a>>,
) -> Option<PacedTaint<'a>> {
    let get_rollout = |declaration: &&'a Declaration| Some(&declaration.drain.as_ref()?.rollout);
    let of_peers = || peers.iter().flat_map(|peers| &peers.declarations).filter_map(get_rollout);
    let by_priority = || declaring.iter().filter_map(get_rollout);
    let deadline_seconds = by_priority().find_map(|each| each.progress_deadline_seconds);
    let rollout = EffectiveRollout {
        strategy: of_peers().map(Rollout::strategy).min().filter(|strategy| *strategy != Strategy::Immediate)?,
        capacity_check: of_peers().map(Rollout::capacity_check).min()?,
        progress_deadline: TimeDelta::seconds(deadline_seconds.unwrap_or(DEFAULT_PROGRESS_DEADLINE_SECONDS).into()),
        cordon: by_priority().find_map(|each| each.cordon).unwrap_or(false),
        pod_rules: by_priority().find_map(|each| each.pod_rules.as_deref()).unwrap_or_default(),
    };
    let to_group = |DrainPeers { group, declarations }| {
        let limits = declarations.iter().filter_map(|each| Some(each.drain.as_ref()?.rollout.limit()));
        Some(DrainGroup { name: group, limit: limits.min()? })
    };
    let mut groups: Vec<_> = peers.into_iter().filter_map(to_group).collect();
    groups.dedup();
    Some(PacedTaint { desired, rollout, groups })
}

fn describe_conflict(
    taint_id: TaintId<'_>,
    winning_value: Option<&MachineTaint>,
    winner: &ObjectRef,
    loser: &ObjectRef,
) -> Diagnostic {
    let cause = if winning_value.is_none() && winner.kind == Kind::Machine && loser.kind != Kind::Machine {
        Cause::Exempted(taint_id.into(), winner.clone())
    } else {
        Cause::Overridden { taint: taint_id.into(), winner: winner.clone(), loser: loser.clone() }
    };
    Diagnostic::for_taint(cause, taint_id, Some(loser))
}
