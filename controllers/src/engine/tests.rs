//! Orders of events that the simulation reaches rarely or never, on an engine with one MachinePool.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use chrono::TimeDelta;
use serde_json::{Value, json};
use taintsync_api::Kind;
use taintsync_core::{
    index::{LookupError, WorkloadObject, WorkloadResource},
    model::{Mode, NodeView, Origin, PodView, Scope},
};

use super::*;
use crate::{
    client::{CallError, Listing, PatchOutcome, WatchEvent},
    settings::Settings,
    watched::{FetchedUids, WatchState, WatchedKind, WatchedObject},
};

const POOLS: WatchedKind = WatchedKind::Declarations(Origin::Taintsync, Kind::MachinePool);
const MACHINES: WatchedKind = WatchedKind::Declarations(Origin::Taintsync, Kind::Machine);

/// A leader and a fake API server. The server fails every status patch, so the engine keeps sending its status.
struct Fixture {
    engine: Engine,
    now: Now,
    pool: WatchedObject,
    pods: Vec<PodView>,
    reads: ReadBehavior,
    /// The highest resourceVersion among the pool's Nodes.
    max_node_version: u64,
    hanging_reads: Vec<Command>,
    written_nodes: Vec<NodeView>,
    watches: BTreeSet<WatchTarget>,
    pod_list_count: usize,
    eviction_count: usize,
    /// The reason in the latest status patch.
    reason: Option<String>,
}

/// How the server answers consistent reads.
#[derive(Clone, Copy)]
enum ReadBehavior {
    Succeed { namespace_uid: &'static str },
    Hang,
    Fail,
}

/// The generation is also the resourceVersion.
fn build_pool(generation: u64, effect: &str, mut spec: Value) -> WatchedObject {
    spec["template"] = json!({"spec": {"taints": [{"key": "gpu", "effect": effect, "propagation": "Always"}]}});
    let version = generation.to_string();
    let metadata = json!({"namespace": "default", "name": "p", "generation": generation, "resourceVersion": version});
    let object = serde_json::from_str(&json!({"metadata": metadata, "spec": spec}).to_string()).unwrap();
    WatchedObject::decode(POOLS, Mode::Off, &object)
}

fn build_node(name: &str, mut node: Value, resource_version: u64) -> NodeView {
    node["metadata"]["name"] = name.into();
    node["status"] = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    NodeView { resource_version, ..serde_json::from_value(node).unwrap() }
}

fn build_pool_node(name: &str, resource_version: u64) -> NodeView {
    let json = json!({"metadata": {"labels": {"pool": "p"}}, "spec": {"providerID": format!("x://{name}")}});
    build_node(name, json, resource_version)
}

/// A Pod without a controller, which blocks a drain.
fn build_bare_pod(node: &str) -> PodView {
    serde_json::from_value(
        json!({"metadata": {"namespace": "ns", "name": node, "uid": node}, "spec": {"nodeName": node}}),
    )
    .unwrap()
}

impl Fixture {
    fn new(effect: &str) -> Self {
        let to_watch = |kind: WatchedKind| (kind, WatchState::Watching(kind.versions().next().unwrap()));
        let scope = Scope { namespace: "default".into(), cluster_name: None };
        let now = Now { instant: Instant::now(), wall: "2026-01-01T00:00:00Z".parse().unwrap() };
        let mut fixture = Self {
            engine: Engine::new(Settings::new("default").into(), scope, [MACHINES, POOLS].map(to_watch), now, 0),
            now,
            pool: build_pool(1, effect, json!({"nodeSelector": {"matchLabels": {"pool": "p"}}})),
            pods: Vec::new(),
            reads: ReadBehavior::Succeed { namespace_uid: "old" },
            max_node_version: 0,
            hanging_reads: Vec::new(),
            written_nodes: Vec::new(),
            watches: BTreeSet::new(),
            pod_list_count: 0,
            eviction_count: 0,
            reason: None,
        };
        fixture.relist(POOLS);
        fixture.send(Input::Nodes(WatchEvent::Listed(Listing { resource_version: 5, items: Vec::new() })));
        fixture.send(Input::Role(ReplicaRole::Leader));
        assert!(fixture.reports_applied());
        fixture
    }

    fn send(&mut self, input: Input) {
        self.engine.handle_event(input, self.now);
    }

    fn send_node(&mut self, node: NodeView) {
        self.send(Input::Nodes(WatchEvent::Upserted(node)));
    }

    fn list(&self, kind: WatchedKind) -> Listing<WatchedObject> {
        let items = (kind == POOLS).then(|| self.pool.clone()).into_iter().collect();
        Listing { resource_version: self.pool.resource_version.max(10), items }
    }

    fn relist(&mut self, kind: WatchedKind) {
        self.send(Input::Objects(kind, WatchEvent::Listed(self.list(kind))));
    }

    fn advance_time(&mut self, duration: Duration) {
        self.now = Now { instant: self.now.instant + duration, wall: self.now.wall + duration };
    }

    /// Runs the engine for `step_count` polls, `interval` apart.
    fn run(&mut self, step_count: usize, interval: Duration) {
        for _ in 0..step_count {
            self.advance_time(interval);
            for command in
                std::mem::take(&mut self.hanging_reads).into_iter().chain(self.engine.poll_commands(self.now))
            {
                self.serve(command);
            }
        }
    }

    /// Runs the engine for some minutes, and returns true if the pool tried to report `Applied`.
    fn reports_applied(&mut self) -> bool {
        let results = (0..20).map(|_| {
            self.run(1, Duration::from_secs(10));
            self.reason.take().as_deref() == Some("Applied")
        });
        results.filter(|is_applied| *is_applied).count() > 0
    }

    fn is_tainted(&self, node: &str) -> bool {
        self.written_nodes.iter().any(|written| &*written.name == node && written.managed.has_taint_key("gpu"))
    }

    fn serve(&mut self, command: Command) {
        let Command::Request(id, request) = command else {
            let Command::SetWatches(targets) = command else { return };
            for target in &targets - &std::mem::replace(&mut self.watches, targets.clone()) {
                let pods = self.pods.iter().filter(|_| target == WatchTarget::Cluster(WorkloadResource::Pods));
                let items = pods.map(|pod| WorkloadObject::Pod(pod.clone().into())).collect();
                self.send(Input::Workloads(target, WatchEvent::Listed(Listing { resource_version: 100, items })));
            }
            return;
        };
        let reply = match (request, self.reads) {
            (request @ Request::ConsistentRead { .. }, ReadBehavior::Hang) => {
                return self.hanging_reads.push(Command::Request(id, request));
            }
            (Request::ConsistentRead { .. }, ReadBehavior::Fail) => Reply::ConsistentRead(Err(CallError::Decode)),
            (Request::ConsistentRead { queries, crds }, ReadBehavior::Succeed { namespace_uid }) => {
                let crds = crds.map(|crds| crds.into_iter().map(|kind| (kind, Some("crd".into()))).collect());
                Reply::ConsistentRead(Ok(ConsistentRead {
                    listings: queries.into_iter().map(|query| (query.clone(), self.list(query.served.kind))).collect(),
                    uids: crds.map(|crds| FetchedUids { namespace: Some(namespace_uid.into()), crds }),
                }))
            }
            (Request::PatchNode { node, update, .. }, _) => {
                let resource_version = node.resource_version + 1;
                let written = NodeView { resource_version, ..node.with_managed_fields(update) };
                self.written_nodes.push(written.clone());
                self.send_node(written);
                Reply::PatchNode(Ok(PatchOutcome::Written(resource_version)))
            }
            (Request::Lookup(Lookup::PodsOn(node)), _) => {
                self.pod_list_count += 1;
                let pods = self.pods.iter().filter(|pod| pod.node == node).cloned().collect();
                Reply::Lookup(Ok(LookupResponse::Pods(pods)))
            }
            (Request::MaxNodeVersion { .. }, _) => Reply::MaxNodeVersion(Ok(self.max_node_version)),
            (Request::PatchObject { patch, .. }, _) => {
                self.reason = patch["status"]["conditions"][0]["reason"].as_str().map(String::from);
                Reply::PatchObject(Err(CallError::Decode))
            }
            (Request::Evict(_), _) => return self.eviction_count += 1,
            (Request::CreateEvent(_), _) => Reply::CreateEvent(Ok(())),
            (Request::Lookup(_) | Request::EnsurePolicy, _) => return,
        };
        self.send(Input::Reply(id, reply));
    }

    /// Runs the engine for 100 polls, `interval` apart, but returns the requests that match `filter` unanswered.
    fn collect_requests(&mut self, interval: Duration, filter: fn(&Request) -> bool) -> Vec<Command> {
        let mut requests = Vec::new();
        for _ in 0..100 {
            self.advance_time(interval);
            for command in self.engine.poll_commands(self.now) {
                match &command {
                    Command::Request(_, request) if filter(request) => requests.push(command),
                    _ => self.serve(command),
                }
            }
        }
        requests
    }

    fn collect_node_patches(&mut self) -> Vec<Command> {
        self.collect_requests(Duration::from_millis(10), |request| matches!(request, Request::PatchNode { .. }))
    }

    fn reply_to(&mut self, command: &Command, reply: Reply) {
        let Command::Request(id, _) = command else { panic!("{command:?} is no request") };
        self.send(Input::Reply(*id, reply));
    }
}

#[test]
fn a_groups_nodes_are_counted_again_after_any_relist() {
    let relist_nodes = |fixture: &mut Fixture| {
        fixture.send(Input::Nodes(WatchEvent::Listed(Listing { resource_version: 3, items: Vec::new() })));
    };
    for relist in [relist_nodes, |fixture: &mut Fixture| fixture.relist(MACHINES)] {
        let mut fixture = Fixture { max_node_version: 7, ..Fixture::new("NoSchedule") };
        relist(&mut fixture);
        assert!(!fixture.reports_applied(), "the watch has not delivered one of its Nodes");
        fixture.send_node(build_pool_node("a", 7));
        assert!(fixture.reports_applied() && fixture.is_tainted("a"));
    }
}

#[test]
fn a_node_deleted_before_its_group_reports_applied_may_have_registered_again() {
    let mut fixture = Fixture::new("NoSchedule");
    fixture.send_node(build_pool_node("a", 7));
    assert!(fixture.reports_applied());

    (fixture.reads, fixture.max_node_version) = (ReadBehavior::Hang, 20);
    fixture.advance_time(Duration::from_mins(10));
    let pool = build_pool(11, "NoSchedule", json!({"providerIDList": ["x://a"]}));
    fixture.send(Input::Objects(POOLS, WatchEvent::Upserted(pool)));
    fixture.hanging_reads = fixture.engine.poll_commands(fixture.now);
    fixture.send(Input::Nodes(WatchEvent::Deleted(build_pool_node("a", 9))));
    assert!(!fixture.reports_applied(), "the watch has not delivered the new registration");
    let in_sync = NodeView { resource_version: 20, ..fixture.written_nodes.pop().unwrap() };
    fixture.send_node(in_sync);
    assert!(fixture.reports_applied());
}

#[test]
fn stale_uids_do_not_turn_an_undeclared_taint_into_an_orphan() {
    // The Node has left the pool, which the previous leader saw recreated in a new namespace.
    let annotations = json!({
        "taintsync.dev/owner": "default",
        "taintsync.dev/taints-from-machine": "gpu:NoSchedule",
        "taintsync.dev/declared-by": "v1 MachinePool/p@new.crd=*",
    });
    let node =
        json!({"metadata": {"annotations": annotations}, "spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}});
    for reads in [ReadBehavior::Hang, ReadBehavior::Fail] {
        let mut fixture = Fixture { reads, ..Fixture::new("NoSchedule") };
        fixture.relist(POOLS);
        fixture.send_node(build_node("a", node.clone(), 7));
        assert!(!fixture.reports_applied());
        fixture.reads = ReadBehavior::Succeed { namespace_uid: "new" };
        assert!(fixture.reports_applied());
        assert_eq!(fixture.written_nodes[0].managed.taints, []);
    }
}

#[test]
fn a_step_of_the_wall_clock_changes_no_timer() {
    let run_with_step = |step| {
        let mut fixture = Fixture { pods: vec![build_bare_pod("blocked")], ..Fixture::new("NoExecute") };
        fixture.send_node(build_pool_node("blocked", 7));
        fixture.run(300, Duration::from_millis(10));
        // A relist of the declarations invalidates the Pod lists as of now.
        fixture.relist(MACHINES);
        fixture.run(10, Duration::from_millis(10));

        fixture.now.wall += step;
        fixture.send_node(build_pool_node("empty", 50));
        fixture.run(300, Duration::from_millis(10));
        assert!(fixture.is_tainted("empty") && !fixture.is_tainted("blocked"), "after a step of {step}");
        let timeout = fixture.engine.poll_timeout().map(|deadline| deadline - fixture.now.instant);
        (fixture.pod_list_count, fixture.written_nodes.len(), timeout)
    };
    let expected = run_with_step(TimeDelta::zero());
    for step in [TimeDelta::hours(-1), TimeDelta::seconds(-60), TimeDelta::hours(1)] {
        assert_eq!(run_with_step(step), expected, "after a step of {step}");
    }
}

#[test]
fn a_write_that_waits_for_capacity_after_a_429_is_decided_again() {
    let mut fixture = Fixture::new("NoExecute");
    let nodes = ["a", "b", "c"];
    for name in nodes {
        fixture.send_node(build_pool_node(name, 7));
    }
    for patch in fixture.collect_node_patches() {
        let throttled = CallError::Throttled { message: "too many requests".into(), pause: Duration::from_secs(1) };
        fixture.reply_to(&patch, Reply::PatchNode(Err(throttled)));
    }
    let mut in_flight = fixture.collect_node_patches();
    in_flight.extend(fixture.collect_node_patches());
    assert_eq!(in_flight.len(), 1, "the engine must not hand the driver more writes than it may send");

    // No watch announces these Pods. A write that has waited for so long lists the Pods again.
    fixture.pods.extend(["b", "c"].map(build_bare_pod));
    fixture.now.instant += Duration::from_secs(4);
    fixture.serve(in_flight.remove(0));
    fixture.run(100, Duration::from_millis(100));
    assert_eq!((nodes.map(|name| fixture.is_tainted(name)), fixture.eviction_count), ([true, false, false], 0));
}

#[test]
fn a_write_that_was_not_sent_is_decided_again_without_a_backoff() {
    let mut fixture = Fixture::new("NoSchedule");
    fixture.send_node(build_pool_node("a", 7));
    let patches = fixture.collect_node_patches();
    fixture.pool = build_pool(11, "PreferNoSchedule", json!({"nodeSelector": {"matchLabels": {"pool": "p"}}}));
    fixture.send(Input::Objects(POOLS, WatchEvent::Upserted(fixture.pool.clone())));
    fixture.reply_to(&patches[0], Reply::NotSent);
    fixture.run(5, Duration::ZERO);
    let taints: Vec<_> =
        fixture.written_nodes.iter().flat_map(|node| &node.managed.taints).map(ToString::to_string).collect();
    assert_eq!(taints, ["gpu:PreferNoSchedule"]);
}

#[test]
fn a_progress_status_that_was_not_sent_is_retried_at_once() {
    let is_patch = |request: &Request| matches!(request, Request::PatchNode { .. } | Request::PatchObject { .. });
    let mut fixture = Fixture::new("NoSchedule");
    fixture.advance_time(Duration::from_mins(10));
    fixture.send_node(build_pool_node("a", 7));
    let patches = fixture.collect_requests(Duration::from_millis(20), is_patch);
    let [_, status @ Command::Request(_, Request::PatchObject { .. })] = &patches[..] else { panic!("{patches:?}") };
    fixture.reply_to(status, Reply::NotSent);
    assert_eq!(fixture.collect_requests(Duration::ZERO, is_patch).len(), 1);
}

#[test]
fn a_status_patch_that_meets_a_conflict_creates_no_event() {
    let conflict = CallError::Refused(kube::core::Status::failure("", "Conflict").with_code(409).boxed());
    for (result, event_count) in [(Ok(20), 1), (Err(conflict), 0)] {
        let mut fixture = Fixture { pods: vec![build_bare_pod("a")], ..Fixture::new("NoExecute") };
        fixture.advance_time(Duration::from_mins(10));
        fixture.send_node(build_pool_node("a", 7));
        let patches =
            fixture.collect_requests(Duration::ZERO, |request| matches!(request, Request::PatchObject { .. }));
        fixture.reply_to(&patches[0], Reply::PatchObject(result));
        let is_pool_event = |request: &Request| matches!(request, Request::CreateEvent(event) if format!("{event:?}").contains("MachinePool\""));
        assert_eq!(fixture.collect_requests(Duration::from_secs(1), is_pool_event).len(), event_count);
    }
}

#[test]
fn the_pod_cache_runs_only_during_a_rollout_and_for_two_minutes_after() {
    let mut fixture = Fixture { pods: vec![build_bare_pod("blocked")], ..Fixture::new("NoExecute") };
    fixture.send_node(build_pool_node("empty", 7));
    fixture.run(100, Duration::from_millis(10));
    assert!(fixture.is_tainted("empty") && fixture.watches.is_empty());

    fixture.send_node(build_pool_node("blocked", 20));
    fixture.run(100, Duration::from_millis(10));
    let list_count = fixture.pod_list_count;
    fixture.run(100, Duration::from_secs(10));
    assert_eq!((fixture.watches.len(), fixture.pod_list_count), (WorkloadResource::ALL.len(), list_count));

    let pod = WorkloadObject::Pod(fixture.pods.remove(0).into());
    fixture.send(Input::Workloads(WatchTarget::Cluster(WorkloadResource::Pods), WatchEvent::Deleted(pod)));
    fixture.run(110, Duration::from_secs(1));
    assert!(fixture.is_tainted("blocked") && !fixture.watches.is_empty());
    fixture.run(20, Duration::from_secs(1));
    assert_eq!(fixture.watches, BTreeSet::new());
}

#[test]
fn many_nodes_share_one_list_of_all_pods_unless_it_is_old_on_arrival() {
    for (delay, expected_list_count) in [(Duration::ZERO, 0), (Duration::from_secs(6), 40)] {
        let mut fixture = Fixture::new("NoExecute");
        let nodes: Vec<_> = (0..40).map(|index| format!("node-{index}")).collect();
        for name in &nodes {
            fixture.send_node(build_pool_node(name, 7));
        }
        let commands = fixture.engine.poll_commands(fixture.now);
        fixture.advance_time(delay);
        for command in commands {
            fixture.serve(command);
        }
        fixture.run(300, Duration::from_millis(10));
        assert!(nodes.iter().all(|name| fixture.is_tainted(name)));
        assert_eq!(fixture.pod_list_count, expected_list_count);
    }
}

#[test]
fn a_failing_list_of_pods_is_reported_and_retried_with_backoff() {
    let mut fixture = Fixture::new("NoExecute");
    fixture.send_node(build_pool_node("a", 7));
    let mut request_count = 0;
    for _ in 0..60 {
        for list in fixture.collect_requests(Duration::from_millis(10), |it| matches!(it, Request::Lookup(_))) {
            fixture.reply_to(&list, Reply::Lookup(Err(LookupError::Failed("connection refused".into()))));
            request_count += 1;
        }
    }
    assert!(!fixture.is_tainted("a") && (10..25).contains(&request_count), "{request_count} requests");
    assert_eq!(fixture.reason.as_deref(), Some("RollingOut"));
}
