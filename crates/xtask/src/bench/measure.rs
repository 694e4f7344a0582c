//! Timing samples, and process statistics from `/proc`.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use taintsync_testbed::{ApiClient, Process};

#[derive(Clone, Default)]
pub(super) struct Samples(pub(super) Vec<Duration>);

impl Samples {
    pub(super) fn percentile(&self, percent: usize) -> Duration {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted.get(sorted.len().saturating_sub(1) * percent / 100).copied().unwrap_or_default()
    }

    pub(super) fn print(&self, description: &str) {
        print_row(description, &self.summary());
    }

    /// Prints the ratio of the medians too.
    pub(super) fn print_with_ratio(&self, description: &str, baseline: &Self) {
        print_row(
            description,
            &format!("{:<32} {:.2}x", self.summary(), self.percentile(50).div_duration_f64(baseline.percentile(50))),
        );
    }

    fn summary(&self) -> String {
        format!("{:.2?} ({:.2?} to {:.2?})", self.percentile(50), self.percentile(0), self.percentile(100))
    }
}

pub(super) fn print_row(description: &str, value: &str) {
    println!("  {description:<40} {value}");
}

pub(super) fn read_cpu_time(process: &Process) -> Result<Duration> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id()))?.flatten();
    let nanoseconds = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Ok(Duration::from_nanos(threads.filter_map(nanoseconds).sum()))
}

pub(super) fn format_mebibytes(kibibytes: u32) -> String {
    format!("{:.1} MiB", f64::from(kibibytes) / 1024.0)
}

pub(super) fn read_peak_memory(process: &Process) -> Result<u32> {
    process.read_memory_kib("VmHWM").context("the process has exited")
}

/// Waits until `process` has used no CPU for `quiet_period`, so that consecutive samples do not overlap.
pub(super) async fn wait_until_cpu_idle(process: &Process, quiet_period: Duration) -> Result<()> {
    let mut before = Duration::MAX;
    while std::mem::replace(&mut before, read_cpu_time(process)?) != before {
        tokio::time::sleep(quiet_period).await;
    }
    Ok(())
}

/// Runs `count` jobs, `at_once` at a time.
pub(super) async fn run_concurrently<T>(
    count: usize,
    concurrency: usize,
    job: impl AsyncFn(usize) -> Result<T>,
) -> Result<()> {
    futures::stream::iter(0..count)
        .map(|index| job(index))
        .buffer_unordered(concurrency)
        .try_for_each(async |_| Ok(()))
        .await
}

/// Fetches every page, and decodes only the continue token.
pub(super) async fn time_fetch(api: &ApiClient, urls: &[String]) -> Result<Duration> {
    #[derive(Deserialize)]
    struct Page {
        metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta,
    }
    let started = Instant::now();
    for url in urls {
        let mut token = Some(String::new());
        while let Some(from) = token {
            let page: Page = serde_json::from_str(&api.get_text(&format!("{url}limit=500&continue={from}")).await?)?;
            token = page.metadata.continue_.filter(|token| !token.is_empty());
        }
    }
    Ok(started.elapsed())
}
