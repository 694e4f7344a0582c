//! The declarations that share a drain group for one taint. The most cautious settings apply to all of them.

use taintsync_api::v1beta2::{CapacityCheck, Rollout, Strategy};

use crate::{
    model::{Declaration, Name, ObjectRef, TaintId},
    support::MultiMap,
};

/// A drain group's name and a taint ID.
type Key = (Name, String);

/// Sorted by each setting, so that reconciling a Node does not scan all Machines.
#[derive(Clone, Debug, Default)]
pub(super) struct RolloutIndex {
    strategies: MultiMap<Key, (Strategy, ObjectRef)>,
    capacity_checks: MultiMap<Key, (CapacityCheck, ObjectRef)>,
    limits: MultiMap<Key, (usize, ObjectRef)>,
}

impl RolloutIndex {
    /// Returns the declarations whose effective rollout has changed.
    pub(super) fn replace(&mut self, old: Option<&Declaration>, new: Option<&Declaration>) -> Vec<ObjectRef> {
        let keys: Vec<_> = old.into_iter().chain(new).flat_map(list_entries).map(|(key, ..)| key).collect();
        let before: Vec<_> = keys.iter().map(|key| self.effective_rollout(key)).collect();
        for (key, rollout, id) in old.into_iter().flat_map(list_entries) {
            self.strategies.remove(&key, &(rollout.strategy(), id.clone()));
            self.capacity_checks.remove(&key, &(rollout.capacity_check(), id.clone()));
            self.limits.remove(&key, &(rollout.limit(), id.clone()));
        }
        for (key, rollout, id) in new.into_iter().flat_map(list_entries) {
            self.strategies.insert(key.clone(), (rollout.strategy(), id.clone()));
            self.capacity_checks.insert(key.clone(), (rollout.capacity_check(), id.clone()));
            self.limits.insert(key, (rollout.limit(), id.clone()));
        }
        let changed = keys.iter().zip(before).filter(|(key, before)| self.effective_rollout(key) != *before);
        changed.flat_map(|(key, _)| self.limits.get(key)).map(|(_, id)| id.clone()).collect()
    }

    /// Returns the most cautious declaration for each of the three fields.
    pub(super) fn find_most_cautious(&self, group: &Name, taint_id: TaintId<'_>) -> impl Iterator<Item = &ObjectRef> {
        let key = (group.clone(), taint_id.to_string());
        let by_strategy = self.strategies.get(&key).next().map(|(_, id)| id);
        let by_capacity_check = self.capacity_checks.get(&key).next().map(|(_, id)| id);
        [by_strategy, by_capacity_check, self.limits.get(&key).next().map(|(_, id)| id)].into_iter().flatten()
    }

    fn effective_rollout(&self, key: &Key) -> Option<(Strategy, CapacityCheck, usize)> {
        Some((
            self.strategies.get(key).next()?.0,
            self.capacity_checks.get(key).next()?.0,
            self.limits.get(key).next()?.0,
        ))
    }
}

fn list_entries(declaration: &Declaration) -> impl Iterator<Item = (Key, &Rollout, &ObjectRef)> {
    declaration.taints.iter().map(TaintId::from).filter_map(|taint_id| {
        let key = (declaration.drain_group(taint_id)?, taint_id.to_string());
        Some((key, &declaration.drain.as_ref()?.rollout, &declaration.id))
    })
}
