//! One kind's watch is behind the others'.

use crate::harness::*;

const KINDS: [&str; 4] = ["Machine", "MachineSet", "MachineDeployment", "MachinePool"];

fn block_watch(cluster: &TestCluster, kind: &str) -> taintsync_testbed::BlockGuard {
    let plural = format!("/{}s", kind.to_lowercase());
    cluster.proxy.block_requests(move |request| request.verb == "WATCH" && request.path.ends_with(&plural))
}

/// A declaration of `kind` that selects the Node `name`, through its Machine if necessary.
fn declaration(kind: &str, name: &str, taints: &[&str]) -> Value {
    let object = if kind == "Machine" { machine(name, taints) } else { group(kind, name, taints) };
    object.with(labelled("pool", name))
}

#[tokio::test]
async fn a_taint_that_moves_between_kinds_never_leaves_the_node() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    for (from, to) in KINDS.into_iter().flat_map(|from| KINDS.map(|to| (from, to))).filter(|(from, to)| from != to) {
        let name = &format!("{from}-{to}").to_lowercase();
        if (from, to) != ("MachinePool", "Machine") {
            cluster.apply(&declaration("Machine", name, &[])).await?;
        }
        cluster
            .apply_all([
                declaration(from, name, &["moved:NoSchedule", "dropped:NoSchedule"]),
                pooled_node(name, name, &[STARTUP]),
            ])
            .await?;
        cluster.wait_for_taints(name, &["moved:NoSchedule", "dropped:NoSchedule"]).await?;

        let _lag = block_watch(&cluster, to);
        cluster.apply(&declaration(to, name, &["moved:NoSchedule"])).await?;
        if from == "Machine" {
            cluster.apply(&declaration(from, name, &[])).await?;
        } else {
            cluster.delete(&path_of(&declaration(from, name, &[]))).await?;
        }
        cluster.wait_for_taints(name, &["moved:NoSchedule"]).await?;
        assert_eq!(
            history.get_initialized_taint_lists(name).await?,
            ["moved:NoSchedule dropped:NoSchedule", "moved:NoSchedule"],
            "{name}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_node_is_not_initialized_without_a_declaration_that_existed_when_it_registered() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    for kind in KINDS {
        let name = &kind.to_lowercase();
        let known = declaration(if kind == "Machine" { "MachinePool" } else { "Machine" }, name, &[]);
        cluster.apply(&known).await?;
        cluster.wait_until_idle().await?;
        let _lag = block_watch(&cluster, kind);
        cluster
            .apply_all([
                declaration(kind, name, &["gpu:NoSchedule", "once driver:NoSchedule"]),
                pooled_node(name, name, &[STARTUP]),
            ])
            .await?;
        cluster.wait_for_taints(name, &["gpu:NoSchedule", "driver:NoSchedule"]).await?;
        assert_eq!(history.get_initialized_taint_lists(name).await?.len(), 1, "{kind}");
    }
    Ok(())
}

#[tokio::test]
async fn a_groups_no_execute_taint_respects_an_exemption_that_is_not_seen_yet() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    cluster.apply_and_wait(&pool("p", &[]), "Applied").await?;
    let _lag = block_watch(&cluster, "Machine");
    cluster.apply(&machine("a", &[]).with(json!({"spec": {"absentTaints": [{"key": "deadly"}]}}))).await?;
    cluster.apply_and_wait_for_message(&pool("p", &["deadly:NoExecute"]), "Applied", &["Machine/a exempts"]).await?;
    assert_eq!(history.get_taint_lists("a").await?, [""]);
    Ok(())
}

#[tokio::test]
async fn a_manually_set_taint_stays_if_its_absent_taints_entry_was_just_removed() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster
        .apply_and_wait(&machine("a", &[]).with(json!({"spec": {"absentTaints": [{"key": "theirs"}]}})), "Applied")
        .await?;
    cluster.wait_until_idle().await?;
    let _lag = block_watch(&cluster, "Machine");
    let allowed = machine("a", &["seen:NoSchedule"]);
    cluster.apply(&allowed).await?;
    cluster.edit_taints("a", |taints| taints.push(taint("theirs:NoSchedule"))).await?;
    cluster.wait_for_taints("a", &["theirs:NoSchedule", "seen:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_deletion_that_the_watch_missed_is_found_by_the_next_list() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "Applied").await?;
    let lag = block_watch(&cluster, "Machine");
    cluster.delete(&path_of(&machine("a", &[]))).await?;
    let mut expired = [Fault::Status(410)].into_iter();
    cluster.proxy.inject_faults(move |request| {
        (request.verb == "WATCH" && request.path.ends_with("/machines")).then(|| expired.next())?
    });
    cluster.proxy.disconnect_watches();
    lag.wait_for_request().await?;
    drop(lag);
    cluster.wait_for_taints("a", &[]).await.map(drop)
}

#[tokio::test]
async fn a_half_open_watch_is_replaced() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "Applied").await?;
    let now = std::time::Instant::now();
    let _dead =
        cluster.proxy.block_requests(move |request| request.matches("WATCH", "/nodes") && request.received_at < now);
    cluster.edit_taints("a", Vec::clear).await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_watch_that_always_opens_and_then_breaks_is_reported() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let mut controller = cluster.start_controller(&[]).await?;
    cluster.proxy.inject_faults(|request| request.matches("WATCH", "/machinepools").then_some(Fault::BrokenStream));
    cluster.proxy.disconnect_watches();
    controller.wait_for_log("cannot watch machinepools.taintsync.dev").await
}
