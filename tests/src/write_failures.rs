//! No content of a Node makes it unwritable, and a write that keeps failing is reported and backs off.

use taintsync_api::names::{DECLARED_BY, SET_ONCE, TALOS_OWNED_TAINTS};

use crate::harness::{cluster_api::CAPI_MANAGED_TAINTS, *};

#[tokio::test]
async fn a_node_is_written_whatever_characters_its_annotations_contain() -> Result<()> {
    let cluster = TestCluster::new().await?;
    // The API server compares a patch's `test` with Go's JSON encoding of the Node, which escapes these differently.
    let texts = [r#"["a&b"]"#, "<a>", "a\u{2028}b\u{2029}", "\u{8}\u{c}\u{1}\u{7f}\n", "é😀\\u0026\"/", ""];
    let annotation_keys = [TALOS_OWNED_TAINTS, CAPI_MANAGED_TAINTS, MANAGED_TAINTS, SET_ONCE, DECLARED_BY];
    let cases: Vec<_> = annotation_keys.into_iter().flat_map(|record| texts.map(|text| (record, text))).collect();
    let nodes = cases.iter().enumerate().map(|(index, (record, text))| {
        pooled_node(&format!("n{index}"), "p", &["theirs:NoSchedule"]).with(annotated(record, *text))
    });
    cluster.create_many(nodes).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply(&pool("p", &["gpu:NoSchedule"])).await?;

    wait_until("the pool is Applied", async || {
        let writes = cluster.requests_since(0, "PATCH", NODES).len();
        assert!(writes <= 3 * cases.len(), "{writes} writes for {} Nodes", cases.len());
        cluster.get(&path_of(&pool("p", &[]))).await.and_then(|pool| {
            ensure!(reason(&pool) == Some("Applied") && pool["status"]["upToDateNodes"] == cases.len());
            Ok(())
        })
    })
    .await?;
    for (index, (record, text)) in cases.into_iter().enumerate() {
        let node = cluster.get_node(&format!("n{index}")).await?;
        assert_eq!(taints_of(&node), ["theirs:NoSchedule", "gpu:NoSchedule"], "{record}: {text:?}");
        if [TALOS_OWNED_TAINTS, CAPI_MANAGED_TAINTS].contains(&record) {
            assert_eq!(annotation(&node, record), Some(text));
        }
    }
    Ok(())
}

#[tokio::test]
async fn every_failing_write_backs_off_is_reported_and_delays_no_other_node() -> Result<()> {
    const FAULTS: [(&str, Fault); 6] = [
        ("failed-test", Fault::FailedTest),
        ("not-found", Fault::Status(404)),
        ("conflict", Fault::Status(409)),
        ("broken", Fault::Status(500)),
        ("denied", Fault::Denied(429)),
        ("dropped", Fault::DropRequest),
    ];
    let cluster = TestCluster::new().await?;
    cluster.proxy.inject_faults(|request| {
        FAULTS.into_iter().find(|(node, _)| request.matches("PATCH", &node_path(node))).map(|(_, fault)| fault)
    });
    let controller = cluster.start_controller(&[]).await?;
    for (name, _) in FAULTS {
        cluster.apply_all([node(name, &[]), machine(name, &["gpu:NoSchedule"])]).await?;
    }
    for (name, _) in FAULTS {
        wait_until(&format!("the write failure on Node {name} is reported"), async || {
            let writes = cluster.requests_since(0, "PATCH", &node_path(name)).len();
            assert!(writes <= 30, "{writes} writes to Node {name}");
            let machine = cluster.get(&path_of(&machine(name, &[]))).await?;
            let is_reported = matches!(reason(&machine), Some("WriteRefused" | "Contested" | "ClusterUnreachable"));
            ensure!(is_reported, "it says {}", condition(&machine));
            ensure!(
                controller.log().lines().any(|line| line.contains("WARN") && line.contains(name)),
                "not in the log"
            );
            Ok(())
        })
        .await?;
    }
    cluster.wait_until_idle().await?;
    cluster.proxy.clear_faults();
    cluster.wait_for_all_reasons("machines", "Applied").await
}

#[tokio::test]
async fn an_event_that_cannot_be_written_is_logged() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.proxy.inject_faults(|request| request.matches("POST", "/events").then_some(Fault::Denied(403)));
    let mut controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "Applied").await?;
    controller.wait_for_log("denied the request").await
}

#[tokio::test]
async fn a_node_with_many_taints_is_written_although_it_changes_meanwhile() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let list = |value| {
        (0..20)
            .map(|index| format!("k{index}={}:NoSchedule", if index == 7 { value } else { "same" }))
            .collect::<Vec<_>>()
    };
    let [old, new] = ["old", "new"].map(list);
    let [old, new] = [&old, &new].map(|list| list.iter().map(String::as_str).collect::<Vec<_>>());
    cluster.create(&node("a", &["first:NoSchedule"])).await?;
    cluster.apply_and_wait(&machine("a", &old), "Applied").await?;

    let write = cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/a"));
    cluster.apply(&machine("a", &new)).await?;
    write.wait_for_request().await?;
    cluster.edit_taints("a", |taints| drop(taints.remove(0))).await?;
    drop(write);
    cluster.wait_for_taints("a", &new).await.map(drop)
}
