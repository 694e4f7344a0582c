//! Waiting for a driver costs nothing while no Node waits, and no more for many Nodes than for one.

use super::*;

#[tokio::test]
async fn waiting_nodes_share_their_watches_and_none_is_open_while_idle() -> Result<()> {
    const MANY: usize = 30;
    let shared = SharedCluster::start().await?;
    let case = shared.create_test_case().await?;
    let _controller = case.start_controller(&[]).await?;
    case.deploy_daemon_set(driver("installer")).await?;
    case.apply(&pool_waiting_for(&case, "installer")).await?;
    case.wait_until_idle().await?;
    assert!(
        !case
            .proxy
            .requests()
            .iter()
            .any(|request| request.matches("WATCH", "/pods") || request.matches("WATCH", "/daemonsets"))
    );
    let idle_count = case.proxy.open_watch_count();

    join_node(&case).await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &["installer"]).await?;
    wait_until_true("the driver is watched", async || {
        case.proxy.requests().iter().any(|request| request.matches("WATCH", "/pods"))
    })
    .await?;
    case.wait_until_idle().await?;
    let for_one = case.proxy.open_watch_count();
    let others: Vec<_> = (1..MANY).map(|index| format!("n{index}")).collect();
    case.apply_all(others.iter().map(|node| case.pool_node(node, &[STARTUP]))).await?;
    let pods = case.wait_for_unready_pods("installer", MANY).await?;
    case.wait_until_idle().await?;
    wait_until_true("many Nodes need no more watches than one", async || case.proxy.open_watch_count() <= for_one)
        .await?;

    let request_offset = case.request_count();
    for node in &others {
        case.set_condition(node, "MemoryPressure", "False").await?;
    }
    case.wait_until_idle().await?;
    let is_for_a_node = |request: &&RecordedRequest| {
        request.path.contains(&node_path(&case.full_name("n"))) || request.query.contains(&case.full_name("n"))
    };
    assert_eq!(
        case.proxy.requests()[request_offset..].iter().filter(is_for_a_node).count(),
        0,
        "a heartbeat costs no request"
    );

    for pod in &pods {
        case.patch(&path_of(pod), &PodState::Ready.annotation()).await?;
    }
    for node in others.iter().map(String::as_str).chain(["a"]) {
        case.wait_for_node_taints(node, &[]).await?;
    }
    wait_until_true("the driver's watches are closed", async || case.proxy.open_watch_count() <= idle_count).await
}
