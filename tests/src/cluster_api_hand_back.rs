//! After `--cluster-api=instead`, Cluster API takes over again, and can remove the taints that taintsync copied.

use taintsync_api::names::INHERITED_ANNOTATION;

use crate::harness::{cluster_api::*, *};

const COPIED: &str = "copied:NoSchedule";
const OWN: &str = "own:NoSchedule";

fn deployment(taints: &[&str]) -> Value {
    capi_group("MachineDeployment", "workers", taints)
}

fn set() -> Value {
    capi_group("MachineSet", "set", &[])
}

/// Simulates one reconcile of Cluster API's controllers. Returns the taint lists of the MachineSet and the Machine.
async fn reconcile(management: &TestCluster) -> Result<[Value; 2]> {
    let mut set_now = copy_template_taints(management, &deployment(&[]), &set()).await?;
    let mut machine = copy_template_taints(management, &set(), &capi_machine("a", &[])).await?;
    Ok([set_now["spec"]["template"]["spec"]["taints"].take(), machine["spec"]["taints"].take()])
}

/// Creates a MachineDeployment, a MachineSet and a Machine as Cluster API would. A user adds a taint to the Machine.
async fn create_machine_hierarchy() -> Result<(TestCluster, TestCluster)> {
    let (management, workload) = start_cluster_pair().await?;
    workload.create(&capi_node("a", &[])).await?;
    management.apply(&deployment(&[])).await?;
    reconcile(&management).await?;
    let own = object("cluster.x-k8s.io/v1beta2", "Machine", "a").with(json!({"spec": {"taints": declared(&[OWN])}}));
    management.apply_as("user", &own).await?;
    Ok((management, workload))
}

/// Runs the controller until the template's taint is on the MachineSet, the Machine and its Node.
async fn run_instead(management: &TestCluster, workload: &TestCluster) -> Result<()> {
    let _controller = management.start_controller(&["--cluster-api=instead"]).await?;
    management.apply_and_wait(&deployment(&[COPIED]), "Applied").await?;
    workload.wait_for_taints("a", &[OWN, COPIED]).await?;
    for (child, spec) in [(set(), "/spec/template/spec"), (capi_machine("a", &[]), "/spec")] {
        let has_copy = |now: &Value| now.pointer(spec).unwrap()["taints"].to_string().contains("copied");
        let now = management.wait_for_object(&path_of(&child), has_copy).await?;
        // The status for the generation with the copy is written last, after the copy is handed back.
        management.wait_for_reason(&child, "Applied").await?;
        assert_eq!(now.pointer(spec).unwrap()["bootstrap"], child.pointer(spec).unwrap()["bootstrap"]);
    }
    Ok(())
}

async fn assert_cluster_api_can_drop_it(management: &TestCluster) -> Result<()> {
    management.apply(&deployment(&[])).await?;
    let [on_set, on_machine] = reconcile(management).await?;
    assert!(on_set.as_array().is_none_or(Vec::is_empty), "the MachineSet keeps {on_set}");
    assert_eq!(on_machine, declared(&[OWN]));
    Ok(())
}

#[tokio::test]
async fn a_copied_taint_is_removed_if_the_template_drops_it_after_cluster_api_resumes() -> Result<()> {
    let (management, workload) = create_machine_hierarchy().await?;
    run_instead(&management, &workload).await?;
    assert_eq!(reconcile(&management).await?, [declared(&[COPIED]), declared(&[OWN, COPIED])]);
    assert_cluster_api_can_drop_it(&management).await
}

#[tokio::test]
async fn a_copied_taint_is_removed_if_the_template_drops_it_before_cluster_api_resumes() -> Result<()> {
    let (management, workload) = create_machine_hierarchy().await?;
    run_instead(&management, &workload).await?;
    assert_cluster_api_can_drop_it(&management).await
}

#[tokio::test]
async fn a_copy_that_the_first_release_made_can_be_dropped_too() -> Result<()> {
    let (management, workload) = create_machine_hierarchy().await?;
    management.apply(&deployment(&[COPIED])).await?;
    for (child, list) in [
        (set(), json!({"spec": {"template": {"spec": {"taints": declared(&[COPIED])}}}})),
        (capi_machine("a", &[]), json!({"spec": {"taints": declared(&[OWN, COPIED])}})),
    ] {
        let url = format!("{}?fieldManager=taintsync", path_of(&child));
        management.patch(&url, &list.with(annotated(INHERITED_ANNOTATION, COPIED))).await?;
    }
    run_instead(&management, &workload).await?;
    assert_cluster_api_can_drop_it(&management).await
}
