//! A plain HTTP proxy in front of the API server, which records requests, blocks them and injects faults.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use futures::StreamExt;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Bytes, Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
};

use crate::{
    api::ApiClient, control_plane::ControlPlane, objects::MergePatch, port::listen_on_loopback, wait::wait_until,
};

/// A request that reached the proxy.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    /// `GET`, `PATCH` and so on, or `WATCH`.
    pub verb: String,
    /// The URL path.
    pub path: String,
    /// The URL query.
    pub query: String,
    /// When the proxy received it.
    pub received_at: Instant,
    /// The response's status code. It is `None` until then, and so in every filter and fault rule.
    pub status: Option<u16>,
    /// The number of response body bytes forwarded so far.
    pub response_bytes: usize,
    /// Whether the client is still waiting for the response headers.
    pub is_pending: bool,
}

impl RecordedRequest {
    /// Whether the verb is neither `GET` nor `WATCH`.
    pub fn is_write(&self) -> bool {
        !matches!(&*self.verb, "GET" | "WATCH")
    }

    /// Whether the verb is `verb` and the path contains `path`.
    pub fn matches(&self, verb: &str, path: &str) -> bool {
        self.verb == verb && self.path.contains(path)
    }
}

/// A fault to inject into a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Responds with this status code and `Retry-After: 1`, without forwarding the request.
    Status(u16),
    /// Responds with 429, without forwarding the request.
    Throttled {
        /// The message of the `Status`.
        message: &'static str,
        /// Its `Retry-After`, in seconds.
        retry_after: u32,
    },
    /// Responds with this status code and the message of an admission webhook's denial.
    Denied(u16),
    /// Responds as the API server does when a JSON Patch `test` operation fails.
    FailedTest,
    /// Opens the watch, and sends an `ERROR` event.
    BrokenStream,
    /// Opens the watch and closes it, as an API server does during shutdown.
    EmptyStream,
    /// Opens the watch, and sends 410 Expired for its resourceVersion.
    Expired,
    /// Forwards the request after this delay.
    Delay(Duration),
    /// Closes the connection without forwarding the request.
    DropRequest,
    /// Forwards the request, and closes the connection without a response.
    DropResponse,
    /// Never responds.
    Hang,
}

type Filter = Arc<dyn Fn(&RecordedRequest) -> bool + Send + Sync>;
type Rule = Box<dyn FnMut(&RecordedRequest) -> Option<Fault> + Send>;
type ProxyResponse = Response<UnsyncBoxBody<Bytes, io::Error>>;

struct State {
    upstream: ApiClient,
    requests: Mutex<Vec<RecordedRequest>>,
    rule: Mutex<Rule>,
    concurrency_limit: Mutex<Option<(Filter, Arc<Semaphore>)>>,
    blocked_filters: watch::Sender<Vec<Filter>>,
    disconnect_signal: watch::Sender<()>,
}

/// The proxy. It stops when dropped.
pub struct Proxy {
    port: u16,
    state: Arc<State>,
    _server: JoinSet<()>,
}

/// Blocks the matching requests, and the events of matching open watches, until it is dropped.
pub struct BlockGuard {
    state: Arc<State>,
    filter: Filter,
    request_offset: usize,
}

impl Proxy {
    /// Starts the proxy, which forwards each client's own credentials.
    pub async fn start(control_plane: &ControlPlane) -> Result<Self> {
        let mut config = control_plane.kubeconfig();
        config["users"][0]["user"] = json!({});
        let state = Arc::new(State {
            upstream: ApiClient::new(&config).await?,
            requests: Mutex::default(),
            rule: Mutex::new(Box::new(|_| None)),
            concurrency_limit: Mutex::default(),
            blocked_filters: watch::Sender::default(),
            disconnect_signal: watch::Sender::default(),
        });
        let ((listener, port), shared) = (listen_on_loopback().await?, state.clone());
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let state = shared.clone();
                let _ = stream.set_nodelay(true);
                let service = service_fn(move |request| record_request(state.clone(), request));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { port, state, _server: server })
    }

    /// Returns `config` with the proxy as its server.
    pub fn route_kubeconfig(&self, mut config: Value) -> Value {
        config["clusters"][0]["cluster"] = json!({"server": format!("http://127.0.0.1:{}", self.port)});
        config
    }

    /// Every request so far.
    pub fn requests(&self) -> Vec<RecordedRequest> {
        lock(&self.state.requests).clone()
    }

    /// Replaces the rule that selects a fault, if any, for each later request.
    pub fn inject_faults(&self, rule: impl FnMut(&RecordedRequest) -> Option<Fault> + Send + 'static) {
        *lock(&self.state.rule) = Box::new(rule);
    }

    /// Removes the fault rule.
    pub fn clear_faults(&self) {
        self.inject_faults(|_| None);
    }

    /// Limits the concurrent requests that match `filter` to `max_concurrency`. Others get 429, as from API Priority and
    /// Fairness.
    pub fn limit_concurrency(
        &self,
        max_concurrency: usize,
        filter: impl Fn(&RecordedRequest) -> bool + Send + Sync + 'static,
    ) {
        *lock(&self.state.concurrency_limit) = Some((Arc::new(filter), Arc::new(Semaphore::new(max_concurrency))));
    }

    /// Blocks the requests that match `filter`, until the guard is dropped.
    pub fn block_requests(&self, filter: impl Fn(&RecordedRequest) -> bool + Send + Sync + 'static) -> BlockGuard {
        let filter: Filter = Arc::new(filter);
        self.state.blocked_filters.send_modify(|blocked_filters| blocked_filters.push(filter.clone()));
        BlockGuard { state: self.state.clone(), filter, request_offset: lock(&self.state.requests).len() }
    }

    /// How many watches are open.
    pub fn open_watch_count(&self) -> usize {
        self.state.disconnect_signal.receiver_count()
    }

    /// Closes the connections of all open watches.
    pub fn disconnect_watches(&self) {
        self.state.disconnect_signal.send_replace(());
    }
}

impl BlockGuard {
    /// Waits until a matching request has arrived since this guard was created.
    pub async fn wait_for_request(&self) -> Result<()> {
        let has_arrived =
            || lock(&self.state.requests)[self.request_offset..].iter().any(|record| (self.filter)(record));
        wait_until(
            "a request is blocked",
            async || if has_arrived() { Ok(()) } else { bail!("no request has arrived") },
        )
        .await
    }
}

impl Drop for BlockGuard {
    fn drop(&mut self) {
        self.state
            .blocked_filters
            .send_modify(|blocked_filters| blocked_filters.retain(|filter| !Arc::ptr_eq(filter, &self.filter)));
    }
}

impl State {
    async fn wait_until_unblocked(&self, record: &RecordedRequest) {
        let _ = self
            .blocked_filters
            .subscribe()
            .wait_for(|blocked_filters| !blocked_filters.iter().any(|filter| filter(record)))
            .await;
    }
}

/// Clears `is_pending` when the response starts or the client disconnects.
struct PendingGuard(Arc<State>, usize);

impl Drop for PendingGuard {
    fn drop(&mut self) {
        lock(&self.0.requests)[self.1].is_pending = false;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records a request and its response.
async fn record_request(state: Arc<State>, request: Request<Incoming>) -> Result<ProxyResponse> {
    let (head, body) = request.into_parts();
    // kube starts a query with `&`.
    let query = head.uri.query().unwrap_or_default().trim_start_matches('&').to_owned();
    let verb = if query.contains("watch=true") { "WATCH" } else { head.method.as_str() }.into();
    let path = head.uri.path().into();
    let record = RecordedRequest {
        verb,
        path,
        query,
        received_at: Instant::now(),
        status: None,
        response_bytes: 0,
        is_pending: true,
    };
    let request = Request::from_parts(head, body.collect().await?.to_bytes());
    let index = {
        let mut requests = lock(&state.requests);
        requests.push(record.clone());
        requests.len() - 1
    };
    let _pending = PendingGuard(state.clone(), index);
    let response = handle_request(state.clone(), record, request).await?;
    lock(&state.requests)[index].status = Some(response.status().as_u16());
    let count = move |frame: Frame<Bytes>| {
        lock(&state.requests)[index].response_bytes += frame.data_ref().map_or(0, Bytes::len);
        frame
    };
    Ok(response.map(|body| body.map_frame(count).boxed_unsync()))
}

async fn handle_request(
    state: Arc<State>,
    record: RecordedRequest,
    mut request: Request<Bytes>,
) -> Result<ProxyResponse> {
    state.wait_until_unblocked(&record).await;
    let limit = lock(&state.concurrency_limit).clone().filter(|(filter, _)| filter(&record));
    let Ok(_permit) = limit.map(|(_, semaphore)| semaphore.try_acquire_owned()).transpose() else {
        return build_response(429, &"Like API Priority and Fairness, this responds with no Status.".into());
    };
    let fault = lock(&state.rule)(&record);
    match fault {
        Some(Fault::Status(code)) => return build_response(code, &failure_status(code, "injected")),
        Some(Fault::Throttled { message, retry_after }) => {
            let details = json!({"reason": "TooManyRequests", "details": {"retryAfterSeconds": retry_after}});
            return build_response(429, &failure_status(429, message).with(details));
        }
        Some(Fault::Denied(code)) => {
            return build_response(code, &failure_status(code, "admission webhook \"test\" denied the request"));
        }
        Some(Fault::BrokenStream) => {
            return build_response(200, &json!({"type": "ERROR", "object": failure_status(500, "injected")}));
        }
        Some(Fault::EmptyStream) => return Ok(Response::new(UnsyncBoxBody::default())),
        Some(Fault::Expired) => {
            let status = failure_status(410, "too old resource version").with(json!({"reason": "Expired"}));
            return build_response(200, &json!({"type": "ERROR", "object": status}));
        }
        Some(Fault::FailedTest) => {
            let status = failure_status(422, "the server rejected our request due to an error in our request");
            return build_response(422, &status.with(json!({"reason": "Invalid"})));
        }
        Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
        Some(Fault::DropRequest) => bail!("dropped"),
        Some(Fault::Hang) => std::future::pending().await,
        Some(Fault::DropResponse) | None => {}
    }
    request.headers_mut().remove(header::HOST);
    let is_watch = record.verb == "WATCH";
    let disconnect_signal = is_watch.then(|| state.disconnect_signal.subscribe());
    let (head, body) = state.upstream.client.send(request.map(Into::into)).await?.into_parts();
    if fault == Some(Fault::DropResponse) {
        bail!("the response is dropped");
    }
    // The end of a watch is blocked like its events, which simulates a half-open connection.
    let chunks = body.into_data_stream().map(Some).chain(futures::stream::iter([None])).filter_map(move |chunk| {
        let (state, record) = (state.clone(), record.clone());
        async move {
            if is_watch {
                state.wait_until_unblocked(&record).await;
            }
            Some(chunk?.map(Frame::data).map_err(io::Error::other))
        }
    });
    let disconnected = async move {
        match disconnect_signal {
            Some(mut disconnect_signal) => drop(disconnect_signal.changed().await),
            None => std::future::pending().await,
        }
    };
    Ok(Response::from_parts(head, StreamBody::new(chunks.take_until(disconnected)).boxed_unsync()))
}

fn failure_status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": message})
}

fn build_response(code: u16, body: &Value) -> Result<ProxyResponse> {
    let retry_after = body["details"]["retryAfterSeconds"].as_u64().unwrap_or(1);
    let body = Full::from(body.to_string()).map_err(|never| never).boxed_unsync();
    Ok(Response::builder().status(code).header(header::RETRY_AFTER, retry_after).body(body)?)
}
