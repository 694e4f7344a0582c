//! `plan` as a gate for pull requests.

use super::*;

const ALL_GATES: &str = "--fail-on=evictions,blocked,downtime,no-open-nodes";

/// The gates that some files fail.
async fn failed_gates(cluster: &TestCluster, flags: &[&str], files: &[Value]) -> Result<Vec<String>> {
    let output = run_plan(cluster, &[flags, &[ALL_GATES, "-o=json"]].concat(), files).await?;
    let failures = output.stdout.parse::<Value>().with_context(|| output.stderr.clone())?["failures"].take();
    let gates: Vec<_> = failures.as_array().unwrap().iter().map(|each| each["gate"].as_str().unwrap().into()).collect();
    assert_eq!(output.code == 3, !gates.is_empty());
    Ok(gates)
}

fn for_nodes_of(pool: &str) -> Value {
    json!({"spec": {"nodeSelector": {"matchLabels": {"pool": pool}}}})
}

#[tokio::test]
async fn a_renamed_or_deleted_pool_is_planned_as_the_prune_will_leave_it() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (_controller, _workloads) = (
        cluster.start_controller(&[]).await?,
        cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?,
    );
    let old = pool("gpu", &["team=ml:NoExecute"]);
    cluster.apply_all([pooled_node("a", "gpu", &[]), node("b", &[])]).await?;
    cluster.apply_and_wait(&old, "Applied").await?;
    let spec = json!({"nodeSelector": {"pool": "gpu"}, "tolerations": [{"key": "team", "value": "ml"}]});
    cluster.apply(&deployment("team", 3).with(in_template(json!({"spec": spec})))).await?;
    cluster.wait_for_ready_pods("team", 3).await?;

    let renamed = [pool("next", &["team=ai:NoExecute"]).with(for_nodes_of("gpu"))];
    let kept = run_plan(&cluster, &[], &renamed).await?.assert_success();
    assert_contains(&join_lines(&kept), "The files lack 1 stored declaration (default/MachinePool/gpu); --prune plans");
    let pruned = run_plan(&cluster, &["--prune", "--fail-on=blocked"], &renamed).await?;
    assert_eq!(pruned.code, 3);
    insta::assert_snapshot!(assert_80_columns(pruned.stdout));
    let deleted = run_plan(&cluster, &["--prune"], &[]).await?;
    assert_eq!(deleted.code, 1, "{}", deleted.stderr);
    assert_contains(&deleted.stdout, "1 Node: a\n- team=ml:NoExecute  [MachinePool/gpu]");

    let pods = History::record(&cluster, PODS).await?;
    cluster.apply(&renamed[0]).await?;
    cluster.delete(&path_of(&old)).await?;
    cluster.wait_for_message(&renamed[0], "Blocked", &["has nowhere to go"]).await?;
    assert_eq!(pods.get_min_ready_count("team").await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_prune_deletes_an_owned_object_only_with_its_owner() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let set = group("MachineSet", "set", &[]);
    let (owner, foreign) = (cluster.apply(&set).await?, cluster.apply(&object("v1", "Secret", "operator")).await?);
    cluster.apply_all([machine("a", &[]).with(owned_by(&owner)), machine("b", &[]).with(owned_by(&foreign))]).await?;
    for (files, expected) in [(vec![set], json!([])), (vec![], json!(["default/Machine/a", "default/MachineSet/set"]))]
    {
        assert_eq!(
            run_plan(&cluster, &["--prune", "-o=json"], &files).await?.assert_success().parse::<Value>()?["pruned"],
            expected
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_plan_for_each_workload_matches_what_the_controller_does() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?;
    let scratch = in_template(json!({"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}}));
    let pinned = in_template(json!({"spec": {"nodeSelector": {"pool": "p"}}}));
    cluster.apply_all([pooled_node("a", "p", &[]), deployment("web", 5), pdb("web", 4), stateful_set("db", 3)]).await?;
    cluster
        .apply_all([deployment("cache", 1).with(scratch), deployment("pinned", 2).with(pinned), job("report")])
        .await?;
    cluster.apply_all([daemon_set("agent"), pod("bare", "bare", "a")]).await?;
    cluster.create(&node("b", &["closed:NoSchedule"])).await?;
    for (app, count) in [("web", 5), ("db", 3), ("cache", 1), ("pinned", 2), ("report", 1), ("bare", 1)] {
        cluster.wait_for_ready_pods(app, count).await?;
    }
    cluster.edit_taints("b", |taints| taints.retain(|taint| taint["key"] != "closed")).await?;
    cluster.wait_for_ready_pods("agent", 2).await?;
    cluster.wait_for_object(&path_of(&pdb("web", 4)), |pdb| pdb["status"]["disruptionsAllowed"] == 1).await?;

    let files = [pool("p", &["deadly:NoExecute"])];
    insta::assert_snapshot!(assert_80_columns(run_plan(&cluster, &[ALL_GATES], &files).await?.stdout));
    let immediate = run_plan(&cluster, &["-o=json"], &[with_rollout(files[0].clone(), "Immediate")]).await?;
    let immediate = immediate.stdout.parse::<Value>()?["clusters"][0]["workloads"].take();
    assert!(immediate.as_array().unwrap().iter().all(|each| each["fate"] == "deleted"));
    let has_no_downtime = |each: &&Value| each["downtime"].is_null();
    assert_eq!(
        immediate.as_array().unwrap().iter().filter(has_no_downtime).map(|each| &each["name"]).collect::<Vec<_>>(),
        ["agent"]
    );

    let planned =
        run_plan(&cluster, &["-o=json"], &files).await?.stdout.parse::<Value>()?["clusters"][0]["nodes"][0].take();
    let blocking = planned["pods"].as_array().unwrap().iter().filter(|pod| pod["fate"] == "blocked");
    let blocking_apps: Vec<_> = blocking.filter_map(|pod| pod["name"].as_str()?.split('-').next()).collect();
    assert_eq!((blocking_apps, &planned["blocked"]), (vec!["bare", "pinned", "pinned", "report"], &json!(true)));
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait_for_message(&files[0], "Blocked", &["Pod default/bare "]).await?;
    assert_contains(
        &run_report(&cluster, &["explain", "a"]).await?,
        "the Node is blocked: Pod default/bare has no controller",
    );
    // The controller checks capacity only once no other Pod blocks, and waits for a Job only once it drains.
    cluster.delete(&path_of(&pod("bare", "", ""))).await?;
    cluster.wait_for_message(&files[0], "Blocked", &["Pod default/pinned-"]).await?;
    cluster.delete(&path_of(&deployment("pinned", 0))).await?;
    cluster.wait_for_message(&files[0], "Blocked", &["Pod default/report-"]).await.map(drop)
}

#[tokio::test]
async fn a_timed_toleration_under_a_pdb_blocks_unless_another_taint_keeps_replacements_off() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?;
    let timed = json!({"spec": {"tolerations": [{"key": "deadly", "effect": "NoExecute", "tolerationSeconds": 1}]}});
    cluster
        .apply_all([pooled_node("a", "p", &[]), deployment("web", 2).with(in_template(timed)), pdb("web", 1)])
        .await?;
    cluster.wait_for_ready_pods("web", 2).await?;
    cluster.wait_for_object(&path_of(&pdb("web", 1)), |pdb| pdb["status"]["disruptionsAllowed"] == 1).await?;
    cluster.create(&node("b", &[])).await?;
    cluster.wait_for_taints("b", &[]).await?;

    let (open, closed) = ([pool("p", &["deadly:NoExecute"])], [pool("p", &["deadly:NoExecute", "deadly:NoSchedule"])]);
    assert_eq!(failed_gates(&cluster, &[], &open).await?, ["blocked"]);
    assert_contains(&join_lines(&run_plan(&cluster, &[], &open).await?.stdout), "has a timed toleration");
    assert_eq!(failed_gates(&cluster, &[], &closed).await?, ["evictions"]);

    let (_controller, pods) = (cluster.start_controller(&[]).await?, History::record(&cluster, PODS).await?);
    cluster.apply_and_wait(&closed[0], "Applied").await?;
    cluster.wait_for_ready_pods("web", 2).await?;
    assert!(cluster.list(PODS).await?.iter().all(|pod| node_of(pod) == "b"));
    assert_eq!(pods.get_min_ready_count("web").await?, 1);
    Ok(())
}

#[tokio::test]
async fn pods_whose_replacements_are_not_awaited_can_all_be_down() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_all([pooled_node("a", "p", &[]), node("b", &[])]).await?;
    let operator = cluster.apply(&object("v1", "Secret", "operator")).await?;
    let safe_to_evict = annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "true");
    for name in ["db-1", "db-2"] {
        cluster.run_pod(&pod(name, "db", "a").with(owned_by(&operator)).with(safe_to_evict.clone())).await?;
    }
    assert_eq!(failed_gates(&cluster, &[], &[pool("p", &["deadly:NoExecute"])]).await?, ["evictions", "downtime"]);
    Ok(())
}

#[tokio::test]
async fn a_mistyped_selector_fails_on_removals_and_a_new_value_or_effect_does_not() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([pooled_node("a", "gpu", &[]), pooled_node("b", "new", &[STARTUP]), node("c", &[])]).await?;
    let stored = pool("gpu", &["team=ml:NoSchedule"]);
    cluster.apply_and_wait(&stored, "Applied").await?;

    let failed = async |file: Value| failed_gates(&cluster, &["--fail-on=removals"], &[file]).await;
    assert_eq!(failed(stored.with(for_nodes_of("gup"))).await?, ["removals"]);
    assert_eq!(failed(pool("gpu", &["other:NoSchedule"])).await?, ["removals"]);
    for harmless in [("gpu", "team=ai:NoSchedule"), ("gpu", "team=ml:NoExecute"), ("new", "team=ml:NoSchedule")] {
        assert_eq!(failed(pool(harmless.0, &[harmless.1])).await?, [""; 0], "{harmless:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_rollout_in_progress_is_listed_separately_and_fails_no_gate() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([pooled_node("a", "stuck", &[]), pooled_node("b", "calm", &[])]).await?;
    cluster.run_pod(&pod("bare", "bare", "a")).await?;
    let (stuck, calm) = (pool("stuck", &["deadly:NoExecute"]), pool("calm", &["calm:PreferNoSchedule"]));
    cluster.apply_and_wait(&calm, "Applied").await?;
    cluster.apply_and_wait(&stuck, "Blocked").await?;
    cluster.wait_for_taints("a", &[QUEUED]).await?;

    let unchanged = run_plan(&cluster, &[ALL_GATES], std::slice::from_ref(&calm)).await?;
    assert_eq!(unchanged.code, 1);
    insta::assert_snapshot!(assert_80_columns(unchanged.stdout));
    let revert = run_plan(&cluster, &[ALL_GATES], &[pool("stuck", &[])]).await?;
    assert_eq!(revert.code, 1);
    assert_contains(&revert.stdout, "In progress, and canceled:\n  + deadly:NoExecute on 1 Node: a");
    // `Immediate` does not help: the Pod would not be recreated.
    assert_eq!(failed_gates(&cluster, &[], &[with_rollout(stuck, "Immediate")]).await?, ["downtime"]);
    assert_eq!(failed_gates(&cluster, &[], &[pool("calm", &["calm:NoSchedule"])]).await?, ["no-open-nodes"]);
    Ok(())
}

#[tokio::test]
async fn the_plan_preserves_the_fields_of_other_managers_as_apply_does() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_all([pooled_node("a", "p", &[]), node("b", &[])]).await?;
    cluster.run_pod(&pod("bare", "bare", "a")).await?;
    let (old, new) = (pool("p", &["old:NoSchedule"]), [pool("p", &["deadly:NoExecute"])]);
    let theirs = pool("p", &["theirs:NoSchedule"])["spec"]["template"]["spec"]["taints"][0].take();
    let by_hand = json!([
        {"op": "add", "path": "/spec/rollout", "value": {"strategy": "Immediate"}},
        {"op": "add", "path": "/spec/template/spec/taints/-", "value": theirs},
    ]);
    for (apply, keys) in [("--server-side=true", &["deadly", "theirs"][..]), ("--server-side=false", &["deadly"])] {
        let apply = async |file: &Value| {
            cluster
                .run_kubectl(&["apply", apply, "-f", "-"], &file.to_string())
                .await
                .map(CommandOutput::assert_success)
        };
        let changes = async |files: &[Value]| -> Result<Vec<Value>> {
            let planned: Value = run_plan(&cluster, &["-o=json"], files).await?.stdout.parse()?;
            let changes = planned["clusters"][0]["nodes"][0]["changes"].as_array().cloned().unwrap_or_default();
            Ok(changes.iter().map(|change| change["key"].clone()).collect())
        };
        apply(&old).await?;
        cluster.patch(&path_of(&old), &by_hand).await?;
        assert_eq!(failed_gates(&cluster, &[], &new).await?, ["evictions", "downtime"]);
        assert_eq!(changes(&new).await?, keys);

        apply(&new[0]).await?;
        let stored = cluster.get(&path_of(&old)).await?["spec"].take();
        assert_eq!(stored["rollout"]["strategy"], "Immediate");
        assert_eq!(stored["template"]["spec"]["taints"].as_array().map(Vec::len), Some(keys.len()));
        cluster.delete(&path_of(&old)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_pause_does_not_let_an_edit_bypass_a_gate() -> Result<()> {
    const PAUSED: &str = "cluster.x-k8s.io/paused";
    let cluster = TestCluster::new().await?;
    cluster.apply_all([pooled_node("a", "p", &[]), node("b", &[]), pool("p", &[])]).await?;
    cluster.run_pod(&pod("bare", "bare", "a")).await?;
    let deadly = [pool("p", &["deadly:NoExecute"])];

    // A manual pause is also removed manually, with no pull request.
    cluster.patch(&path_of(&deadly[0]), &annotated(PAUSED, "")).await?;
    let output = run_plan(&cluster, &[ALL_GATES], &deadly).await?;
    assert_eq!(output.code, 3);
    assert_contains(&output.stdout, "Fails on blocked: 1 Node would be blocked once the pause ends.");
    cluster.apply(&deadly[0]).await?;
    assert_eq!(failed_gates(&cluster, &[], &deadly).await?, [""; 0], "the files cause nothing more");

    // Paused by a server-side apply, it is resumed by the next one.
    cluster.delete(&path_of(&deadly[0])).await?;
    cluster.apply(&deadly[0].clone().with(annotated(PAUSED, ""))).await?;
    assert_contains(
        &run_plan(&cluster, &[ALL_GATES], &deadly).await?.stdout,
        "Fails on blocked: 1 Node would be blocked.",
    );
    Ok(())
}

#[tokio::test]
async fn downtime_depends_on_replicas_pdbs_and_the_strategy() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?;
    cluster.apply_all([pooled_node("a", "p", &[]), deployment("web", 2)]).await?;
    cluster.wait_for_ready_pods("web", 2).await?;
    let file = pool("p", &["deadly:NoExecute"]);
    let gates = async |strategy| failed_gates(&cluster, &[], &[with_rollout(file.clone(), strategy)]).await;
    assert_eq!(gates("Paced").await?, ["blocked", "no-open-nodes"]);

    // The Pods can be rescheduled to a Node that the same files untaint.
    cluster.create(&node("b", &["closed:NoSchedule"])).await?;
    cluster.wait_for_taints("b", &["closed:NoSchedule"]).await?;
    assert_eq!(
        failed_gates(&cluster, &[], &[file.clone(), scope::exempting_machine("b", "closed")]).await?,
        ["evictions"]
    );
    cluster.edit_taints("b", Vec::clear).await?;
    assert_eq!(gates("BudgetsOnly").await?, ["evictions", "downtime"]);
    for (min_available, expected) in [(1, &["evictions"][..]), (0, &["evictions", "downtime"])] {
        cluster.apply(&pdb("web", min_available)).await?;
        cluster
            .wait_for_object(&path_of(&pdb("web", 0)), |own| own["status"]["disruptionsAllowed"] == 2 - min_available)
            .await?;
        // `Paced` keeps the last available Pod, whatever the PDB allows.
        assert_eq!(gates("Paced").await?, ["evictions"]);
        assert_eq!(gates("BudgetsOnly").await?, expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_node_in_the_input_previews_a_relabelling() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([pooled_node("a", "old", &[]), pool("new", &["new:NoSchedule"])]).await?;
    cluster.apply_and_wait(&pool("old", &["old:NoSchedule"]), "Applied").await?;
    let label = ["label", "node", "a", "pool=new", "--overwrite", "--dry-run=client", "-o=yaml"];
    let output =
        cluster.run_taintsync(&["plan", "-f", "-"], &cluster.run_kubectl(&label, "").await?.assert_success()).await?;
    assert_eq!(output.code, 1);
    assert_contains(
        &output.stdout,
        "1 Node: a\n+ new:NoSchedule  [MachinePool/new]\n- old:NoSchedule  [MachinePool/old]\n",
    );
    let empty_node = object("v1", "Node", "a");
    for (file, expected) in [
        (node("absent", &[]), "there is no Node absent"),
        (object("v1", "node ", "a"), "kind: is not known; write Node"),
        (empty_node.clone().with(labelled("pool", 1)), "metadata.labels.pool: must be a string"),
        (empty_node.clone().with(labelled("pool", "new ")), "is not a valid value"),
        (empty_node.with(json!({"labels": {"pool": "new"}})), "labels: unknown field"),
    ] {
        let output = run_plan(&cluster, &[], &[file]).await?;
        assert_eq!(output.code, 2);
        assert_contains(&output.stderr, expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_markdown_comment_is_truncated_and_has_user_input_only_in_code_blocks() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let names: Vec<_> = (0..40).map(|index| format!("{}-{index}", "n".repeat(60))).collect();
    cluster.create_many(names.iter().map(|name| node(name, &[]))).await?;
    let taints = |name: &String| (0..60).map(|index| format!("t{index}={}:NoSchedule", &name[3..])).collect::<Vec<_>>();
    let files = names.iter().map(|name| machine(name, &taints(name).iter().map(String::as_str).collect::<Vec<_>>()));
    let long = run_plan(&cluster, &["-o=markdown"], &files.collect::<Vec<_>>()).await?.stdout;
    assert!(long.len() < 9000 && long.ends_with("(cut short; -o json has it all)\n```\n"), "{long}");

    let hostile = machine("a", &[]).with(json!({"spec": {"nodeName": "x\n```\n@everyone <img>"}}));
    let comment = run_plan(&cluster, &["-o=markdown"], &[hostile]).await?.assert_success();
    let [before, code, after] = comment.split("````").collect::<Vec<_>>()[..] else { panic!("{comment}") };
    assert_eq!((before, after), ("### Plan: no taint changes on 40 Nodes.\n\n", "\n"));
    assert_contains(code, "@everyone");
    Ok(())
}

#[tokio::test]
async fn the_settings_are_the_installed_controllers_unless_flags_say_otherwise() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let files = [pool("p", &["gpu:NoSchedule", "once driver:NoSchedule"])];
    let planned = async |flags: &[&str]| run_plan(&cluster, flags, &files).await;
    assert_contains(&planned(&[]).await?.stdout, "+ driver:NoSchedule");
    cluster
        .apply(&controller_deployment("taintsync", &["--initialization-window", "0s", "--from-a-later-release"]))
        .await?;
    assert_contains(&planned(&[]).await?.stdout, "driver:NoSchedule was skipped");
    assert_contains(&planned(&["--initialization-window=1h"]).await?.stdout, "+ driver:NoSchedule");
    cluster.apply(&controller_deployment("taintsync", &["--feature-gates=MachineTaintPropagation=false"])).await?;
    assert_contains(&join_lines(&planned(&[]).await?.assert_success()), "until the feature gate");
    cluster.apply(&controller_deployment("taintsync", &["--cluster-api=instead"])).await?;
    assert_contains(&planned(&[]).await?.stderr, "this would be ignored");

    cluster
        .apply_all([
            controller_deployment("taintsync", &["--trusted-namespace=x"]),
            controller_deployment("second", &["--trusted-namespace=y"]),
        ])
        .await?;
    assert_contains(&planned(&[]).await?.stderr, "several controllers (default/second, default/taintsync)");
    assert_eq!(planned(&["-n", "y"]).await?.code, 1);
    Ok(())
}

#[tokio::test]
async fn plan_and_status_warn_when_the_controller_would_be_unschedulable() -> Result<()> {
    const WARNING: &str = "the controller's own Pods could not be scheduled to any Node";
    let cluster = TestCluster::disposable().await?;
    let tolerant =
        controller_deployment("taintsync", &[]).with(in_template(json!({"spec": {"tolerations": [{"key": "fine"}]}})));
    cluster.apply_all([pooled_node("a", "p", &[]), tolerant]).await?;
    for (taint, warns) in [("fine:NoSchedule", false), ("other:NoSchedule", true)] {
        assert_eq!(run_plan(&cluster, &[], &[pool("p", &[taint])]).await?.stdout.contains(WARNING), warns);
        cluster.apply(&pool("p", &[taint])).await?;
        assert_eq!(run_report(&cluster, &["status"]).await?.contains(WARNING), warns);
    }
    Ok(())
}
