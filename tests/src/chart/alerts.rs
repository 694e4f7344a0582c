//! The alert rules.

use std::{collections::BTreeSet, fs};

use taintsync_testbed::workspace_root;

use super::*;

fn read_alert_rules() -> Result<Vec<Value>> {
    let mut file: Value = serde_saphyr::from_str(&fs::read_to_string(deploy_path("chart/alerts.yaml"))?)?;
    Ok(serde_json::from_value(file["groups"][0]["rules"].take())?)
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn each_alert_fires_only_for_its_own_fault() -> Result<()> {
    let cases = workspace_root().join("tests/src/chart/alerts.yaml").display().to_string();
    run_tool("promtool", &["test", "rules", &cases]).await?;
    for rule in read_alert_rules()? {
        assert_contains(&fs::read_to_string(&cases)?, &format!("alertname={}", rule["alert"]));
    }
    Ok(())
}

#[tokio::test]
async fn the_controller_serves_every_metric_that_the_alerts_read() -> Result<()> {
    let (cluster, probe) = (TestCluster::new().await?, DiagnosticsClient::new()?);
    let _controller = cluster.start_controller(&["--diagnostics-address", &probe.address]).await?;
    let rules = read_alert_rules()?;
    let expressions = rules.iter().map(|rule| rule["expr"].as_str().unwrap());
    let words = expressions.flat_map(|text| text.split(|letter: char| !letter.is_alphanumeric() && letter != '_'));
    for metric in words.filter(|word| word.starts_with("taintsync_")).collect::<BTreeSet<_>>() {
        probe.wait_for_response("/metrics", &format!("\n{metric} ")).await?;
    }
    Ok(())
}
