use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body, Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use taintsync_api::FeatureGates;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, SemaphorePermit},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    admission,
    certificates::Certificates,
    configuration::{CONVERT, VALIDATE},
    conversion,
};

/// The largest admission review, in bytes. It holds two objects, and the API server takes none above 3 MiB.
pub const ADMISSION_LIMIT: usize = 8 << 20;
/// The largest conversion review, in bytes. A list of 10,000 Machines with 64 taints each takes about 150 MiB.
pub const CONVERSION_LIMIT: usize = 256 << 20;
/// Bodies up to this size are handled on the connection's task, and take no permits of `State::memory`.
const MAX_INLINE_BODY_SIZE: usize = 256 << 10;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The API server itself waits no longer.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// This also closes idle connections, so it is longer than the 90 s for which the API server keeps them.
const HEADER_TIMEOUT: Duration = Duration::from_secs(100);
/// After this long a connection is asked to close, and soon dropped, so that a client that never reads cannot keep it.
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(10);

type HttpError = (StatusCode, String);

struct State {
    acceptor: TlsAcceptor,
    gates: FeatureGates,
    /// Bytes that large bodies may take up together.
    memory: Semaphore,
}

/// Serves both webhooks until the future is dropped.
pub async fn serve(
    listener: TcpListener,
    certificates: Arc<Certificates>,
    gates: FeatureGates,
) -> Result<!, rustls::Error> {
    let builder = rustls::ServerConfig::builder_with_provider(certificates.provider.clone());
    let config = builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(certificates);
    let state = Arc::new(State { acceptor: Arc::new(config).into(), gates, memory: Semaphore::new(CONVERSION_LIMIT) });
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(connections.spawn(handle_connection(stream, state.clone()))),
                // Out of file descriptors, most likely. Timeouts will free some.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            Some(result) = connections.join_next() => if let Err(error) = result {
                tracing::error!("a webhook connection task failed: {error}");
            },
        }
    }
}

async fn handle_connection(stream: TcpStream, state: Arc<State>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let stream = timeout(HANDSHAKE_TIMEOUT, state.acceptor.accept(stream)).await.ok()?.ok()?;
    let service = service_fn(async |request| Ok::<_, !>(build_response(handle_request(request, &state).await)));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(MAX_CONNECTION_AGE, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        timeout(BODY_TIMEOUT, connection).await.ok()?.ok()?;
    }
    Some(())
}

async fn handle_request(request: Request<Incoming>, state: &State) -> Result<Vec<u8>, HttpError> {
    let is_admission = match (request.method(), request.uri().path()) {
        (&Method::POST, VALIDATE) => true,
        (&Method::POST, CONVERT) => false,
        _ => return Err((StatusCode::NOT_FOUND, format!("POST to {VALIDATE} or {CONVERT}"))),
    };
    let limit = if is_admission { ADMISSION_LIMIT } else { CONVERSION_LIMIT };
    let to_timeout_error = |_| (StatusCode::REQUEST_TIMEOUT, "timed out reading the request body".to_owned());
    let read = read_body(request.into_body(), limit, &state.memory);
    let (body, _memory) = timeout(BODY_TIMEOUT, read).await.map_err(to_timeout_error)??;
    let (gates, is_inline) = (state.gates, body.len() <= MAX_INLINE_BODY_SIZE);
    let review = move || if is_admission { admission::review(&body, gates) } else { conversion::review(&body) };
    let reply = if is_inline { Ok(review()) } else { tokio::task::spawn_blocking(review).await };
    let reply = reply.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    reply.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
}

async fn read_body(
    mut body: Incoming,
    limit: usize,
    memory: &Semaphore,
) -> Result<(Vec<u8>, Vec<SemaphorePermit<'_>>), HttpError> {
    let (mut bytes, mut permits) = (Vec::new(), Vec::new());
    loop {
        if body.size_hint().lower().saturating_add(bytes.len() as u64) > limit as u64 {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", limit >> 20)));
        }
        let Some(frame) = body.frame().await else { return Ok((bytes, permits)) };
        let data = frame.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?.into_data().unwrap_or_default();
        bytes.extend_from_slice(&data);
        if (MAX_INLINE_BODY_SIZE..=limit).contains(&bytes.len()) {
            let permit = u32::try_from(data.len()).ok().and_then(|length| memory.try_acquire_many(length).ok());
            permits.push(permit.ok_or((StatusCode::SERVICE_UNAVAILABLE, "too many large requests at once".into()))?);
        }
    }
}

fn build_response(result: Result<Vec<u8>, HttpError>) -> Response<Full<Bytes>> {
    let (status, content_type, body) = match result {
        Ok(reply) => (StatusCode::OK, "application/json", reply),
        Err((status, message)) => (status, "text/plain; charset=utf-8", message.into_bytes()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
