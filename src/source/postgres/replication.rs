//! A replication connection, which the driver cannot make. It has the TLS configuration and the
//! password of the other connections.

use std::{
    io,
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::frontend,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
    tls::{MakeTlsConnect, TlsConnect},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::source::sql::feed::Position;

/// A larger row breaks the feed, which then starts again after it.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const READ_BYTES: usize = 64 << 10;
const ACKNOWLEDGE_EVERY: Duration = Duration::from_secs(1);

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub(super) struct Replication {
    socket: Box<dyn Socket>,
    input: BytesMut,
    output: BytesMut,
    acknowledged_at: Instant,
    is_reply_due: bool,
}

pub(in crate::source) enum Event {
    /// A message of the output plugin.
    Data(Bytes),
    /// Every commit before this place has been sent.
    Reached(Position),
}

impl Replication {
    /// `parameters` are those of the start-up message, but for the user and the options.
    pub async fn connect(
        config: &Config,
        tls: MakeRustlsConnect,
        user: &str,
        parameters: &[(&str, &str)],
    ) -> io::Result<Self> {
        let (input, mut output) = (BytesMut::new(), BytesMut::new());
        let common = [("user", user), ("options", config.get_options().unwrap_or_default())];
        frontend::startup_message(common.iter().chain(parameters).copied(), &mut output)?;
        let socket = open(config, tls).await?;
        let mut link =
            Self { socket, input, output, acknowledged_at: Instant::now(), is_reply_due: false };
        link.log_in(user, config.get_password().unwrap_or_default()).await?;
        link.skip_to(b'Z').await?;
        Ok(link)
    }

    async fn log_in(&mut self, user: &str, password: &[u8]) -> io::Result<()> {
        let mut scram = None;
        loop {
            let mut request = self.skip_to(b'R').await?;
            match (request.try_get_u32()?, &mut scram) {
                (0, None) => return Ok(()),
                (3, _) => frontend::password_message(password, &mut self.output)?,
                (5, _) => {
                    let hash =
                        md5_hash(user.as_bytes(), password, request.try_get_u32()?.to_be_bytes());
                    frontend::password_message(hash.as_bytes(), &mut self.output)?;
                }
                (10, _) => {
                    let exchange =
                        scram.insert(ScramSha256::new(password, ChannelBinding::unsupported()));
                    frontend::sasl_initial_response(
                        SCRAM_SHA_256,
                        exchange.message(),
                        &mut self.output,
                    )?;
                }
                (11, Some(exchange)) => {
                    exchange.update(&request)?;
                    frontend::sasl_response(exchange.message(), &mut self.output)?;
                }
                (12, Some(exchange)) => {
                    exchange.finish(&request)?;
                    scram = None;
                }
                _ => return Err(io::Error::other("the server asks for an unknown kind of login")),
            }
        }
    }

    pub async fn run(&mut self, command: &str) -> io::Result<()> {
        frontend::query(command, &mut self.output)?;
        self.skip_to(b'Z').await.map(drop)
    }

    /// `command` is a `START_REPLICATION`.
    pub async fn start(&mut self, command: &str) -> io::Result<()> {
        frontend::query(command, &mut self.output)?;
        self.skip_to(b'W').await.map(drop)
    }

    /// Loses nothing when it is cancelled.
    pub async fn receive(&mut self) -> io::Result<Event> {
        let mut message = self.skip_to(b'd').await?;
        if message.try_get_u8()? == b'w' {
            // Two places and a time come first.
            message.try_copy_to_slice(&mut [0; 24])?;
            return Ok(Event::Data(message));
        }
        let (reached, _time) = (message.try_get_u64()?, message.try_get_u64()?);
        self.is_reply_due |= message.try_get_u8()? == 1;
        Ok(Event::Reached(reached))
    }

    /// Lets the server drop its log up to `reached`. It goes out with the next [`receive`](Self::receive).
    pub fn acknowledge(&mut self, reached: Position) {
        if std::mem::take(&mut self.is_reply_due)
            || self.acknowledged_at.elapsed() >= ACKNOWLEDGE_EVERY
        {
            self.acknowledged_at = Instant::now();
            // A standby status update: what was written, flushed and applied, no time, and no request.
            self.output.put_slice(b"d\0\0\0\x26r");
            [reached, reached, reached, 0].into_iter().for_each(|word| self.output.put_u64(word));
            self.output.put_u8(0);
        }
    }

    /// Sends what is queued, and gives the body of the next message with this tag.
    async fn skip_to(&mut self, wanted: u8) -> io::Result<Bytes> {
        loop {
            let Some(&[tag, a, b, c, d]) = self.input.first_chunk() else {
                self.exchange(READ_BYTES).await?;
                continue;
            };
            let size = 1 + u32::from_be_bytes([a, b, c, d]) as usize;
            if !(5..=MAX_MESSAGE_BYTES).contains(&size) {
                return Err(io::Error::other(format!(
                    "a row is over {} MB",
                    MAX_MESSAGE_BYTES >> 20
                )));
            }
            if self.input.len() < size {
                self.exchange(size - self.input.len()).await?;
                continue;
            }
            let body = self.input.split_to(size).freeze().slice(5..);
            if size > 16 * READ_BYTES {
                // The buffer of a large row is not kept.
                self.input = self.input[..].into();
            }
            match tag {
                _ if tag == wanted => return Ok(body),
                b'E' => {
                    let text =
                        body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"M"));
                    return Err(io::Error::other(String::from_utf8_lossy(
                        text.unwrap_or_default(),
                    )));
                }
                b'c' => return Err(io::Error::other("the server ended the stream")),
                _ => {}
            }
        }
    }

    async fn exchange(&mut self, expected_bytes: usize) -> io::Result<()> {
        self.socket.write_all_buf(&mut self.output).await?;
        self.socket.flush().await?;
        if self.input.capacity() - self.input.len()
            < expected_bytes.clamp(READ_BYTES / 16, READ_BYTES)
        {
            self.input.reserve(expected_bytes.max(READ_BYTES));
        }
        match self.socket.read_buf(&mut self.input).await? {
            0 => Err(io::Error::other("the server closed the connection")),
            _ => Ok(()),
        }
    }
}

async fn open(config: &Config, mut tls: MakeRustlsConnect) -> io::Result<Box<dyn Socket>> {
    let port = config.get_ports().first().copied().unwrap_or(5432);
    let name = match &config.get_hosts()[0] {
        Host::Tcp(name) => name,
        #[cfg(unix)]
        Host::Unix(folder) => {
            let path = folder.join(format!(".s.PGSQL.{port}"));
            return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
        }
    };
    let host = config.get_hostaddrs().first().map_or(name.clone(), ToString::to_string);
    let mut socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    if config.get_ssl_mode() == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => {
            let connector = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut tls, name);
            Ok(Box::new(connector.map_err(io::Error::other)?.connect(socket).await?))
        }
        _ if config.get_ssl_mode() == SslMode::Prefer => Ok(Box::new(socket)),
        _ => Err(io::Error::other("the server does not offer TLS")),
    }
}
