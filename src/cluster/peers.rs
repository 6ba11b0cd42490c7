//! Talks to other nodes, as a client on their ordinary port.

use std::{collections::HashMap, io, sync::Arc};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    Cluster,
    map::{Endpoint, Id},
    node_timeout,
};
use crate::{config::Config, engine::Engine, resp::Reply};

const MAX_IDLE_LINKS: usize = 8;
const MAX_LINE_BYTES: u64 = 4096;
/// Messages for a node beyond this are dropped, as they would be for a subscriber that lags.
const MAX_QUEUED_BYTES: usize = 32 << 20;

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Duplex for S {}

struct Link(Box<dyn Duplex>);

/// The line of a reply, or of an error.
type Answer = Result<String, String>;

impl Link {
    /// Sends `count` requests, each of which is answered by one line. Returns the first error or
    /// else the last reply. `count` goes down as they are answered.
    async fn exchange(&mut self, requests: &[u8], count: &mut usize) -> io::Result<Answer> {
        let (input, mut output) = tokio::io::split(&mut self.0);
        let send = async { output.write_all(requests).await.and(output.flush().await) };
        let receive = async {
            let (mut input, mut answer) = (BufReader::new(input), Ok(String::new()));
            while *count > 0 {
                let mut line = String::new();
                if (&mut input).take(MAX_LINE_BYTES).read_line(&mut line).await? == 0 {
                    return Err(io::Error::other("it closed the connection"));
                }
                *count -= 1;
                let text = line.get(1..).unwrap_or_default().trim_end().to_owned();
                answer = answer.and(if line.starts_with('-') { Err(text) } else { Ok(text) });
            }
            Ok(answer)
        };
        tokio::try_join!(send, receive).map(|((), answer)| answer)
    }
}

pub(super) struct Peers {
    cluster: Id,
    pub(super) config: Arc<ArcSwap<Config>>,
    idle: Mutex<HashMap<Endpoint, Vec<Link>>>,
    /// Messages and their number. A node has an entry while a task is sending to it.
    outboxes: Mutex<HashMap<Endpoint, (Vec<u8>, usize)>>,
}

impl Peers {
    pub(super) fn new(cluster: Id, config: Arc<ArcSwap<Config>>) -> Self {
        Self { cluster, config, idle: Mutex::default(), outboxes: Mutex::default() }
    }

    async fn connect(&self, endpoint: &Endpoint) -> io::Result<Link> {
        let config = self.config.load_full();
        let (host, port) = endpoint.address(&config);
        let socket = TcpStream::connect((&*host, port)).await?;
        socket.set_nodelay(true)?;
        let mut link = if config.replicates_over_tls() {
            let tls = TlsConnector::from(config.tls_client().map_err(io::Error::other)?);
            let name = ServerName::try_from(host).map_err(io::Error::other)?;
            Link(Box::new(tls.connect(name, socket).await?))
        } else {
            Link(Box::new(socket))
        };
        let mut greeting = Reply::default();
        let logins = config.login().iter().map(|login| greeting.bulks(login)).count();
        greeting.bulks(["SW.NODE", "HELLO", &self.cluster]);
        link.exchange(greeting.contiguous(), &mut (logins + 1)).await?.map_err(io::Error::other)?;
        Ok(link)
    }

    async fn exchange(
        &self,
        endpoint: &Endpoint,
        requests: &[u8],
        count: usize,
    ) -> io::Result<Answer> {
        let mut used = self.idle.lock().get_mut(endpoint).and_then(Vec::pop);
        loop {
            let is_new = used.is_none();
            let mut link = match used.take() {
                Some(link) => link,
                None => self.connect(endpoint).await?,
            };
            let mut unanswered = count;
            match link.exchange(requests, &mut unanswered).await {
                Ok(answer) => {
                    let mut idle = self.idle.lock();
                    let links = idle.entry(endpoint.clone()).or_default();
                    links.extend((links.len() < MAX_IDLE_LINKS).then_some(link));
                    return Ok(answer);
                }
                Err(error) if is_new || unanswered < count => return Err(error),
                // The node has closed its idle links, or has restarted.
                Err(_) => drop(self.idle.lock().remove(endpoint)),
            }
        }
    }

    /// It waits for as long as the node takes.
    pub(super) async fn ask(&self, endpoint: &Endpoint, words: &[impl AsRef<[u8]>]) -> Answer {
        let mut request = Reply::default();
        request.bulks(words);
        self.exchange(endpoint, request.contiguous(), 1)
            .await
            .unwrap_or_else(|cause| Err(cause.to_string()))
    }

    /// Closes the links to all but these.
    pub(super) fn retain(&self, is_member: impl Fn(&Endpoint) -> bool) {
        self.idle.lock().retain(|endpoint, _| is_member(endpoint));
    }

    async fn empty_outbox(&self, endpoint: Endpoint, engine: &Engine) {
        loop {
            let (messages, count) = {
                let mut outboxes = self.outboxes.lock();
                match outboxes.get_mut(&endpoint).map(std::mem::take) {
                    Some(taken @ (_, 1..)) => taken,
                    _ => return drop(outboxes.remove(&endpoint)),
                }
            };
            // A message may tell of a write, which the death of this process must not take back.
            let _reported_by_the_engine = engine.await_durable_pushes().await;
            let sent = timeout(
                node_timeout(&self.config.load()),
                self.exchange(&endpoint, &messages, count),
            );
            if !matches!(sent.await, Ok(Ok(Ok(_)))) {
                tracing::debug!(
                    "{count} messages may not have reached {}:{}",
                    endpoint.ip,
                    endpoint.port
                );
            }
        }
    }
}

impl Cluster {
    /// Passes a message on to every other node that is up, in order and at most once.
    pub(crate) fn publish(self: &Arc<Self>, engine: &Arc<Engine>, channel: &[u8], message: &[u8]) {
        let Some(view) = self.directory.as_ref().map(|directory| directory.view()) else { return };
        let mut request = Reply::default();
        request.bulks([b"PUBLISH", channel, message]);
        let others = view.presences.iter().filter(|(id, _)| **id != self.id);
        let mut outboxes = self.peers.outboxes.lock();
        for endpoint in others.map(|(_, presence)| &presence.endpoint) {
            if !outboxes.contains_key(endpoint) {
                outboxes.insert(endpoint.clone(), Default::default());
                let (cluster, engine, endpoint) = (self.clone(), engine.clone(), endpoint.clone());
                tokio::spawn(async move { cluster.peers.empty_outbox(endpoint, &engine).await });
            }
            if let Some((messages, count)) =
                outboxes.get_mut(endpoint).filter(|it| it.0.len() < MAX_QUEUED_BYTES)
            {
                messages.extend_from_slice(request.contiguous());
                *count += 1;
            }
        }
    }
}
