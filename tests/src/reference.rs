//! Comparison with the recorded behaviour of Cluster API.

use k8s_openapi::api::core::v1::Node;
use taintsync_api::MachineTaint;
use taintsync_core::{Rules, propagate};

use crate::{
    harness::{
        cluster_api::{CAPI_MANAGED_TAINTS, read_reference_cases},
        *,
    },
    webhooks::WebhookCluster,
};

#[test]
#[ignore = "needs TAINTSYNC_REFERENCE"]
fn core_reproduces_every_recorded_node() -> Result<()> {
    let cases = read_reference_cases("propagation.jsonl")?;
    assert_eq!(cases.len(), 400);
    for case in cases {
        let before = json!({"spec": {"taints": case["before"]["taints"]}})
            .with(annotated(CAPI_MANAGED_TAINTS, case["before"]["ledger"].clone()));
        let mut node: Node = serde_json::from_value(before)?;
        let declared: Vec<MachineTaint> = serde_json::from_value(case["declared"].clone())?;
        propagate(
            &mut node,
            &declared,
            &Rules { is_outdated: Some(false), ..Rules::cluster_api() },
            chrono::Utc::now(),
        )?;
        let managed_taints = node.metadata.annotations.unwrap_or_default().remove(CAPI_MANAGED_TAINTS);
        assert_eq!(
            json!({"taints": node.spec.unwrap().taints.unwrap_or_default(), "ledger": managed_taints}),
            case["after"],
            "{case}"
        );
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs TAINTSYNC_REFERENCE"]
async fn admission_reproduces_every_recorded_result_and_field_path() -> Result<()> {
    let webhook_cluster = WebhookCluster::start(&[]).await?;
    let cases = read_reference_cases("admission.jsonl")?;
    assert_eq!(cases.len(), 121);
    for case in cases {
        let mut object = match case["kind"].as_str().unwrap() {
            "Machine" => machine("a", &[]).with(json!({"spec": {"taints": case["taints"]}})),
            kind => group(kind, "a", &[]).with(json!({"spec": {"template": {"spec": {"taints": case["taints"]}}}})),
        };
        object["metadata"]["labels"] = case["labels"].clone();
        let result = webhook_cluster.cluster.dry_run_create(&object).await;
        assert_eq!(result.is_ok(), case["allowed"], "{case}: {result:?}");
        if result.is_err() {
            let mut fields = cause_fields(&unwrap_api_error(result));
            fields.dedup();
            assert_eq!(json!(fields), case["fields"], "{case}");
        }
    }
    Ok(())
}
