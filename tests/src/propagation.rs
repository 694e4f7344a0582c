//! A Machine's taints are propagated to its Node, and unmanaged taints are preserved.

use crate::harness::*;

#[tokio::test]
async fn a_machine_sets_changes_and_removes_its_taints_and_reports_them() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&node("a", &["theirs=1:NoSchedule"])).await?;
    let controller = cluster.start_controller(&[]).await?;

    let first = machine("a", &["z=1:NoSchedule", "gpu:PreferNoSchedule"]);
    cluster.apply_and_wait(&first, "Applied").await?;
    let node = cluster.get_node("a").await?;
    assert_eq!(taints_of(&node), ["theirs=1:NoSchedule", "z=1:NoSchedule", "gpu:PreferNoSchedule"]);
    assert_eq!(annotation(&node, MANAGED_TAINTS), Some("gpu:PreferNoSchedule,z:NoSchedule"));
    assert_eq!(annotation(&node, OWNER), Some("default"));
    let status = cluster.get(&path_of(&first)).await?["status"].take();
    assert_eq!(status["nodeRef"], json!({"name": "a"}));
    assert_eq!(status["observedGeneration"], 1);
    assert_eq!(
        status["taints"][0],
        json!({"key": "z", "value": "1", "effect": "NoSchedule", "propagation": "Always", "from": "Machine/a"})
    );
    assert_eq!(
        cluster.wait_for_event("a", "TaintsChanged").await?,
        "Normal Machine/a: + z=1:NoSchedule, + gpu:PreferNoSchedule"
    );

    cluster.apply_and_wait(&machine("a", &["z=2:NoSchedule"]), "Applied").await?;
    assert_eq!(cluster.get_taints("a").await?, ["theirs=1:NoSchedule", "z=2:NoSchedule"]);

    cluster.delete(&path_of(&first)).await?;
    let node = cluster.wait_for_taints("a", &["theirs=1:NoSchedule"]).await?;
    assert_eq!((annotation(&node, MANAGED_TAINTS), annotation(&node, OWNER)), (Some(""), None));
    wait_until_true("the last change is logged", async || controller.log().contains("- z=2:NoSchedule")).await?;
    assert_eq!(controller.log().lines().count(), 4, "one line when ready, and one per change:\n{}", controller.log());
    Ok(())
}

#[tokio::test]
async fn a_taint_that_is_removed_or_edited_manually_is_restored() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu=1:NoSchedule"]), "Applied").await?;
    cluster.edit_taints("a", Vec::clear).await?;
    cluster.wait_for_taints("a", &["gpu=1:NoSchedule"]).await?;
    cluster.edit_taints("a", |taints| taints[0]["value"] = "2".into()).await?;
    cluster.wait_for_taints("a", &["gpu=1:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_concurrent_change_is_preserved_and_the_write_is_retried() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([node("adds", &[]), node("removes", &["theirs:NoSchedule"])]).await?;
    cluster.wait_until_idle().await?;
    // With the watch blocked too, only the patch's precondition can preserve the concurrent change.
    let _watch = cluster.proxy.block_requests(|request| request.matches("WATCH", "/nodes"));
    for (name, theirs) in [("adds", &["theirs:NoSchedule"][..]), ("removes", &[])] {
        let write = cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/"));
        cluster.apply(&machine(name, &["ours:NoSchedule"])).await?;
        write.wait_for_request().await?;
        cluster.edit_taints(name, |taints| *taints = theirs.iter().map(|text| taint(text)).collect()).await?;
        drop(write);
        cluster.wait_for_taints(name, &[theirs, &["ours:NoSchedule"]].concat()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_kubelets_status_update_does_not_fail_the_patch() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&node("a", &[])).await?;
    let _controller = cluster.start_controller(&[]).await?;
    let write = cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/"));
    cluster.apply(&machine("a", &["ours:NoSchedule"])).await?;
    write.wait_for_request().await?;
    cluster.patch("/api/v1/nodes/a/status", &json!({"status": {"nodeInfo": {"bootID": "new"}}})).await?;
    drop(write);
    cluster.wait_for_taints("a", &["ours:NoSchedule"]).await?;
    assert_eq!(cluster.proxy.requests().iter().filter(|request| request.matches("PATCH", "/nodes/")).count(), 1);
    Ok(())
}

#[tokio::test]
async fn declarations_deleted_while_the_controller_was_down_remove_only_managed_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    for name in ["emptied", "deleted"] {
        cluster.create(&node(name, &["theirs:NoSchedule"])).await?;
        cluster.apply_and_wait(&machine(name, &["ours:NoSchedule"]), "Applied").await?;
    }
    drop(controller);
    cluster.apply(&machine("emptied", &[])).await?;
    cluster.delete(&path_of(&machine("deleted", &[]))).await?;
    let _controller = cluster.start_controller(&[]).await?;
    for name in ["emptied", "deleted"] {
        cluster.wait_for_taints(name, &["theirs:NoSchedule"]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn of_two_effects_of_one_key_only_the_dropped_one_is_removed() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    for taints in [&["k:NoSchedule", "k:NoExecute"][..], &["k:NoExecute"]] {
        cluster.apply_and_wait(&machine("a", taints), "Applied").await?;
        assert_eq!(cluster.get_taints("a").await?, taints);
    }
    Ok(())
}

#[tokio::test]
async fn time_added_and_an_empty_value_cause_no_diff_and_are_preserved() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let copy = json!({"key": "k", "value": "", "effect": "NoExecute", "timeAdded": "2026-06-01T12:00:00Z"});
    cluster.create(&node("a", &[]).with(json!({"spec": {"taints": [copy]}}))).await?;
    cluster.apply_and_wait(&machine("a", &["k:NoExecute", "other:NoSchedule"]), "Applied").await?;
    let node = cluster.get_node("a").await?;
    assert_eq!(node["spec"]["taints"], json!([copy.with(json!({"value": null})), taint("other:NoSchedule")]));
    assert_eq!(annotation(&node, MANAGED_TAINTS), Some("k:NoExecute,other:NoSchedule"));
    Ok(())
}

#[tokio::test]
async fn applying_again_or_restarting_writes_nothing() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    let (machine, pool) =
        (machine("a", &["gpu:NoSchedule", "once boot:NoSchedule"]), pool("p", &["team=ml:NoExecute"]));
    cluster
        .apply_all([
            pool.clone(),
            machine.clone(),
            pooled_node("a", "p", &[STARTUP]),
            node("uncovered", &["theirs:NoSchedule"]),
        ])
        .await?;
    cluster.wait_for_reason(&machine, "Applied").await?;
    cluster
        .wait_for_object(&path_of(&pool), |now| reason(now) == Some("Applied") && now["status"]["upToDateNodes"] == 1)
        .await?;
    cluster.wait_until_idle().await?;
    let (request_offset, stored) = (cluster.request_count(), cluster.get(&path_of(&machine)).await?);
    cluster.apply_all([machine.clone(), machine.clone(), pool]).await?;
    cluster.assert_no_writes_since(request_offset).await?;
    drop(controller);
    let _controller = cluster.start_controller(&[]).await?;
    cluster.assert_no_writes_since(request_offset).await?;
    assert_eq!(cluster.get(&path_of(&machine)).await?, stored);
    assert_eq!(stored["spec"], machine["spec"]);
    assert_eq!(annotation(&cluster.get_node("uncovered").await?, MANAGED_TAINTS), None);
    Ok(())
}

#[tokio::test]
async fn a_corrupt_managed_taints_annotation_is_repaired_and_removes_no_kubernetes_taint() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let managed_taints = "???,, old:NoSchedule ,theirs:Bogus,node.kubernetes.io/unreachable:NoExecute";
    cluster.apply(&machine("a", &["new:NoSchedule"])).await?;
    let taints = ["node.kubernetes.io/unreachable:NoExecute", "old:NoSchedule", "theirs:NoSchedule"];
    cluster.create(&node("a", &taints).with(annotated(MANAGED_TAINTS, managed_taints))).await?;
    let node = cluster.wait_for_taints("a", &[taints[0], taints[2], "new:NoSchedule"]).await?;
    assert_eq!(annotation(&node, MANAGED_TAINTS), Some("new:NoSchedule"));
    Ok(())
}

#[tokio::test]
async fn a_node_whose_writes_are_rejected_backs_off_while_the_others_converge() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    cluster.apply_all(["frozen", "other"].map(|name| pooled_node(name, "p", &[]))).await?;
    let admission = |kind, spec| object("admissionregistration.k8s.io/v1", kind, "freeze").with(json!({"spec": spec}));
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]});
    let validation = json!({"expression": "object.metadata.name != 'frozen'", "message": "change freeze until Monday"});
    let binding =
        admission("ValidatingAdmissionPolicyBinding", json!({"policyName": "freeze", "validationActions": ["Deny"]}));
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    cluster.apply_all([admission("ValidatingAdmissionPolicy", policy), binding.clone()]).await?;
    wait_until_true("the policy is enforced", async || cluster.patch(&node_path("frozen"), &json!({})).await.is_err())
        .await?;

    let _controller = cluster.start_controller(&[]).await?;
    let message = cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "WriteRefused").await?;
    assert_contains(&message, "Node frozen");
    assert_contains(&message, "change freeze until Monday");
    cluster.wait_for_taints("other", &["gpu:NoSchedule"]).await?;
    let tries = wait_until("five attempts were made", async || {
        let tries: Vec<_> =
            cluster.proxy.requests().into_iter().filter(|request| request.matches("PATCH", "/nodes/frozen")).collect();
        ensure!(tries.len() >= 5);
        Ok(tries)
    });
    let tries = tries.await?;
    // The fourth delay is 800 ms, less at most 20% of jitter. The third is at most 400 ms.
    assert!((tries[4].received_at - tries[3].received_at).as_millis() >= 640, "each backoff doubles");

    cluster.delete(&path_of(&binding)).await?;
    cluster.wait_for_reason(&pool("p", &[]), "Applied").await.map(drop)
}

#[tokio::test]
async fn a_429_pauses_writes_for_its_retry_after() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&["--max-in-flight=1"]).await?;
    cluster.apply_all(["a", "b"].map(|name| pooled_node(name, "p", &[]))).await?;
    let mut rejections = [Fault::Status(429)].into_iter();
    cluster.proxy.inject_faults(move |request| request.matches("PATCH", "/nodes/").then(|| rejections.next())?);
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    let writes: Vec<_> =
        cluster.proxy.requests().into_iter().filter(|request| request.matches("PATCH", "/nodes/")).collect();
    assert!((writes[1].received_at - writes[0].received_at).as_millis() >= 1000, "Retry-After is one second");
    Ok(())
}
