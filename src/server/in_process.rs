//! Redis commands for the program that holds a [`Cache`]: connections that are pipes in memory.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::{
    connection,
    embedded::Sessions,
    reply::{Reply, ReplyReader},
};
use crate::{
    base::{Error, ErrorKind, runtime},
    cache::{Blocking, Cache, block_on},
    resp,
    session::{Peer, Session},
};

/// What a pipe holds each way before its writer waits.
const PIPE_BYTES: usize = 64 << 10;

impl Cache {
    /// Runs any Redis command on this handle's database, with no socket. It takes the `server` feature.
    ///
    /// Each call stands alone. For `MULTI`, `WATCH` or `SUBSCRIBE`, and for many commands in a row,
    /// [`connect`](Self::connect). An error reply is an [`Error`] with Redis's message.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// cache.command(["ZADD", "scores", "3", "ada", "5", "bob"]).await?;
    /// let rank = cache.command(["ZRANK", "scores", "bob"]).await?;
    /// assert_eq!(rank.as_int(), Some(1));
    /// # Ok(()) }
    /// ```
    pub async fn command(
        &self,
        words: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Reply, Error> {
        let request = encode(words)?;
        self.connect()?.exchange(request).await
    }

    /// A connection of the cache's own Redis server, which needs no password.
    ///
    /// It shares channels and settings with a [`Server`](super::Server) of this cache, and ends when
    /// that stops.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let mut subscriber = cache.connect()?;
    /// subscriber.command(["SUBSCRIBE", "news"]).await?;
    /// cache.command(["PUBLISH", "news", "hello"]).await?;
    /// let message = subscriber.receive().await?.into_array().unwrap();
    /// assert_eq!(message[2].as_str(), Some("hello"));
    /// # Ok(()) }
    /// ```
    pub fn connect(&self) -> Result<Connection, Error> {
        let shared = Sessions::of(self)?;
        let name = || "in-process:0".to_owned();
        let peer = Peer { address: name(), local_address: name(), ip: None, descriptor: -1 };
        let mut session = Session::accept(shared, peer)
            .map_err(|reason| Error::new(ErrorKind::Unavailable, reason))?;
        (session.db, session.authenticated) = (self.db(), true);
        let (stream, served) = tokio::io::duplex(PIPE_BYTES);
        let keeper = Arc::new(OnceLock::new());
        let kept = keeper.clone();
        runtime().spawn(async move {
            let _kept_until_it_ends = kept;
            connection::serve(served, session).await;
        });
        Ok(Connection {
            cache: self.clone(),
            keeper,
            stream,
            input: BytesMut::new(),
            reader: ReplyReader::default(),
            is_in_step: true,
        })
    }
}

impl Blocking<Cache> {
    /// See [`Cache::command`].
    pub fn command(&self, words: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Reply, Error> {
        let _serves_the_connection = crate::base::own_runtime().enter();
        block_on(self.as_async().command(words))
    }
}

/// What [`Cache::connect`] gives.
pub struct Connection {
    cache: Cache,
    /// Where the serving task keeps the cache open for a bare stream.
    keeper: Arc<OnceLock<Cache>>,
    stream: DuplexStream,
    input: BytesMut,
    reader: ReplyReader,
    /// No command was cancelled, whose reply the next would get.
    is_in_step: bool,
}

impl Connection {
    /// Runs a command. After a call is cancelled, the connection takes no more.
    pub async fn command(
        &mut self,
        words: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<Reply, Error> {
        let request = encode(words)?;
        self.exchange(request).await
    }

    async fn exchange(&mut self, mut request: resp::Reply) -> Result<Reply, Error> {
        if !std::mem::take(&mut self.is_in_step) {
            return Err(Error::new(ErrorKind::Closed, "a command was cancelled; connect again"));
        }
        self.stream.write_all(request.contiguous()).await.map_err(|_| ended())?;
        let reply = self.receive().await;
        self.is_in_step = true;
        reply
    }

    /// The next reply that no command took, such as a message. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<Reply, Error> {
        loop {
            match self.reader.read(&mut self.input) {
                Some(Reply::Error(message)) => return Err(refusal(message)),
                Some(reply) => return Ok(reply),
                None => self.input.reserve(256),
            }
            if !matches!(self.stream.read_buf(&mut self.input).await, Ok(1..)) {
                return Err(ended());
            }
        }
    }

    /// The pipe itself, for a Redis client that takes any stream. It gives tests a Redis of their
    /// own, with no port and no process.
    ///
    /// ```
    /// # use tokio::io::{AsyncReadExt, AsyncWriteExt};
    /// # #[tokio::main] async fn main() -> Result<(), seawall::BoxError> {
    /// let mut stream = seawall::Cache::in_memory().await?.connect()?.into_stream();
    /// stream.write_all(b"PING\r\n").await?;
    /// let mut reply = [0; 7];
    /// stream.read_exact(&mut reply).await?;
    /// assert_eq!(&reply, b"+PONG\r\n");
    /// # Ok(()) }
    /// ```
    pub fn into_stream(self) -> DuplexStream {
        self.keeper.get_or_init(|| self.cache);
        self.stream
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").finish_non_exhaustive()
    }
}

fn encode(words: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<resp::Reply, Error> {
    let (words, mut request) = (Vec::from_iter(words), resp::Reply::default());
    if words.is_empty() {
        return Err(Error::new(ErrorKind::Refused, "a command needs a name"));
    }
    request.bulks(&words);
    Ok(request)
}

fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the connection has ended")
}

fn refusal(message: String) -> Error {
    let kind = match message.split(' ').next() {
        Some("WRONGTYPE") => ErrorKind::WrongType,
        Some("OOM") => ErrorKind::Full,
        Some("UNAVAILABLE" | "BUSY") => ErrorKind::Unavailable,
        _ => ErrorKind::Refused,
    };
    Error::new(kind, message)
}
