//! Connections: how many there may be, and how long each may keep the server waiting.

mod guard;
mod patience;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{Extension, Router};
use clap::Args;
use futures_lite::FutureExt;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::limits::Limits;
use crate::failure::{Failure, Result};
pub use guard::{Guard, check_key, check_sender};
use patience::WriteTimeout;

/// How many connections the system holds until they are accepted.
pub const BACKLOG: u32 = 1024;
/// The maximum size of a request's headers, and of each of a connection's buffers. Socket buffers
/// would otherwise grow to megabytes, and hide a client that has stopped reading.
const BUFFER_BYTES: usize = 16 << 10;
/// How long a rejected client may keep sending. Closing at once could reset the connection before
/// the client reads the error.
const LINGER: Duration = Duration::from_secs(2);
/// The wait after a connection could not be accepted, as when there are no descriptors left.
const RETRY: Duration = Duration::from_millis(50);

/// Where the server listens, and whom it answers.
#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// IP address to listen on. 0.0.0.0 accepts connections from other machines
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// Port to listen on. 0 picks a free port
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// Require this API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`. Other users
    /// can see command-line arguments, so prefer the environment variable [default:
    /// GANGLION_API_KEY]
    #[arg(long, value_name = "KEY")]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    api_key: Option<String>,
    /// Allow cross-origin (CORS) requests from this origin, or from any with *. Can be repeated
    #[arg(long, value_name = "SCHEME://HOST[:PORT]", value_parser = guard::origin)]
    allow_origin: Vec<String>,
    /// Accept this name in the Host header, or any name with *. Can be repeated
    #[arg(long, value_name = "NAME", value_parser = guard::host)]
    allow_host: Vec<String>,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    if text.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    guard::ip_address(text).ok_or("give an IP address, such as 127.0.0.1, 0.0.0.0 or ::1")
}

impl Access {
    /// Binds the port, without listening yet.
    pub fn bind(&self) -> Result<TcpSocket> {
        let address = SocketAddr::new(self.host, self.port);
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            // On Windows this would take a port that is in use.
            socket.set_reuseaddr(cfg!(unix))?;
            socket.set_send_buffer_size(BUFFER_BYTES as u32)?;
            socket.set_recv_buffer_size(4 * BUFFER_BYTES as u32)?;
            socket.bind(address).map(|()| socket)
        };
        bind().map_err(|cause| {
            Failure::Error(format!(
                "cannot listen on {address}: {cause}. Choose another --port or --host"
            ))
        })
    }
}

/// Serves connections until it is told to `stop`, and then lets them send what they have.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    limits: Limits,
    stop: impl Future<Output = ()>,
) {
    // Each connection holds a receiver.
    let (shutdown, _) = watch::channel(());
    stop.or(accept(listener, router, limits, &shutdown)).await;
    shutdown.send_replace(());
    _ = timeout(LINGER, shutdown.closed()).await;
}

async fn accept(
    listener: TcpListener,
    router: Router,
    limits: Limits,
    shutdown: &watch::Sender<()>,
) {
    let open = Arc::new(Semaphore::new(limits.connections()));
    while let Ok(permit) = Arc::clone(&open).acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        // The last few serve one request each, so that idle ones cannot keep newcomers waiting.
        let keep_alive = open.available_permits() >= limits.connections() / 4;
        let router = router.clone().layer(Extension(peer.ip().to_canonical()));
        let shutdown = shutdown.subscribe();
        tokio::spawn(async move {
            converse(stream, router, (keep_alive, limits.timeout()), shutdown).await;
            drop(permit);
        });
    }
}

/// Serves one connection. When it ends for any reason, its reply is dropped, which cancels the
/// reply.
async fn converse(
    mut stream: TcpStream,
    router: Router,
    (keep_alive, patience): (bool, Duration),
    mut shutdown: watch::Receiver<()>,
) {
    _ = stream.set_nodelay(true);
    let io = TokioIo::new(WriteTimeout::new(&mut stream, patience));
    let mut served = Box::pin(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_buf_size(BUFFER_BYTES)
            .keep_alive(keep_alive)
            .serve_connection(io, TowerToHyperService::new(router)),
    );
    let lingers = tokio::select! {
        outcome = &mut served => outcome.is_ok(),
        _ = shutdown.changed() => {
            served.as_mut().graceful_shutdown();
            _ = served.as_mut().await;
            false
        }
    };
    drop(served);
    if lingers {
        _ = timeout(LINGER, drain(&stream)).await;
    }
}

async fn drain(stream: &TcpStream) -> io::Result<()> {
    loop {
        stream.readable().await?;
        match stream.try_read(&mut [0; BUFFER_BYTES]) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::yield_now().await,
        }
    }
}
