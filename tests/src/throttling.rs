//! The API server answers 429, or that a version has expired.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use taintsync_api::names::cluster_api::PAUSED;

use crate::harness::*;

#[tokio::test]
async fn with_one_seat_few_writes_are_rejected_after_the_first_429() -> Result<()> {
    const COUNT: usize = 30;
    let cluster = TestCluster::new().await?;
    cluster.create_many((0..COUNT).map(|index| pooled_node(&format!("n{index}"), "p", &[]))).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &[]), "Applied").await?;

    let request_offset = cluster.request_count();
    cluster.proxy.limit_concurrency(1, |request| request.matches("PATCH", NODES));
    cluster.apply(&pool("p", &["gpu:NoSchedule"])).await?;
    wait_until("the pool is Applied", async || {
        let writes = cluster.requests_since(request_offset, "PATCH", NODES);
        // The only requests during its Retry-After are those sent before the first 429 arrived.
        let first = writes.iter().find(|request| request.status == Some(429));
        let is_later = |request: &&RecordedRequest| {
            first.is_some_and(|first| (request.received_at - first.received_at).as_secs() >= 1)
        };
        let later: Vec<_> = writes.iter().filter(is_later).collect();
        let rejected_count = later.iter().filter(|request| request.status == Some(429)).count();
        assert!(rejected_count <= COUNT / 3, "{rejected_count} of {} later writes got 429", later.len());
        ensure!(reason(&cluster.get(&path_of(&pool("p", &[]))).await?) == Some("Applied"));
        Ok(())
    })
    .await?;
    assert!(cluster.list(NODES).await?.iter().all(|node| has_taint(node, "gpu:NoSchedule")));
    Ok(())
}

#[tokio::test]
async fn a_429_for_one_kind_pauses_only_that_kind_and_its_message_is_reported() -> Result<()> {
    const MESSAGE: &str = "the cache of this kind is not ready";
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["old:NoSchedule"]), "Applied").await?;

    let request_offset = cluster.request_count();
    let throttled = Fault::Throttled { message: MESSAGE, retry_after: 120 };
    cluster.proxy.inject_faults(move |request| request.path.ends_with("/machinesets").then_some(throttled));
    cluster.proxy.disconnect_watches();
    let rejected_count =
        || cluster.proxy.requests()[request_offset..].iter().filter(|request| request.status == Some(429)).count();
    wait_until_true("a request gets 429", async || rejected_count() > 0).await?;

    let machine = machine("a", &["old:NoSchedule", "new:NoSchedule"]);
    cluster.apply(&machine).await?;
    cluster.wait_for_taints("a", &["old:NoSchedule", "new:NoSchedule"]).await?;
    wait_until("the server's message is reported", async || {
        let text = controller.log() + &condition(&cluster.get(&path_of(&machine)).await?).to_string();
        ensure!(text.contains(MESSAGE), "the log and the condition have: {text}");
        Ok(())
    })
    .await?;
    assert!(rejected_count() <= 2, "the kind was asked for {} times within its Retry-After", rejected_count());
    Ok(())
}

#[tokio::test]
async fn a_rate_limit_on_events_does_not_make_writes_to_nodes_wait_for_each_other() -> Result<()> {
    const COUNT: usize = 12;
    let cluster = TestCluster::new().await?;
    cluster.create_many((0..COUNT).map(|index| pooled_node(&format!("n{index}"), "p", &[]))).await?;
    let _controller = cluster.start_controller(&[]).await?;
    let throttled = Fault::Throttled { message: "limit reached", retry_after: 1 };
    cluster.proxy.inject_faults(move |request| request.matches("POST", "/events").then_some(throttled));
    cluster.apply_and_wait(&pool("p", &["old:NoSchedule"]), "Applied").await?;
    wait_until_true("an Event gets 429", async || {
        cluster.proxy.requests().iter().any(|request| request.status == Some(429))
    })
    .await?;

    let (request_offset, _writes) =
        (cluster.request_count(), cluster.proxy.block_requests(|request| request.matches("PATCH", NODES)));
    cluster.apply(&pool("p", &["old:NoSchedule", "new:NoSchedule"])).await?;
    wait_until_true("every write is sent", async || {
        cluster.requests_since(request_offset, "PATCH", NODES).len() >= COUNT
    })
    .await?;
    let writes = cluster.requests_since(request_offset, "PATCH", NODES);
    assert!(writes.iter().all(|write| write.is_pending), "one was sent only after another had ended");
    Ok(())
}

#[tokio::test]
async fn a_fresh_install_warns_of_nothing_although_its_first_versions_expire() -> Result<()> {
    const EXPIRIES: usize = 2;
    let cluster = TestCluster::without_crds().await?.install_crds().await?;
    let mut watches = HashMap::<String, usize>::new();
    cluster.proxy.inject_faults(move |request| {
        let count = watches.entry(request.path.clone()).or_default();
        *count += usize::from(request.verb == "WATCH");
        (request.matches("WATCH", "/apis/taintsync.dev/") && *count <= EXPIRIES).then_some(Fault::Expired)
    });
    let controller = cluster.start_controller(&[]).await?;
    let watches = || cluster.requests_since(0, "WATCH", "/apis/taintsync.dev/").len();
    wait_until_true("all four kinds are watched", async || watches() >= 4 * (EXPIRIES + 1)).await?;
    cluster.wait_until_idle().await?;
    let log = controller.log();
    assert!(!log.contains("WARN"), "{log}");
    Ok(())
}

#[tokio::test]
async fn a_watch_that_keeps_closing_immediately_backs_off_and_is_reported() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let mut controller = cluster.start_controller(&[]).await?;
    let request_offset = cluster.request_count();
    cluster.proxy.inject_faults(|request| request.matches("WATCH", "/machinesets").then_some(Fault::EmptyStream));
    cluster.proxy.disconnect_watches();
    controller.wait_for_log("it ends the watch at once").await?;
    let watches = || cluster.requests_since(request_offset, "WATCH", "/machinesets");
    wait_until_true("five attempts were made", async || watches().len() >= 5).await?;
    assert!(
        (watches()[4].received_at - watches()[0].received_at).as_millis() >= 700,
        "there is no backoff between the attempts"
    );
    Ok(())
}

#[tokio::test]
async fn after_a_429_no_write_is_sent_once_the_pool_is_paused() -> Result<()> {
    const NO_EXECUTE: &str = "drain:NoExecute";
    let names: Vec<_> = (0..30).map(|index| format!("n{index:02}")).collect();
    let cluster = TestCluster::new().await?;
    cluster.create_many(names.iter().map(|name| pooled_node(name, "p", &[]))).await?;
    let _controller = cluster.start_controller(&["--max-in-flight=8"]).await?;
    cluster.apply_and_wait(&pool("p", &[]), "Applied").await?;

    // The first writes get 429, and the later ones are slow.
    let request_offset = cluster.request_count();
    let writes = || cluster.requests_since(request_offset, "PATCH", NODES);
    cluster.proxy.limit_concurrency(0, |request| request.matches("PATCH", NODES));
    cluster.apply(&pool("p", &[NO_EXECUTE])).await?;
    wait_until_true("writes get 429", async || writes().iter().filter(|write| write.status == Some(429)).count() >= 3)
        .await?;
    let slow_writes = cluster.proxy.block_requests(|request| request.matches("PATCH", NODES));
    cluster.proxy.limit_concurrency(0, |_| false);
    slow_writes.wait_for_request().await?;

    cluster.apply(&pool("p", &[NO_EXECUTE]).with(annotated(PAUSED, ""))).await?;
    let paused_at = Instant::now();
    // One watch delivers both pools in order, so the second one's status shows that the pause has arrived.
    cluster.apply(&pool("probe", &[])).await?;
    cluster.wait_for_object(&path_of(&pool("probe", &[])), |probe| reason(probe).is_some()).await?;
    let sent = writes();
    // A queued write would be sent when the concurrency recovers, five seconds after the 429.
    assert!(sent.iter().all(|write| write.received_at < paused_at + Duration::from_secs(3)), "a write was sent late");
    let is_in_flight = |name: &&String| sent.iter().any(|write| write.is_pending && write.path == node_path(name));
    let occupied: Vec<_> = names.iter().filter(|name| !is_in_flight(name)).collect();
    assert!(occupied.len() >= names.len() - 8, "{} Nodes have no write in flight", occupied.len());
    cluster.create_many(occupied.iter().map(|name| pod(name, "web", name))).await?;

    drop(slow_writes);
    cluster.wait_for_reason(&pool("p", &[]), "Paused").await?;
    cluster.wait_until_idle().await?;
    let late_writes = writes().split_off(sent.len());
    assert_eq!(late_writes.iter().find(|write| write.path.contains("/nodes/n")).map(|write| &write.path), None);
    for name in occupied {
        assert_eq!(cluster.get_taints(name).await?, [""; 0], "{name}");
    }
    Ok(())
}
