//! The library, embedded in another program.

mod lifecycle;
mod one_node;
mod own_kinds;

use std::process::Command;

use crate::harness::*;

fn example(cluster: &TestCluster, name: &str) -> Result<Command> {
    let mut command = Command::new(get_executable(name));
    command.env_clear().env("KUBECONFIG", cluster.write_proxied_kubeconfig()?);
    Ok(command)
}

/// A client with kube's default retries, which connects through the proxy.
async fn client(cluster: &TestCluster) -> Result<kube::Client> {
    let kubeconfig = kube::config::Kubeconfig::read_from(cluster.write_proxied_kubeconfig()?)?;
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &<_>::default()).await?;
    ensure!(config.default_retry);
    Ok(config.try_into()?)
}

#[tokio::test]
async fn an_embedders_crd_enforces_the_taint_list_rules() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_manifests(&run_command(example(&cluster, "own_crd")?, "").await?.assert_success()).await?;
    let server = |taints| object("example.com/v1", "Server", "a").with(json!({"spec": {"taints": declared(taints)}}));
    cluster.apply(&server(&["gpu:NoSchedule"])).await?;
    assert_contains(
        &unwrap_api_error(cluster.apply(&server(&["node.kubernetes.io/not-ready:NoSchedule"])).await).message,
        "Kubernetes manages",
    );
    assert_contains(
        &unwrap_api_error(cluster.apply(&server(&["a:NoSchedule", "a=1:NoSchedule"])).await).message,
        "duplicate",
    );
    Ok(())
}

#[tokio::test]
async fn one_call_syncs_a_node_and_retries_after_a_write_conflict() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&node("a", &[STARTUP])).await?;
    let sync = async |arguments: [&str; 2]| {
        let mut command = example(&cluster, "own_reconciler")?;
        command.args(arguments);
        run_command(command, "").await
    };
    let write = cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/a"));
    let interfere = async {
        write.wait_for_request().await?;
        cluster.edit_taints("a", |taints| taints.push(taint("theirs:NoSchedule"))).await?;
        drop(write);
        anyhow::Ok(())
    };
    let (output, ()) = tokio::try_join!(sync(["a", "gpu:NoSchedule"]), interfere)?;
    assert_eq!(output.assert_success(), format!("+ gpu:NoSchedule\n- {STARTUP}\n"));
    assert_eq!(cluster.get_taints("a").await?, ["theirs:NoSchedule", "gpu:NoSchedule"]);

    let request_offset = cluster.request_count();
    assert_eq!(sync(["a", "gpu:NoSchedule"]).await?.assert_success(), "");
    assert_contains(&sync(["a", "taintsync.dev/x:NoSchedule"]).await?.stderr, "taintsync's own");
    assert_contains(&sync(["b", ""]).await?.stderr, "NoNode");
    assert_eq!(cluster.writes_since(request_offset), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn the_controllers_run_in_an_embedders_binary() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let mut program =
        Process::start(&example(&cluster, "own_binary")?, cluster.control_plane().directory.unique_path("log"))?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "Applied").await?;
    program.send_signal("INT")?;
    assert!(program.wait_for_exit().await?.success());
    let writes = cluster.writes_since(0).iter().filter(|write| write.ends_with("/nodes/a")).count();
    assert_contains(&program.log(), &format!("taintsync_node_writes_total{{result=\"written\"}} {writes}\n"));
    Ok(())
}
