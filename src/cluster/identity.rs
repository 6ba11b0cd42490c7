//! What a node knows of itself: its id and its latest map, which it keeps in a file, and its address.

use std::{
    fs::{self, File},
    io::{self, Write},
    net::{IpAddr, SocketAddr, UdpSocket},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};
use url::Url;

use super::map::{Endpoint, Id, Map};
use crate::{
    base::{Error, replace_by_draft, sync_parent},
    config::Config,
    replication::random_id,
};

pub(super) struct Identity {
    pub(super) id: Id,
    path: PathBuf,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct Saved<M> {
    id: Id,
    map: M,
}

impl Identity {
    /// A first start makes the id, which is on disk before anyone hears of it.
    pub(super) fn open(config: &Config) -> Result<(Self, Map), Error> {
        let path = config.dir.join(&config.cluster_config_file).with_added_extension("json");
        let failed = |cause| Error::io(format_args!("cannot use {}", path.display()), cause);
        let lock = File::create(path.with_extension("lock")).map_err(failed)?;
        lock.try_lock().map_err(|_| {
            Error::config(format!("another node uses {}; give each its own `dir`", path.display()))
        })?;
        let saved = match fs::read(&path) {
            Ok(text) => serde_json::from_slice(&text).map_err(|cause| failed(cause.into()))?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Saved { id: random_id(), map: Map::default() }
            }
            Err(cause) => return Err(failed(cause)),
        };
        let identity = Self { id: saved.id, path, _lock: lock };
        identity.save(&saved.map)?;
        Ok((identity, saved.map))
    }

    /// This blocks.
    pub(super) fn save(&self, map: &Map) -> Result<(), Error> {
        let saved = Saved { id: self.id.clone(), map };
        replace_by_draft(&self.path, |file| file.write_all(&serde_json::to_vec(&saved)?))
            .and_then(|()| sync_parent(&self.path))
            .map_err(|cause| Error::io(format_args!("cannot write {}", self.path.display()), cause))
    }
}

/// The address that a node has without `cluster-announce-ip`: one that it is bound to, or if that
/// is any, the one from which it reaches etcd. Loopback is the last choice. This blocks.
pub(super) fn own_ip(config: &Config, etcd: &[Url]) -> String {
    let bound = config.bind.iter().map(|name| name.trim_start_matches('-'));
    let is_any = |name: &str| {
        name.ends_with('*') || name.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    };
    // Connecting a UDP socket sends nothing, and makes the kernel choose a route.
    let route_to = |member: SocketAddr| {
        let socket = UdpSocket::bind(if member.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(member).and_then(|()| socket.local_addr()).ok().map(|it| it.ip().to_string())
    };
    let members = etcd.iter().filter(|_| bound.clone().any(is_any));
    let routes = members.flat_map(|url| url.socket_addrs(|| None)).flatten().filter_map(route_to);
    let all = bound.clone().filter(|name| !is_any(name)).map(str::to_owned).chain(routes);
    let is_loopback = |name: &String| {
        name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    all.min_by_key(is_loopback).unwrap_or("127.0.0.1".into())
}

pub(super) fn endpoint(config: &Config, own_ip: &str) -> Endpoint {
    let or = |announced: u16, own: u16| if announced == 0 { own } else { announced };
    Endpoint {
        ip: config.cluster_announce_ip.as_deref().unwrap_or(own_ip).into(),
        hostname: config.cluster_announce_hostname.clone(),
        port: or(config.cluster_announce_port, config.port),
        tls_port: or(config.cluster_announce_tls_port, config.tls_port),
    }
}
