//! The desired state of a Node at one revision, by the rules in docs/api.md. It shares no code with core.

use std::collections::{BTreeMap, BTreeSet};

use taintsync_api::{Effect, Kind};

use crate::{
    installer::SCOPE_OBJECTS,
    model::{
        declaration::{Declaration, DeclarationId, Lift, TaintSpec, Target},
        node::{GROUP_LABEL, Node},
        store::State,
        taint::{Taint, TaintId},
    },
};

/// The Nodes that share one `maxEvictingNodes`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DrainGroup {
    MachinesWith(TaintId),
    Declaration(DeclarationId),
}

pub(crate) struct ExpectedState<'a> {
    /// The declarations that select the Node, highest precedence first.
    pub(crate) selecting: Vec<&'a Declaration>,
    /// Whether a paused declaration selects the Node, or is still listed in its `declared-by`.
    pub(crate) is_frozen: bool,
    pub(crate) taint_specs: BTreeMap<TaintId, TaintSpec>,
    state: &'a State,
}

impl<'a> ExpectedState<'a> {
    pub(crate) fn compute(state: &'a State, node: &Node) -> Self {
        let all: Vec<_> = state.declarations.values().map(|each| &**each).collect();
        let selecting = find_selecting_declarations(&all, node);
        let is_in_provenance = |each: &Declaration| node.has_provenance_entry(&each.id.to_string());
        let is_frozen = selecting.iter().any(|each| each.is_paused)
            || all.iter().any(|each| each.is_paused && is_in_provenance(each));
        let taint_specs = selecting
            .iter()
            .rev()
            .flat_map(|each| &each.spec.taint_specs)
            .map(|(taint_id, taint_spec)| (*taint_id, *taint_spec))
            .collect();
        Self { selecting, is_frozen, taint_specs, state }
    }

    pub(crate) fn get_taint_spec(&self, taint_id: TaintId) -> Option<TaintSpec> {
        self.taint_specs.get(&taint_id).copied()
    }

    pub(crate) fn list_always_taints(&self) -> impl Iterator<Item = Taint> {
        self.taint_specs.iter().filter_map(|(taint_id, taint_spec)| match taint_spec {
            TaintSpec::Always(value) => Some(taint_id.with_value(value)),
            TaintSpec::Once | TaintSpec::Absent => None,
        })
    }

    /// Returns the declared NoExecute taints that `node` lacks, or has with another value.
    pub(crate) fn list_pending_taints(&self, node: &Node) -> impl Iterator<Item = Taint> {
        self.list_always_taints()
            .filter(|taint| taint.id.effect == Effect::NoExecute && !node.has_taint_value(taint.id, taint.value))
    }

    /// Returns the groups whose limit applies to a drain for `taint_id`. A MachineDeployment shares its limit with its
    /// MachineSets.
    pub(crate) fn find_drain_groups(&self, taint_id: TaintId) -> BTreeSet<DrainGroup> {
        let find_deployment = |set: &Declaration| {
            let deployments = self.state.declarations.values().filter(|each| {
                each.id.kind == Kind::MachineDeployment && each.spec.target == Target::MembersIn(set.group)
            });
            deployments.min_by_key(|each| (each.created, &each.id.name)).map(|each| each.id.clone())
        };
        let to_group = |each: &&Declaration| match each.id.kind {
            Kind::Machine => DrainGroup::MachinesWith(taint_id),
            Kind::MachineSet => DrainGroup::Declaration(find_deployment(each).unwrap_or_else(|| each.id.clone())),
            Kind::MachineDeployment | Kind::MachinePool => DrainGroup::Declaration(each.id.clone()),
        };
        self.selecting.iter().filter(|each| each.declares_always(taint_id)).map(to_group).collect()
    }

    pub(crate) fn lifts(&self) -> impl Iterator<Item = Lift> {
        self.selecting.iter().filter_map(|each| each.spec.lift)
    }

    /// Returns true if the declaration `name` would declare `taint_id` as `Always` for `node`, had no namespace or CRD
    /// been deleted.
    pub(crate) fn is_in_git(&self, name: &str, taint_id: TaintId, node: &Node, with_lost_sets: bool) -> bool {
        let lost = self.state.lost.values().filter(|each| with_lost_sets || each.id.kind != Kind::MachineSet);
        let all: Vec<_> = self.state.declarations.values().chain(lost).map(|each| &**each).collect();
        find_selecting_declarations(&all, node)
            .iter()
            .any(|each| each.declares_always(taint_id) && each.id.to_string() == name)
    }
}

fn find_selecting_declarations<'a>(all: &[&'a Declaration], node: &Node) -> Vec<&'a Declaration> {
    let targets_node = |each: &&Declaration| match &each.spec.target {
        Target::NodeName(name) | Target::ProviderId(name) => *name == node.name,
        Target::ProviderIds(names) => names.contains(&node.name),
        Target::NodesIn(group) => node.labels.get(GROUP_LABEL).is_some_and(|own| own == group),
        Target::MembersIn(_) => false,
    };
    let parents = |kind, members: &[&Declaration]| -> Vec<_> {
        let selects =
            |group: &Declaration| members.iter().any(|member| group.spec.target == Target::MembersIn(member.group));
        all.iter().copied().filter(|group| group.id.kind == kind && selects(group)).collect()
    };
    let mut selecting: Vec<_> = all.iter().copied().filter(targets_node).collect();
    let machines: Vec<_> = selecting.iter().copied().filter(|each| each.id.kind == Kind::Machine).collect();
    let sets = parents(Kind::MachineSet, &machines);
    selecting.extend(parents(Kind::MachineDeployment, if sets.is_empty() { &machines } else { &sets }));
    selecting.extend(sets);
    selecting.sort_by_key(|each| (each.id.kind, each.created, &each.id.name));
    selecting
}

/// Returns true if `declared-by` attributes `taint_id` to a deleted namespace or CRD, and no declaration of that name
/// has been recreated without it.
pub(crate) fn is_orphan(state: &State, node: &Node, taint_id: TaintId) -> bool {
    let uids: Vec<_> = SCOPE_OBJECTS.into_iter().filter_map(|kind| state.scope_object(kind).uid()).collect();
    node.list_declarers(taint_id).any(|declarer| {
        let recreated = state.declarations.values().find(|each| each.id.to_string() == declarer.name);
        let is_current_uid = |part| uids.iter().any(|uid| uid.starts_with(part));
        !declarer.uid_chain.split('.').all(is_current_uid)
            && recreated.is_none_or(|recreated| recreated.is_paused || recreated.declares_always(taint_id))
    })
}
