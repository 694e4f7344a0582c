//! A cluster's Pods, and the objects that decide whether and where they can be moved.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;

use crate::{
    model::{
        ClaimView, Name, Pdb, PodAffinityTerm, PodPhase, PodView, Resources, VolumeView, Workload, WorkloadKind,
        WorkloadView,
    },
    support::MultiMap,
};

/// The resources that fill a [`PodIndex`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkloadResource {
    Pods,
    Pdbs,
    Deployments,
    ReplicaSets,
    StatefulSets,
    ReplicationControllers,
    Claims,
    Volumes,
}

impl WorkloadResource {
    pub const ALL: [Self; 8] = [
        Self::Pods,
        Self::Pdbs,
        Self::Deployments,
        Self::ReplicaSets,
        Self::StatefulSets,
        Self::ReplicationControllers,
        Self::Claims,
        Self::Volumes,
    ];

    /// The plural and the API group, as kubectl spells them.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pods => "pods",
            Self::Pdbs => "poddisruptionbudgets.policy",
            Self::Deployments => "deployments.apps",
            Self::ReplicaSets => "replicasets.apps",
            Self::StatefulSets => "statefulsets.apps",
            Self::ReplicationControllers => "replicationcontrollers",
            Self::Claims => "persistentvolumeclaims",
            Self::Volumes => "persistentvolumes",
        }
    }

    pub fn controller_kind(self) -> Option<WorkloadKind> {
        match self {
            Self::Deployments => Some(WorkloadKind::Deployment),
            Self::ReplicaSets => Some(WorkloadKind::ReplicaSet),
            Self::StatefulSets => Some(WorkloadKind::StatefulSet),
            Self::ReplicationControllers => Some(WorkloadKind::ReplicationController),
            Self::Pods | Self::Pdbs | Self::Claims | Self::Volumes => None,
        }
    }
}

#[derive(Clone, Debug)]
pub enum WorkloadObject {
    Pod(Arc<PodView>),
    Pdb(Pdb),
    Controller(WorkloadKind, WorkloadView),
    Claim(ClaimView),
    Volume(VolumeView),
}

impl WorkloadObject {
    pub fn namespace(&self) -> Option<&Name> {
        match self {
            Self::Pod(pod) => Some(pod.namespace()),
            Self::Pdb(Pdb { namespace, .. })
            | Self::Controller(_, WorkloadView { namespace, .. })
            | Self::Claim(ClaimView { namespace, .. }) => Some(namespace),
            Self::Volume(_) => None,
        }
    }
}

/// Every sequence that it returns has a deterministic order.
#[derive(Clone, Debug, Default)]
pub struct PodIndex {
    pods: PodTables,
    controllers: HashMap<Workload, WorkloadView>,
    replica_sets: MultiMap<Workload, Workload>,
    pdbs: HashMap<Name, BTreeMap<Name, Pdb>>,
    claims: HashMap<(Name, Name), ClaimView>,
    volumes: HashMap<Name, VolumeView>,
    unique_volume_names: BTreeSet<Name>,
}

/// Each `Vec` is sorted by [`PodView::key`].
#[derive(Clone, Debug, Default)]
struct PodTables {
    by_namespace: BTreeMap<Name, BTreeMap<Name, Arc<PodView>>>,
    by_node: HashMap<Name, Vec<Arc<PodView>>>,
    by_controller: HashMap<Workload, Vec<Arc<PodView>>>,
    by_anti_affinity: HashMap<PodAffinityTerm, Vec<Arc<PodView>>>,
    requested: HashMap<Name, Resources>,
}

impl FromIterator<WorkloadObject> for PodIndex {
    fn from_iter<I: IntoIterator<Item = WorkloadObject>>(objects: I) -> Self {
        let mut index = Self::default();
        index.extend(objects);
        index
    }
}

impl Extend<WorkloadObject> for PodIndex {
    fn extend<I: IntoIterator<Item = WorkloadObject>>(&mut self, objects: I) {
        for object in objects {
            self.insert(object);
        }
    }
}

impl PodIndex {
    /// Adds or replaces `object`.
    pub fn insert(&mut self, object: WorkloadObject) {
        self.remove(&object);
        match object {
            WorkloadObject::Pod(pod) => self.pods.insert(pod),
            WorkloadObject::Pdb(pdb) => {
                self.pdbs.entry(pdb.namespace.clone()).or_default().insert(pdb.name.clone(), pdb);
            }
            WorkloadObject::Controller(kind, view) => {
                let workload = view.to_workload(kind);
                if let Some(deployment) = &view.deployment {
                    self.replica_sets.insert(deployment.clone(), workload.clone());
                }
                self.controllers.insert(workload, view);
            }
            WorkloadObject::Claim(claim) => {
                self.claims.insert((claim.namespace.clone(), claim.name.clone()), claim);
            }
            WorkloadObject::Volume(volume) => {
                self.unique_volume_names.extend(volume.unique_name.clone());
                self.volumes.insert(volume.name.clone(), volume);
            }
        }
    }

    /// Removes the object that has the kind, namespace and name of `object`.
    pub fn remove(&mut self, object: &WorkloadObject) {
        match object {
            WorkloadObject::Pod(pod) => self.pods.remove(pod),
            WorkloadObject::Pdb(pdb) => drop(self.pdbs.get_mut(&pdb.namespace).map(|pdbs| pdbs.remove(&pdb.name))),
            WorkloadObject::Controller(kind, view) => {
                let workload = view.to_workload(kind.clone());
                if let Some(deployment) = self.controllers.remove(&workload).and_then(|old| old.deployment) {
                    self.replica_sets.remove(&deployment, &workload);
                }
            }
            WorkloadObject::Claim(claim) => drop(self.claims.remove(&(claim.namespace.clone(), claim.name.clone()))),
            WorkloadObject::Volume(volume) => {
                if let Some(unique_name) = self.volumes.remove(&volume.name).and_then(|old| old.unique_name) {
                    self.unique_volume_names.remove(&unique_name);
                }
            }
        }
    }

    /// Replaces all objects of `resource`.
    pub fn replace(&mut self, resource: WorkloadResource, objects: Vec<WorkloadObject>) {
        match resource {
            WorkloadResource::Pods => self.pods = PodTables::default(),
            WorkloadResource::Pdbs => self.pdbs.clear(),
            WorkloadResource::Claims => self.claims.clear(),
            WorkloadResource::Volumes => (self.volumes, self.unique_volume_names) = <_>::default(),
            WorkloadResource::ReplicaSets => self.replica_sets = MultiMap::default(),
            _ => {}
        }
        self.controllers.retain(|workload, _| Some(&workload.kind) != resource.controller_kind().as_ref());
        self.extend(objects);
    }

    pub fn pod(&self, namespace: &str, name: &str) -> Option<&Arc<PodView>> {
        self.pods.by_namespace.get(namespace)?.get(name)
    }

    /// The Pods that are bound to `node` or nominated for it.
    pub fn pods_on(&self, node: &str) -> &[Arc<PodView>] {
        self.pods.by_node.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn pods_in(&self, is_included: impl Fn(&str) -> bool) -> impl Iterator<Item = &Arc<PodView>> {
        let namespaces = self.pods.by_namespace.iter().filter(move |(namespace, _)| is_included(namespace));
        namespaces.flat_map(|(_, pods)| pods.values())
    }

    /// The Pods that `workload` controls, itself or through each ReplicaSet.
    pub fn pods_of<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Arc<PodView>> {
        self.controllers_of(workload).filter_map(|each| self.pods.by_controller.get(each)).flatten()
    }

    /// `workload` and each ReplicaSet that it controls.
    pub fn controllers_of<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Workload> {
        self.replica_sets.get(workload).chain([workload])
    }

    /// Each required anti-affinity term and the Pods that have it, in arbitrary order.
    pub fn anti_affinity_terms(&self) -> impl Iterator<Item = (&PodAffinityTerm, &Vec<Arc<PodView>>)> {
        self.pods.by_anti_affinity.iter()
    }

    /// What the Pods on `node` request of `resource`, except those of negative priority.
    pub fn requested(&self, node: &str, resource: &str) -> i64 {
        self.pods.requested.get(node).map_or(0, |requested| requested.get(resource))
    }

    pub fn controller(&self, workload: &Workload) -> Option<&WorkloadView> {
        self.controllers.get(workload)
    }

    /// The top controller among the built-in kinds: a ReplicaSet's Deployment, or else `controller` itself.
    pub fn top_controller<'a>(&'a self, controller: &'a Workload) -> &'a Workload {
        self.controller(controller).and_then(|view| view.deployment.as_ref()).unwrap_or(controller)
    }

    pub fn workload_of<'a>(&'a self, pod: &'a PodView) -> Option<&'a Workload> {
        pod.controller().map(|controller| self.top_controller(controller))
    }

    pub fn pdbs_of<'a>(&'a self, pod: &PodView) -> impl Iterator<Item = &'a Pdb> {
        self.pdbs.get(pod.namespace()).into_iter().flat_map(BTreeMap::values).filter(|pdb| pdb.selects(pod))
    }

    pub fn claim(&self, namespace: &Name, name: &Name) -> Option<&ClaimView> {
        self.claims.get(&(namespace.clone(), name.clone()))
    }

    /// The `PersistentVolume` that a claim is bound to.
    pub fn volume_of(&self, namespace: &Name, claim: &Name) -> Option<&VolumeView> {
        self.volumes.get(self.claim(namespace, claim)?.volume_name.as_ref()?)
    }

    /// Returns true if `unique_name`, from `status.volumesInUse`, is that of a known `PersistentVolume`.
    pub fn has_volume(&self, unique_name: &str) -> bool {
        self.unique_volume_names.contains(unique_name)
    }
}

impl PodTables {
    fn insert(&mut self, pod: Arc<PodView>) {
        let insert = |pods: &mut Vec<Arc<PodView>>| {
            if let Err(index) = pods.binary_search_by(|each| each.key().cmp(&pod.key())) {
                pods.insert(index, pod.clone());
            }
        };
        if !pod.node.is_empty() {
            insert(self.by_node.entry(pod.node.clone()).or_default());
        }
        if let Some(controller) = pod.controller() {
            insert(self.by_controller.entry(controller.clone()).or_default());
        }
        for term in &pod.template.placement.pod_anti_affinity {
            insert(self.by_anti_affinity.entry(term.clone()).or_default());
        }
        self.update_requested(&pod, i64::saturating_add);
        self.by_namespace.entry(pod.namespace().clone()).or_default().insert(pod.name.clone(), pod);
    }

    fn remove(&mut self, pod: &PodView) {
        fn remove<K: Eq + std::hash::Hash>(table: &mut HashMap<K, Vec<Arc<PodView>>>, key: &K, pod: &Arc<PodView>) {
            let Some(pods) = table.get_mut(key) else { return };
            pods.retain(|each| !Arc::ptr_eq(each, pod));
            if pods.is_empty() {
                table.remove(key);
            }
        }
        let Some(old) = self.by_namespace.get_mut(pod.namespace()).and_then(|pods| pods.remove(&pod.name)) else {
            return;
        };
        remove(&mut self.by_node, &old.node, &old);
        if let Some(controller) = old.controller() {
            remove(&mut self.by_controller, controller, &old);
        }
        for term in &old.template.placement.pod_anti_affinity {
            remove(&mut self.by_anti_affinity, term, &old);
        }
        self.update_requested(&old, i64::saturating_sub);
    }

    fn update_requested(&mut self, pod: &PodView, combine: fn(i64, i64) -> i64) {
        if !pod.node.is_empty() && pod.phase != PodPhase::Finished && pod.template.priority >= 0 {
            self.requested.entry(pod.node.clone()).or_default().merge(&pod.template.placement.requests, combine);
        }
    }
}
