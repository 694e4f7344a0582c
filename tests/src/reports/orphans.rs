//! The reports distinguish an orphan from a taint that will be removed.

use super::*;
use crate::harness::scope::*;

#[tokio::test]
async fn an_orphan_is_shown_as_one_and_its_removal_is_never_predicted() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    cluster.apply_all([pooled_node("a", "p", &[]), pooled_node("b", "q", &[])]).await?;
    cluster.create_fleet_namespace().await?;
    let controller = cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?;
    cluster.apply_and_wait(&in_fleet_namespace(pool("p", &["gpu:NoSchedule"])), "Applied").await?;
    drop(controller);
    cluster.delete_fleet_namespace().await?;
    cluster.create_fleet_namespace().await?;
    let (controller, other) = (
        cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?,
        [in_fleet_namespace(pool("q", &["own:NoSchedule"]))],
    );
    cluster.apply_and_wait(&other[0], "Applied").await?;
    drop(controller);

    // The namespace comes from the Nodes' annotations, not from a flag.
    let orphan = "Node a keeps the orphan gpu:NoSchedule: MachinePool/p was deleted with";
    assert_contains(&run_report(&cluster, &["status", "--watch"]).await?, orphan);
    let explained = run_report(&cluster, &["explain", "a"]).await?;
    assert_contains(&explained, "gpu:NoSchedule nobody; it is an orphan");
    assert_contains(&explained, orphan);
    assert_eq!(
        run_plan(&cluster, &["--prune"], &other).await?.assert_success(),
        "Plan: no taint changes on 2 Nodes.\n"
    );
    let returned = [in_fleet_namespace(pool("p", &[]))];
    assert_contains(&run_plan(&cluster, &[], &returned).await?.stdout, "1 Node: a\n- gpu:NoSchedule");

    cluster
        .proxy
        .inject_faults(|request| request.matches("GET", "/customresourcedefinitions/").then_some(Fault::Status(403)));
    let doubt = "Taint gpu:NoSchedule will be removed from Node a unless it is orphaned. Checking requires `get`";
    assert_contains(&run_report(&cluster, &["status"]).await?, doubt);
    assert_contains(&run_report(&cluster, &["explain", "a"]).await?, doubt);
    assert_contains(&join_lines(&run_plan(&cluster, &[], &other).await?.assert_success()), doubt);
    assert_contains(&run_plan(&cluster, &[], &returned).await?.stdout, "1 Node: a\n- gpu:NoSchedule");
    let pruned = run_plan(&cluster, &["--prune"], &[]).await?.stdout;
    assert!(pruned.contains("1 Node: b\n- own:NoSchedule") && !pruned.contains("- gpu"), "{pruned}");
    Ok(())
}
