//! Starting, probing and stopping the controller.

use crate::harness::*;

async fn assert_one_line(command: std::process::Command, expected: &str) -> Result<()> {
    let output = run_command(command, "").await?;
    assert_eq!((output.code, output.stderr.lines().count()), (1, 1), "{}", output.stderr);
    assert_contains(&output.stderr, expected);
    assert!(!output.stderr.contains("s3cr3t"));
    Ok(())
}

#[tokio::test]
async fn a_startup_error_is_one_line_that_names_the_fix() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let good = cluster.write_proxied_kubeconfig()?;
    let garbled = cluster.control_plane().directory.write("garbled", "users: [{name: a, user: {token: s3cr3t}\n")?;
    let mut unreachable = cluster.control_plane().kubeconfig();
    unreachable["clusters"][0]["cluster"]["server"] = format!("https://127.0.0.1:{}", find_free_port()?).into();
    for (kubeconfig, flags, expected) in [
        (&good, &[][..], "the CRD machines.taintsync.dev is not installed; run: taintsync manifests | kubectl apply"),
        (
            &good,
            &["--feature-gates=Typo=true"],
            "unknown feature gate \"Typo\"; the only gate is MachineTaintPropagation",
        ),
        (&good, &["--context=absent"], "absent"),
        (&good, &["--leader-elect", "--leader-elect-renew-deadline=20s"], "renew deadline < lease duration"),
        (&good, &["--namespace=other"], "set --trusted-namespace to match"),
        (&good, &["--webhook-port=1", "--webhook-cert-dir=/nonexistent"], "needs tls.crt and tls.key"),
        (&garbled, &[], "it is not a valid kubeconfig; name a working one with --kubeconfig"),
        (&"/nonexistent".into(), &[], "--kubeconfig"),
        (&cluster.control_plane().write_kubeconfig(&unreachable)?, &[], "cannot reach the API server"),
    ] {
        let mut command = taintsync(&["run", "--kubeconfig"]);
        command.arg(kubeconfig).args(flags);
        assert_one_line(command, expected).await?;
    }
    Ok(())
}

#[tokio::test]
async fn probes_metrics_and_json_logs_report_the_current_state() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (health, metrics) = (DiagnosticsClient::new()?, DiagnosticsClient::new()?);
    let slow_list = cluster.proxy.block_requests(|request| request.matches("GET", "/nodes"));
    let flags = ["--health-addr", &health.address, "--diagnostics-address", &metrics.address, "--logging-format=json"];
    let controller = cluster.spawn_controller(&cluster.write_proxied_kubeconfig()?, &flags)?;
    health.wait_for_response("/healthz", "ok").await?;
    health.wait_for_response("/readyz", "nodes have not been listed yet").await?;
    drop(slow_list);
    health.wait_for_response("/readyz", "ok").await?;

    cluster.apply_all([node("a", &[]), node("stuck", &[STARTUP]), pooled_node("busy", "p", &[])]).await?;
    cluster.run_pod(&pod("app", "app", "busy")).await?;
    cluster.apply_all([machine("a", &["gpu:NoSchedule"]), pool("p", &["deadly:NoExecute"])]).await?;
    for line in
        ["leader 1", "nodes_with_startup_taint 1", "nodes_in_rollout 1", "nodes_out_of_step 1", "nodes_blocked 1"]
    {
        metrics.wait_for_response("/metrics", &format!("\ntaintsync_{line}\n")).await?;
    }
    metrics.wait_for_response("/metrics", "\ntaintsync_propagation_seconds_count ").await?;
    let lines: Vec<Value> = controller.log().lines().map(str::parse).collect::<Result<_, _>>()?;
    assert!(lines.iter().any(|line| line["node"] == "a" && line["changes"] == "+ gpu:NoSchedule"));

    cluster.proxy.inject_faults(|_| Some(Fault::Status(500)));
    cluster.proxy.disconnect_watches();
    health.wait_for_response("/readyz", "cannot watch machines.taintsync.dev").await?;
    metrics.wait_for_response("/metrics", "\ntaintsync_clusters_unreachable 1\n").await?;
    health.wait_for_response("/healthz", "ok").await?;
    cluster.proxy.clear_faults();
    health.wait_for_response("/readyz", "ok").await
}

#[tokio::test]
async fn no_port_is_opened_by_default() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    let tables =
        ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default()).concat();
    let rows = tables.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening: Vec<_> =
        rows.filter(|row| row[3] == "0A").map(|row| std::path::PathBuf::from(format!("socket:[{}]", row[9]))).collect();
    let open: Vec<_> = std::fs::read_dir(format!("/proc/{}/fd", controller.id()))?
        .flatten()
        .filter_map(|fd| fd.path().read_link().ok())
        .collect();
    assert!(!listening.is_empty() && !open.is_empty());
    assert_eq!(open.iter().find(|file| listening.contains(file)), None);
    Ok(())
}
