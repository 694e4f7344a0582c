//! Kinds of an embedder's own that declare taints.

use std::{
    cmp::{Ordering, Reverse},
    hash::{Hash, Hasher},
};

use k8s_openapi::NamespaceResourceScope;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_json::Value;
use taintsync_api::{
    Kind, Taints, Target,
    v1beta2::{NodeTaints, Rollout},
};

use super::conventions::Names;

/// A kind of your own that declares taints: a machine, a group of machines, or a pool of Nodes.
///
/// ```
/// use taintsync_api::{Kind, Taints};
/// use taintsync_core::{Declared, DeclaresTaints};
///
/// #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema, kube::CustomResource)]
/// #[kube(group = "example.com", version = "v1", kind = "Server", namespaced)]
/// struct ServerSpec {
///     provider_id: Option<String>,
///     taints: Option<Taints>,
/// }
///
/// impl DeclaresTaints for Server {
///     const ROLE: Kind = Kind::Machine;
///
///     fn declared(self) -> Declared {
///         Declared::by_provider_id(self.spec.provider_id).taints(self.spec.taints)
///     }
/// }
/// ```
pub trait DeclaresTaints: Resource<DynamicType = (), Scope = NamespaceResourceScope> + DeserializeOwned {
    /// Which of taintsync's kinds it acts as. That determines what it can select, and its priority in a conflict.
    const ROLE: Kind;

    /// If its Nodes can be in a workload cluster: the field of its `spec` that names that cluster, as a JSON pointer
    /// such as `/clusterName`. It is read separately, so that an object that cannot be decoded still freezes the
    /// right cluster's Nodes.
    const CLUSTER_NAME: Option<&'static str> = None;

    /// What this object declares. It comes with its `spec` and `status`, and of its metadata with the name, namespace,
    /// UID, generation, labels, annotations and deletion timestamp. If this panics, the object is `Invalid`.
    fn declared(self) -> Declared;
}

/// What an object of your own declares, and for which Nodes. If it fails validation, the object is reported as
/// `Invalid` and its Nodes are frozen.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Declared {
    /// `None` for a group that has only the members that it owns.
    pub(crate) target: Option<Target>,
    pub(crate) lists: NodeTaints,
    pub(crate) rollout: Rollout,
    pub(crate) revision: Option<u64>,
    pub(crate) is_paused: bool,
    pub(crate) is_control_plane: bool,
}

impl Declared {
    /// For a machine: the Node with this providerID. Without one, the machine waits.
    pub fn by_provider_id(provider_id: Option<String>) -> Self {
        Self::by_target(Target::Node { name: None, provider_id })
    }

    /// For a machine: the Node with this name. Without one, the machine waits.
    pub fn by_node_name(name: Option<String>) -> Self {
        Self::by_target(Target::Node { name, provider_id: None })
    }

    /// For a group: the Nodes of the objects that have it as their controlling owner.
    pub fn by_ownership() -> Self {
        let (lists, rollout) = <_>::default();
        Self { target: None, lists, rollout, revision: None, is_paused: false, is_control_plane: false }
    }

    /// For any other target that suits the kind's role, such as a selector.
    pub fn by_target(target: Target) -> Self {
        Self { target: Some(target), ..Self::by_ownership() }
    }

    /// The taints that its Nodes should have.
    pub fn taints(mut self, taints: Option<Taints>) -> Self {
        self.lists.taints = taints;
        self
    }

    /// All three lists: `taints`, `absentTaints` and `lift`.
    pub fn lists(self, lists: NodeTaints) -> Self {
        Self { lists, ..self }
    }

    /// How Nodes are drained for its NoExecute taints. The default is `Paced`, one Node at a time.
    pub fn rollout(self, rollout: Rollout) -> Self {
        Self { rollout, ..self }
    }

    /// The revision of its template. A machine whose revision is lower than its group's is about to be replaced, so its
    /// Node gets the outdated-revision taint.
    pub fn revision(self, revision: Option<u64>) -> Self {
        Self { revision, ..self }
    }

    /// Whether it is paused. It then changes no Node.
    pub fn paused(self, is_paused: bool) -> Self {
        Self { is_paused, ..self }
    }

    /// Whether this machine runs the control plane, and so may have the taint `node-role.kubernetes.io/control-plane`.
    pub fn control_plane(self, is_control_plane: bool) -> Self {
        Self { is_control_plane, ..self }
    }
}

/// A kind that implements [`DeclaresTaints`], as a value to hand to the controller.
#[derive(Clone, Debug)]
pub struct CustomKind {
    pub(crate) group: String,
    pub(crate) kind: String,
    api_version: String,
    plural: String,
    pub(crate) role: Kind,
    pub(crate) cluster_name: Option<&'static str>,
    pub(crate) decode: fn(Value) -> serde_json::Result<Declared>,
    /// The other kinds of the same controller that can own objects of this kind.
    pub(crate) owners: Vec<&'static Self>,
    /// The keys that its controller uses on Nodes.
    pub(crate) names: &'static Names,
}

impl CustomKind {
    /// The kind `K`.
    pub fn of<K: DeclaresTaints>() -> Self {
        Self {
            group: K::group(&()).into(),
            kind: K::kind(&()).into(),
            api_version: K::api_version(&()).into(),
            plural: K::plural(&()).into(),
            role: K::ROLE,
            cluster_name: K::CLUSTER_NAME,
            decode: |object| serde_json::from_value(object).map(K::declared),
            owners: Vec::new(),
            names: &Names::TAINTSYNC,
        }
    }

    /// Links each kind to its possible owners. Leaks the kinds, so that an `ObjectRef` can point to one.
    #[doc(hidden)]
    pub fn register(kinds: impl IntoIterator<Item = Self>, names: &'static Names) -> Vec<&'static Self> {
        let mut kinds = Vec::from_iter(kinds);
        kinds.sort_by_key(|kind| Reverse(kind.role));
        let mut registered = Vec::<&Self>::new();
        for kind in kinds {
            let owners = registered.iter().copied().filter(|owner| owner.role.can_own(kind.role)).collect();
            registered.push(Box::leak(Box::new(Self { owners, names, ..kind })));
        }
        registered
    }

    /// Its `apiVersion`.
    pub fn api_version(&self) -> &str {
        &self.api_version
    }

    /// Its plural resource name.
    pub fn plural(&self) -> &str {
        &self.plural
    }

    /// Which of taintsync's kinds it acts as.
    pub fn role(&self) -> Kind {
        self.role
    }

    fn key(&self) -> (&str, &str) {
        (&self.kind, &self.group)
    }
}

impl PartialEq for CustomKind {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for CustomKind {}

impl PartialOrd for CustomKind {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for CustomKind {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl Hash for CustomKind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
