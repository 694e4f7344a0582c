//! Waits until the controller has acted on all earlier changes, so that a test can assert that nothing happened.
//!
//! The controller serves a joining Node first, so one change to a sentinel proves little. Instead, the sentinel is
//! changed repeatedly, until the proxy sees no other work for the whole duration of one such change.

use std::{
    collections::HashSet,
    convert::identity,
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::{Result, bail};
use serde_json::Value;
use taintsync_testbed::{
    RecordedRequest,
    objects::{MergePatch, group, labelled, machine, node, node_path, path_of, reason},
    wait_until,
};

use super::test_cluster::TestCluster;

const SENTINEL_TAINT: &str = "sentinel:NoSchedule";

/// A Node and its Machine, which a MachineSet of the same name selects and releases.
struct Sentinel<'a> {
    name: String,
    management: &'a TestCluster,
    workload: &'a TestCluster,
    scope: fn(Value) -> Value,
}

impl<'a> Sentinel<'a> {
    /// Returns once the Machine is `Applied`, so the watches of Nodes and Machines have delivered all earlier events.
    async fn create(management: &'a TestCluster, workload: &'a TestCluster, scope: fn(Value) -> Value) -> Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("sentinel-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let sentinel = Self { name, management, workload, scope };
        management.apply(&sentinel.machine()).await?;
        workload.create(&node(&sentinel.name, &[])).await?;
        management.wait_for_reason(&sentinel.machine(), "Applied").await?;
        Ok(sentinel)
    }

    fn machine(&self) -> Value {
        (self.scope)(machine(&self.name, &[SENTINEL_TAINT]))
    }

    fn machine_set(&self, taints: &[&str]) -> Value {
        (self.scope)(group("MachineSet", &self.name, taints))
    }

    /// Adds and removes a taint through the MachineSet. `value` must differ from the previous call's.
    ///
    /// An edited MachineSet is `Applied` only after a consistent list of all declarations, which also unblocks every
    /// pending removal. Its second status update waits for the same rate limit as any other group's.
    async fn toggle_taint(&self, value: usize) -> Result<()> {
        let set = self.machine_set(&[&format!("sentinel={value}:PreferNoSchedule")]);
        let wait_for_node_count = async |count: usize| {
            let is_applied = |set: &Value| reason(set) == Some("Applied") && set["status"]["nodes"] == count;
            self.management.wait_for_object(&path_of(&set), is_applied).await
        };
        self.management.apply_all([self.machine().with(labelled("pool", &*self.name)), set.clone()]).await?;
        wait_for_node_count(1).await?;
        self.management.apply(&self.machine()).await?;
        // The status implies the removal. The Node is not checked, since it keeps the taint during a `clusterctl move`.
        wait_for_node_count(0).await.map(drop)
    }

    async fn delete(self) -> Result<()> {
        // Events are sent in order, so this flushes those of the earlier changes.
        self.workload.wait_for_event(&self.name, "TaintsChanged").await?;
        self.workload.delete(&node_path(&self.name)).await?;
        self.management.delete(&path_of(&self.machine_set(&[]))).await?;
        self.management.delete(&path_of(&self.machine())).await.map(drop)
    }
}

/// Whether a request is work on a test's objects. Watches, Leases, Events and what a sentinel causes are not.
fn is_work(request: &RecordedRequest) -> bool {
    let has_any = |parts: &[&str]| parts.iter().any(|part| request.path.contains(part) || request.query.contains(part));
    let is_namespace = request.path.rsplit_once('/').is_some_and(|(collection, _)| collection == "/api/v1/namespaces");
    let is_consistent_read = request.verb == "GET"
        && (is_namespace || has_any(&["/taintsync.dev/", "/cluster.x-k8s.io/", "/customresourcedefinitions"]));
    request.verb != "WATCH" && !is_consistent_read && !has_any(&["/leases", "/events", "sentinel-"])
}

/// The work that passes through one cluster's proxy.
struct WorkMonitor<'a> {
    cluster: &'a TestCluster,
    is_relevant: &'a dyn Fn(&RecordedRequest) -> bool,
    /// The indexes of the requests that were pending at the previous poll.
    pending: Vec<usize>,
    next_index: usize,
    /// The path and query of each completed read.
    reads: HashSet<(String, String)>,
}

impl<'a> WorkMonitor<'a> {
    fn start(cluster: &'a TestCluster, is_relevant: &'a dyn Fn(&RecordedRequest) -> bool) -> Self {
        let requests = cluster.proxy.requests();
        let pending = (0..requests.len()).filter(|&index| requests[index].is_pending).collect();
        Self { cluster, is_relevant, pending, next_index: requests.len(), reads: HashSet::new() }
    }

    /// Returns the work that was in flight at any time since the previous poll, as `VERB path`.
    ///
    /// A request that failed and a read that was repeated are omitted, since retries and polling never end.
    fn poll_work(&mut self) -> Vec<String> {
        let (requests, mut work) = (self.cluster.proxy.requests(), Vec::new());
        let indexes = std::mem::take(&mut self.pending).into_iter().chain(self.next_index..requests.len());
        self.next_index = requests.len();
        for index in indexes.filter(|&index| is_work(&requests[index]) && (self.is_relevant)(&requests[index])) {
            let request = &requests[index];
            let is_progress = if request.is_pending {
                self.pending.push(index);
                true
            } else {
                request.status.is_some_and(|status| status < 400)
                    && (request.is_write() || self.reads.insert((request.path.clone(), request.query.clone())))
            };
            work.extend(is_progress.then(|| format!("{} {}", request.verb, request.path)));
        }
        work
    }
}

/// Like [`wait_until_idle`], but ignores the requests for which `is_relevant` is false.
pub(super) async fn wait_until_idle_for(
    management: &TestCluster,
    workload: &TestCluster,
    scope: fn(Value) -> Value,
    is_relevant: &dyn Fn(&RecordedRequest) -> bool,
) -> Result<()> {
    let sentinel = Sentinel::create(management, workload, scope).await?;
    let mut monitors = [management, workload].map(|cluster| WorkMonitor::start(cluster, is_relevant));
    let mut attempt_count = 0;
    wait_until("the controller is idle", async || {
        attempt_count += 1;
        sentinel.toggle_taint(attempt_count).await?;
        match monitors.iter_mut().flat_map(WorkMonitor::poll_work).collect::<Vec<_>>().first() {
            Some(request) => bail!("it sent {request}"),
            None => Ok(()),
        }
    })
    .await?;
    sentinel.delete().await
}

/// Waits until the controller has no work left for the Nodes of `workload`, other than what a timer starts later.
///
/// `scope` moves a declaration to the namespace and the cluster that the controller serves. A request that the proxy
/// blocks counts as work; a watch that it blocks does not.
pub(crate) async fn wait_until_idle(
    management: &TestCluster,
    workload: &TestCluster,
    scope: fn(Value) -> Value,
) -> Result<()> {
    wait_until_idle_for(management, workload, scope, &|_| true).await
}

impl TestCluster {
    /// [`wait_until_idle`], for this cluster's own Nodes and the namespace `default`.
    pub(crate) async fn wait_until_idle(&self) -> Result<()> {
        wait_until_idle(self, self, identity).await
    }

    /// Waits until the controller is idle, and asserts that it wrote nothing after the first `request_offset` requests.
    pub(crate) async fn assert_no_writes_since(&self, request_offset: usize) -> Result<()> {
        self.wait_until_idle().await?;
        assert_eq!(self.writes_since(request_offset), [""; 0]);
        Ok(())
    }
}
