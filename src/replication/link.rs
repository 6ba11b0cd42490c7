//! A replica's connection to its primary. It blocks, but never for long without looking up.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    sync::Arc,
    time::{Duration, Instant},
};

use rustls::{ClientConnection, StreamOwned, pki_types::ServerName};

use super::upstream::Primary;
use crate::{config::Config, resp::Reply};

const POLL: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_LINE_BYTES: u64 = 4096;

trait Duplex: Read + Write {}
impl<S: Read + Write> Duplex for S {}

pub(super) struct Wire {
    stream: Box<dyn Duplex>,
    primary: Arc<Primary>,
    timeout: Duration,
    /// Whether a read goes on waiting, or fails with `WouldBlock` after a short while.
    patient: bool,
}

pub(super) fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}

impl Wire {
    /// Whether to wait on, for something that was asked for at `since`.
    fn carry_on(&self, since: Instant) -> io::Result<()> {
        self.primary.check_wanted()?;
        if since.elapsed() > self.timeout {
            return Err(io::Error::other("it has been silent for longer than repl-timeout"));
        }
        Ok(())
    }
}

impl Read for Wire {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.primary.check_wanted()?;
        loop {
            match self.stream.read(buffer) {
                Err(error) if is_timeout(&error) => {
                    self.carry_on(self.primary.status().heard_at)?;
                    if !self.patient {
                        return Err(ErrorKind::WouldBlock.into());
                    }
                }
                outcome => return outcome.inspect(|_| self.primary.hear()),
            }
        }
    }
}

pub(super) struct Link(pub(super) BufReader<Wire>);

impl Link {
    pub(super) fn connect(primary: Arc<Primary>, config: &Config) -> io::Result<Self> {
        let mut socket = Err(io::Error::other("its name has no address"));
        for address in (&*primary.host, primary.port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let socket = socket?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        let stream: Box<dyn Duplex> = if config.replicates_over_tls() {
            let name = ServerName::try_from(primary.host.clone()).map_err(io::Error::other)?;
            let tls = ClientConnection::new(config.tls_client().map_err(io::Error::other)?, name);
            Box::new(StreamOwned::new(tls.map_err(io::Error::other)?, socket))
        } else {
            Box::new(socket)
        };
        primary.hear();
        let timeout = Duration::from_secs(config.repl_timeout);
        let wire = Wire { stream, primary, timeout, patient: true };
        let mut link = Self(BufReader::with_capacity(64 << 10, wire));
        if let Some(login) = config.login() {
            let answer = link.ask(&login)?;
            if answer.starts_with('-') {
                return Err(io::Error::other(format!("it refuses masterauth: {answer}")));
            }
        }
        Ok(link)
    }

    pub(super) fn stop_waiting_in_reads(&mut self) {
        let wire = self.0.get_mut();
        wire.patient = false;
        wire.primary.hear();
    }

    pub(super) fn send_raw(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let (wire, started) = (self.0.get_mut(), Instant::now());
        loop {
            let step = match bytes {
                [] => wire.stream.flush().map(|()| None),
                _ => wire.stream.write(bytes).map(Some),
            };
            match step {
                Ok(None) => return Ok(()),
                Ok(Some(0)) => return Err(ErrorKind::WriteZero.into()),
                Ok(Some(written)) => bytes = &bytes[written..],
                Err(error) if is_timeout(&error) => wire.carry_on(started)?,
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn send(&mut self, words: &[&str]) -> io::Result<()> {
        let mut request = Reply::default();
        request.bulks(words);
        self.send_raw(request.contiguous())
    }

    /// The next line that is not empty: a primary sends those while it prepares a snapshot.
    pub(super) fn line(&mut self) -> io::Result<String> {
        loop {
            let mut line = String::new();
            if self.0.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)? == 0 {
                return Err(io::Error::other("it closed the connection"));
            }
            if !line.trim().is_empty() {
                return Ok(line.trim().to_owned());
            }
        }
    }

    pub(super) fn ask(&mut self, words: &[&str]) -> io::Result<String> {
        self.send(words)?;
        self.line()
    }

    /// [`ask`](Self::ask), where an error in reply is one here too.
    pub(super) fn insist(&mut self, words: &[&str]) -> io::Result<String> {
        match self.ask(words)? {
            refusal if refusal.starts_with('-') => {
                Err(io::Error::other(format!("it answers {} with {refusal}", words[0])))
            }
            answer => Ok(answer),
        }
    }
}
