use anyhow::{Context, Result};
use serde_json::Value;
use taintsync_testbed::wait_until;

/// Waits until `predicate` returns true.
pub(crate) async fn wait_until_true(description: &str, predicate: impl AsyncFn() -> bool) -> Result<()> {
    wait_until(description, async || predicate().await.then_some(()).context("the predicate is false")).await
}

/// Returns the `Status` of a rejected request, and panics on any other result.
#[track_caller]
pub(crate) fn unwrap_api_error(result: Result<Value>) -> kube::core::Status {
    match result.expect_err("the request should have been rejected").downcast() {
        Ok(kube::Error::Api(status)) => *status,
        other => panic!("not an API error: {other:?}"),
    }
}

/// The fields in the causes of `status`.
pub(crate) fn cause_fields(status: &kube::core::Status) -> Vec<String> {
    let fields = status.details.iter().flat_map(|details| &details.causes).map(|cause| cause.field.clone());
    fields.filter(|field| !matches!(field.as_str(), "" | "<nil>")).collect()
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}
