//! The install command of docs/operations.md, with each version of Helm and over each earlier install.

use taintsync_testbed::workspace_root;

use super::*;
use crate::docs::example;

/// Runs the documented command verbatim, with `flags` appended.
async fn install_as_documented(helm: Tool, cluster: &TestCluster, flags: &str) -> Result<()> {
    let script = example("operations.md", "sh", "helm upgrade --install")?;
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("{} {flags}", script.trim_end())]).current_dir(workspace_root()).env_clear();
    shell
        .env("PATH", helm.path()?.parent().unwrap())
        .env("HOME", cluster.control_plane().directory.unique_path("home"));
    shell.env("KUBECONFIG", cluster.control_plane().write_kubeconfig(&cluster.control_plane().kubeconfig())?);
    shell.env("REPOSITORY", "none").env("DIGEST", format!("sha256:{}", "0".repeat(64)));
    run_command(shell, "").await?.assert_success();
    Ok(())
}

/// Waits until the CRDs accept `lift`, which the released ones reject.
async fn wait_for_current_crds(cluster: &TestCluster) -> Result<()> {
    let lift = json!({"spec": {"lift": [{"key": "driver", "when": {"nodeCondition": "Ready"}}]}});
    let machine = in_release_namespace(machine("new", &[])).with(lift);
    wait_until("the CRD has lift", async || cluster.dry_run_create(&machine).await).await.map(drop)
}

/// Installs the released chart with one Helm, and upgrades it twice with another.
async fn upgrade_from_the_release(installer: Tool, upgrader: Tool) -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    let released = workspace_root().join("tests/released/taintsync-0.1.0.tgz").display().to_string();
    run_helm_version(installer, &cluster, &["install", "taintsync", &released, "--set=image.repository=none"])
        .await?
        .assert_success();
    // It writes its certificate into the release's objects. An upgrade must neither revert that nor conflict with it.
    let old = start_replica(&cluster, true).await?;
    wait_for_webhooks(&cluster).await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    cluster.apply_and_wait(&in_release_namespace(pool("p", &["gpu:NoSchedule"])), "Applied").await?;
    let kept = async || anyhow::Ok((cluster.get(SECRET).await?["data"].take(), get_ca_bundles(&cluster).await?));
    let before = kept().await?;
    drop(old);

    // With this flag, the new templates get the released values and none of the new defaults.
    for flags in ["--reuse-values", ""] {
        install_as_documented(upgrader, &cluster, flags).await?;
        assert_eq!(kept().await?, before);
        let pod = cluster.get(DEPLOYMENT).await?["spec"]["template"]["spec"].take();
        assert!(!pod["tolerations"].as_array().unwrap().contains(&json!({"operator": "Exists"})), "{pod}");
    }
    let _new = start_replica(&cluster, true).await?;
    wait_for_webhooks(&cluster).await?;
    wait_for_current_crds(&cluster).await?;
    cluster.apply_and_wait(&in_release_namespace(pool("p", &["gpu:NoSchedule", "more:NoSchedule"])), "Applied").await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "more:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn helm_3_upgrades_the_released_chart() -> Result<()> {
    upgrade_from_the_release(Tool::Helm3, Tool::Helm3).await
}

#[tokio::test]
async fn helm_4_upgrades_the_released_chart() -> Result<()> {
    upgrade_from_the_release(Tool::Helm4, Tool::Helm4).await
}

#[tokio::test]
async fn helm_4_upgrades_what_helm_3_installed() -> Result<()> {
    upgrade_from_the_release(Tool::Helm3, Tool::Helm4).await
}

#[tokio::test]
async fn each_helm_takes_over_the_crds_of_a_trial_run() -> Result<()> {
    for (helm, flags) in [(Tool::Helm3, "--take-ownership"), (Tool::Helm4, "--take-ownership --force-conflicts")] {
        let cluster = TestCluster::without_crds().await?.install_crds().await?;
        cluster.create(&pool("p", &["gpu:NoSchedule"])).await?;
        install_as_documented(helm, &cluster, flags).await?;
        let _replica = start_replica(&cluster, true).await?;
        wait_for_webhooks(&cluster).await?;
        install_as_documented(helm, &cluster, "").await?;
        run_helm_version(helm, &cluster, &["uninstall", "taintsync"]).await?.assert_success();
        cluster.get(&path_of(&pool("p", &[]))).await?;
    }
    Ok(())
}
