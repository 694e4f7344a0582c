//! The other tools whose annotations mark a taint, or the whole Node, as theirs.

use taintsync_api::names::{self, cluster_api};

use crate::model::{Cause, NodeView, Profile, Rules, TaintId, TaintManager, taint_id_list};

/// The taints of one Node that other tools manage.
pub struct OtherManagers<'a> {
    node: &'a NodeView,
    talos_keys: Vec<String>,
    cluster_api: Vec<TaintId<'a>>,
    /// The managed taints of taintsync controllers under other domains, each with its annotation's key.
    other_domains: Vec<(TaintId<'a>, &'a str)>,
}

impl<'a> OtherManagers<'a> {
    pub fn new(node: &'a NodeView, Rules { conventions, .. }: &Rules) -> Self {
        let mut managers = Self { node, talos_keys: Vec::new(), cluster_api: Vec::new(), other_domains: Vec::new() };
        if conventions.profile == Profile::ClusterApi {
            return managers;
        }
        for (key, value) in &node.managed.annotations {
            match &**key {
                // On a worker, Talos has no permission to change taints, so its annotation is ignored.
                names::TALOS_OWNED_TAINTS if node.labels.contains_key(names::CONTROL_PLANE_ROLE) => {
                    managers.talos_keys = serde_json::from_str(value).unwrap_or_default();
                }
                cluster_api::MANAGED_TAINTS => managers.cluster_api.extend(taint_id_list::parse(value)),
                key if key != conventions.names.managed_taints && key.ends_with(names::MANAGED_TAINTS_SUFFIX) => {
                    managers.other_domains.extend(taint_id_list::parse(value).map(|taint_id| (taint_id, key)));
                }
                _ => {}
            }
        }
        managers
    }

    pub fn find_manager(&self, taint_id: TaintId<'_>) -> Option<TaintManager> {
        if self.talos_keys.iter().any(|key| key == taint_id.key) {
            Some(TaintManager::Talos)
        } else {
            self.cluster_api.contains(&taint_id).then_some(TaintManager::ClusterApi)
        }
    }

    /// Returns a cause if we may neither set, manage nor remove `taint_id`.
    pub(super) fn check_exclusive(&self, taint_id: TaintId<'_>) -> Option<Cause> {
        let manager = self.find_manager(taint_id)?;
        Some(Cause::TaintManagedByOther { node: self.node.name.clone(), taint: taint_id.into(), manager })
    }

    /// Returns a cause if a controller under another domain manages `taint_id` too. We may then add it, but neither
    /// change nor remove it: the last controller to drop it removes it.
    pub(super) fn check_shared(&self, taint_id: TaintId<'_>) -> Option<Cause> {
        let &(_, annotation) = self.other_domains.iter().find(|(shared, _)| *shared == taint_id)?;
        let (node, annotation) = (self.node.name.clone(), annotation.into());
        Some(Cause::TaintSharedWithOther { node, taint: taint_id.into(), annotation })
    }

    pub(super) fn check_removal(&self, taint_id: TaintId<'_>) -> Option<Cause> {
        self.check_exclusive(taint_id).or_else(|| self.check_shared(taint_id))
    }
}

pub(super) fn find_other_owner(node: &NodeView, rules: &Rules) -> Option<Cause> {
    let annotation = rules.conventions.names.owner;
    let owner = node.managed.annotation(annotation)?;
    (rules.conventions.profile != Profile::ClusterApi && rules.owner.as_deref() != Some(owner))
        .then(|| Cause::NodeOwnedByOther { node: node.name.clone(), owner: owner.into(), annotation })
}
