//! `plan`, `explain`, `status` and `import --from-nodes`.

mod explain;
mod gate;
mod orphans;
mod status;

use std::collections::BTreeSet;

use crate::harness::{cluster_api::*, *};

async fn run_plan(cluster: &TestCluster, flags: &[&str], objects: &[Value]) -> Result<CommandOutput> {
    cluster.run_taintsync(&[&["plan", "-f", "-"], flags].concat(), &serde_saphyr::to_string_multiple(objects)?).await
}

/// A report with its lines joined, so that a phrase is found wherever it was wrapped.
fn join_lines(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Runs a command that must succeed, and returns its report as one line.
async fn run_report(cluster: &TestCluster, arguments: &[&str]) -> Result<String> {
    Ok(join_lines(&cluster.run_taintsync(arguments, "").await?.assert_success()))
}

/// Starts `status --watch`.
fn start_status_watch(cluster: &TestCluster, arguments: &[&str]) -> Result<Process> {
    let mut command = taintsync(&["status", "--watch"]);
    Process::start(
        command.args(arguments).env("KUBECONFIG", cluster.write_proxied_kubeconfig()?),
        cluster.control_plane().directory.unique_path("log"),
    )
}

/// A Deployment that represents the installed controller, with `flags`. It has no Pods.
fn controller_deployment(name: &str, flags: &[&str]) -> Value {
    let container = json!({"name": "taintsync", "image": "none", "args": ([&["run"], flags].concat())});
    deployment(name, 0)
        .with(labelled("app.kubernetes.io/name", "taintsync"))
        .with(in_template(json!({"spec": {"containers": [container]}})))
}

fn with_rollout(declaration: Value, strategy: &str) -> Value {
    declaration.with(json!({"spec": {"rollout": {"strategy": strategy}}}))
}

#[track_caller]
fn assert_80_columns(text: String) -> String {
    assert!(text.lines().all(|line| line.chars().count() <= 80) && !text.contains('\x1b'), "{text}");
    text
}

fn timed(name: &str, node: &str) -> Value {
    pod(name, "batch", node)
        .with(json!({"spec": {"tolerations": [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}]}}))
}

#[tokio::test]
async fn applying_a_plan_does_exactly_what_it_described() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (controller, _manager) =
        (cluster.start_controller(&[]).await?, cluster.control_plane().start_eviction_controllers()?);
    cluster
        .apply_all((1..=3).map(|index| pooled_node(&format!("gpu-{index}"), "gpu", &["theirs:PreferNoSchedule"])))
        .await?;
    cluster.apply_all([node("edge", &[]), node("spare", &[]), pdb("db", 1)]).await?;
    let quick = json!({"spec": {"terminationGracePeriodSeconds": 1}});
    let tolerant = pod("trainer", "ml", "gpu-3").with(json!({"spec": {"tolerations": [{"operator": "Exists"}]}}));
    for pod in [
        pod("web-1", "web", "gpu-1"),
        pod("web-2", "web", "gpu-2"),
        timed("job", "gpu-2"),
        tolerant,
        pod("db-0", "db", "edge"),
    ] {
        cluster.run_pod(&pod.with(quick.clone())).await?;
    }
    cluster.apply_and_wait(&pool("gpu", &["gpu=a:NoSchedule", "old:NoSchedule"]), "Applied").await?;
    drop(controller);

    let files = [
        with_rollout(pool("gpu", &["gpu=b:NoSchedule", "team=ml:NoExecute"]), "BudgetsOnly"),
        with_rollout(machine("edge", &["repair:NoExecute"]), "Immediate"),
        machine("typo", &[]),
    ];
    let (request_offset, nodes) = (cluster.request_count(), cluster.list(NODES).await?);
    let text = run_plan(&cluster, &[], &files).await?;
    assert_eq!(text.code, 1);
    insta::assert_snapshot!(assert_80_columns(text.stdout));
    let json = run_plan(&cluster, &["-o", "json"], &files).await?.stdout;
    insta::assert_snapshot!(json);
    assert!(
        !cluster.proxy.requests()[request_offset..]
            .iter()
            .any(|request| request.is_write() && !request.path.contains("/events"))
    );

    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all(files.clone()).await?;
    for file in &files[..2] {
        cluster.wait_for_reason(file, "Applied").await?;
    }
    // Kubernetes' taint eviction controller deletes this Pod.
    cluster.wait_for_object(&path_of(&pod("db-0", "", "")), is_terminating).await?;
    let described = json.parse::<Value>()?["clusters"][0]["nodes"].take();
    let mut evicted = BTreeSet::new();
    for node in nodes {
        let mut expected = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
        for planned in described.as_array().unwrap().iter().filter(|planned| planned["name"] == name(&node)) {
            for change in planned["changes"].as_array().unwrap() {
                expected.retain(|taint| (&taint["key"], &taint["effect"]) != (&change["key"], &change["effect"]));
                expected.extend((change["action"] != "remove").then(|| {
                    change.clone().with(json!({"action": null, "was": null, "from": null, "underWay": null}))
                }));
            }
            evicted.extend(planned["pods"].as_array().unwrap().iter().map(|pod| pod["name"].to_string()));
        }
        assert_eq!(
            cluster.get_node(name(&node)).await?["spec"]["taints"].as_array().cloned().unwrap_or_default(),
            expected
        );
    }
    let pods = cluster.list("/api/v1/pods").await?;
    let gone = pods.iter().filter(|pod| is_terminating(pod));
    assert_eq!(gone.map(|pod| pod["metadata"]["name"].to_string()).collect::<BTreeSet<_>>(), evicted);
    assert_eq!(
        run_plan(&cluster, &[], &files).await?.assert_success().lines().last(),
        Some("Plan: no taint changes on 5 Nodes.")
    );
    Ok(())
}

#[tokio::test]
async fn plan_works_without_the_crds_truncates_its_output_and_reports_ignored_files() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    cluster.apply_all((0..60).map(|index| pooled_node(&format!("worker-{index:02}.example.com"), "p", &[]))).await?;
    cluster
        .apply_all(
            (0..60).map(|index| pod(&format!("web-{index:02}"), "web", &format!("worker-{index:02}.example.com"))),
        )
        .await?;
    insta::assert_snapshot!(assert_80_columns(
        run_plan(&cluster, &[], &[pool("p", &["deadly:NoExecute"])]).await?.stdout
    ));
    for (object, expected) in [
        (pool("p", &["gpu:NoSchedule"]).with(in_namespace("other")), "--trusted-namespace=other"),
        (pool("p", &["gpu:Never"]), "spec.template.spec.taints[0].effect"),
        (capi_machine("a", &["gpu:NoSchedule"]), "pass --cluster-api"),
        (machine("a", &[]).with(json!({"spec": {"clusterName": "prod"}})), "there is no Secret prod-kubeconfig"),
    ] {
        let output = run_plan(&cluster, &[], &[object]).await?;
        assert_eq!((output.code, &*output.stdout), (2, ""));
        assert_contains(&output.stderr, expected);
    }
    let twice = run_plan(&cluster, &[], &[pool("p", &["a:NoSchedule"]), pool("p", &["b:NoSchedule"])]).await?;
    assert_contains(&twice.stderr, "has another MachinePool with this name");
    let watch = cluster.run_taintsync(&["status", "--watch"], "").await?;
    assert_eq!(watch.code, 1);
    assert_contains(&watch.stderr, "there is no declaration to watch");
    Ok(())
}

#[tokio::test]
async fn the_reports_work_for_a_workload_cluster_in_each_mode() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    workload.create(&capi_node("a", &[])).await?;
    let deployment = management.apply(&capi_group("MachineDeployment", "workers", &[])).await?;
    let set = management.apply(&capi_group("MachineSet", "set", &[]).with(owned_by(&deployment))).await?;
    let member =
        capi_machine("a", &[]).with(owned_by(&set)).with(labelled("cluster.x-k8s.io/deployment-name", "workers"));
    management.apply(&member).await?;
    let text = annotated("taintsync.dev/taints", "beside:NoSchedule");
    let ours = machine("a", &["off:NoSchedule"]).with(json!({"spec": {"clusterName": CLUSTER_NAME}}));
    let (annotating, declaring) = (
        capi_group("MachineDeployment", "workers", &[]).with(json!({"spec": {"template": text}})),
        capi_group("MachineDeployment", "workers", &["instead:NoSchedule"]),
    );
    for (mode, file, stored) in [
        ("beside", annotating, member.with(text)),
        ("instead", declaring.clone(), declaring),
        ("off", ours.clone(), ours),
    ] {
        let flag = format!("--cluster-api={mode}");
        assert_contains(
            &run_plan(&management, &[&flag], &[file]).await?.stdout,
            &format!("Cluster default/prod\n\n1 Node: a\n+ {mode}:NoSchedule  ["),
        );
        management.apply(&stored).await?;
        let explained: Value = management
            .run_taintsync(&["explain", "a", "--cluster=prod", &flag, "-o", "json"], "")
            .await?
            .assert_success()
            .parse()?;
        assert_eq!(explained["missing"][0]["key"], mode);
    }
    assert_contains(
        &management.run_taintsync(&["status", "--cluster-api=beside"], "").await?.assert_success(),
        "0/1    RollingOut",
    );
    Ok(())
}

#[tokio::test]
async fn explain_shows_each_taints_manager_missing_taints_and_untolerated_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&["--initialization-window=0s"]).await?;
    let taints = ["node.kubernetes.io/memory-pressure:NoSchedule", "theirs:PreferNoSchedule", "capi=old:NoSchedule"];
    cluster
        .create(&pooled_node("gpu-1", "gpu", &taints).with(annotated(CAPI_MANAGED_TAINTS, "capi:NoSchedule")))
        .await?;
    cluster.apply_all([timed("job", ""), node("other", &[]), machine("other", &[])]).await?;
    cluster
        .apply_and_wait(
            &machine("gpu-1", &["gpu:NoSchedule", "capi=new:NoSchedule", "once driver:NoSchedule"]),
            "OwnedByOther",
        )
        .await?;
    cluster.wait_for_object(&node_path("gpu-1"), |node| has_taint(node, "gpu:NoSchedule")).await?;
    cluster.apply_and_wait(&pool("gpu", &["team=ml:NoExecute"]), "Applied").await?;
    let request_offset = cluster.request_count();
    let arguments = ["explain", "gpu-1", "--pod=default/job", "--initialization-window=0s"];
    insta::assert_snapshot!(assert_80_columns(cluster.run_taintsync(&arguments, "").await?.assert_success()));
    insta::assert_snapshot!(
        cluster.run_taintsync(&[&arguments[..], &["-o=json"]].concat(), "").await?.assert_success()
    );
    let is_whole_list = |request: &&RecordedRequest| {
        request.verb == "GET"
            && ["/nodes", "/pods", "/machines"].iter().any(|end| request.path.ends_with(end))
            && !request.query.contains("fieldSelector")
    };
    // On such a server, each of the two commands has to list the Machines.
    let expected = if cluster.lacks_selectable_fields().await? { 2 } else { 0 };
    assert_eq!(cluster.proxy.requests()[request_offset..].iter().filter(is_whole_list).count(), expected);
    cluster.create(&node("new", &[STARTUP])).await?;
    assert_contains(
        &cluster.run_taintsync(&["explain", "new"], "").await?.assert_success(),
        "the startup taint stays until a Machine",
    );
    assert_contains(&cluster.run_taintsync(&["explain", "absent"], "").await?.stderr, "there is no Node absent");
    Ok(())
}

#[tokio::test]
async fn status_groups_equal_rows_escapes_control_characters_and_follows_a_rollout() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    for name in (0..12).map(|index| format!("node-{index:02}")) {
        cluster.create(&pooled_node(&name, "p", &[])).await?;
        cluster.apply_and_wait(&machine(&name, &["gpu:NoSchedule"]), "Applied").await?;
    }
    let hostile = machine("hostile", &[]).with(json!({"spec": {"nodeName": "\x1b[2J\u{9b}x"}}));
    cluster.create(&hostile).await?;
    cluster.wait_for_reason(&hostile, "WaitingForNode").await?;
    let app = cluster.run_pod(&pod("app", "app", "node-03")).await?;
    cluster.apply(&with_rollout(pool("p", &["deadly:NoExecute"]), "BudgetsOnly")).await?;
    for object in [pool("p", &[]), machine("node-03", &[])] {
        cluster
            .wait_for_object(&path_of(&object), |object| condition(object).to_string().contains("to terminate"))
            .await?;
    }
    insta::assert_snapshot!(assert_80_columns(cluster.run_taintsync(&["status"], "").await?.assert_success()));
    let json = cluster.run_taintsync(&["status", "-o", "json"], "").await?.assert_success();
    assert!(!json.contains('\u{9b}') && json.parse::<Value>()?["declarations"].as_array().unwrap().len() == 14);

    cluster.delete(&path_of(&hostile)).await?;
    let mut watch = start_status_watch(&cluster, &[])?;
    watch.wait_for_log("11/12 MachinePool/p: Node node-03 is draining").await?;
    cluster.delete(&path_of(&app)).await?;
    assert!(watch.wait_for_exit().await?.success());
    assert_contains(&watch.log(), "13 of 13 declarations applied.");
    Ok(())
}

#[tokio::test]
async fn applying_an_import_from_the_nodes_changes_no_taint() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let talos =
        annotated("talos.dev/owned-taints", r#"["talos"]"#).with(labelled("node-role.kubernetes.io/control-plane", ""));
    cluster
        .create(
            &node("cp", &["talos:NoSchedule", "node-role.kubernetes.io/control-plane:NoSchedule", "z=true:NoExecute"])
                .with(talos),
        )
        .await?;
    cluster
        .create(&node(
            "worker",
            &[
                "node.kubernetes.io/unreachable:NoExecute",
                "b=1.10:NoSchedule",
                "ToBeDeletedByClusterAutoscaler=1:NoSchedule",
                "a:PreferNoSchedule",
            ],
        ))
        .await?;
    cluster.apply_all([node("new", &[STARTUP, "x:NoSchedule"]), node("plain", &[])]).await?;
    let history = History::record(&cluster, NODES).await?;
    let output = cluster.run_taintsync(&["import", "--from-nodes"], "").await?;
    insta::assert_snapshot!(format!("{}{}", output.stderr, output.stdout));

    let _controller = cluster.start_controller(&[]).await?;
    cluster.run_kubectl(&["apply", "-f", "-"], &output.stdout).await?.assert_success();
    cluster.run_kubectl(&["wait", "--for=condition=TaintsApplied", "-f", "-"], &output.stdout).await?.assert_success();
    for name in ["cp", "worker", "new", "plain"] {
        assert_eq!(history.get_taint_lists(name).await?.len(), 1, "{name}");
    }
    Ok(())
}
