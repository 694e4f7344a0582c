use anyhow::{Result, ensure};
use taintsync_testbed::{find_free_port, wait_until};

/// Reads the controller's plain HTTP endpoints.
pub(crate) struct DiagnosticsClient {
    pub(crate) address: String,
    client: kube::Client,
}

impl DiagnosticsClient {
    pub(crate) fn new() -> Result<Self> {
        Self::from_address(format!("127.0.0.1:{}", find_free_port()?))
    }

    pub(crate) fn from_address(address: String) -> Result<Self> {
        let mut config = kube::Config::new(format!("http://{address}").parse()?);
        config.default_retry = false;
        Ok(Self { address, client: config.try_into()? })
    }

    /// The flag that makes the controller serve metrics here.
    pub(crate) fn metrics_flag(&self) -> String {
        format!("--diagnostics-address={}", self.address)
    }

    /// Waits until the series `taintsync_<series>` has this value.
    pub(crate) async fn wait_for_metric(&self, series: &str, value: usize) -> Result<()> {
        self.wait_for_response("/metrics", &format!("\ntaintsync_{series} {value}\n")).await
    }

    /// Waits until the response body contains `text`. The status must be 200 for `ok` and for metrics, and an error
    /// otherwise.
    pub(crate) async fn wait_for_response(&self, path: &str, text: &str) -> Result<()> {
        wait_until(&format!("{path} returns {text:?}"), async || {
            let response = self.client.send(http::Request::get(path).body(Vec::new().into())?).await?;
            let is_success = response.status().is_success();
            let body = String::from_utf8(response.into_body().collect_bytes().await?.into())?;
            ensure!(
                body.contains(text) && is_success == (text == "ok" || path == "/metrics"),
                "the response is: {body}"
            );
            Ok(())
        })
        .await
    }
}
