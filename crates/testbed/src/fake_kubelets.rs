//! A fake kubelet for all Nodes. It reports Pod statuses, and runs no containers.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use http::Method;
use serde_json::{Value, json};
use tokio::{
    sync::Semaphore,
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use crate::{
    api::ApiClient,
    objects::{PodState, is_stuck_terminating, is_terminating, path_of},
};

const RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_CONCURRENT_REQUESTS: usize = 16;

/// The startup and termination times of Pods. Both default to zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct PodDelays {
    /// The time from binding to the phase `Running`.
    pub start: Duration,
    /// The time from deletion until the containers have stopped, limited by the Pod's grace period.
    pub stop: Duration,
}

impl PodDelays {
    /// Takes both times in milliseconds.
    pub const fn from_millis(start: u64, stop: u64) -> Self {
        Self { start: Duration::from_millis(start), stop: Duration::from_millis(stop) }
    }
}

/// Reports the [`PodState`] in each bound Pod's annotation, and finishes deleting terminating Pods, until dropped.
#[must_use = "they stop when dropped"]
pub struct FakeKubelets {
    _task: JoinSet<()>,
}

impl FakeKubelets {
    /// Spawns the kubelets as a task of the current runtime.
    pub fn start(api: ApiClient, delays: PodDelays) -> Self {
        let mut task = JoinSet::new();
        task.spawn(async move {
            loop {
                // A new watch starts with an event for every Pod, so none is missed when a watch ends or fails.
                let _ = watch_pods(&api, delays).await;
                sleep(RETRY_DELAY).await;
            }
        });
        Self { _task: task }
    }
}

/// What a kubelet does next for a Pod.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Report(PodState),
    Remove,
}

/// Returns the next step for `pod`, and the delay before it.
fn next_step(pod: &Value, delays: PodDelays) -> Option<(Step, Duration)> {
    let (current, requested) = (PodState::reported_by(pod), PodState::requested_by(pod));
    let has_ended = matches!(current, Some(PodState::Succeeded | PodState::Failed));
    if pod["spec"]["nodeName"].is_null() || (is_terminating(pod) && is_stuck_terminating(pod)) {
        None
    } else if is_terminating(pod) && has_ended {
        Some((Step::Remove, Duration::ZERO))
    } else if is_terminating(pod) {
        let grace = Duration::from_secs(pod["metadata"]["deletionGracePeriodSeconds"].as_u64().unwrap_or_default());
        Some((Step::Report(PodState::Failed), delays.stop.min(grace)))
    } else if has_ended || current == Some(requested) {
        None
    } else {
        Some((Step::Report(requested), if current.is_none() { delays.start } else { Duration::ZERO }))
    }
}

async fn watch_pods(api: &ApiClient, delays: PodDelays) -> Result<()> {
    let mut lines = api.watch_from("/api/v1/pods", "").await?;
    let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS));
    let (mut tasks, mut in_progress) = (JoinSet::new(), HashMap::<String, ((Step, Duration), AbortHandle)>::new());
    while let Some(line) = lines.try_next().await? {
        while tasks.try_join_next().is_some() {}
        let event: Value = line.parse()?;
        let pod = &event["object"];
        let uid = pod["metadata"]["uid"].as_str().context("the watch has failed")?.to_owned();
        let next = if event["type"] == "DELETED" { None } else { next_step(pod, delays) };
        if in_progress.get(&uid).map(|(step, _)| *step) == next {
            continue;
        }
        if let Some((_, outdated)) = in_progress.remove(&uid) {
            outdated.abort();
        }
        let Some((step, delay)) = next else { continue };
        let (api, permits, pod) = (api.clone(), permits.clone(), pod.clone());
        let task = tasks.spawn(async move {
            sleep(delay).await;
            let _permit = permits.acquire().await;
            // If the Pod is deleted, its watch event aborts this task.
            while execute_step(step, &api, &pod).await.is_err() {
                sleep(RETRY_DELAY).await;
            }
        });
        in_progress.insert(uid, ((step, delay), task));
    }
    Ok(())
}

/// Each request has the UID as a precondition, since a StatefulSet reuses Pod names.
async fn execute_step(step: Step, api: &ApiClient, pod: &Value) -> Result<Value> {
    let (path, uid) = (path_of(pod), &pod["metadata"]["uid"]);
    match step {
        Step::Report(state) => {
            let patch = json!({"metadata": {"uid": uid}, "status": state.status(pod)});
            // A strategic merge patch preserves the conditions that other controllers set.
            api.send_request(Method::PATCH, &format!("{path}/status"), "application/strategic-merge-patch+json", &patch)
                .await
        }
        Step::Remove => {
            let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
            api.send_request(Method::DELETE, &path, "application/json", &options).await
        }
    }
}
