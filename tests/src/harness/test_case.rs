//! A namespace and a set of Nodes in a shared cluster, which no other test case's Pods can use.
//!
//! Methods take a Node's short name, such as `a`. Its name in the cluster has the test case's name as a prefix.

use std::{cell::RefCell, collections::HashSet, ops::Deref, rc::Rc};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use taintsync_testbed::{RecordedRequest, objects::*, wait_until};

use super::{
    history::History,
    idle::wait_until_idle_for,
    objects::{has_taint, in_namespace, resource_version},
    test_cluster::TestCluster,
};

/// The collections that the controller lists once for all test cases.
const CLUSTER_WIDE_COLLECTIONS: [&str; 9] = [
    NODES,
    "/api/v1/persistentvolumeclaims",
    "/api/v1/persistentvolumes",
    "/api/v1/pods",
    "/api/v1/replicationcontrollers",
    "/apis/apps/v1/deployments",
    "/apis/apps/v1/replicasets",
    "/apis/apps/v1/statefulsets",
    "/apis/policy/v1/poddisruptionbudgets",
];

pub(crate) struct TestCase {
    /// Also the name of its namespace.
    pub(crate) name: String,
    cluster: Rc<TestCluster>,
    node_history: Rc<History>,
    pod_history: History,
    /// The labels that each of its Nodes needs to match its workloads' node selectors.
    labels: RefCell<Value>,
}

/// A running workload.
pub(crate) struct Workload {
    pub(crate) object: Value,
    /// Its initial Pods.
    pub(crate) pods: Vec<Value>,
    history: History,
}

impl Workload {
    /// The minimum number of Ready Pods since it was deployed.
    pub(crate) async fn get_min_ready_count(&self) -> Result<usize> {
        self.history.get_min_ready_count(name(&self.object)).await
    }
}

impl Deref for TestCase {
    type Target = TestCluster;

    fn deref(&self) -> &TestCluster {
        &self.cluster
    }
}

/// Setup.
impl TestCase {
    pub(super) async fn new(name: String, cluster: Rc<TestCluster>, node_history: Rc<History>) -> Result<Self> {
        cluster.create(&object("v1", "Namespace", &name)).await?;
        let pod_history = History::record(&cluster, &format!("/api/v1/namespaces/{name}/pods")).await?;
        Ok(Self { labels: labelled("test-case", &*name).into(), name, cluster, node_history, pod_history })
    }

    /// The name that a Node or a declaration has in the cluster.
    pub(crate) fn full_name(&self, short_name: &str) -> String {
        format!("{}-{short_name}", self.name)
    }

    /// A Node outside the test case's pool.
    pub(crate) fn unpooled_node(&self, node_name: &str, taints: &[&str]) -> Value {
        node(&self.full_name(node_name), taints).with(self.labels.borrow().clone())
    }

    /// A Node in the test case's pool.
    pub(crate) fn pool_node(&self, node: &str, taints: &[&str]) -> Value {
        self.unpooled_node(node, taints).with(labelled("pool", self.full_name("pool")))
    }

    pub(crate) async fn create_nodes(&self, pooled: &[&str], unpooled: &[&str]) -> Result<()> {
        let pooled = pooled.iter().map(|node| self.pool_node(node, &[]));
        self.apply_all(pooled.chain(unpooled.iter().map(|node| self.unpooled_node(node, &[])))).await
    }

    pub(crate) async fn patch_node(&self, node: &str, patch: &Value) -> Result<()> {
        self.patch(&node_path(&self.full_name(node)), patch).await.map(drop)
    }

    /// Labels a Node into the pool. To fix the order of drains, call this after the first has started.
    pub(crate) async fn add_to_pool(&self, node: &str) -> Result<()> {
        self.patch_node(node, &labelled("pool", self.full_name("pool"))).await
    }

    pub(crate) async fn set_condition(&self, node: &str, condition: &str, status: &str) -> Result<()> {
        let patch = json!({"status": {"conditions": [{"type": condition, "status": status}]}});
        let path = format!("{}/status", node_path(&self.full_name(node)));
        self.send_request(http::Method::PATCH, &path, "application/strategic-merge-patch+json", &patch).await.map(drop)
    }

    /// The test case's pool.
    pub(crate) fn pool(&self, taints: &[&str]) -> Value {
        pool(&self.full_name("pool"), taints)
    }

    /// Labels `nodes`, and returns another pool that selects them.
    pub(crate) async fn label_extra_pool(&self, short_name: &str, nodes: &[&str], taints: &[&str]) -> Result<Value> {
        for node in nodes {
            self.patch_node(node, &labelled(short_name, &*self.name)).await?;
        }
        let selector = json!({"matchLabels": {"pool": null, short_name: self.name}});
        Ok(pool(&self.full_name(short_name), taints).with(json!({"spec": {"nodeSelector": selector}})))
    }

    /// Applies an object in the test case's namespace.
    pub(crate) async fn apply_in_namespace(&self, object: Value) -> Result<Value> {
        self.apply(&object.with(in_namespace(&self.name))).await
    }

    /// Runs a workload with one Pod on each of `nodes`. Later Pods can be scheduled to any Node of the test case.
    pub(crate) async fn deploy_workload(&self, workload: Value, nodes: &[&str]) -> Result<Workload> {
        let app = self.deploy_pinned_workload(workload, nodes).await?;
        let label = self.placement_label(name(&app.object));
        self.labels.replace_with(|labels| labels.take().with(label.clone()));
        for node in self.list(&format!("{NODES}?labelSelector=test-case%3D{}", self.name)).await? {
            self.patch(&path_of(&node), &label).await?;
        }
        Ok(app)
    }

    /// Like [`Self::deploy_workload`], but its nodeSelector matches only `nodes`.
    pub(crate) async fn deploy_pinned_workload(&self, workload: Value, nodes: &[&str]) -> Result<Workload> {
        let app = name(&workload).to_owned();
        let label = self.placement_label(&app);
        let selector = json!({"spec": {"nodeSelector": label["metadata"]["labels"]}});
        let object = self.apply_in_namespace(workload.with(in_template(selector))).await?;
        // No Node has the label yet, so the scheduler cannot bind these Pods first.
        for node in nodes {
            let pod = wait_until(&format!("{app} has an unbound Pod"), async || {
                self.list_case_pods(&app)
                    .await?
                    .into_iter()
                    .find(|pod| node_of(pod).is_empty())
                    .context("all its Pods are bound")
            })
            .await?;
            self.bind_pod(&pod, node).await?;
        }
        let pods = self.wait_for_case_pods(&app, nodes.len(), |pod| PodState::reported_by(pod).is_some()).await?;
        for node in nodes.iter().collect::<HashSet<_>>() {
            self.patch_node(node, &label).await?;
        }
        Ok(Workload { object, pods, history: History::record(self, &self.pods_path()).await? })
    }

    /// Binds `pod` to `node`, as a scheduler would.
    pub(crate) async fn bind_pod(&self, pod: &Value, node: &str) -> Result<()> {
        let binding = json!({"metadata": {"name": name(pod)}, "target": {"name": self.full_name(node)}});
        let path = format!("{}/binding", path_of(pod));
        self.send_request(http::Method::POST, &path, "application/json", &binding).await.map(drop)
    }

    fn placement_label(&self, app: &str) -> Value {
        labelled(&self.full_name(app), "allowed")
    }

    /// Runs a DaemonSet on the test case's Nodes.
    pub(crate) async fn deploy_daemon_set(&self, daemon_set: Value) -> Result<Value> {
        self.apply_in_namespace(
            daemon_set.with(in_template(json!({"spec": {"nodeSelector": {"test-case": self.name}}}))),
        )
        .await
    }

    /// Runs a Pod that has no controller, unless `patch` sets one. Its label `app` is `name`.
    pub(crate) async fn run_bare_pod(&self, name: &str, node: &str, patch: Value) -> Result<Value> {
        let pod = self.apply_in_namespace(pod(name, name, &self.full_name(node)).with(patch)).await?;
        self.wait_for_object(&path_of(&pod), |pod| PodState::reported_by(pod).is_some()).await
    }

    /// Applies a PDB for `app`. Its name is `<app>-pdb`, so that it differs from the workload's in a message.
    pub(crate) async fn apply_pdb(&self, app: &str, min_available: usize) -> Result<Value> {
        self.apply_in_namespace(pdb(app, min_available).with(json!({"metadata": {"name": format!("{app}-pdb")}}))).await
    }

    /// Calls [`Self::apply_pdb`], and waits until its status counts the Ready Pods.
    pub(crate) async fn create_pdb(&self, app: &str, min_available: usize) -> Result<Value> {
        let pdb_object = self.apply_pdb(app, min_available).await?;
        let ready = self.list_case_pods(app).await?.into_iter().filter(is_ready).count();
        self.wait_for_object(&path_of(&pdb_object), |current| {
            current["status"]["observedGeneration"] == current["metadata"]["generation"]
                && current["status"]["currentHealthy"] == ready
        })
        .await
    }

    /// Makes the future Pods of a ReplicaSet or StatefulSet run without becoming Ready.
    pub(crate) async fn make_replacements_unready(&self, app: &Workload) -> Result<()> {
        let set = self.patch(&path_of(&app.object), &in_template(PodState::Unready.annotation())).await?;
        let generation = &set["metadata"]["generation"];
        self.wait_for_object(&path_of(&set), |set| set["status"]["observedGeneration"] == *generation).await.map(drop)
    }

    /// Waits until exactly `count` Pods of `app` are running but not Ready.
    pub(crate) async fn wait_for_unready_pods(&self, app: &str, count: usize) -> Result<Vec<Value>> {
        let is_unready = |pod: &Value| PodState::reported_by(pod) == Some(PodState::Unready) && !is_terminating(pod);
        self.wait_for_case_pods(app, count, is_unready).await
    }

    /// Reverts [`Self::make_replacements_unready`], for existing Pods too.
    pub(crate) async fn make_replacements_ready(&self, app: &Workload) -> Result<()> {
        let set = self.patch(&path_of(&app.object), &in_template(PodState::Ready.annotation())).await?;
        let generation = &set["metadata"]["generation"];
        self.wait_for_object(&path_of(&set), |set| set["status"]["observedGeneration"] == *generation).await?;
        for pod in self.list_case_pods(name(&set)).await?.iter().filter(|pod| !is_ready(pod) && !is_terminating(pod)) {
            self.patch(&path_of(pod), &PodState::Ready.annotation()).await?;
        }
        Ok(())
    }

    /// Deletes a Pod with its grace period, and keeps it terminating.
    pub(crate) async fn leave_terminating(&self, pod: &Value) -> Result<()> {
        self.patch(&path_of(pod), &stuck_terminating(true)).await?;
        self.send_request(http::Method::DELETE, &path_of(pod), "application/json", &json!({})).await.map(drop)
    }
}

/// Observation.
impl TestCase {
    fn pods_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.name)
    }

    pub(crate) async fn list_case_pods(&self, app: &str) -> Result<Vec<Value>> {
        self.list(&format!("{}?labelSelector=app%3D{app}", self.pods_path())).await
    }

    /// Waits until exactly `count` Pods of an app pass a check, and returns them.
    pub(crate) async fn wait_for_case_pods(
        &self,
        app: &str,
        count: usize,
        check: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>> {
        wait_until(&format!("{count} Pods of {app} are as expected"), async || {
            let passed: Vec<_> = self.list_case_pods(app).await?.into_iter().filter(&check).collect();
            ensure!(passed.len() == count, "the count is {}", passed.len());
            Ok(passed)
        })
        .await
    }

    /// Waits until a Node has exactly `taints`, in any order, ignoring the taints that Kubernetes sets for conditions.
    pub(crate) async fn wait_for_node_taints(&self, node: &str, taints: &[&str]) -> Result<()> {
        wait_until(&format!("Node {node} has {taints:?}"), async || {
            let mut current = self.get_taints(&self.full_name(node)).await?;
            current.retain(|taint| !taint.starts_with("node.kubernetes.io/"));
            let is_match =
                current.len() == taints.len() && current.iter().all(|taint| taints.contains(&taint.as_str()));
            ensure!(is_match, "its taints are {current:?}");
            Ok(())
        })
        .await
    }

    /// Every version that a Node has had.
    pub(crate) async fn get_node_versions(&self, node: &str) -> Result<Vec<Value>> {
        self.node_history.get_versions(&self.full_name(node)).await
    }

    /// Whether a Node has ever had this taint.
    pub(crate) async fn has_ever_had_taint(&self, node: &str, taint: &str) -> Result<bool> {
        Ok(self.get_node_versions(node).await?.iter().any(|node| has_taint(node, taint)))
    }

    /// The resourceVersion at which a Node first had `taint`. Nodes and Pods share one store, so theirs are comparable.
    pub(crate) async fn find_taint_version(&self, node: &str, taint: &str) -> Result<u64> {
        let versions = self.get_node_versions(node).await?;
        versions
            .iter()
            .find(|node| has_taint(node, taint))
            .map(resource_version)
            .with_context(|| format!("{node} never had {taint}"))
    }

    /// The resourceVersion of the first watch event of `pod` that passes `check`.
    pub(crate) async fn find_pod_event_version(&self, pod: &Value, check: impl Fn(&Value) -> bool) -> Result<u64> {
        let events = self.pod_history.get_events().await?;
        let mut own = events.iter().filter(|event| event["object"]["metadata"]["uid"] == pod["metadata"]["uid"]);
        let found =
            own.find(|event| check(event)).with_context(|| format!("no event matches for Pod {}", name(pod)))?;
        Ok(resource_version(&found["object"]))
    }

    /// The maximum number of the test case's Nodes that were draining at the same time.
    pub(crate) async fn get_max_draining_count(&self) -> Result<usize> {
        self.node_history.get_max_draining_count(|node| node["metadata"]["labels"]["test-case"] == self.name).await
    }

    /// The eviction requests for the test case's Pods whose name starts with `prefix`.
    pub(crate) fn eviction_requests(&self, prefix: &str) -> Vec<RecordedRequest> {
        let path = format!("{}/{prefix}", self.pods_path());
        self.proxy
            .requests()
            .into_iter()
            .filter(|request| request.matches("POST", &path) && request.path.ends_with("/eviction"))
            .collect()
    }

    /// The number of those requests that succeeded.
    pub(crate) fn count_evictions(&self, prefix: &str) -> usize {
        let is_granted = |request: &&RecordedRequest| matches!(request.status, Some(200 | 201));
        self.eviction_requests(prefix).iter().filter(is_granted).count()
    }

    /// Like [`TestCluster::wait_until_idle`], but ignores the requests for other test cases, which run concurrently.
    pub(crate) async fn wait_until_idle(&self) -> Result<()> {
        let (namespace, prefix) = (format!("/namespaces/{}/", self.name), self.full_name(""));
        let is_relevant = |request: &RecordedRequest| {
            let is_own =
                request.path.contains(&namespace) || request.path.contains(&prefix) || request.query.contains(&prefix);
            let is_cluster_wide =
                CLUSTER_WIDE_COLLECTIONS.contains(&&*request.path) && !request.query.contains("Selector=");
            is_own || is_cluster_wide
        };
        wait_until_idle_for(self, self, std::convert::identity, &is_relevant).await
    }

    /// Waits until the controller is idle, and fails if one of `pods` has been deleted.
    pub(crate) async fn assert_running(&self, pods: &[Value]) -> Result<()> {
        self.wait_until_idle().await?;
        for pod in pods {
            let current = self.get(&path_of(pod)).await.with_context(|| format!("Pod {} was deleted", name(pod)))?;
            let is_same = current["metadata"]["uid"] == pod["metadata"]["uid"];
            ensure!(is_same && !is_terminating(&current), "Pod {} was deleted", name(pod));
        }
        Ok(())
    }
}
