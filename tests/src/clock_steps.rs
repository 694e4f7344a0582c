//! The wall clock steps while the controller runs.
#![cfg(target_os = "linux")]

use chrono::{DateTime, Utc};

use crate::harness::*;

const NO_EXECUTE: &str = "drain:NoExecute";

#[tokio::test]
async fn a_step_either_way_neither_delays_a_joining_node_nor_repeats_pod_lists() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (_controller, clock_offset) = cluster.start_controller_with_clock("CLOCK_REALTIME").await?;

    cluster.apply_all([pooled_node("blocked", "p", &[]), pod("bare", "web", "blocked")]).await?;
    cluster.apply_and_wait_for_message(&pool("p", &[NO_EXECUTE]), "Blocked", &["bare"]).await?;

    for (joining_node, offset_seconds) in [("after-step-back", -3600), ("after-step-forward", 3600)] {
        let request_offset = cluster.request_count();
        clock_offset.set_seconds(offset_seconds)?;
        cluster.create(&pooled_node(joining_node, "p", &[])).await?;
        cluster.wait_for_taints(joining_node, &[NO_EXECUTE]).await?;

        // A new condition's timestamp shows that the controller saw the step.
        let probe = machine(&format!("{joining_node}-probe"), &[]);
        cluster.apply_and_wait(&probe, "WaitingForNode").await?;
        let timestamp = condition(&cluster.get(&path_of(&probe)).await?)["lastTransitionTime"].clone();
        let skew = serde_json::from_value::<DateTime<Utc>>(timestamp)? - Utc::now();
        assert!((skew.num_seconds() - offset_seconds).abs() < 600, "the controller's clock is off by {skew}");

        cluster.wait_until_idle().await?;
        let list_count = cluster.requests_since(request_offset, "GET", "/pods").len();
        assert!(list_count <= 5, "Pods were listed {list_count} times");
    }
    assert_eq!(cluster.get_taints("blocked").await?, ["taintsync.dev/pending:PreferNoSchedule"]);
    Ok(())
}
