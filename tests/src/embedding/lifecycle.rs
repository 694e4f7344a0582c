//! The example of a lifecycle controller, on a cluster that has none of our CRDs.

use super::example;
use crate::harness::*;

const EMBEDDER_STARTUP_TAINT: &str = "example.com/uninitialized:NoSchedule";
const EMBEDDER_DRAINING_TAINT: &str = "example.com/pending:NoSchedule";
const SERVERS: &str = "/apis/example.com/v1/namespaces/default/servers";

fn server_group(image: &str, taints: &[&str]) -> Value {
    let template = json!({"image": image, "taints": declared(taints)});
    object("example.com/v1", "ServerGroup", "rack").with(json!({"spec": {"replicas": 2, "template": template}}))
}

async fn server_names(cluster: &TestCluster) -> Result<Vec<String>> {
    Ok(cluster.list(SERVERS).await?.iter().map(|server| name(server).into()).collect())
}

/// Registers the Node of a Server that waits for it, and waits until the Server has it.
async fn join(cluster: &TestCluster, name: &str) -> Result<()> {
    let server = object("example.com/v1", "Server", name);
    cluster.wait_for_reason(&server, "WaitingForNode").await?;
    cluster
        .create(
            &node(name, &[EMBEDDER_STARTUP_TAINT]).with(json!({"spec": {"providerID": format!("example://{name}")}})),
        )
        .await?;
    let has_joined = |server: &Value| server["status"]["nodeRef"]["name"] == name && reason(server) == Some("Applied");
    cluster.wait_for_object(&path_of(&server), has_joined).await.map(drop)
}

#[tokio::test]
async fn servers_join_change_in_place_and_are_drained_replaced_and_released() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let mut manifests = example(&cluster, "lifecycle")?;
    manifests.arg("manifests");
    cluster.apply_manifests(&run_command(manifests, "").await?.assert_success()).await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::from_millis(100, 100)).await?;
    let _program =
        Process::start(&example(&cluster, "lifecycle")?, cluster.control_plane().directory.unique_path("log"))?;
    let nodes = History::record(&cluster, NODES).await?;
    let (old, new) = (["rack-1-0", "rack-1-1"], ["rack-2-0", "rack-2-1"]);

    // A join: the Node is never schedulable without its taints.
    cluster.apply(&server_group("v1", &["tier=a:PreferNoSchedule"])).await?;
    for name in old {
        join(&cluster, name).await?;
        let mut lists = nodes.get_taint_lists(name).await?;
        lists.retain(|list| !list.contains(EMBEDDER_STARTUP_TAINT));
        assert!(!lists.is_empty() && lists.iter().all(|list| list.contains("tier=a")), "{lists:?}");
    }

    // A change of taints replaces no Server.
    let tier = "tier=b:PreferNoSchedule";
    cluster.apply_and_wait(&server_group("v1", &[tier]), "Applied").await?;
    for name in old {
        assert!(has_taint(&cluster.get_node(name).await?, tier));
    }
    assert_eq!(server_names(&cluster).await?, old);

    // A NoExecute taint waits for a Node that fits the Pods, then for their PDB, and evicts one Pod at a time.
    cluster.apply(&deployment("web", 4)).await?;
    cluster.wait_for_ready_pods("web", 4).await?;
    let pods = History::record(&cluster, PODS).await?;
    let dedicated = server_group("v1", &[tier, "dedicated:NoExecute"]);
    cluster.apply_and_wait_for_message(&dedicated, "Blocked", &["web-", "capacityCheck"]).await?;
    cluster.apply(&pdb("web", 4)).await?;
    cluster.wait_for_object(&path_of(&pdb("web", 4)), |pdb| pdb["status"]["currentHealthy"] == 4).await?;
    cluster.wait_for_message(&dedicated, "Blocked", &["PDB web"]).await?;
    cluster.create(&node("spare", &[])).await?;
    assert_eq!(pods.get_min_ready_count("web").await?, 4);
    cluster.apply(&pdb("web", 3)).await?;
    cluster.wait_for_reason(&dedicated, "Applied").await?;
    cluster.wait_for_pods("web", 4, |pod| is_ready(pod) && node_of(pod) == "spare").await?;
    assert_eq!(pods.get_min_ready_count("web").await?, 3);
    let seen = [nodes.get_taint_lists(old[0]).await?, nodes.get_taint_lists(old[1]).await?].concat().join(" ");
    assert!(seen.contains(EMBEDDER_DRAINING_TAINT) && !seen.contains("taintsync.dev"), "{seen}");
    assert_eq!(server_names(&cluster).await?, old);

    // A new image marks the old Nodes as outdated, and they are released when their Servers are deleted.
    cluster.apply(&server_group("v2", &[tier, "dedicated:NoExecute"])).await?;
    for name in old {
        cluster.wait_for_taints(name, &[tier, "dedicated:NoExecute", OUTDATED]).await?;
    }
    for name in new {
        join(&cluster, name).await?;
        cluster.wait_for_taints(name, &[tier, "dedicated:NoExecute"]).await?;
    }
    wait_until_true("the old Servers are gone", async || server_names(&cluster).await.is_ok_and(|names| names == new))
        .await?;

    // The other Nodes are released when their group is deleted.
    cluster.delete(&path_of(&dedicated)).await?;
    for name in old.into_iter().chain(new) {
        let is_released = |node: &Value| taints_of(node).is_empty() && annotation(node, "example.com/owner").is_none();
        cluster.wait_for_object(&node_path(name), is_released).await?;
    }
    Ok(())
}

#[test]
fn the_examples_taint_code_has_at_most_forty_lines() {
    let lines =
        |text: &'static str| text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//"));
    let glue = lines(include_str!("../../../controllers/examples/lifecycle/taints.rs")).count();
    let main = lines(include_str!("../../../controllers/examples/lifecycle/main.rs"));
    let requests = main
        .filter(|line| {
            ["taints::", "taints.", "report.", "reports.get", "policy::", "needs_no_rollout("]
                .iter()
                .any(|request| line.contains(request))
        })
        .count();
    assert!(glue + requests <= 40, "{glue} lines, and {requests} that call them");
}
