//! The CRDs' own validation, with no webhook.

use proptest::{collection::vec, option::of, prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner};
use taintsync_api::{Kind, policy, validation};

use crate::harness::*;

#[tokio::test]
async fn a_list_has_one_to_64_entries_each_with_its_own_key_and_effect() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let numbered =
        |count| (0..count).map(|index| declared(&[&format!("k{index}:NoSchedule")])[0].take()).collect::<Value>();
    let with = |taints: Value| machine("a", &[]).with(json!({"spec": {"taints": taints}}));
    cluster.dry_run_create(&with(numbered(64))).await?;
    for (taints, expected) in [
        (numbered(65), "must have at most 64 items"),
        (json!([]), "should have at least 1 items"),
        (declared(&["a:NoSchedule", "a=1:NoSchedule"]), "spec.taints[1]: Duplicate value"),
        (declared(&["taintsync.dev/x:NoSchedule"]), "taintsync's own"),
    ] {
        assert_contains(&unwrap_api_error(cluster.dry_run_create(&with(taints)).await).message, expected);
    }
    Ok(())
}

#[tokio::test]
async fn most_invalid_specs_are_rejected_with_no_webhook() -> Result<()> {
    let cluster = TestCluster::new().await?;
    for (spec, expected) in [
        (json!({"nodeSelector": {"matchLabels": null}}), "must not be empty"),
        (
            json!({"nodeSelector": {"matchExpressions": [{"key": "a", "operator": "NotIn"}]}}),
            "In and NotIn need values",
        ),
        (json!({"providerIDList": ["a"]}), "not both"),
        (json!({"rollout": {"maxEvictingNodes": 0}}), "greater than or equal to 1"),
        (json!({"rolout": {}}), "unknown field \"spec.rolout\""),
        (json!({"template": {"spec": {"absentTaints": [{"key": "gpu"}]}}}), "cannot name a taint that taints declares"),
        (
            json!({"template": {"spec": {"taints": declared(&["node-role.kubernetes.io/control-plane:NoSchedule"])}}}),
            "only on a Machine",
        ),
    ] {
        assert_contains(
            &unwrap_api_error(
                cluster.dry_run_create(&pool("p", &["gpu:NoSchedule"]).with(json!({"spec": spec}))).await,
            )
            .message,
            expected,
        );
    }
    let both = machine("a", &["gpu:NoSchedule"]).with(json!({"spec": {"absentTaints": [{"key": "gpu"}]}}));
    assert_contains(
        &unwrap_api_error(cluster.dry_run_create(&both).await).message,
        "cannot name a taint that taints declares",
    );
    Ok(())
}

/// An object of `kind`, with `lists` merged into the spec that has its taints.
fn declaration_with(kind: Kind, lists: &Value) -> Value {
    match kind {
        Kind::Machine => machine("a", &[]).with(json!({"spec": lists})),
        _ => group(kind.as_str(), "a", &[]).with(json!({"spec": {"template": {"spec": lists}}})),
    }
}

#[tokio::test]
async fn the_crd_and_the_library_reject_the_same_lifts() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let when = |when: Value| json!([{"key": "b", "when": when}]);
    let daemon_set =
        |namespace: &str, name: &str| when(json!({"daemonSetReady": {"namespace": namespace, "name": name}}));
    let expressions = |count, operator: &str| {
        when(json!({"nodeSelector": {"matchExpressions": vec![json!({"key": "a", "operator": operator}); count]}}))
    };
    let of = |key: &str, effect: Option<&str>| json!([{"key": key, "effect": effect, "when": {"nodeCondition": "Up"}}]);
    let mut taints = declared(&["always:NoSchedule", "once:NoSchedule"]);
    taints[1]["propagation"] = "OnInitialization".into();
    for (lift, expected) in [
        (of("once", None), None),
        (of("always", Some("NoExecute")), None),
        (daemon_set("gpu", "driver.v2"), None),
        (of("always", None), Some("declared Always")),
        (of("always", Some("NoSchedule")), Some("declared Always")),
        (of("taintsync.dev/pending", None), Some("taintsync's own")),
        (json!(vec![&of("b", None)[0]; 65]), Some("at most 64 items")),
        (json!([{"key": "b"}]), Some("when: Required value")),
        (when(json!({})), Some("set at least one of")),
        (when(json!({"nodeCondition": null})), Some("set at least one of")),
        (when(json!({"nodeSelector": {}})), Some("must not be empty")),
        (expressions(1, "In"), Some("In and NotIn need values")),
        (expressions(65, "Exists"), Some("at most 64 items")),
        (daemon_set("a.b", "a"), Some("daemonSetReady.namespace in body should match")),
        (daemon_set("a", "gpu/driver"), Some("daemonSetReady.name in body should match")),
    ] {
        for kind in Kind::ALL {
            let object = declaration_with(kind, &json!({"taints": taints, "lift": lift}));
            let errors = validation::spec(kind, object["spec"].clone(), false).errors;
            assert_eq!(errors.is_empty(), expected.is_none(), "{object}: {errors:?}");
            match expected {
                Some(expected) => {
                    assert_contains(&unwrap_api_error(cluster.dry_run_create(&object).await).message, expected);
                }
                None => drop(cluster.dry_run_create(&object).await?),
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_crd_and_the_library_reject_the_same_rollouts() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let with_rule = |matchers: Value| json!({"podRules": [json!({"action": "Skip"}).with(matchers)]});
    let with_kind = |kind: &str| with_rule(json!({"ownerKind": kind}));
    let with_labels = |labels: Value| with_rule(json!({"labelSelector": {"matchLabels": labels}}));
    let with_expressions = |count, key: &str, operator: &str, values: &[&str]| {
        let expressions = vec![json!({"key": key, "operator": operator, "values": values}); count];
        with_rule(json!({"labelSelector": {"matchExpressions": expressions}}))
    };
    let long_key = format!("{}/a", "d".repeat(254));
    for (rollout, expected) in [
        (json!({"capacityCheck": "Disabled", "progressDeadlineSeconds": 1, "cordon": true, "podRules": []}), None),
        (with_kind("VirtualMachineInstance.kubevirt.io"), None),
        (with_kind("ReplicationController"), None),
        (with_rule(json!({"namespace": "a"})), None),
        (with_labels(json!({"example.com/a": ""})), None),
        (with_expressions(64, "a", "In", &["", "b"]), None),
        (json!({"capacityCheck": "Off"}), Some("capacityCheck: Unsupported value")),
        (json!({"progressDeadlineSeconds": 0}), Some("progressDeadlineSeconds in body should be greater")),
        (json!({"cordon": "true"}), Some("cordon in body must be of type boolean")),
        (json!({"podRules": vec![json!({"namespace": "a", "action": "Skip"}); 33]}), Some("at most 32 items")),
        (json!({"podRules": [{"namespace": "a"}]}), Some("podRules[0].action: Required value")),
        (with_rule(json!({"namespace": "a", "action": "Delete"})), Some("action: Unsupported value")),
        (with_rule(json!({})), Some("set at least one of ownerKind, namespace and labelSelector")),
        (with_rule(json!({"labelSelector": {}})), Some("must not be empty")),
        (with_rule(json!({"namespace": "a.b"})), Some("namespace in body should match")),
        (with_kind(""), Some("ownerKind in body should be at least 1")),
        (with_kind("apps/v1/Deployment"), Some("ownerKind in body should match")),
        (with_kind(&format!("A.{}", "a".repeat(316))), Some("ownerKind: Too long")),
        (with_labels(json!({"a b": "c"})), Some("each key must be a valid label key")),
        (with_labels(json!({&long_key: "c"})), Some("each key must be a valid label key")),
        (with_labels(json!({"a": "b c"})), Some("matchLabels.a in body should match")),
        (with_labels((0..65).map(|index| (format!("k{index}"), "v")).collect()), Some("at most 64 items")),
        (with_expressions(65, "a", "Exists", &[]), Some("at most 64 items")),
        (with_expressions(1, "a", "In", &["b"; 65]), Some("at most 64 items")),
        (with_expressions(1, "a", "In", &[]), Some("In and NotIn need values")),
        (with_expressions(1, "a", "In", &["b c"]), Some("values[0] in body should match")),
        (with_expressions(1, "a b", "Exists", &[]), Some("key in body should match")),
        (with_expressions(1, &long_key, "Exists", &[]), Some("each key must be a valid label key")),
    ] {
        for kind in Kind::ALL {
            let object = declaration_with(kind, &json!({})).with(json!({"spec": {"rollout": rollout}}));
            let errors = validation::spec(kind, object["spec"].clone(), false).errors;
            assert_eq!(errors.is_empty(), expected.is_none(), "{object}: {errors:?}");
            let result = cluster.dry_run_create(&object).await;
            match expected {
                Some(expected) => assert_contains(&unwrap_api_error(result).message, expected),
                None => assert_eq!(result?["spec"]["rollout"], rollout),
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_largest_pod_rules_are_within_the_cost_limits() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let keys = || (0..64).map(|index| format!("{}/k{index:062}", "d".repeat(253)));
    let selector = json!({
        "matchLabels": keys().map(|key| (key, "v".repeat(63))).collect::<Value>(),
        "matchExpressions": keys().map(|key| json!({"key": key, "operator": "DoesNotExist"})).collect::<Value>(),
    });
    let rollout = json!({"podRules": vec![json!({"labelSelector": selector, "action": "Evict"}); 32]});
    for kind in Kind::ALL {
        cluster.dry_run_create(&declaration_with(kind, &json!({})).with(json!({"spec": {"rollout": rollout}}))).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_largest_lists_are_within_the_cost_limits() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let keys = |list: char| (0..64).map(move |index| format!("{}/{list}{index:062}", "d".repeat(253)));
    let when = json!({"nodeSelector": {"matchExpressions": vec![json!({"key": "a", "operator": "DoesNotExist"}); 64]}});
    let lists = json!({
        "taints": keys('t').map(|key| json!({"key": key, "effect": "NoSchedule", "propagation": "Always"})).collect::<Value>(),
        "absentTaints": keys('a').map(|key| json!({"key": key})).collect::<Value>(),
        "lift": keys('l').map(|key| json!({"key": key, "when": when})).collect::<Value>(),
    });
    for kind in Kind::ALL {
        cluster.dry_run_create(&declaration_with(kind, &lists)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_new_object_has_an_observed_generation_of_minus_one() -> Result<()> {
    let cluster = TestCluster::new().await?;
    for object in Kind::ALL.map(|kind| declaration_with(kind, &json!({}))) {
        assert_eq!(cluster.create(&object).await?["status"], json!({"observedGeneration": -1}));
        assert_eq!(cluster.get(&path_of(&object)).await?["status"], json!({"observedGeneration": -1}));
    }
    Ok(())
}

#[tokio::test]
async fn each_kind_can_be_listed_by_cluster_name() -> Result<()> {
    let cluster = TestCluster::new().await?;
    for own in Kind::ALL.map(|kind| declaration_with(kind, &json!({}))) {
        let remote = own.clone().with(json!({"metadata": {"name": "b"}, "spec": {"clusterName": "prod"}}));
        cluster.apply_all([own.clone(), remote]).await?;
        for (cluster_name, expected) in [("", "a"), ("prod", "b")] {
            let path = format!("{}?fieldSelector=spec.clusterName%3D{cluster_name}", collection_of(&own));
            assert_eq!(cluster.list(&path).await?.iter().map(name).collect::<Vec<_>>(), [expected]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_policy_protects_every_managed_taints_annotation_and_an_embedders_protects_its_domain() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let kubelet = cluster.control_plane().kubelet_client("a").await?;
    let register = async |name: &str| kubelet.dry_run_create(&node("a", &[]).with(annotated(name, "x"))).await;
    wait_until_true("our policy is enforced", async || register(MANAGED_TAINTS).await.is_err()).await?;
    assert_contains(
        &unwrap_api_error(register("example.com/taints-from-machine").await).message,
        "and */taints-from-machine",
    );
    register("example.com/owner").await?;

    cluster
        .run_kubectl(
            &["create", "-f", "-"],
            &policy::manifests_for("example.com").map(|each| each.to_string()).concat(),
        )
        .await?
        .assert_success();
    wait_until_true("their policy is enforced", async || register("example.com/owner").await.is_err()).await?;
    assert_contains(&unwrap_api_error(register("example.com/owner").await).message, "the annotations example.com/*");
    assert_contains(&unwrap_api_error(register(OWNER).await).message, "the annotations taintsync.dev/*");
    register("example.org/owner").await.map(drop)
}

#[tokio::test]
async fn two_field_managers_each_own_and_remove_their_own_entry() -> Result<()> {
    let cluster = TestCluster::new().await?;
    for (declare, list) in
        [(machine as fn(&str, &[&str]) -> Value, "/spec/taints"), (pool, "/spec/template/spec/taints")]
    {
        let apply = async |manager, taints| {
            anyhow::Ok(cluster.apply_as(manager, &declare("a", taints)).await?.pointer(list).cloned())
        };
        apply("first", &["k:NoSchedule"]).await?;
        assert_eq!(apply("second", &["k:NoExecute"]).await?, Some(declared(&["k:NoSchedule", "k:NoExecute"])));
        assert_eq!(apply("first", &[]).await?, Some(declared(&["k:NoExecute"])));
        assert_eq!(apply("second", &[]).await?.unwrap_or_default(), Value::Null);
    }
    Ok(())
}

#[tokio::test]
async fn the_crd_and_the_library_agree_on_generated_objects() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let known =
        ["node.kubernetes.io/out-of-service", "node.kubernetes.io/a", "node-role.kubernetes.io/master", "a", "a", "b"];
    let key = || prop_oneof![4 => select(known.to_vec()).prop_map(String::from), 4 => "([a-c]{1,3}\\.)?([a-c]/)?[aZ0][aZ_.-]?[a0]", 1 => "(d{252,254}/)?n{62,64}", 1 => "[a/=é ]{0,3}"];
    let effect = || select(&["NoSchedule", "NoExecute"]);
    let value = of(prop_oneof![8 => "[aZ0]{1,2}", 1 => "v{63,64}", 1 => "[a .-]{0,2}"]);
    let taint = (key(), value, effect()).prop_map(
        |(key, value, effect)| json!({"key": key, "value": value, "effect": effect, "propagation": "Always"}),
    );
    let absent = (key(), of(effect())).prop_map(|(key, effect)| json!({"key": key, "effect": effect}));
    let strategy = (select(&Kind::ALL), of(vec(taint, 0..3)), of(vec(absent, 0..2)), of(0..4));
    let (mut runner, mut accepted) = (TestRunner::deterministic(), 0);
    for _ in 0..400 {
        let (kind, taints, absent, limit) = strategy.new_tree(&mut runner).unwrap().current();
        let lists = json!({"taints": taints, "absentTaints": absent});
        let mut object = declaration_with(kind, &lists).with(json!({"spec": {"rollout": {"maxEvictingNodes": limit}}}));
        object["spec"]["rollout"]["strategy"] = Value::Null;
        let (errors, result) =
            (validation::spec(kind, object["spec"].clone(), false).errors, cluster.dry_run_create(&object).await);
        assert_eq!(errors.is_empty(), result.is_ok(), "{object}\n{errors:?}\n{result:?}");
        accepted += usize::from(errors.is_empty());
    }
    assert!((100..300).contains(&accepted), "both results must be common, and {accepted} were accepted");
    Ok(())
}

#[tokio::test]
async fn kubectl_lists_all_four_kinds_with_columns_and_explains_their_fields() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    for object in
        [machine("a", &[]), group("MachineSet", "p", &[]), group("MachineDeployment", "p", &[]), pool("p", &[])]
    {
        cluster.apply_and_wait(&object, "Applied").await?;
    }
    let table = cluster
        .run_kubectl(&["get", "taintsync"], "")
        .await?
        .assert_success()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert_contains(&table, "NAME NODE APPLIED REASON AGE machine.taintsync.dev/a a True Applied");
    assert_contains(&table, "NAME NODES UP-TO-DATE APPLIED REASON AGE machinepool.taintsync.dev/p 1 1 True Applied");
    assert_eq!(table.matches("True Applied").count(), 4);
    // The server publishes a CRD's schema a moment after it serves the kind.
    let explained = wait_until("kubectl finds the schema", async || {
        let output = cluster
            .run_kubectl(&["explain", "--api-version=taintsync.dev/v1beta2", "machinepool.spec.rollout"], "")
            .await?;
        ensure!(output.code == 0, "{}", output.stderr);
        Ok(output.stdout)
    })
    .await?;
    assert_contains(&explained, "How many Nodes may drain concurrently");
    Ok(())
}

#[tokio::test]
async fn the_manifests_can_be_applied_over_those_of_another_tool() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let manifests = cluster.run_taintsync(&["manifests"], "").await?.assert_success();
    // Such a server treats the fields that it has dropped as a conflicting change.
    let force = format!("--force-conflicts={}", cluster.lacks_selectable_fields().await?);
    let applied =
        cluster.run_kubectl(&["apply", "--server-side", &force, "-f", "-"], &manifests).await?.assert_success();
    assert_eq!(applied.matches("serverside-applied").count(), 6);
    let policy = cluster.run_taintsync(&["manifests", "--policy-only"], "").await?.assert_success();
    assert!(manifests.starts_with(&policy) && !policy.contains("CustomResourceDefinition"));
    Ok(())
}
