use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep, timeout};

use super::{
    cache::{StatusCache, WatchGap},
    overview::Overview,
    target::{NOT_FOUND_HINT, Target},
};
use crate::{
    flags::parse_duration,
    inspect::SessionFlags,
    output::{self, OutputFlags},
};

const RELIST_DELAY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(crate) struct Status {
    /// Show only these declarations, such as machinepool/gpu
    #[arg(value_name = "KIND/NAME")]
    targets: Vec<Target>,
    /// Show only this namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The default; it is here for those who are used to kubectl
    #[arg(short = 'A', long = "all-namespaces", hide = true, conflicts_with = "namespace")]
    _all: bool,
    /// Follow until nothing is rolling out; then exit with 1 unless the Nodes are as declared
    #[arg(short, long)]
    watch: bool,
    /// Give up after this long, and exit with 1; 0 means never
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    format: OutputFlags,
    #[command(flatten)]
    session_flags: SessionFlags,
}

struct Progress {
    bar: ProgressBar,
    lines: Vec<String>,
    latest: Option<Overview>,
}

impl Status {
    pub(crate) async fn execute(self) -> Result<ExitCode> {
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template("{bar:40} {pos}/{len} Nodes")?);
        let mut progress = Progress { bar, lines: Vec::new(), latest: None };
        let limit = if self.timeout.is_zero() { Duration::MAX } else { self.timeout };
        let result = timeout(limit, self.watch_until_done(&mut progress)).await;
        progress.bar.finish_and_clear();
        if result.is_err()
            && let Some(latest) = &progress.latest
        {
            self.format.print(latest)?;
        }
        let overview = result.ok().with_context(|| format!("timed out after {:?}", self.timeout))??;
        self.format.print(&overview)?;
        Ok(u8::from(self.watch && !overview.is_in_sync()).into())
    }

    /// A watch can lag, so it only triggers a new list. The result always comes from lists.
    async fn watch_until_done(&self, progress: &mut Progress) -> Result<Overview> {
        let mut session = self.session_flags.connect(self.namespace.as_deref()).await?;
        loop {
            let mut cache = StatusCache::list(&mut session, self.namespace.as_deref(), &self.targets).await?;
            let mut started = Instant::now();
            let mut overview = Overview::compute(&session, &cache).await;
            ensure!(!self.watch || !overview.is_empty(), "there is no declaration to watch; {NOT_FOUND_HINT}");
            if !self.watch || !overview.is_in_progress() {
                return Ok(overview);
            }
            while overview.is_in_progress() {
                progress.show(overview);
                // Limits evaluation to a fifth of the time, however large the cluster.
                if let Err(WatchGap(cause)) = cache.wait_for_change(&session, started.elapsed() * 4).await {
                    let warning = cause.map(|cause| format!("warning: cannot watch, so listing again: {cause}"));
                    progress.print_new_lines(Vec::from_iter(warning));
                    sleep(RELIST_DELAY).await;
                    break;
                }
                started = Instant::now();
                overview = Overview::compute(&session, &cache).await;
            }
        }
    }
}

impl Progress {
    fn show(&mut self, overview: Overview) {
        let (done, total, line) = overview.compute_progress();
        self.bar.set_length(total as u64);
        self.bar.set_position(done as u64);
        let warnings = overview.warnings.iter().map(|warning| format!("warning: {warning}"));
        self.print_new_lines(warnings.chain([line]).collect());
        self.latest = Some(overview);
    }

    fn print_new_lines(&mut self, lines: Vec<String>) {
        for line in lines.iter().filter(|line| !self.lines.contains(line)) {
            self.bar.suspend(|| output::print_note(&output::wrap_line(line)));
        }
        if !lines.is_empty() {
            self.lines = lines;
        }
    }
}
