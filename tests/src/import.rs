//! `import`, for each tool's configs and for live Nodes.

use crate::{
    files::{encode_variants, run_with_stdin},
    harness::*,
};

const TALOS: &str = "version: v1alpha1
machine:
  token: s3cr3t
  network: {hostname: GPU-1.example.com}
  nodeTaints:
    team: ml:NoSchedule
    edge: NoSchedule
    spare: \":PreferNoSchedule\"
    version: 1.10:NoSchedule
    enabled: yes:NoSchedule
  kubelet:
    extraConfig:
      registerWithTaints:
        - {key: taintsync.dev/uninitialized, effect: NoSchedule}
        - {key: team, value: ml, effect: NoSchedule}
        - {key: example.com/driver, value: \"\", effect: NoSchedule}
";

const K3S: &str = "token: s3cr3t\nnode-name: Shop-7\nnode-taint:\n  - till=yes:NoSchedule\n";

const TALCONFIG: &str = "clusterName: shop
patches:
  - |-
    machine: {kubelet: {extraArgs: {register-with-taints: 'all:NoSchedule'}}}
controlPlane:
  nodeTaints: {etcd: NoExecute}
worker:
  nodeTaints: {tier: 'any:NoSchedule'}
  patches:
    - |-
      - {op: add, path: /machine/nodeTaints/example.com~1spot, value: PreferNoSchedule}
nodes:
  - {hostname: cp.example.com, controlPlane: true}
  - {hostname: plain}
  - {hostname: own, nodeTaints: {disk: 'ssd:NoSchedule'}}
  - {hostname: bare, nodeTaints: {}, overridePatches: true, patches: ['machine: {}']}
  - hostname: patched
    patches:
      - |-
        machine:
          network: {hostname: renamed}
          nodeTaints: {tier: 'top:NoSchedule', example.com/spot: {$patch: delete}}
";

/// Each manifest as `name: taint, ...`, once `validate` has accepted them. A one-time taint begins with `once`, and an
/// absent one with `no`.
async fn summary(output: &CommandOutput) -> Result<Vec<String>> {
    if !output.stdout.is_empty() {
        run_with_stdin(&["validate"], &output.stdout).await?.assert_success();
    }
    let line = |manifest: &Value| {
        let list = |name: &str| manifest["spec"][name].as_array().cloned().unwrap_or_default();
        let taints = taints_of(manifest).into_iter().zip(list("taints"));
        let taints =
            taints.map(|(text, taint)| if taint["propagation"] == "Always" { text } else { format!("once {text}") });
        let absent = list("absentTaints").into_iter().map(|taint| format!("no {}", taint["key"].as_str().unwrap()));
        format!(
            "{}: {}",
            manifest["spec"]["nodeName"].as_str().unwrap(),
            taints.chain(absent).collect::<Vec<_>>().join(", ")
        )
    };
    Ok(serde_saphyr::from_multiple::<Value>(&output.stdout)?.iter().map(line).collect())
}

/// Checks that each input is imported without fault, as that one manifest.
async fn assert_imports(flags: &[&str], cases: &[(&str, &str)]) -> Result<()> {
    for (input, expected) in cases {
        let output = run_with_stdin(&[&["import"], flags].concat(), input).await?;
        assert_eq!(
            (output.code, summary(&output).await?.join("\n")),
            (0, (*expected).into()),
            "{input}\n{}",
            output.stderr
        );
    }
    Ok(())
}

/// Runs `import` in a directory with these files.
async fn import_files(files: &[(&str, &str)], arguments: &[&str]) -> Result<CommandOutput> {
    let directory = TempDirectory::new()?;
    for (name, text) in files {
        std::fs::create_dir_all(directory.path().join(name).parent().unwrap())?;
        directory.write(name, text)?;
    }
    let mut command = taintsync(&[&["import"], arguments].concat());
    command.current_dir(directory.path());
    run_command(command, "").await
}

#[tokio::test]
async fn every_encoding_and_layout_of_a_config_gives_the_same_result() -> Result<()> {
    for text in [TALOS, K3S, TALCONFIG] {
        let clean = run_with_stdin(&["import"], text).await?;
        assert_eq!(clean.code, 0);
        for form in encode_variants(text)? {
            assert_eq!(run_with_stdin(&["import"], &form).await?, clean, "{}", String::from_utf8_lossy(&form));
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_talos_config_gives_its_taints_and_none_of_its_secrets() -> Result<()> {
    let output = run_with_stdin(&["import"], TALOS).await?;
    insta::assert_snapshot!(format!("{}{}", output.stderr, output.stdout));
    run_with_stdin(&["validate"], output.stdout).await?.assert_success();
    for broken in [
        TALOS.replace("s3cr3t", "[s3cr3t"),
        TALOS.replace("ml:NoSchedule", "ml:Never"),
        TALOS.replace("s3cr3t", "*s3cr3t"),
    ] {
        let output = run_with_stdin(&["import"], broken).await?;
        assert_eq!((output.code, &*output.stdout), (1, ""));
        assert!(output.stderr.contains("<stdin>:") && !output.stderr.contains("s3cr3t"), "{}", output.stderr);
    }
    Ok(())
}

#[tokio::test]
async fn talos_documents_and_patches_are_read_in_each_spelling() -> Result<()> {
    let (always, once) = ("n: a=1:NoSchedule", "n: once a=1:NoSchedule");
    let cases = [
        ("machine: {nodeTaints: [{a: '1:NoSchedule'}]}", always),
        ("kind: KubeNodeConfig\ntaints: {a: '1:NoSchedule'}", always),
        ("machine: {kubelet: {extraArgs: {register-with-taints: 'a=1:NoSchedule'}}}", once),
        (
            "machine: {kubelet: {extraArgs: {register-with-taints: ['a:NoSchedule', 'b:NoExecute,c:NoExecute']}}}",
            "n: once a:NoSchedule, once b:NoExecute, once c:NoExecute",
        ),
        ("kind: KubeletConfig\nconfig: {registerWithTaints: [{key: a, value: '1', effect: NoSchedule}]}", once),
        ("apiVersion: v1alpha1\nkind: KubeletConfig\nextraArgs: {register-with-taints: 'a=1:NoSchedule'}", once),
        ("machine: {nodeTaints: {a: '1:NoSchedule', b: {$patch: delete}}, kubelet: {$patch: delete}}", always),
        ("- {op: add, path: /machine/nodeTaints, value: {a: '1:NoSchedule'}}", always),
        ("- {op: replace, path: /machine, value: {nodeTaints: {a: '1:NoSchedule'}}}", always),
        (r#"[{"op": "add", "path": "/machine/nodeTaints/x.io~1a", "value": "NoExecute"}]"#, "n: x.io/a:NoExecute"),
        ("- {op: add, path: /machine/kubelet/extraArgs/register-with-taints, value: 'a=1:NoSchedule'}", once),
        (
            "- {op: add, path: /machine/kubelet/extraConfig/registerWithTaints/-, value: {key: a, value: '1', effect: NoSchedule}}",
            once,
        ),
        (
            "- {op: add, path: /machine/nodeTaints, value: {a: NoExecute, b: NoExecute}}
- {op: test, path: /machine/nodeTaints/b, value: NoExecute}
- {op: remove, path: /machine/nodeTaints/b}
- {op: replace, path: /machine/nodeTaints/a, value: '1:NoSchedule'}",
            always,
        ),
        (
            "machine: {nodeTaints: {a: '1:NoSchedule'}, nodeLabels: {example.com/tainted: 'yes'}}
cluster: {inlineManifests: [{name: cilium, contents: 'remove-cilium-node-taints: true'}]}",
            always,
        ),
    ];
    assert_imports(&["--node=n"], &cases).await?;
    for (input, _) in cases {
        assert_contains(&run_with_stdin(&["import"], input).await?.stderr, "pass --node NAME");
    }
    Ok(())
}

#[tokio::test]
async fn a_node_is_named_as_its_tool_would_name_it() -> Result<()> {
    let talos = |more: &str| {
        format!(
            "kind: HostnameConfig\nhostname: DB_1.example.com\n---\nkind: KubeNodeConfig\ntaints: {{a: NoExecute}}\n{more}"
        )
    };
    let overridden = talos("---\nkind: KubeletConfig\nextraArgs: {hostname-override: other}");
    let cases = [
        (&*talos(""), "db-1: a:NoExecute"),
        (&talos("registerWithFQDN: true"), "db-1.example.com: a:NoExecute"),
        (&overridden, "other: a:NoExecute"),
        (K3S, "shop-7: once till=yes:NoSchedule"),
    ];
    assert_imports(&[], &cases).await?;
    assert_imports(&["--node=a.example.com"], &[(K3S, "a.example.com: once till=yes:NoSchedule")]).await?;
    for unknown in [
        format!("{K3S}with-node-id: true"),
        talos("").replace("DB_1", "${HOST}"),
        "{clusterName: a, nodes: [{hostname: a, ignoreHostname: true, nodeTaints: {a: NoExecute}}]}".into(),
    ] {
        let output = run_with_stdin(&["import"], unknown).await?;
        assert_eq!((output.code, &*output.stdout), (1, ""));
        assert_contains(&output.stderr, "does not say which Node it is for");
    }
    let pool: Value = serde_saphyr::from_str(
        &run_with_stdin(&["import", "--node-selector=gpu=true"], talos("")).await?.assert_success(),
    )?;
    let template = json!({"spec": {"taints": declared(&["a:NoExecute"])}});
    assert_eq!(pool["spec"], json!({"nodeSelector": {"matchLabels": {"gpu": "true"}}, "template": template}));
    Ok(())
}

#[tokio::test]
async fn k3s_and_rke2_configs_are_read_with_their_drop_ins() -> Result<()> {
    let both = "n: once a=1:NoSchedule, once b:NoExecute";
    let cases = [
        ("node-taint: a=1:NoSchedule,b=:NoExecute", both),
        ("node-taint: ['a=1:NoSchedule']\nnode-taint+: b:NoExecute", both),
        ("kubelet-arg: register-with-taints=a=1:NoSchedule,b:NoExecute", both),
        ("kubelet-arg+: ['v=2', '--register-with-taints=a=1:NoSchedule', 'register-with-taints+=b:NoExecute']", both),
    ];
    assert_imports(&["--node=n"], &cases).await?;

    let files = [
        ("a/config.yaml", "node-name: a\nnode-taint: [base:NoSchedule]"),
        ("a/config.yaml.d/10-more.yaml", "node-taint+: [more:NoSchedule]"),
        ("b/config.yaml", "node-taint: [base:NoSchedule]\nkubelet-arg: [register-with-taints=flag:NoSchedule]"),
        ("b/config.yaml.d/10-instead.yml", "node-taint: [instead:NoSchedule]\nkubelet-arg: [v=2]"),
        ("b/config.yaml.d/20-name.yaml", "node-name: b"),
    ];
    for paths in [&["."][..], &["a/config.yaml", "b/config.yaml"], &["a", "b/config.yaml.d", "b/config.yaml"]] {
        let output = import_files(&files, &[&["-f"], paths].concat()).await?;
        let expected = ["a: once base:NoSchedule, once more:NoSchedule", "b: once instead:NoSchedule"];
        assert_eq!(summary(&output).await?, expected, "{paths:?}");
        output.assert_success();
    }
    Ok(())
}

#[tokio::test]
async fn a_talconfig_gives_each_node_its_groups_settings_and_its_patches() -> Result<()> {
    let expected = "bare: once all:NoSchedule
cp: etcd:NoExecute, once all:NoSchedule
own: disk=ssd:NoSchedule, example.com/spot:PreferNoSchedule, once all:NoSchedule
plain: tier=any:NoSchedule, example.com/spot:PreferNoSchedule, once all:NoSchedule
renamed: tier=top:NoSchedule, once all:NoSchedule";
    assert_imports(&[], &[(TALCONFIG, expected)]).await?;
    for (flag, expected_error) in
        [("--node=own", "is for one Node"), ("--node-selector=a=b", "Nodes with the same taints")]
    {
        let output = run_with_stdin(&["import", flag], TALCONFIG).await?;
        assert_eq!((output.code, &*output.stdout), (1, ""));
        assert_contains(&output.stderr, expected_error);
    }

    let files = [
        ("t/talconfig.yaml", "{clusterName: a, nodes: [{hostname: a, patches: ['@./p/gpu.yaml', '@p/time.yaml']}]}"),
        ("t/p/gpu.yaml", "machine: {nodeTaints: {gpu: NoSchedule}}"),
        ("t/p/time.yaml", "{{ if .MachineConfig }}\nmachine: {time: {}}\n{{ end }}"),
    ];
    for path in [".", "t/talconfig.yaml"] {
        let output = import_files(&files, &["-f", path]).await?;
        assert_eq!(summary(&output).await?, ["a: gpu:NoSchedule"]);
        output.assert_success();
    }
    let output = import_files(&files[..2], &["-f", "."]).await?;
    assert_eq!((output.code, &*output.stdout), (1, ""));
    assert_contains(&output.stderr, "nodes[0].patches[1]: cannot read the file that it names");
    Ok(())
}

#[tokio::test]
async fn kubeadm_configs_are_read_alone_and_inside_cluster_apis_objects() -> Result<()> {
    let listed = "nodeRegistration: {name: '{{ local_hostname }}', taints: [{key: a, effect: NoSchedule}]}";
    let mapped = "nodeRegistration: {kubeletExtraArgs: {register-with-taints: 'a:NoSchedule'}}";
    let named = "nodeRegistration: {kubeletExtraArgs: [{name: register-with-taints, value: 'a:NoSchedule'}]}";
    let none = "nodeRegistration: {taints: []}";
    let with_default = listed.replace('[', &format!("[{{key: {CONTROL_PLANE_ROLE}, effect: NoSchedule}}, "));
    let (once, open) = ("n: once a:NoSchedule", &*format!("n: no {CONTROL_PLANE_ROLE}"));
    let once_and_open = &*format!("{once}, no {CONTROL_PLANE_ROLE}");
    let join = |section: &str| format!("{{joinConfiguration: {{{section}}}}}");
    let both = format!("{{initConfiguration: {{{listed}}}, joinConfiguration: {{{listed}}}}}");
    for (kind, rest, expected) in [
        ("KubeletConfiguration", "registerWithTaints: [{key: a, effect: NoSchedule}]".into(), once),
        ("JoinConfiguration", listed.into(), once),
        ("JoinConfiguration", mapped.into(), once),
        ("JoinConfiguration", named.into(), once),
        ("JoinConfiguration", none.into(), ""),
        ("JoinConfiguration", format!("controlPlane: {{}}\n{none}"), open),
        ("InitConfiguration", "nodeRegistration: {name: cp}".into(), ""),
        ("InitConfiguration", none.into(), open),
        ("InitConfiguration", listed.into(), once_and_open),
        ("InitConfiguration", with_default, once),
        ("KubeadmConfig", format!("spec: {}", join(mapped)), once),
        ("KubeadmConfigTemplate", format!("spec: {{template: {{spec: {}}}}}", join(listed)), once),
        ("KubeadmConfigTemplate", format!("spec: {{template: {{spec: {}}}}}", join(named)), once),
        ("KubeadmControlPlane", format!("spec: {{kubeadmConfigSpec: {both}}}"), once_and_open),
        (
            "KubeadmControlPlaneTemplate",
            format!("spec: {{template: {{spec: {{kubeadmConfigSpec: {both}}}}}}}"),
            once_and_open,
        ),
    ] {
        assert_imports(&["--node=n"], &[(&format!("kind: {kind}\n{rest}"), expected)]).await?;
    }
    let template =
        |name: &str| format!("---\nkind: KubeadmConfig\nmetadata: {{name: {name}}}\nspec: {}\n", join(listed));
    assert_contains(
        &run_with_stdin(&["import"], template("gpu")).await?.stderr,
        "KubeadmConfig gpu does not say which Node",
    );
    assert_contains(
        &run_with_stdin(&["import", "--node=n"], template("gpu") + &template("db")).await?.stderr,
        "is for one Node",
    );
    Ok(())
}

#[tokio::test]
async fn every_file_that_mentions_taints_is_imported_or_named_and_then_the_import_fails() -> Result<()> {
    let harmless = [
        ("good.yaml", K3S),
        ("delete.yaml", "machine: {nodeTaints: {old: {$patch: delete}}}"),
        ("flags.yaml", "- {op: add, path: /machine/kubelet/extraArgs, value: {v: '2'}}"),
        ("commented.yaml", "machine:\n  # nodeTaints: {a: NoSchedule}\n  type: worker"),
        ("chart.yaml", "{{ if .Values.on }}: ["),
        ("notes.txt", "Install taintsync."),
    ];
    let output = import_files(&harmless, &["-f", "."]).await?;
    assert_contains(&output.stderr, "delete.yaml: sets no taint");
    let good = output.assert_success();
    for (name, text, reason) in [
        ("eks.yaml", "nodeGroups: [{taints: [{key: a}]}]", ":1: nodeGroups[0].taints: mentions taints, but this is no"),
        ("pool.yaml", "apiVersion: karpenter.sh/v1\nspec: {taints: []}", "Karpenter must see them"),
        ("install.sh", "k3s agent --node-taint a:NoSchedule", "only .yaml, .yml and .json files are read"),
        ("broken.yaml", "node-taint: [", "unclosed bracket"),
        ("pasted.yaml", "token:\u{a0}a\nnode-taint: a:NoSchedule", "line 1 has a no-break space"),
        ("nameless.yaml", "node-taint: a:NoSchedule", "does not say which Node"),
        ("undo.yaml", "machine: {kubelet: {$patch: delete}}", "does not say which Node"),
        ("effect.yaml", "node-name: b\nnode-taint: [a:NoSchedule, team=ml]", "\"team=ml\" has no effect"),
        ("unquoted.yaml", "node-name: b\nnode-taint:\n- a: NoSchedule", "write each taint as text"),
        ("plural.yaml", "node-name: b\nnode-taints: [a:NoSchedule]", "did you mean node-taint?"),
        ("indented.yaml", "machine: {network: {nodetaints: {a: NoSchedule}}}", "did you mean machine.nodeTaints?"),
        ("script.yaml", "kind: KubeadmConfig\nspec: {postKubeadmCommands: [kubectl taint node a b-]}", "by hand"),
        ("index.yaml", "- {op: remove, path: /machine/kubelet/extraConfig/registerWithTaints/0}", "by its position"),
    ] {
        let output = import_files(&[&harmless[..], &[(name, text)]].concat(), &["-f", "."]).await?;
        assert_eq!((output.code, &output.stdout), (1, &good), "{name}: {}", output.stderr);
        let rejections: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("not imported: ")).collect();
        std::assert_matches!(rejections[..], [line] if line.contains(name) && line.contains(reason), "{name}: {}", output.stderr);
    }
    Ok(())
}

#[tokio::test]
async fn files_for_one_node_are_merged_and_a_conflict_is_rejected() -> Result<()> {
    let files = [
        ("base", "machine: {nodeTaints: {a: NoSchedule, b: '1:NoSchedule'}}"),
        ("delete", "machine: {nodeTaints: {a: {$patch: delete}, c: NoExecute}}"),
        ("other", "machine: {nodeTaints: {b: '2:NoSchedule'}}"),
    ];
    let output = import_files(&files, &["--node=n", "-f", "base", "delete"]).await?;
    assert_eq!(summary(&output).await?, ["n: b=1:NoSchedule, c:NoExecute"]);
    assert_contains(&output.stderr, "delete: removes a:NoSchedule, which base sets");
    let output = import_files(&files, &["--node=n", "-f", "base", "other"]).await?;
    assert_eq!((output.code, &*output.stdout), (1, ""));
    assert_contains(&output.stderr, "both b=1:NoSchedule and b=2:NoSchedule");
    Ok(())
}

#[tokio::test]
async fn import_from_nodes_skips_declared_and_transient_taints_under_a_catch_all_pool() -> Result<()> {
    let passing = [
        "DeletionCandidateOfClusterAutoscaler=1:PreferNoSchedule",
        "startup-taint.cluster-autoscaler.kubernetes.io/disk:NoSchedule",
        "karpenter.sh/disrupted:NoSchedule",
        "aws-node-termination-handler/spot-itn:NoSchedule",
        "cloud.google.com/impending-node-termination:NoSchedule",
        "remediator.kubernetes.azure.com/unschedulable:NoSchedule",
        "weave.works/kured-node-reboot:PreferNoSchedule",
        "readiness.k8s.io/storage=pending:NoSchedule",
        "node.cilium.io/agent-not-ready:NoSchedule",
        "cni.istio.io/not-ready:NoSchedule",
    ];
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("free", "all", &[&passing[..], &["by-hand:NoSchedule"]].concat())).await?;
    cluster.create(&pooled_node("bound", "all", &["by-hand:NoSchedule"])).await?;
    let bound = machine("other-name", &["own:NoSchedule"]).with(json!({"spec": {"nodeName": "bound"}}));
    let catch_all = pool("all", &["everywhere:PreferNoSchedule", "once driver:NoSchedule"]);
    cluster.apply_all([bound.clone(), catch_all.clone()]).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_reason(&bound, "Applied").await?;
    cluster.wait_for_object(&node_path("free"), |node| has_taint(node, "driver:NoSchedule")).await?;

    let output = cluster.run_taintsync(&["import", "--from-nodes"], "").await?;
    assert_eq!(summary(&output).await?, ["free: by-hand:NoSchedule"]);
    assert_contains(&output.stderr, "left out by-hand:NoSchedule on 1 Node (bound): a new Machine would replace");
    for taint in passing {
        assert_contains(&output.stderr, &format!("left out {}", taint.split([':', '=']).next().unwrap()));
    }
    let before = cluster.get_taints("free").await?;
    cluster.run_kubectl(&["apply", "-f", "-"], &output.stdout).await?.assert_success();
    cluster.run_kubectl(&["wait", "--for=condition=TaintsApplied", "-f", "-"], &output.stdout).await?.assert_success();
    assert_eq!(cluster.get_taints("free").await?, before);
    assert_eq!(cluster.run_taintsync(&["import", "--from-nodes"], "").await?.assert_success(), "");
    Ok(())
}
