//! The permissions of each role, checked with `SelfSubjectAccessReview`.

use super::*;
use crate::docs::example;

/// The permissions to taint and drain a cluster's Nodes. Each line has verbs, then `resource.group` names.
const FOR_NODES: &str = "\
    get,list,watch,patch nodes
    list,watch pods poddisruptionbudgets.policy
    create pods/eviction events
    get,list,watch deployments.apps replicasets.apps statefulsets.apps
    get,list,watch replicationcontrollers persistentvolumeclaims persistentvolumes
    get daemonsets.apps";
const POLICY: &str = "validatingadmissionpolicies.admissionregistration.k8s.io \
                      validatingadmissionpolicybindings.admissionregistration.k8s.io";
const KINDS: &str =
    "machines.taintsync.dev machinesets.taintsync.dev machinedeployments.taintsync.dev machinepools.taintsync.dev";

/// Waits until the authorizer returns `is_allowed` for each verb and resource in `lines`, cluster-wide.
async fn wait_for_access(config: &Value, is_allowed: bool, lines: &str) -> Result<()> {
    let api = ApiClient::new(config).await?;
    for (verbs, resources) in lines.lines().map(|line| line.trim().split_once(' ').unwrap()) {
        for (verb, resource) in verbs.split(',').flat_map(|verb| resources.split(' ').map(move |each| (verb, each))) {
            let (path, group) = resource.split_once('.').unwrap_or((resource, ""));
            let (plural, subresource) = path.split_once('/').unwrap_or((path, ""));
            let asked = json!({"verb": verb, "group": group, "resource": plural, "subresource": subresource});
            let review = json!({"spec": {"resourceAttributes": asked}});
            let url = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
            wait_until(&format!("{verb} {resource} is allowed: {is_allowed}"), async || {
                let status =
                    api.send_request(http::Method::POST, url, "application/json", &review).await?["status"].take();
                ensure!(status["allowed"] == is_allowed, "the answer is {status}");
                Ok(())
            })
            .await?;
        }
    }
    Ok(())
}

/// The kubeconfig of an account that has this cluster-wide role and no other.
async fn bind_service_account(cluster: &TestCluster, role: &str) -> Result<Value> {
    cluster.create(&object("v1", "ServiceAccount", role)).await?;
    let (granted, subject) = (format!("--clusterrole={role}"), format!("--serviceaccount=default:{role}"));
    cluster
        .run_kubectl(&["create", "clusterrolebinding", &format!("holder-of-{role}"), &granted, &subject], "")
        .await?
        .assert_success();
    get_service_account_kubeconfig(cluster, "default", role).await
}

/// A kubeconfig with the role that docs/cluster-api.md specifies for a workload cluster.
pub(super) async fn documented_workload_config(workload: &TestCluster) -> Result<Value> {
    workload.apply_manifests(&example("cluster-api.md", "yaml", "kind: ClusterRole")?).await?;
    let config = bind_service_account(workload, "taintsync-remote").await?;
    wait_for_access(&config, true, &format!("{FOR_NODES}\nget,create {POLICY}")).await?;
    wait_for_access(&config, false, &format!("update,patch,delete {POLICY}\nget,list secrets")).await?;
    Ok(config)
}

#[tokio::test]
async fn the_controller_gets_extra_permissions_only_in_the_mode_that_needs_them() -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    install_chart(&cluster, &[]).await?;
    let controller = get_service_account_kubeconfig(&cluster, "taintsync", "taintsync").await?;
    wait_for_access(&controller, true, FOR_NODES).await?;
    wait_for_access(&controller, false, "create,update,patch,delete pods deployments.apps statefulsets.apps").await?;
    let for_beside = format!("patch {KINDS}\nlist,watch secrets machinedeployments.cluster.x-k8s.io");
    wait_for_access(&controller, false, &for_beside).await?;

    install_chart(&cluster, &["--set=clusterAPI=beside"]).await?;
    wait_for_access(&controller, true, &for_beside).await?;
    wait_for_access(&controller, false, "patch machines.cluster.x-k8s.io\ndelete pods nodes").await?;
    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machinedeployments.cluster.x-k8s.io";
    assert_eq!(unwrap_api_error(ApiClient::new(&controller).await?.get(crd).await).code, 404, "and not 403");
    Ok(())
}

#[tokio::test]
async fn the_read_only_role_runs_the_reports_and_the_view_role_lists_declarations() -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    let _aggregator = cluster.control_plane().start_controllers("clusterrole-aggregation")?;
    install_chart(&cluster, &[]).await?;
    let _replica = start_replica(&cluster, true).await?;
    cluster.apply_all([pooled_node("a", "p", &[]), node("b", &[]), pdb("app", 0)]).await?;
    cluster.run_pod(&pod("app", "app", "a")).await?;
    cluster.apply_and_wait(&in_release_namespace(pool("p", &["gpu:NoSchedule"])), "Applied").await?;

    let reader = bind_service_account(&cluster, "taintsync-read-only").await?;
    let reads = format!(
        "list,watch {KINDS} nodes pods poddisruptionbudgets.policy
         get,list replicasets.apps statefulsets.apps daemonsets.apps deployments.apps leases.coordination.k8s.io
         get,list replicationcontrollers persistentvolumeclaims persistentvolumes"
    );
    let forbidden = format!("create,update,patch,delete {KINDS} nodes\ncreate pods/eviction\nget,list secrets");
    wait_for_access(&reader, true, &reads).await?;
    wait_for_access(&reader, false, &forbidden).await?;
    for (arguments, code, text) in
        [(&["status"][..], 0, "Applied"), (&["explain", "a"], 0, "gpu"), (&["plan", "-f", "-"], 1, "deadly")]
    {
        let mut command = taintsync(arguments);
        command
            .arg("--trusted-namespace=taintsync")
            .env("KUBECONFIG", cluster.control_plane().write_kubeconfig(&reader)?);
        let output = run_command(command, in_release_namespace(pool("p", &["deadly:NoExecute"])).to_string()).await?;
        assert_eq!((output.code, &*output.stderr), (code, ""), "{arguments:?}");
        assert_contains(&output.stdout, text);
    }

    for role in ["view", "admin"] {
        let subject = bind_service_account(&cluster, role).await?;
        wait_for_access(&subject, true, &format!("get,list,watch {KINDS}")).await?;
        wait_for_access(&subject, false, &format!("create,update,patch,delete {KINDS}")).await?;
    }
    Ok(())
}
