//! `--cluster-api=instead`.

use crate::harness::{cluster_api::*, *};

const INSTEAD: &str = "--cluster-api=instead";

async fn wait_for_declared_taints(management: &TestCluster, object: &Value, taints: &[&str]) -> Result<Value> {
    let pointer = if object["kind"] == "Machine" { "/spec/taints" } else { "/spec/template/spec/taints" };
    management
        .wait_for_object(&path_of(object), |object| {
            *object.pointer(pointer).unwrap_or(&Value::Null) == declared(taints)
        })
        .await
}

#[tokio::test]
async fn a_machine_uses_cluster_apis_annotation_and_unmanaged_fields_are_preserved() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let machine = management.apply(&capi_machine("a", &["deadly:NoExecute", "once boot:NoSchedule"])).await?;
    let theirs = json!({"type": "Ready", "status": "True", "reason": "Ready", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    management
        .patch(
            &format!("{}/status", path_of(&machine)),
            &json!({"status": {"phase": "Running", "conditions": [theirs]}}),
        )
        .await?;
    let unmanaged = capi_node("stranger", &["x:NoSchedule", CAPI_STARTUP_TAINT])
        .with(annotated(CAPI_MANAGED_TAINTS, "x:NoSchedule"));
    let unmanaged = workload.create(&unmanaged).await?;
    workload.create(&capi_node("a", &[CAPI_STARTUP_TAINT, OUTDATED])).await?;
    workload.run_pod(&pod("app", "app", "a")).await?;

    let _controller = management.start_controller(&[INSTEAD, "--initialization-window=0s"]).await?;
    management.wait_for_reason(&machine, "Applied").await?;
    let node = workload.wait_for_taints("a", &["deadly:NoExecute", "boot:NoSchedule"]).await?;
    assert_eq!(
        node["metadata"]["annotations"],
        json!({"cluster.x-k8s.io/machine": "a", CAPI_MANAGED_TAINTS: "deadly:NoExecute"})
    );
    let now = management.get(&path_of(&machine)).await?;
    assert_eq!(now["spec"], machine["spec"]);
    assert_eq!(
        now["status"],
        json!({"phase": "Running", "nodeRef": {"name": "a"}, "conditions": [theirs, condition(&now)]})
    );
    assert_eq!(workload.get_node("stranger").await?, unmanaged);
    Ok(())
}

#[tokio::test]
async fn a_template_is_copied_to_old_and_new_sets_and_their_machines_in_place() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let template = |taints| capi_group("MachineDeployment", "workers", taints).with(revision("2"));
    let deployment = management.apply(&template(&["first:NoSchedule"])).await?;
    let mut children = Vec::new();
    for (name, number) in [("old", "1"), ("new", "2")] {
        let set =
            capi_group("MachineSet", name, &["first:NoSchedule"]).with(owned_by(&deployment)).with(revision(number));
        let set = management.apply_as("capi-machinedeployment", &set).await?;
        let machine = management
            .apply_as("capi-machineset", &capi_machine(name, &["first:NoSchedule"]).with(owned_by(&set)))
            .await?;
        workload.create(&capi_node(name, &[CAPI_STARTUP_TAINT])).await?;
        children.extend([set, machine]);
    }
    management.apply_as("user", &capi_machine("new", &["own:NoSchedule"])).await?;
    // Removed before the controller first ran, so only managedFields shows that the entry was a copy.
    management.apply(&template(&["second=1:NoSchedule"])).await?;

    let _controller = management.start_controller(&[INSTEAD]).await?;
    for second in [&["second=1:NoSchedule"][..], &["second=2:NoSchedule"], &[]] {
        management.apply_and_wait(&template(second), "Applied").await?;
        let with_own = [&["own:NoSchedule"], second].concat();
        for (object, taints) in children.iter().zip([second, second, second, &with_own]) {
            assert_eq!(
                wait_for_declared_taints(&management, object, taints).await?["metadata"]["uid"],
                object["metadata"]["uid"]
            );
        }
        workload.wait_for_taints("old", &[second, &[OUTDATED]].concat()).await?;
        workload.wait_for_taints("new", &with_own).await?;
    }
    Ok(())
}

#[tokio::test]
async fn pools_work_and_the_startup_taint_is_lifted_even_with_the_gate_off() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let pool = capi_group("MachinePool", "p", &["gpu:NoSchedule"])
        .with(json!({"spec": {"providerIDList": [provider_id("a")]}}));
    workload.create(&capi_node("a", &[CAPI_STARTUP_TAINT])).await?;
    let controller = management.start_controller(&[INSTEAD, "--feature-gates=MachineTaintPropagation=false"]).await?;
    management.apply_and_wait(&pool, "FeatureDisabled").await?;
    assert_eq!(annotation(&workload.wait_for_taints("a", &[]).await?, CAPI_MANAGED_TAINTS), None);
    drop(controller);
    let _controller = management.start_controller(&[INSTEAD]).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_server_that_has_only_v1beta1_is_read_in_both_its_forms() -> Result<()> {
    let (management, workload) = (TestCluster::without_crds().await?, TestCluster::new().await?);
    for kind in ["Cluster", "Machine"] {
        management.apply_manifests(&minimal_crd(kind, "v1beta1").to_string()).await?;
    }
    let old = |object: Value| object.with(json!({"apiVersion": "cluster.x-k8s.io/v1beta1"}));
    let carried = capi_machine("carried", &["carried:NoSchedule"]).to_string();
    let machines = [
        capi_machine("field", &["field:NoSchedule"]),
        capi_machine("carried", &[]).with(annotated("cluster.x-k8s.io/conversion-data", carried)),
    ];
    management
        .apply_all([old(capi_cluster()), kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())])
        .await?;
    let _controller = management.start_controller(&[INSTEAD]).await?;
    for machine in machines.map(old) {
        let node = name(&machine);
        workload.create(&capi_node(node, &[])).await?;
        management.apply_and_wait(&machine, "Applied").await?;
        assert_eq!(workload.get_taints(node).await?, [format!("{node}:NoSchedule")]);
        let status = management.get(&path_of(&machine)).await?["status"].take();
        assert_eq!((&status["nodeRef"]["kind"], &status["conditions"]), (&json!("Node"), &Value::Null));
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs TAINTSYNC_REFERENCE"]
async fn reference_every_recorded_node_gets_the_same_result_and_is_not_written_again() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let cases = read_reference_cases("propagation.jsonl")?;
    assert_eq!(cases.len(), 400);
    let state_of = |node: &Value| json!({"taints": node["spec"]["taints"].as_array().unwrap_or(&Vec::new()), "ledger": annotation(node, CAPI_MANAGED_TAINTS)});
    for (index, case) in cases.iter().enumerate() {
        let name = format!("case-{index:03}");
        let taints = Some(&case["declared"]).filter(|taints| **taints != json!([]));
        management.create(&capi_machine(&name, &[]).with(json!({"spec": {"taints": taints}}))).await?;
    }
    for start in ["before", "after"] {
        workload.delete(NODES).await?;
        for (index, case) in cases.iter().enumerate() {
            let node = capi_node(&format!("case-{index:03}"), &[])
                .with(annotated(CAPI_MANAGED_TAINTS, case[start]["ledger"].clone()));
            workload.create(&node.with(json!({"spec": {"taints": case[start]["taints"]}}))).await?;
        }
        let request_offset = workload.request_count();
        let _controller = management.start_controller(&[INSTEAD]).await?;
        for (index, case) in cases.iter().enumerate() {
            workload
                .wait_for_object(&node_path(&format!("case-{index:03}")), |node| state_of(node) == case["after"])
                .await?;
        }
        management.apply(&capi_machine(start, &["last:NoSchedule"])).await?;
        workload.create(&capi_node(start, &[])).await?;
        workload.wait_for_event(start, "TaintsChanged").await?;
        workload.delete(&node_path(start)).await?;
        for (node, case) in workload.list(NODES).await?.iter().zip(&cases) {
            assert_eq!(state_of(node), case["after"], "{}", name(node));
        }
        assert_eq!(
            workload.writes_since(request_offset).iter().any(|write| write.contains("case-")),
            start == "before"
        );
    }
    Ok(())
}
