//! Listening sockets.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, UnixListener, UnixStream, lookup_host};

use crate::base::Error;

/// Listens on `port` at each of `hosts`, which are written as for `bind`. Port 0 gives none.
pub(super) async fn bind_tcp(
    hosts: &[String],
    port: u16,
    backlog: i32,
) -> Result<Vec<TcpListener>, Error> {
    let mut listeners = Vec::new();
    for host in hosts.iter().filter(|_| port != 0) {
        let optional = host.strip_prefix('-');
        let host = optional.unwrap_or(host);
        match resolve(host, port).await.and_then(|address| listen(address, backlog)) {
            Ok(listener) => listeners.push(listener),
            // A taken port is another server, which clients must not reach by mistake.
            Err(cause) if optional.is_some() && cause.kind() != ErrorKind::AddrInUse => {
                tracing::debug!("not listening on the optional address {host}: {cause}");
            }
            Err(cause) => {
                return Err(Error::io(format!("cannot listen on {host} port {port}"), cause));
            }
        }
    }
    Ok(listeners)
}

async fn resolve(host: &str, port: u16) -> io::Result<SocketAddr> {
    let any: IpAddr = match host {
        "*" => Ipv4Addr::UNSPECIFIED.into(),
        "::*" => Ipv6Addr::UNSPECIFIED.into(),
        // As in Redis, a name stands for its IPv4 address.
        _ => {
            let first = lookup_host((host, port)).await?.min_by_key(SocketAddr::is_ipv6);
            return first.ok_or(ErrorKind::AddrNotAvailable.into());
        }
    };
    Ok((any, port).into())
}

fn listen(address: SocketAddr, backlog: i32) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(backlog)?;
    TcpListener::from_std(socket.into())
}

/// A Unix socket, whose file goes with it.
pub(super) struct UnixSocket {
    pub(super) listener: UnixListener,
    pub(super) path: PathBuf,
}

impl UnixSocket {
    pub(super) async fn bind(path: &Path, mode: u32, backlog: i32) -> Result<Self, Error> {
        let bind = async {
            // Only the socket of a server that died is ours to remove.
            if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
                && UnixStream::connect(path)
                    .await
                    .is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.set_nonblocking(true)?;
            socket.bind(&SockAddr::unix(path)?)?;
            if mode != 0 {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            socket.listen(backlog)?;
            Ok(Self { listener: UnixListener::from_std(socket.into())?, path: path.into() })
        };
        bind.await.map_err(|cause| Error::io(format!("cannot listen on {}", path.display()), cause))
    }
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
