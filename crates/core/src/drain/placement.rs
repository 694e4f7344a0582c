//! The capacity check: whether Pods fit on other Nodes. Spread constraints and DRA are left to the scheduler.

use std::{cmp::Reverse, collections::BTreeMap, fmt, ops::Bound};

use foldhash::{HashMap, HashSet};
use internment::ArcIntern;

use crate::{
    index::{ClusterIndex, DesiredState, PodIndex},
    model::{Name, NodeView, Placement, PodAffinityTerm, PodView, Resources, Taint},
};

/// Why a Pod fits on no other Node: the last check that any Node reached.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FitError {
    NoMatchingNode,
    PodAffinity,
    Insufficient(Box<str>),
    HostPort(u16),
}

impl fmt::Display for FitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoMatchingNode => f.write_str(
                "no other Ready, uncordoned Node matches its nodeSelector, affinity, volumes and tolerations",
            ),
            Self::PodAffinity => f.write_str("Pod affinity or anti-affinity rules out every other matching Node"),
            Self::Insufficient(resource) => write!(f, "the other matching Nodes have insufficient {resource}"),
            Self::HostPort(port) => write!(f, "its host port {port} is in use on the other matching Nodes"),
        }
    }
}

/// The `Always` taints that are declared for each Node, so that a search computes no desired state.
#[derive(Debug, Default)]
pub struct Destinations(BTreeMap<Name, Box<[Taint]>>);

impl Destinations {
    pub fn new(index: &ClusterIndex) -> Self {
        let mut destinations = Self::default();
        for node in index.nodes() {
            destinations.update(&node.name, &index.compute_desired_state(node));
        }
        destinations
    }

    pub(super) fn update(&mut self, node: &Name, desired: &DesiredState<'_>) {
        self.0.insert(node.clone(), desired.list_always_taints().into());
    }

    pub(super) fn remove(&mut self, node: &Name) {
        self.0.remove(node);
    }
}

/// Simulates the scheduling of Pods. Each Pod that it places uses capacity for those after it.
pub struct Capacity<'a> {
    index: &'a ClusterIndex,
    destinations: &'a Destinations,
    pods: &'a PodIndex,
    /// The new Node of each placed Pod, by UID.
    moved: HashMap<&'a Name, &'a NodeView>,
    added: HashMap<&'a Name, (Vec<&'a PodView>, Resources)>,
    /// The placed Pods that `pods` no longer has.
    deleted: Vec<&'a PodView>,
    /// The search starts at the previous destination, so that full Nodes are not visited for each Pod.
    cursor: &'a str,
    /// The placements that no Node matches, whatever capacity it has.
    unmatched: HashSet<&'a ArcIntern<Placement>>,
}

/// Topology domains, each as a label's key and value.
type Domains<'a> = HashSet<(&'a str, &'a str)>;

impl<'a> Capacity<'a> {
    pub fn new(index: &'a ClusterIndex, destinations: &'a Destinations, pods: &'a PodIndex) -> Self {
        let (moved, added, deleted, cursor, unmatched) = <_>::default();
        Self { index, destinations, pods, moved, added, deleted, cursor, unmatched }
    }

    /// Places all of `pods` and those of `forced` that fit, or else none. The `forced` ones are evicted in any case.
    pub fn place_all(
        &mut self,
        forced: &[&'a PodView],
        mut pods: Vec<&'a PodView>,
    ) -> Result<(), (&'a PodView, FitError)> {
        pods.retain(|pod| !self.moved.contains_key(&pod.uid));
        // The Pods with the fewest choices go first, except that a Pod follows those that it has affinity to,
        // and critical Pods are evicted last.
        pods.sort_by_key(|pod| {
            let placement = &pod.template.placement;
            let is_free = placement.node_selector.is_empty() && placement.affinity.is_none() && pod.claims.is_empty();
            let size = (placement.requests.get("cpu"), placement.requests.get("memory"));
            (pod.is_critical(), !placement.pod_affinity.is_empty(), is_free, Reverse(size))
        });
        let mut placed: Vec<_> = forced.iter().copied().filter(|pod| self.place(pod).is_ok()).collect();
        for pod in pods {
            if let Err(fit_error) = self.place(pod) {
                for pod in placed {
                    self.undo(pod);
                }
                return Err((pod, fit_error));
            }
            placed.push(pod);
        }
        Ok(())
    }

    /// Reserves capacity for the replacement of `pod` on a Node other than its own.
    pub fn place(&mut self, pod: &'a PodView) -> Result<(), FitError> {
        if self.moved.contains_key(&pod.uid) {
            return Ok(());
        }
        let node = self.check(pod)?;
        let (pods, requested) = self.added.entry(&node.name).or_default();
        pods.push(pod);
        requested.merge(&pod.template.placement.requests, i64::saturating_add);
        self.moved.insert(&pod.uid, node);
        self.cursor = &node.name;
        if self.pods.pod(pod.namespace(), &pod.name).is_none_or(|cached| cached.uid != pod.uid) {
            self.deleted.push(pod);
        }
        Ok(())
    }

    /// Returns a Node on which `pod` would fit, and reserves nothing.
    pub fn check(&mut self, pod: &'a PodView) -> Result<&'a NodeView, FitError> {
        if self.unmatched.contains(&pod.template.placement) {
            return Err(FitError::NoMatchingNode);
        }
        let result = self.find_destination(pod);
        // A queued Pod's own Node matches no Pod with its tolerations either, so the result holds for all of them.
        let is_queued =
            || self.destinations.0.get(&pod.node).is_some_and(|taints| taints.iter().any(|it| pod.is_deleted_by(it)));
        if result == Err(FitError::NoMatchingNode) && pod.claims.is_empty() && is_queued() {
            self.unmatched.insert(&pod.template.placement);
        }
        result
    }

    fn undo(&mut self, pod: &PodView) {
        if let Some((pods, requested)) = self.moved.remove(&pod.uid).and_then(|node| self.added.get_mut(&node.name)) {
            pods.retain(|other| other.uid != pod.uid);
            requested.merge(&pod.template.placement.requests, i64::saturating_sub);
        }
    }

    fn find_destination(&self, pod: &'a PodView) -> Result<&'a NodeView, FitError> {
        let placement = &pod.template.placement;
        let volumes = pod.claims.iter().filter_map(|claim| self.pods.volume_of(pod.namespace(), claim));
        let volume_affinities: Vec<_> = volumes.filter_map(|volume| volume.affinity.as_ref()).collect();
        let (required, forbidden) = (self.find_required_domains(pod), self.find_forbidden_domains(pod));
        let is_in = |domains: &Domains<'_>, node: &NodeView, key: &str| {
            node.labels.get(key).is_some_and(|value| domains.contains(&(key, value)))
        };
        let satisfies_affinity = |node: &NodeView| {
            placement.pod_affinity.iter().all(|PodAffinityTerm { topology_key: key, .. }| {
                required.as_ref().map_or(node.labels.contains_key(key), |domains| is_in(domains, node, key))
            }) && (forbidden.is_empty() || !node.labels.keys().any(|key| is_in(&forbidden, node, key)))
        };

        let table = &self.destinations.0;
        let from_cursor = table.range::<str, _>((Bound::Included(self.cursor), Bound::Unbounded));
        let before_cursor = table.range::<str, _>((Bound::Unbounded, Bound::Excluded(self.cursor)));
        let mut fit_error = FitError::NoMatchingNode;
        for (name, declared) in from_cursor.chain(before_cursor) {
            if (pod.is_bound() && *name == pod.node) || !declared.iter().all(|taint| placement.can_run_with(taint)) {
                continue;
            }
            let Some(node) = self.index.node(name).filter(|node| self.index.accepts_pods(node)) else { continue };
            let is_matching = node.managed.taints.iter().all(|taint| placement.can_run_with(taint))
                && placement.selects(node)
                && volume_affinities.iter().all(|affinity| affinity.matches(&node.labels, None));
            if is_matching {
                match if satisfies_affinity(node) {
                    self.check_resources(pod, node)
                } else {
                    Err(FitError::PodAffinity)
                } {
                    Ok(()) => return Ok(node),
                    Err(other) => fit_error = fit_error.max(other),
                }
            }
        }
        Err(fit_error)
    }

    fn check_resources(&self, pod: &PodView, node: &NodeView) -> Result<(), FitError> {
        let (placement, added) = (&pod.template.placement, self.added.get(&node.name));
        // The index leaves out the Pods of negative priority, since most Pods would preempt them.
        let (priority, never_preempts) = (pod.template.priority, pod.template.never_preempts);
        let residents = if priority < 0 || never_preempts { self.pods.pods_on(&node.name) } else { &[] };
        let is_kept =
            |other: &PodView| other.template.priority < 0 && (never_preempts || other.template.priority >= priority);
        let kept = residents.iter().filter(|other| other.is_active() && is_kept(other));
        let current_node = self.index.node(&pod.node).filter(|_| pod.is_bound());
        for (resource, requested) in placement.requests.iter() {
            // An extended resource that the Pod got without its Node advertising it comes from DRA.
            if resource.contains('/') && current_node.is_some_and(|it| it.allocatable.get(resource) == 0) {
                continue;
            }
            let not_preempted = kept.clone().map(|other| other.template.placement.requests.get(resource));
            let reserved = not_preempted.fold(added.map_or(0, |(_, it)| it.get(resource)), i64::saturating_add);
            let used = self.pods.requested(&node.name, resource).saturating_add(reserved);
            if used.saturating_add(requested) > node.allocatable.get(resource) {
                return Err(FitError::Insufficient(resource.into()));
            }
        }
        for port in &placement.host_ports {
            let running = self.pods.pods_on(&node.name).iter().map(|other| &**other).filter(|it| it.is_active());
            let mut others = running.chain(added.into_iter().flat_map(|(pods, _)| pods).copied());
            if others.any(|other| other.template.placement.host_ports.iter().any(|used| used.conflicts_with(port))) {
                return Err(FitError::HostPort(port.port));
            }
        }
        Ok(())
    }

    /// The domains of the Pods that match all of `pod`'s affinity terms. `None` if it is the first of a group with
    /// affinity to itself, and so may go to any domain.
    fn find_required_domains(&self, pod: &'a PodView) -> Option<Domains<'a>> {
        let terms = &pod.template.placement.pod_affinity;
        let matches_all = |other: &PodView| terms.iter().all(|term| selects(term, other));
        let matching = self.list_selected_pods(terms.first()?).filter(|other| matches_all(other));
        let domains: Domains<'a> = matching
            .flat_map(|other| terms.iter().filter_map(move |term| self.find_domain(other, term, pod)))
            .collect();
        (!domains.is_empty() || !matches_all(pod)).then_some(domains)
    }

    /// The domains that `pod`'s anti-affinity rules out, and those in which another Pod has anti-affinity to it.
    fn find_forbidden_domains(&self, pod: &'a PodView) -> Domains<'a> {
        let own_terms = pod.template.placement.pod_anti_affinity.iter();
        let avoided = own_terms.flat_map(|term| self.list_selected_pods(term).map(move |other| (term, other)));
        let indexed = self.pods.anti_affinity_terms().filter(|(term, _)| selects(term, pod));
        let indexed = indexed.flat_map(|(term, others)| others.iter().map(move |other| (term, &**other)));
        let deleted = self.deleted.iter().flat_map(|&other| {
            let terms = other.template.placement.pod_anti_affinity.iter();
            terms.filter(|term| selects(term, pod)).map(move |term| (term, other))
        });
        avoided.chain(indexed).chain(deleted).filter_map(|(term, other)| self.find_domain(other, term, pod)).collect()
    }

    fn list_selected_pods(&self, term: &'a PodAffinityTerm) -> impl Iterator<Item = &'a PodView> {
        let cached = self.pods.pods_in(|namespace| term.selects_namespace(namespace)).map(|pod| &**pod);
        cached.chain(self.deleted.iter().copied()).filter(|pod| selects(term, pod))
    }

    /// The domain in which `other` will be running once `evicted` is gone.
    fn find_domain(&self, other: &PodView, term: &'a PodAffinityTerm, evicted: &PodView) -> Option<(&'a str, &'a str)> {
        let node = match self.moved.get(&other.uid) {
            Some(node) => node,
            None if other.is_active() && other.uid != evicted.uid => self.index.node(&other.node)?,
            None => return None,
        };
        Some((&term.topology_key, node.labels.get(&term.topology_key)?))
    }
}

fn selects(term: &PodAffinityTerm, pod: &PodView) -> bool {
    term.selects(pod.namespace(), &pod.template.labels)
}
