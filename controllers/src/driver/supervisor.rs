//! Restarts a task that has panicked, so that one cluster or one kind cannot stop the others.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use taintsync_core::support::{Backoff, get_panic_message};
use tokio::time::Instant;
use tracing::error;

use crate::client::list_watch::compute_retry_delay;

/// A task that ran for this long before it panicked restarts with the shortest delay.
const STABLE_DURATION: Duration = Duration::from_mins(2);

#[derive(Default)]
pub(super) struct Supervisor {
    backoff: Backoff,
}

pub(super) struct Restart {
    pub(super) cause: String,
    pub(super) delay: Duration,
}

impl Supervisor {
    /// Runs `task`. If it panics, logs that and returns when to restart it; its state must not be used again.
    pub(super) async fn run(&mut self, task: impl Future<Output = ()>) -> Result<(), Restart> {
        let started_at = Instant::now();
        let Err(panic) = AssertUnwindSafe(task).catch_unwind().await else { return Ok(()) };
        if started_at.elapsed() >= STABLE_DURATION {
            self.backoff = Backoff::default();
        }
        Err(self.schedule_restart(format!("its task panicked: {}", get_panic_message(&panic))))
    }

    pub(super) fn schedule_restart(&mut self, cause: String) -> Restart {
        let delay = compute_retry_delay(&mut self.backoff, Backoff::MAX_WRITE_DELAY, Duration::ZERO);
        error!("{cause}; restarting in {delay:.1?}");
        Restart { cause, delay }
    }
}
