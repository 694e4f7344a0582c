//! The admission policy in a workload cluster. Without it a kubelet can write our annotations, and could make us remove
//! an administrator's taint by listing it as managed.

use std::time::{Duration, Instant};

use taintsync_core::support::Backoff;
use tracing::{info, warn};

use super::{
    context::{Context, Timer},
    protocol::{Request, RequestId},
};
use crate::client::CallError;

const CHECK_INTERVAL: Duration = Duration::from_mins(5);
/// This many transient failures in a row do not count as a missing policy.
const TOLERATED_FAILURES: u32 = 3;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum PolicyState {
    #[default]
    Unchecked,
    AlwaysPresent,
    /// The annotations may have been forged meanwhile, so this state is permanent.
    WasMissing,
}

#[derive(Default)]
pub(super) struct AdmissionPolicy {
    state: PolicyState,
    request: Option<RequestId>,
    next_check_at: Option<Instant>,
    backoff: Backoff,
}

impl AdmissionPolicy {
    pub(super) fn check_now(&mut self) {
        (self.request, self.next_check_at) = (None, None);
    }

    pub(super) fn poll(&mut self, cx: &mut Context) -> PolicyState {
        if self.request.is_none() && cx.poll_deadline(&Timer::AdmissionPolicy, self.next_check_at) {
            self.request = Some(cx.send_request(Request::EnsurePolicy));
        }
        self.state
    }

    pub(super) fn handle_reply(&mut self, id: RequestId, result: Result<bool, CallError>, cx: &mut Context) {
        if self.request.take_if(|request| *request == id).is_none() {
            return;
        }
        match result {
            Ok(existed) => {
                (self.next_check_at, self.backoff) = (Some(cx.now.instant + CHECK_INTERVAL), Backoff::default());
                if !existed {
                    info!("created the admission policy that keeps kubelets from writing our annotations");
                    self.state = PolicyState::WasMissing;
                } else if self.state == PolicyState::Unchecked {
                    self.state = PolicyState::AlwaysPresent;
                }
            }
            Err(error) => {
                if self.backoff.failure_count() == 0 {
                    warn!(
                        "cannot ensure the admission policy: {error}; until that succeeds, a taint is removed only if \
                         this controller has seen it declared"
                    );
                }
                cx.record_failure(&mut self.backoff, CHECK_INTERVAL, error.retry_after());
                self.next_check_at = self.backoff.retry_at(cx.now.instant);
                if matches!(error.code(), Some(400..500)) || self.backoff.failure_count() > TOLERATED_FAILURES {
                    self.state = PolicyState::WasMissing;
                }
            }
        }
    }
}
