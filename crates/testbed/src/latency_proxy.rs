use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

/// Starts a TCP proxy to `port` that adds `round_trip` of latency, and returns its port. It runs until this process
/// exits.
pub fn start_latency_proxy(port: u16, round_trip: Duration) -> Result<u16> {
    let listener = TcpListener::bind(("127.0.0.1", 0))?;
    let proxy_port = listener.local_addr()?.port();
    thread::spawn(move || {
        for downstream in listener.incoming().flatten() {
            // A connection that fails is closed.
            let _ = TcpStream::connect(("127.0.0.1", port)).and_then(|upstream| {
                forward_with_delay(downstream.try_clone()?, upstream.try_clone()?, round_trip / 2)?;
                forward_with_delay(upstream, downstream, round_trip / 2)
            });
        }
    });
    Ok(proxy_port)
}

fn forward_with_delay(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> std::io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = receiver.into_iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Both);
    });
    Ok(())
}
