use std::{
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

use anyhow::{Context, Result};

/// Listens on an ephemeral loopback port, and returns the listener and the port.
pub(crate) async fn listen_on_loopback() -> Result<(tokio::net::TcpListener, u16)> {
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", 0)).await?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

/// Returns a free loopback port for another process. It is below the ephemeral range, so no outgoing connection takes
/// it first.
pub fn find_free_port() -> Result<u16> {
    const FIRST_PORT: u16 = 10_000;
    const PORT_COUNT: u16 = 20_000;
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..PORT_COUNT).into());
    let mut ports = (0..PORT_COUNT).map(|_| FIRST_PORT + NEXT.fetch_add(1, Ordering::Relaxed) % PORT_COUNT);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).context("no port is free")
}
