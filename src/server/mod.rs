//! The RESP server: listeners and connections, and the `seawall` program around them.

mod allocator;
mod check;
mod connection;
mod continuity;
mod embedded;
mod export;
mod http;
mod in_process;
mod init;
mod input;
mod listener;
mod logging;
mod process;
mod program;
mod reply;

use std::{io, net::SocketAddr, os::fd::AsRawFd, sync::Arc, time::Duration};

use futures_util::FutureExt;
use listener::{UnixSocket, bind_tcp};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;
use tracing::{debug, info, warn};

use crate::{
    base::Error,
    config::Config,
    session::{Peer, Session, Shared},
};

#[doc(hidden)]
pub use allocator::Allocator;
pub use embedded::Server;
pub use in_process::Connection;
#[doc(hidden)]
pub use program::main;
pub use reply::Reply;

/// How often idle clients and soft limits are checked, and rates sampled.
const HOUSEKEEPING: Duration = Duration::from_millis(200);
/// How long a client may take over the TLS handshake.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// The pause after a failed `accept`, which mostly means that descriptors ran out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Plain,
    Tls,
}

#[derive(Default)]
struct Listeners {
    tcp: Vec<(TcpListener, Transport)>,
    unix: Option<UnixSocket>,
}

impl Listeners {
    async fn bind(config: &Config) -> Result<Self, Error> {
        let mut listeners = Self::default();
        for (port, transport) in
            [(config.port, Transport::Plain), (config.tls_port, Transport::Tls)]
        {
            let bound = bind_tcp(&config.bind, port, config.tcp_backlog).await?;
            listeners.tcp.extend(bound.into_iter().map(|listener| (listener, transport)));
        }
        if let Some(path) = &config.unixsocket {
            listeners.unix =
                Some(UnixSocket::bind(path, config.unixsocketperm, config.tcp_backlog).await?);
        }
        Ok(listeners)
    }

    /// Serves until `shared.shutdown` is cancelled and every connection has ended.
    async fn serve(self, shared: Arc<Shared>) {
        let tasks = TaskTracker::new();
        let until_shutdown =
            |work| tasks.spawn(shared.shutdown.clone().run_until_cancelled_owned(work));
        for (listener, transport) in self.tcp {
            if let Ok(address) = listener.local_addr() {
                info!(
                    "Listening on {address}{}",
                    if transport == Transport::Tls { " with TLS" } else { "" }
                );
            }
            until_shutdown(accept_tcp(listener, transport, shared.clone(), tasks.clone()).boxed());
        }
        if let Some(socket) = self.unix {
            info!("Listening on {}", socket.path.display());
            until_shutdown(accept_unix(socket, shared.clone(), tasks.clone()).boxed());
        }
        until_shutdown(keep_house(shared.clone()).boxed());
        until_shutdown(continuity::keep_up(shared.clone()).boxed());
        info!("Ready to accept connections");
        tasks.close();
        tasks.wait().await;
    }
}

async fn keep_house(shared: Arc<Shared>) {
    let mut ticks = interval(HOUSEKEEPING);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        shared.police_clients();
        shared.hub.sweep(&shared.engine);
        shared.sample_vitals();
    }
}

async fn accepted<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(cause) => {
                warn!("cannot accept a connection: {cause}");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn accept_unix(socket: UnixSocket, shared: Arc<Shared>, tasks: TaskTracker) {
    let address = format!("{}:0", socket.path.display());
    loop {
        let (stream, _) = accepted(|| socket.listener.accept()).await;
        let peer = Peer {
            address: address.clone(),
            local_address: address.clone(),
            ip: None,
            descriptor: stream.as_raw_fd(),
        };
        tasks.spawn(attend(stream, Session::accept(shared.clone(), peer)));
    }
}

async fn accept_tcp(
    listener: TcpListener,
    transport: Transport,
    shared: Arc<Shared>,
    tasks: TaskTracker,
) {
    loop {
        let (stream, address) = accepted(|| listener.accept()).await;
        let Ok(peer) = prepare(&stream, address, &shared.config.load()) else { continue };
        // Before any handshake, so that handshakes count against `maxclients` too.
        let session = Session::accept(shared.clone(), peer);
        if transport == Transport::Plain {
            tasks.spawn(attend(stream, session));
        } else if let (Some(tls), Ok(session)) = (shared.tls.load_full(), session) {
            let handshake = timeout(HANDSHAKE, TlsAcceptor::from(tls).accept(stream));
            tasks.spawn(shared.shutdown.clone().run_until_cancelled_owned(async move {
                match handshake.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    Ok(stream) => connection::serve(stream, session).await,
                    Err(cause) => debug!("no TLS handshake with {address}: {cause}"),
                }
            }));
        }
    }
}

fn prepare(stream: &TcpStream, address: SocketAddr, config: &Config) -> io::Result<Peer> {
    /// The most that Linux takes.
    const MAX_KEEPALIVE_SECONDS: u64 = 32_767;
    stream.set_nodelay(true)?;
    if let seconds @ 1.. = config.tcp_keepalive.min(MAX_KEEPALIVE_SECONDS) {
        // As in Redis, a dead peer is noticed after twice the setting.
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(seconds))
            .with_interval(Duration::from_secs(seconds.div_ceil(3)))
            .with_retries(3);
        SockRef::from(stream).set_tcp_keepalive(&probes)?;
    }
    Ok(Peer {
        address: address.to_string(),
        local_address: stream.local_addr()?.to_string(),
        ip: Some(address.ip()),
        descriptor: stream.as_raw_fd(),
    })
}

async fn attend(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    session: Result<Session, &'static str>,
) {
    /// Closing with a request unread resets the connection, which can discard the reason.
    const LINGER: Duration = Duration::from_millis(100);
    match session {
        Ok(session) => connection::serve(stream, session).await,
        Err(reason) => {
            let refuse = async {
                stream.write_all(format!("-{reason}\r\n").as_bytes()).await?;
                stream.shutdown().await?;
                tokio::io::copy(&mut stream.take(1 << 16), &mut tokio::io::sink()).await
            };
            timeout(LINGER, refuse).await.ok();
        }
    }
}
