//! The commands of docs/gitops.md, run verbatim, and Helm's `--wait`.

use std::{env, os::unix::fs::symlink};

use super::*;
use crate::docs::example;

const PAGE: &str = "gitops.md";

/// A checkout, and a shell in it that has `taintsync` and `kubectl`.
struct Checkout<'a> {
    cluster: &'a TestCluster,
    directory: TempDirectory,
}

impl<'a> Checkout<'a> {
    fn new(cluster: &'a TestCluster) -> Result<Self> {
        let directory = TempDirectory::new()?;
        for name in ["bin", "taints"] {
            std::fs::create_dir(directory.path().join(name))?;
        }
        symlink(taintsync(&[]).get_program(), directory.path().join("bin/taintsync"))?;
        symlink(cluster.control_plane().kubectl().path()?, directory.path().join("bin/kubectl"))?;
        Ok(Self { cluster, directory })
    }

    /// Runs the page's block of commands that has this text.
    async fn follow(&self, text: &str, kubeconfig: &Value) -> Result<CommandOutput> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &example(PAGE, "sh", text)?]).current_dir(self.directory.path()).env_clear();
        shell.env("PATH", format!("{}/bin:{}", self.directory.path().display(), env::var("PATH")?));
        shell.env("KUBECONFIG", self.cluster.control_plane().write_kubeconfig(kubeconfig)?);
        shell.env("KUBECACHEDIR", self.cluster.control_plane().directory.unique_path("cache"));
        run_command(shell, "").await
    }

    /// Checks a pull request, and returns the exit code and the comment.
    async fn check(&self, kubeconfig: &Value) -> Result<(i32, String)> {
        let output = self.follow("comment.md", kubeconfig).await?;
        assert_eq!(output.stderr, "");
        Ok((output.code, std::fs::read_to_string(self.directory.path().join("comment.md"))?))
    }
}

#[tokio::test]
async fn the_documented_commands_plan_and_apply_a_pull_request() -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    install_chart(&cluster, &["--set=replicas=0"]).await?;
    let (_replica, _workloads) = (
        start_replica(&cluster, true).await?,
        cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?,
    );
    cluster.apply_all([pooled_node("gpu-1", "gpu", &[]), deployment("web", 2), deployment("cache", 1)]).await?;
    cluster.wait_for_ready_pods("web", 2).await?;
    cluster.wait_for_ready_pods("cache", 1).await?;
    cluster.create(&node("spare", &[])).await?;
    cluster.wait_for_taints("spare", &[]).await?;

    let (checkout, admin) = (Checkout::new(&cluster)?, cluster.control_plane().kubeconfig());
    checkout.follow("clusterrolebinding", &admin).await?.assert_success();
    let ci = get_service_account_kubeconfig(&cluster, "ci", "plan").await?;
    let ci_api = ApiClient::new(&ci).await?;
    wait_until("the role is bound", async || ci_api.list(NODES).await).await?;
    let file = checkout.directory.write("taints/gpu.yaml", example(PAGE, "yaml", "kind: MachinePool")?)?;

    let (code, comment) = checkout.check(&ci).await?;
    assert_eq!(code, 1, "{comment}");
    insta::assert_snapshot!(comment);
    cluster.apply(&deployment("cache", 2)).await?;
    cluster.wait_for_ready_pods("cache", 2).await?;
    let (code, comment) = checkout.check(&ci).await?;
    assert_eq!(code, 0, "{comment}");
    assert_contains(&comment, "### Plan: change 1 of 2 Nodes;");

    let pods = History::record(&cluster, PODS).await?;
    assert_contains(&checkout.follow("kubectl apply", &admin).await?.assert_success(), "1 of 1 declaration applied.");
    assert_eq!(cluster.get_taints("gpu-1").await?, ["team=ml:NoExecute"]);

    cluster.create(&node("last", &[])).await?;
    cluster.wait_for_taints("last", &[]).await?;
    assert_contains(&checkout.follow("kubectl label", &admin).await?.assert_success(), "1 Node, paced: spare");
    assert_eq!(cluster.get_taints("spare").await?, ["team=ml:NoExecute"]);
    assert!(cluster.list(PODS).await?.iter().all(|pod| node_of(pod) == "last"));
    assert_eq!((pods.get_min_ready_count("web").await?, pods.get_min_ready_count("cache").await?), (1, 1));

    checkout.follow("removals", &ci).await?.assert_success();
    std::fs::remove_file(file)?;
    let pruned = checkout.follow("removals", &ci).await?;
    assert_eq!((pruned.code, &*pruned.stderr), (1, ""));
    assert_contains(&pruned.stdout, "Fails on removals: 2 Nodes would lose a taint.");
    Ok(())
}

#[tokio::test]
async fn a_manifest_with_no_namespace_is_planned_for_the_charts_controller_with_no_flag() -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    install_chart(&cluster, &[]).await?;
    drop(start_replica(&cluster, true).await?);
    cluster.apply_all([pooled_node("a", "p", &[]), node("b", &[])]).await?;
    cluster
        .run_pod(&pod("app", "app", "a").with(annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "true")))
        .await?;
    let (arguments, file) = (["plan", "-f", "-", "--fail-on=evictions"], pool("p", &["deadly:NoExecute"]));

    let no_namespace = cluster.run_taintsync(&arguments, &file.to_string()).await?;
    assert_eq!(no_namespace.code, 3, "{}", no_namespace.stderr);
    assert_contains(&no_namespace.stdout, "Pod default/app: evicted");
    assert_contains(&no_namespace.stderr, "apply them with -n taintsync");
    let placed = cluster.run_taintsync(&arguments, &in_release_namespace(file.clone()).to_string()).await?;
    assert_eq!((placed.code, placed.stdout, &*placed.stderr), (3, no_namespace.stdout, ""));
    let misplaced = cluster.run_taintsync(&arguments, &file.with(in_namespace("default")).to_string()).await?;
    assert_eq!(misplaced.code, 2);
    assert_contains(&misplaced.stderr, "only declarations in namespace taintsync may taint");
    Ok(())
}

#[tokio::test]
async fn helm_waits_for_the_nodes_and_keeps_a_declaration_with_a_resource_policy() -> Result<()> {
    let cluster = start_restricted_cluster().await?.install_crds().await?;
    cluster.create(&pooled_node("gpu-1", "gpu", &[])).await?;
    let [declaration, guard] = ["kind: MachinePool", "resource-policy"].map(|text| example(PAGE, "yaml", text));
    let declaration = serde_saphyr::from_str::<Value>(&declaration?)?.with(serde_saphyr::from_str(&guard?)?);
    let chart = TempDirectory::new()?;
    std::fs::create_dir(chart.path().join("templates"))?;
    chart.write("Chart.yaml", "{apiVersion: v2, name: taints, version: 1.0.0}")?;
    chart.write("templates/gpu.yaml", serde_saphyr::to_string(&declaration)?)?;
    let path = chart.path().display().to_string();

    let unserved = run_helm(&cluster, &["install", "taints", &path, "--wait", "--timeout=8s"]).await?;
    assert_eq!(unserved.code, 1);
    assert_contains(&unserved.stderr, "MachinePool");
    assert_contains(&unserved.stderr, "InProgress");
    let _controller = cluster.start_controller(&["--trusted-namespace=taintsync"]).await?;
    run_helm(&cluster, &["upgrade", "taints", &path, "--wait", "--timeout=60s"]).await?.assert_success();
    assert_eq!(cluster.get_taints("gpu-1").await?, ["team=ml:NoExecute"]);

    run_helm(&cluster, &["uninstall", "taints"]).await?.assert_success();
    assert!(!is_terminating(&cluster.get(&path_of(&declaration)).await?));
    Ok(())
}
