//! Where the scheduler places the controller, and the chart values for its Pods.

use std::collections::BTreeSet;

use super::*;

#[tokio::test]
async fn the_controller_runs_on_a_new_control_plane_node_leaves_an_unreachable_one_and_avoids_a_cordoned_one()
-> Result<()> {
    let cluster = start_restricted_cluster().await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::default()).await?;
    let host = |name, taints| node(name, taints).with(labelled("kubernetes.io/hostname", name));
    let cloud = "node.cloudprovider.kubernetes.io/uninitialized=true:NoSchedule";
    let first_taints = [CONTROL_PLANE, STARTUP, cloud];
    let cordoned = host("cordoned", &[]).with(json!({"spec": {"unschedulable": true}}));
    cluster.apply_all([host("first", &first_taints), host("reserved", &["team=ml:NoSchedule"]), cordoned]).await?;
    let history = History::record(&cluster, "/api/v1/pods").await?;
    let wait_until_on = async |node: &str, count| {
        cluster.wait_for_pods("controller", count, |pod| is_ready(pod) && node_of(pod) == node).await
    };

    install_chart(&cluster, &["--set=podLabels.app=controller"]).await?;
    wait_until_on("first", 2).await?;

    cluster.create(&host("second", &[STARTUP, DRAINING, "deadly:NoExecute"])).await?;
    // The node lifecycle controller sets the unreachable taints for this condition.
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    cluster.patch(&format!("{}/status", node_path("first")), &silent).await?;
    wait_until_on("second", 2).await?;

    // The replicas prefer different Nodes, so one would have taken any other that it could.
    let pods = history.get_events().await?;
    let bound = pods.iter().map(|event| &event["object"]).filter(|pod| !node_of(pod).is_empty());
    let bindings: BTreeSet<_> = bound.map(|pod| (node_of(pod), name(pod))).collect();
    assert_eq!(bindings.iter().map(|binding| binding.0).collect::<Vec<_>>(), ["first", "first", "second", "second"]);

    cluster.delete(&node_path("second")).await?;
    install_chart(&cluster, &["--reuse-values", "--set=tolerations[0].key=team,tolerations[0].operator=Exists"])
        .await?;
    wait_until_on("reserved", 2).await.map(drop)
}

#[tokio::test]
async fn the_standard_chart_values_are_rendered_into_the_pod() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let digest = format!("sha256:{}", "0".repeat(64));
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "Exists"}]});
    let nodes = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"});
    let values = json!({
        "image": {"tag": "7", "digest": digest, "pullPolicy": "Never"},
        "podLabels": {"team": "true", "app.kubernetes.io/name": "would break the selector"},
        "podAnnotations": {"note": "a: {{ b }}"},
        "env": [{"name": "RUST_LOG", "value": "debug"}],
        "affinity": {"nodeAffinity": nodes},
        "topologySpreadConstraints": [spread],
        "hostNetwork": true,
        "ports": {"metrics": 18080},
    });
    let file = cluster.control_plane().directory.write("values.json", values.to_string())?;
    install_chart(&cluster, &["--create-namespace", &format!("--values={}", file.display())]).await?;

    let deployment = cluster.get(DEPLOYMENT).await?;
    let (selector, template) = (&deployment["spec"]["selector"], &deployment["spec"]["template"]);
    let (pod, container) = (&template["spec"], &template["spec"]["containers"][0]);
    assert_eq!(template["metadata"]["labels"], selector["matchLabels"].clone().with(json!({"team": "true"})));
    assert_eq!(template["metadata"]["annotations"], values["podAnnotations"]);
    assert_eq!(container["image"], format!("none:7@{digest}"));
    assert_eq!((&container["imagePullPolicy"], &container["env"]), (&json!("Never"), &values["env"]));
    assert_eq!(pod["affinity"]["nodeAffinity"], nodes);
    assert!(pod["affinity"]["podAntiAffinity"].is_object());
    assert_eq!(pod["topologySpreadConstraints"][0], spread.with(json!({"labelSelector": selector})));
    assert_eq!((&pod["hostNetwork"], &pod["dnsPolicy"]), (&json!(true), &json!("ClusterFirstWithHostNet")));
    assert_eq!(container["ports"][1]["containerPort"], 18080);
    assert_contains(&container["args"].to_string(), "--diagnostics-address=:18080");

    for (value, error_text) in
        [("image.digest=latest", "/image/digest"), ("podLabels.n=1", "/podLabels/n"), ("toleration=x", "toleration")]
    {
        let arguments = ["template", &deploy_path("chart"), "--set=image.repository=none", "--set", value];
        assert_contains(&run_helm(&cluster, &arguments).await?.stderr, error_text);
    }
    Ok(())
}
