//! `RUST_LOG`.

use crate::harness::*;

/// All that the controller logs while it taints one Node.
async fn log_with(cluster: &TestCluster, filter: &str) -> Result<String> {
    let mut command = taintsync(&["run"]);
    command.env("KUBECONFIG", cluster.write_proxied_kubeconfig()?).env("RUST_LOG", filter);
    let controller = Process::start(&command, cluster.control_plane().directory.unique_path("log"))?;
    cluster.wait_until_idle().await?;
    Ok(controller.log())
}

#[tokio::test]
async fn the_log_level_is_configurable_and_trace_logs_no_request() -> Result<()> {
    let cluster = TestCluster::new().await?;
    assert_eq!(log_with(&cluster, "warn").await?, "");
    let log = log_with(&cluster, "trace").await?;
    assert_contains(&log, "sentinel:NoSchedule");
    let config = cluster.control_plane().kubeconfig();
    assert!(!log.contains(config["users"][0]["user"]["token"].as_str().unwrap()) && !log.contains("http.url"), "{log}");
    assert_contains(&log_with(&cluster, "kube_client=debug").await?, "http.url");

    let mut command = taintsync(&["run"]);
    command.env("RUST_LOG", "taintsync=loud");
    let output = run_command(command, "").await?;
    assert_eq!((output.code, output.stderr.lines().count()), (1, 1), "{}", output.stderr);
    assert_contains(&output.stderr, "cannot read RUST_LOG=\"taintsync=loud\"");
    Ok(())
}
