use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// The timeout of [`wait_until`]. Set `TAINTSYNC_TEST_TIMEOUT` to fewer seconds to see a failure sooner.
static TEST_TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(
        std::env::var("TAINTSYNC_TEST_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(90),
    )
});

/// Retries `attempt` until it succeeds. On timeout, the error has `description` and the last attempt's error.
pub async fn wait_until<T>(description: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < *TEST_TIMEOUT => {
                tokio::time::sleep(
                    (started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)),
                )
                .await;
            }
            result => return result.with_context(|| format!("timed out waiting until {description}")),
        }
    }
}
