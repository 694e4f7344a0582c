//! A [`WorkloadReader`] that fetches on demand.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use futures::future::join_all;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use taintsync_controllers::client::{
    ApiClient, Collection,
    workloads::{list_workload_objects, to_pod_object},
};
use taintsync_core::{
    index::{LookupError, LookupResult, PodIndex, WorkloadObject, WorkloadReader, WorkloadResource},
    model::{Name, PodView, Workload, WorkloadKind, WorkloadView},
};

/// Above this number of narrow Pod lists, one wide list is fetched instead.
const MAX_NARROW_LISTS: usize = 4;
const ALL_PODS: Query = Query::Cluster(WorkloadResource::Pods);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Query {
    Cluster(WorkloadResource),
    PodsIn(Name),
    PodsOn(Name),
    DaemonSet(Workload),
}

pub(crate) struct LazyReader {
    client: ApiClient,
    /// What all queries have returned.
    index: PodIndex,
    results: BTreeMap<Query, Result<(), String>>,
    /// Queries to fetch, grouped by the wider query that includes them.
    pending: RefCell<BTreeMap<Query, BTreeSet<Query>>>,
}

impl LazyReader {
    pub(crate) fn new(client: &ApiClient) -> Self {
        let (index, results, pending) = <_>::default();
        Self { client: client.clone(), index, results, pending }
    }

    /// Calls `compute` and fetches what it looked up, until no lookup is pending.
    pub(crate) async fn evaluate<T>(&mut self, compute: impl Fn(&Self) -> T) -> T {
        loop {
            let result = compute(self);
            let mut queries = BTreeSet::new();
            for (wide, narrow) in self.pending.take() {
                queries.extend(if narrow.len() > MAX_NARROW_LISTS { [wide].into() } else { narrow });
            }
            if queries.is_empty() {
                return result;
            }
            drop(result);
            if queries.contains(&ALL_PODS) {
                queries.retain(|query| !matches!(query, Query::PodsIn(_) | Query::PodsOn(_)));
            }
            let results = join_all(queries.iter().map(|query| self.fetch(query))).await;
            for (query, result) in queries.into_iter().zip(results) {
                self.results.insert(query, result.map(|objects| self.index.extend(objects)));
            }
        }
    }

    pub(crate) fn check_errors(&self) -> Result<()> {
        self.results.values().find_map(|result| result.as_ref().err()).map_or(Ok(()), |error| bail!("{error}"))
    }

    /// Returns an index that has all objects of `resources`.
    pub(crate) fn get_resources(&self, resources: &[WorkloadResource]) -> LookupResult<&PodIndex> {
        // Each is requested before any error is returned, so that they are fetched concurrently.
        let results: Vec<_> = resources.iter().map(|&resource| self.get(Query::Cluster(resource))).collect();
        results.into_iter().try_fold(&self.index, |_, result| result)
    }

    async fn fetch(&self, query: &Query) -> Result<Vec<WorkloadObject>, String> {
        let pods = match query {
            Query::Cluster(resource) => {
                let objects = list_workload_objects(&self.client, *resource).await;
                return objects.map_err(|error| format!("cannot list {}: {error}", resource.as_str()));
            }
            Query::DaemonSet(set @ Workload { namespace, name, .. }) => {
                let found = self.client.get(&Collection::of::<DaemonSet>(Some(namespace)), name).await;
                let found = found.map_err(|error| format!("cannot read {set}: {error}"))?;
                return Ok(found
                    .map(|view| WorkloadObject::Controller(WorkloadKind::DaemonSet, view))
                    .into_iter()
                    .collect());
            }
            Query::PodsIn(namespace) => Collection::of::<Pod>(Some(namespace)),
            Query::PodsOn(node) => Collection::pods_on(node),
        };
        let listing = self.client.list(&pods, None, to_pod_object).await;
        listing.map(|listing| listing.items).map_err(|error| format!("cannot list pods: {error}"))
    }

    fn get(&self, query: Query) -> LookupResult<&PodIndex> {
        self.get_either(query.clone(), query)
    }

    fn get_pods(&self, wide: Query, narrow: Query) -> LookupResult<&PodIndex> {
        self.get_either(if self.results.contains_key(&ALL_PODS) { ALL_PODS } else { wide }, narrow)
    }

    fn get_either(&self, wide: Query, narrow: Query) -> LookupResult<&PodIndex> {
        let Some(result) = self.results.get(&wide).or_else(|| self.results.get(&narrow)) else {
            self.pending.borrow_mut().entry(wide).or_default().insert(narrow);
            return Err(LookupError::Pending);
        };
        result.clone().map(|()| &self.index).map_err(LookupError::Failed)
    }
}

impl WorkloadReader for LazyReader {
    fn pod_index(&self) -> LookupResult<&PodIndex> {
        self.get_resources(&WorkloadResource::ALL)
    }

    fn list_pods_on(&self, node: &Name, _: Option<DateTime<Utc>>) -> LookupResult<&[Arc<PodView>]> {
        Ok(self.get_pods(ALL_PODS, Query::PodsOn(node.clone()))?.pods_on(node))
    }

    fn daemon_set(&self, daemon_set: &Workload) -> LookupResult<Option<&WorkloadView>> {
        self.get(Query::DaemonSet(daemon_set.clone()))?.daemon_set(daemon_set)
    }

    fn daemon_set_pods(&self, daemon_set: &Workload, node: &Name) -> LookupResult<Vec<&PodView>> {
        let wide = Query::PodsIn(daemon_set.namespace.clone());
        self.get_pods(wide, Query::PodsOn(node.clone()))?.daemon_set_pods(daemon_set, node)
    }
}
