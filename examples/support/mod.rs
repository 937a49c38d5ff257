//! What every example server does to start and to stop.

use std::io;

use tokio::net::TcpListener;

/// Listens on `--listen ADDR`, or else on a free loopback port, and says where.
pub(crate) async fn listen() -> io::Result<TcpListener> {
    let listener = TcpListener::bind(flag("--listen").as_deref().unwrap_or("127.0.0.1:0")).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

/// The value of a command-line flag, given as `--name VALUE` or `--name=VALUE`.
pub(crate) fn flag(name: &str) -> Option<String> {
    let mut args = std::env::args();
    while let Some(arg) = args.next() {
        match arg.split_once('=') {
            Some((given, value)) if given == name => return Some(value.to_owned()),
            None if arg == name => return args.next(),
            _ => {}
        }
    }
    None
}

/// Ends on SIGINT or SIGTERM. Call it before [`listen`], so that no early signal is missed.
#[cfg(unix)]
pub(crate) fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Ends on Ctrl-C.
#[cfg(not(unix))]
pub(crate) fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
