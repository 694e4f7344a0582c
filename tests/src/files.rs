//! `validate` on different encodings and layouts, the input limits, and the command line.

use std::{path::Path, process::Command};

use crate::harness::*;

const COMMANDS: [&str; 8] = ["run", "manifests", "validate", "plan", "explain", "status", "import", "completions"];

const CLEAN: &str = "apiVersion: taintsync.dev/v1beta2
kind: Machine
metadata: {name: a}
spec:
  taints:
    - {key: gpu, value: \"1.10\", effect: NoSchedule, propagation: Always}
";

pub(crate) async fn run_with_stdin(arguments: &[&str], input: impl AsRef<[u8]>) -> Result<CommandOutput> {
    run_command(taintsync(&[arguments, &["-f", "-"]].concat()), input).await
}

pub(crate) fn encode_variants(text: &str) -> Result<Vec<Vec<u8>>> {
    let json = serde_saphyr::from_str::<Value>(text)?;
    let utf16 = format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("# comment\n---\n---\n{text}---\n# nothing\n...\n"),
        format!("{json:#}"),
        json!({"apiVersion": "v1", "kind": "List", "items": [json]}).to_string(),
    ];
    Ok(texts.map(String::into_bytes).into_iter().chain([utf16]).collect())
}

#[tokio::test]
async fn every_encoding_and_layout_of_a_file_gives_the_same_result() -> Result<()> {
    let clean = run_with_stdin(&["validate"], CLEAN).await?.assert_success();
    for form in encode_variants(CLEAN)? {
        assert_eq!(
            run_with_stdin(&["validate"], &form).await?.assert_success(),
            clean,
            "{}",
            String::from_utf8_lossy(&form)
        );
    }
    let latin = run_with_stdin(&["validate"], [CLEAN.as_bytes(), b"# caf\xe9"].concat()).await?;
    assert_contains(&latin.stdout, "<stdin>:7: this is not UTF-8");
    let anchored =
        CLEAN.replace("- {", "- &base {") + "    - {<<: *base, key: other}\n---\n{apiVersion: v1, kind: Service}\n";
    assert_eq!(
        run_with_stdin(&["validate"], anchored).await?.assert_success(),
        "1 object checked (1 of other kinds skipped), 0 errors.\n"
    );
    Ok(())
}

#[tokio::test]
async fn every_error_has_its_file_line_field_and_fix() -> Result<()> {
    let directory = TempDirectory::new()?;
    std::fs::create_dir(directory.path().join("deep"))?;
    directory.write("notes.txt", "[")?;
    directory.write("deep/b.yml", "apiVersion: taintsync.io/v1beta2\nkind: Machinepool\n---\nbroken: [\n")?;
    directory.write(
        "a.yaml",
        "---
---
apiVersion: taintsync.dev/v1beta2
kind: Machine
metadata: {name: GPU_1}
spec:
  taints:
    - key: team=ml
      value: 1.10
      effect: NO_SCHEDULE
      propagation: Always
    - {key: a, value: true, effect: noschedule, propagation: Always}
    - {key: b, effect: NoExecute, propagation: Always}
    - {key: b, effect: NoExecute, propagation: Always}
---
apiVersion: v1
kind: List
items:
  - apiVersion: taintsync.dev/v1beta1
    kind: Machine
    metadata: {name: old}
    spec:
      taints: [{key: a, effect: NoSchedule, propagation: Always}]
    \"\\e[2J\": 1
  - apiVersion: cluster.x-k8s.io/v1beta2
    kind: MachineDeployment
    spec:
      template:
        metadata:
          annotations:
            taintsync.dev/taints: team=ml
            taintsync.dev/rollout: immediate
",
    )?;
    let mut command = taintsync(&["validate", "-f", "."]);
    command.current_dir(directory.path());
    let output = run_command(command, "").await?;
    assert_eq!(output.code, 1);
    insta::assert_snapshot!(output.stdout);
    let json: Value = run_with_stdin(&["validate", "-o", "json"], CLEAN.replace('"', "")).await?.stdout.parse()?;
    let message = "is read as a number; put it in quotes";
    assert_eq!(
        json["errors"],
        json!([{"file": "<stdin>", "line": 6, "field": "spec.taints[0].value", "message": message}])
    );
    Ok(())
}

#[tokio::test]
async fn oversized_input_an_alias_bomb_and_input_with_no_declaration_are_rejected() -> Result<()> {
    let levels = (1..12).map(|level| format!("l{level}: &l{level} [{}]\n", format!("*l{},", level - 1).repeat(9)));
    let bomb = "l0: &l0 x\n".to_owned() + &levels.collect::<String>();
    for (input, expected) in [
        (" ".repeat((32 << 20) + 1), "larger than 32 MiB"),
        (bomb, "<stdin>: "),
        ("a: b".into(), "has no object of taintsync.dev"),
    ] {
        let output = run_with_stdin(&["validate"], input).await?;
        assert_eq!(output.code, 1);
        assert_contains(&(output.stdout + &output.stderr), expected);
    }
    Ok(())
}

/// Runs the command with 1 GiB of memory and a minute of CPU time, asserts that it fails, and returns its output.
async fn run_with_resource_limits(command: &str, path: &Path) -> Result<String> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"ulimit -v 1048576 && ulimit -t 60 && exec "$@""#, "sh"]);
    shell.arg(taintsync(&[]).get_program()).args([command, "-f"]).arg(path);
    let output = run_command(shell, "").await?;
    assert_eq!(output.code, 1, "{}", output.stderr);
    Ok(output.stdout + &output.stderr)
}

#[tokio::test]
async fn aliases_are_limited_in_the_whole_input_and_not_in_each_document_or_file() -> Result<()> {
    let levels = (1..6).map(|level| format!("l{level}: &l{level} [{}]\n", format!("*l{},", level - 1).repeat(9)));
    let many_values = "---\nl0: &l0 x\n".to_owned() + &levels.collect::<String>();
    let much_text = format!("---\na: &a {}\nb: [{}]\n", "x".repeat(20_000), "*a,".repeat(1000));
    for document in [many_values, much_text] {
        run_with_stdin(&["validate"], format!("{CLEAN}{document}")).await?.assert_success();
        let (one_file, many_files) = (TempDirectory::new()?, TempDirectory::new()?);
        one_file.write("all.yaml", document.repeat(500))?;
        for number in 0..500 {
            many_files.write(&format!("{number}.yaml"), &document)?;
        }
        for (command, directory) in [("validate", one_file), ("import", many_files)] {
            assert_contains(&run_with_resource_limits(command, directory.path()).await?, "aliases");
        }
    }
    Ok(())
}

#[tokio::test]
async fn many_invalid_items_in_one_list_are_all_reported_under_a_cap_on_memory_and_time() -> Result<()> {
    let directory = TempDirectory::new()?;
    let item = "- {apiVersion: taintsync.dev/v1beta2, kind: Machin}\n";
    let items = directory.write("items.yaml", format!("kind: List\nitems:\n{}", item.repeat(50_000)))?;
    let printed = run_with_resource_limits("validate", &items).await?;
    assert_contains(&printed, "items.yaml:50002: kind: \"Machin\" is not known");
    assert_contains(&printed, "50000 objects checked, 50000 errors.");

    let taints = directory.write("taints.yaml", CLEAN.to_owned() + &"    - {key: _, effect: 1}\n".repeat(50_000))?;
    assert_contains(&run_with_resource_limits("validate", &taints).await?, "spec.taints[64].effect");

    let text = annotated("taintsync.dev/taints", "_:NoSchedule,".repeat(500_000));
    let text =
        directory.write("text.yaml", object("cluster.x-k8s.io/v1beta2", "Machine", "a").with(text).to_string())?;
    assert_contains(&run_with_resource_limits("validate", &text).await?, "may have at most 64 taints");
    Ok(())
}

#[tokio::test]
async fn the_taints_of_cluster_apis_objects_are_checked_wherever_its_kinds_have_them() -> Result<()> {
    const CORE: &str = "cluster.x-k8s.io/v1beta2";
    const KUBEADM: &str = "controlplane.cluster.x-k8s.io/v1beta2";
    for (api_version, kind, parent, is_control_plane) in [
        (CORE, "Machine", "spec", false),
        (CORE, "MachineSet", "spec.template.spec", false),
        ("cluster.x-k8s.io/v1beta1", "MachineDeployment", "spec.template.spec", false),
        (CORE, "MachinePool", "spec.template.spec", false),
        (CORE, "Cluster", "spec.topology.controlPlane", true),
        (CORE, "ClusterClass", "spec.workers.machineDeployments[0]", false),
        (KUBEADM, "KubeadmControlPlane", "spec.machineTemplate.spec", true),
    ] {
        let validate = async |taints: &[&str]| {
            let fields = parent.rsplit('.').fold(json!({"taints": declared(taints)}), |inner, step| {
                step.strip_suffix("[0]").map_or(json!({step: inner}), |list| json!({list: [inner]}))
            });
            run_with_stdin(&["validate"], object(api_version, kind, "a").with(fields).to_string()).await
        };
        validate(&["a=1:NoSchedule"]).await?.assert_success();
        assert_contains(
            &validate(&["a:Never"]).await?.stdout,
            &format!("{parent}.taints[0].effect: \"Never\" is not known"),
        );
        assert_contains(&validate(&["a:NoSchedule"; 2]).await?.stdout, &format!("is also in {parent}.taints[0]"));
        let output = validate(&[CONTROL_PLANE]).await?;
        assert_eq!(
            (output.code == 0, output.stdout.contains("allowed only on")),
            (is_control_plane, !is_control_plane),
            "{kind}"
        );
    }

    let carried = json!({"spec": {"taints": declared(&["a:Never"])}}).to_string();
    let old =
        object("cluster.x-k8s.io/v1beta1", "Machine", "a").with(annotated("cluster.x-k8s.io/conversion-data", carried));
    assert_contains(&run_with_stdin(&["validate"], old.to_string()).await?.stdout, "spec.taints[0].effect");

    let registering = |taints: &[&str]| {
        let taints: Vec<_> = taints.iter().map(|text| taint(text)).collect();
        let spec = json!({"spec": {"joinConfiguration": {"nodeRegistration": {"taints": taints}}}});
        object("bootstrap.cluster.x-k8s.io/v1beta2", "KubeadmConfig", "a").with(spec).to_string()
    };
    run_with_stdin(&["validate"], registering(&[STARTUP, "zone={{ ds.meta_data.zone }}:NoSchedule"]))
        .await?
        .assert_success();
    assert_contains(
        &run_with_stdin(&["validate"], registering(&["a:Never"])).await?.stdout,
        "nodeRegistration.taints[0].effect",
    );

    let variable = json!({"spec": {"topology": {"variables": [{"name": "a", "value": {"taints": "any form"}}]}}});
    run_with_stdin(&["validate"], object(CORE, "Cluster", "a").with(variable).to_string()).await?.assert_success();
    Ok(())
}

#[tokio::test]
async fn the_binary_works_as_a_kubectl_plugin_with_matching_help() -> Result<()> {
    let (cluster, directory) = (TestCluster::new().await?, TempDirectory::new()?);
    let binary = Path::new(taintsync(&[]).get_program()).canonicalize()?;
    std::os::unix::fs::symlink(binary, directory.path().join("kubectl-taintsync"))?;
    let kubectl = async |arguments: &[&str], input: &str| {
        let mut kubectl = cluster.control_plane().kubectl().command()?;
        kubectl
            .env("PATH", directory.path())
            .env("KUBECONFIG", cluster.write_proxied_kubeconfig()?)
            .arg("taintsync")
            .args(arguments);
        run_command(kubectl, input).await
    };
    cluster.create(&node("worker", &["gpu:NoSchedule"])).await?;
    let imported = kubectl(&["import", "--from-nodes"], "").await?.assert_success();
    assert_contains(&imported, "nodeName: worker");
    assert_contains(&kubectl(&["validate", "-f", "-"], &imported).await?.assert_success(), "1 object checked");
    assert_eq!(kubectl(&["validate", "-f", "-"], &imported.replace("gpu", "_")).await?.code, 1);

    assert_contains(&kubectl(&["--help"], "").await?.assert_success(), "Usage: kubectl taintsync <COMMAND>");
    for command in COMMANDS {
        let help = kubectl(&[command, "--help"], "").await?.assert_success();
        assert_contains(&help, &format!("Usage: kubectl taintsync {command}"));
        let examples = help.split_once("\nExample").unwrap().1;
        assert_contains(examples, &format!("kubectl taintsync {command}"));
        assert!(!examples.contains("  taintsync "), "{examples}");
    }
    assert_contains(&kubectl(&["validate"], "").await?.stderr, "Usage: kubectl taintsync validate");
    Ok(())
}

#[tokio::test]
async fn every_help_has_an_example_and_a_closed_pipe_is_quiet() -> Result<()> {
    for command in COMMANDS {
        let help = run_command(taintsync(&[command, "--help"]), "").await?.assert_success();
        assert_contains(help.split_once("\nExample").unwrap().1, &format!("taintsync {command}"));
    }
    assert_contains(
        &run_command(taintsync(&["completions", "bash"]), "").await?.assert_success(),
        "--trusted-namespace",
    );
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let output = taintsync(&["manifests"]).stdout(writer).output()?;
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    Ok(())
}
