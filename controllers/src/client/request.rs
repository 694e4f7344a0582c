use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, header};
use kube::{
    Client,
    client::Body,
    core::{
        Status,
        params::{GetParams, Patch, PatchParams, PostParams},
    },
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use taintsync_core::{decode::managed_fields::FIELD_MANAGER, model::Metadata};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{collection::Collection, error::CallError, leadership::Leadership, retry_after::RetryAfter};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A read waits out a `Retry-After` up to this long, this many times. A longer one is for the caller to report.
pub(super) const MAX_SILENT_PAUSE: Duration = Duration::from_secs(2);
const MAX_SILENT_RETRIES: usize = 10;
const USER_AGENT: HeaderValue = HeaderValue::from_static(concat!("taintsync/", env!("CARGO_PKG_VERSION")));
/// Omits the object, 10 kB for a Node, from the response to a write.
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// Configures a client that only taintsync uses. Without kube's retries, a throttled read is reported at once.
pub fn configure_dedicated(config: &mut kube::Config) {
    config.default_retry = false;
    config.headers.push((header::USER_AGENT, USER_AGENT));
}

/// A client for one API server. Every request has a timeout. A write is sent at once or fails: it is neither queued
/// nor retried, because a newer change may have made it wrong by then.
#[derive(Clone)]
pub struct ApiClient {
    client: Client,
    leadership: Leadership,
    /// One permit per request in flight, except watches. A read waits for one; the driver acquires those of writes.
    pub(crate) permits: Arc<Semaphore>,
    retry_after: RetryAfter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchKind {
    /// RFC 6902, without field validation, which costs the server a second pass over the object.
    Json,
    /// RFC 7386, with strict field validation.
    Merge,
    /// RFC 7386, on the `status` subresource.
    Status,
}

#[derive(Deserialize)]
pub(super) struct PartialObject {
    #[serde(default)]
    pub(super) metadata: Metadata,
}

impl ApiClient {
    pub fn new(client: Client, max_in_flight: usize) -> Self {
        let permits = Arc::new(Semaphore::new(max_in_flight.clamp(1, Semaphore::MAX_PERMITS)));
        Self { client, leadership: Leadership::Always, permits, retry_after: RetryAfter::default() }
    }

    /// Returns a client for the same server with its own limit of requests in flight.
    pub(crate) fn with_separate_permits(&self, max_in_flight: usize) -> Self {
        Self { permits: Self::new(self.client.clone(), max_in_flight).permits, ..self.clone() }
    }

    /// Returns a client whose writes fail unless this replica is the leader.
    pub(crate) fn with_leadership(self, leadership: Leadership) -> Self {
        Self { leadership, ..self }
    }

    /// Returns `None` if the object does not exist.
    pub async fn get<T: DeserializeOwned>(&self, collection: &Collection, name: &str) -> Result<Option<T>, CallError> {
        decode_optional(self.read(collection, collection.request.get(name, &GetParams::default())?).await)
    }

    pub(crate) async fn get_metadata(
        &self,
        collection: &Collection,
        name: &str,
    ) -> Result<Option<Metadata>, CallError> {
        let response = self.read(collection, collection.request.get_metadata(name, &GetParams::default())?).await;
        Ok(decode_optional::<PartialObject>(response)?.map(|object| object.metadata))
    }

    pub(super) async fn read(&self, collection: &Collection, request: Request<Vec<u8>>) -> Result<Bytes, CallError> {
        let mut retry_count = 0;
        loop {
            let permit = self.permits.acquire().await;
            match self.send(collection, request.clone().map(Body::from)).await {
                Err(CallError::Throttled { pause, .. })
                    if retry_count < MAX_SILENT_RETRIES && pause <= MAX_SILENT_PAUSE =>
                {
                    drop(permit);
                    retry_count += 1;
                    sleep(pause).await;
                }
                response => return read_body(response?.into_body()).await,
            }
        }
    }

    pub(crate) async fn create(&self, collection: &Collection, object: &Value) -> Result<(), CallError> {
        let request = collection.request.create(&build_post_params(), serde_json::to_vec(object)?)?;
        self.write(collection, request).await.map(drop)
    }

    pub(crate) async fn replace(&self, collection: &Collection, name: &str, object: &Value) -> Result<(), CallError> {
        let request = collection.request.replace(name, &build_post_params(), serde_json::to_vec(object)?)?;
        self.write(collection, request).await.map(drop)
    }

    pub(crate) async fn evict(&self, pods: &Collection, name: &str, eviction: &Value) -> Result<(), CallError> {
        let request =
            pods.request.create_subresource("eviction", name, &<_>::default(), serde_json::to_vec(eviction)?)?;
        self.write(pods, request).await.map(drop)
    }

    /// Returns the object's new resourceVersion.
    pub async fn patch(
        &self,
        collection: &Collection,
        name: &str,
        kind: PatchKind,
        patch: &Value,
    ) -> Result<u64, CallError> {
        let (builder, params, patch) = (&collection.request, PatchParams::apply(FIELD_MANAGER), Patch::Merge(patch));
        let request = match kind {
            PatchKind::Merge => builder.patch(name, &params.validation_strict(), &patch)?,
            PatchKind::Status => builder.patch_subresource("status", name, &params, &patch)?,
            PatchKind::Json => {
                // `Patch::Json` would need a second, typed copy of the operations.
                let mut request = builder.patch(name, &params.validation_ignore(), &patch)?;
                request
                    .headers_mut()
                    .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json-patch+json"));
                request
            }
        };
        self.write(collection, request).await
    }

    async fn write(&self, collection: &Collection, request: Request<Vec<u8>>) -> Result<u64, CallError> {
        let (mut head, body) = request.into_parts();
        head.headers.insert(header::ACCEPT, HeaderValue::from_static(METADATA_ONLY));
        let response = self.send(collection, Request::from_parts(head, to_streaming_body(body).await?)).await?;
        let response: PartialObject = serde_json::from_slice(&read_body(response.into_body()).await?)?;
        Ok(response.metadata.resource_version())
    }

    pub(super) async fn send(
        &self,
        collection: &Collection,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, CallError> {
        self.retry_after.check(collection)?;
        if request.method() != Method::GET && !self.leadership.is_leader() {
            return Err(CallError::NotLeading);
        }
        request.headers_mut().insert(header::USER_AGENT, USER_AGENT);
        let response = timeout(TIMEOUT, self.client.send(request)).await??;
        if response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        // A body that is not a Status may come from a proxy and repeat our credentials, so it is dropped.
        let status = serde_json::from_slice(&read_body(body).await?);
        let status = status.unwrap_or_else(|_| Status::failure(&head.status.to_string(), ""));
        let mut error = CallError::from(status.with_code(head.status.as_u16()));
        if let CallError::Throttled { message, pause } = &mut error {
            let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            *pause = seconds.map_or(*pause, |seconds: u64| Duration::from_secs(seconds.clamp(1, 300)));
            self.retry_after.record(collection, *pause, message);
        }
        Err(error)
    }
}

fn build_post_params() -> PostParams {
    PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() }
}

async fn read_body(body: Body) -> Result<Bytes, CallError> {
    Ok(timeout(TIMEOUT, body.collect_bytes()).await??)
}

/// kube's client retries a 429, 503 or 504 for minutes, which could send an eviction after its rollout was reverted. It
/// cannot retry a streaming body. It creates one only from a response, so `body` passes through an echo service.
async fn to_streaming_body(body: Vec<u8>) -> Result<Body, CallError> {
    let echo = tower::service_fn(async |request: Request<Body>| Ok::<_, !>(Response::new(request.into_body())));
    Ok(Client::new(echo, "").send(Request::new(body.into())).await?.into_body())
}

fn decode_optional<T: DeserializeOwned>(response: Result<Bytes, CallError>) -> Result<Option<T>, CallError> {
    match response {
        Err(error) if error.has_status(Status::is_not_found) => Ok(None),
        response => Ok(Some(serde_json::from_slice(&response?)?)),
    }
}
