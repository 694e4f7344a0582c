//! The archive from `cargo xtask image`, unpacked by skopeo and umoci and run as its Pod would be.

use std::{fs, path::Path};

use k8s_openapi::ByteString;

use super::*;

/// Writes what a kubelet mounts for a ServiceAccount.
fn mount_account(root: &Path, config: &Value) -> Result<()> {
    let directory = root.join("var/run/secrets/kubernetes.io/serviceaccount");
    let authority = config["clusters"][0]["cluster"]["certificate-authority-data"].clone();
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("ca.crt"), serde_json::from_value::<ByteString>(authority)?.0)?;
    fs::write(directory.join("token"), config["users"][0]["user"]["token"].as_str().unwrap())?;
    Ok(fs::write(directory.join("namespace"), "taintsync")?)
}

#[tokio::test]
#[ignore = "needs root, skopeo, umoci, and an archive in TAINTSYNC_IMAGE"]
async fn the_image_propagates_taints_in_a_chroot_as_a_non_root_user() -> Result<()> {
    let archive = format!("oci-archive:{}", std::env::var("TAINTSYNC_IMAGE").context("set TAINTSYNC_IMAGE")?);
    let cluster = start_restricted_cluster().await?;
    let path = |name: &str| cluster.control_plane().directory.path().join(name).display().to_string();
    let (layout, root) = (format!("{}:copy", path("layout")), path("bundle/rootfs"));
    run_tool("skopeo", &["copy", "--preserve-digests", &archive, &format!("oci:{layout}")]).await?;
    run_tool("umoci", &["unpack", "--image", &layout, &path("bundle")]).await?;
    let files = run_tool("find", &[&root, "!", "-type", "d", "-printf", "%P %m %U\n"]).await?;
    let mut files: Vec<_> = files.lines().collect();
    files.sort_unstable();
    assert_eq!(files, ["etc/ssl/certs/ca-certificates.crt 644 0", "taintsync 755 0"]);

    let process = fs::read_to_string(path("bundle/config.json"))?.parse::<Value>()?["process"].take();
    assert_eq!(process["args"], json!(["/taintsync", "run"]));
    assert_eq!((&process["user"]["uid"], &process["user"]["gid"]), (&json!(65532), &json!(65532)));

    let digest = run_tool("skopeo", &["inspect", "--format={{.Digest}}", &archive]).await?;
    install_chart(&cluster, &[&format!("--set=image.digest={}", digest.trim())]).await?;
    // The root belongs to another user, so it is as read-only as the Pod's.
    let mut replica = start_replica_with(&cluster, true, |config| {
        mount_account(root.as_ref(), config)?;
        let mut command = Command::new("chroot");
        command.args(["--userspec=65532:65532", "--groups=", &root, "/taintsync"]);
        command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        command.env("KUBERNETES_SERVICE_PORT", cluster.control_plane().port().to_string());
        Ok(command)
    })
    .await?;
    assert_contains(&fs::read_to_string(format!("/proc/{}/status", replica.process.id()))?, "Uid:\t65532\t65532");

    wait_for_webhooks(&cluster).await?;
    cluster.create(&pooled_node("a", "p", &[STARTUP])).await?;
    cluster.apply_and_wait(&in_release_namespace(pool("p", &["gpu:NoSchedule"])), "Applied").await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    replica.process.send_signal("TERM")?;
    assert!(replica.process.wait_for_exit().await?.success(), "{}", replica.process.log());
    Ok(())
}
