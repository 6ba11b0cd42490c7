//! `MIGRATE`: moves keys to another server with `RESTORE`.
//!
//! As in Redis, no other command runs until the target has answered, so no write can fall between
//! the copy and the delete. The gate does that; no shard lock is held while we wait.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use rustls::{ClientConnection, StreamOwned, pki_types::ServerName};

use crate::{
    config::Config,
    engine::{Event, Intent, Tx, TxError},
    rdb::{self, Dialect},
    resp::Reply,
    session::{
        Access, Acl, Args, Arity, Command, CommandError, Family, Flags, Keys, Next, Outcome,
        Session, args, dispatch, row::Positions,
    },
};

/// Payloads are sent, and their replies read, once they take this much. That bounds the memory,
/// and the replies always fit the socket's buffer.
const BATCH_BYTES: usize = 64 << 10;
const MAX_REPLY_BYTES: u64 = 4096;

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("generic", Acl::KEYSPACE, &[
    Command::session("migrate", Arity::AtLeast(6), migrate).keys(Keys::Find(find_keys), Access::Take).writes().acl(Acl::DANGEROUS)
        .docs("2.6.0", "O(N) in the size of the values",
            "host port key destination-db timeout [COPY] [REPLACE] [AUTH password|AUTH2 username password] [KEYS key [key ...]]",
            "Moves keys to another server. All other commands wait meanwhile."),
]);

fn find_keys(words: &[&[u8]], out: &mut Positions) {
    let mut at = 6;
    while let Some(word) = words.get(at) {
        match &word.to_ascii_lowercase()[..] {
            b"keys" if words[3].is_empty() => return out.extend(at + 1..words.len()),
            b"auth" => at += 2,
            b"auth2" => at += 3,
            _ => at += 1,
        }
    }
    out.push(3);
}

struct Migration {
    host: String,
    port: String,
    timeout: Duration,
    /// `AUTH` and `SELECT`.
    preamble: Vec<Vec<Vec<u8>>>,
    keys: Vec<Vec<u8>>,
    copies: bool,
    replaces: bool,
    config: Arc<Config>,
}

fn migrate(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let migration = Migration::parse(args, session.shared.config.load_full())?;
    if tx.is_nested() {
        return migration.run(tx).map(|status| reply.status(status));
    }
    let (engine, db, origin) = (session.shared.engine.clone(), tx.db, tx.origin);
    let routing = session.route.routing.clone();
    let work = move || {
        // Until it is dropped, the keys' slot cannot change hands.
        let _routing = routing;
        let outcome = engine.run_blocking(db, |tx| {
            tx.origin = origin;
            tx.exclusive()?;
            Ok(tx.nest(|tx| migration.run(tx)))
        });
        outcome.unwrap_or_else(|error: TxError| Err(error.into()))
    };
    let answer = tokio::task::spawn_blocking(work).map(|outcome| {
        let mut reply = Reply::default();
        match outcome.unwrap_or_else(|_| Err(CommandError::err("the command panicked"))) {
            Ok(status) => reply.status(status),
            Err(error) => reply.error(error.to_string()),
        }
        reply
    });
    session.next = Some(Next::Finish(answer.boxed()));
    Ok(())
}

fn io_error(action: &str) -> impl FnOnce(io::Error) -> CommandError {
    move |cause| CommandError::coded(format!("IOERR error or timeout {action}: {cause}"))
}

trait Duplex: Read + Write {}
impl<S: Read + Write> Duplex for S {}

struct Target(BufReader<Box<dyn Duplex>>);

impl Target {
    fn send(&mut self, requests: &mut Reply) -> Outcome {
        let stream = self.0.get_mut();
        let sent = stream.write_all(requests.contiguous()).and_then(|()| stream.flush());
        requests.clear(BATCH_BYTES);
        sent.map_err(io_error("writing to target instance"))
    }

    /// The inner error is the target's own.
    fn answer(&mut self) -> Result<Outcome, CommandError> {
        let mut line = Vec::new();
        let read = (&mut self.0).take(MAX_REPLY_BYTES).read_until(b'\n', &mut line);
        let unexpected = |what: &str| Err(io::Error::other(what));
        let answer = read.and_then(|_| match line.strip_suffix(b"\r\n") {
            Some(b"+OK") => Ok(Ok(())),
            Some([b'-', error @ ..]) => Ok(Err(CommandError::err(format!(
                "Target instance replied with error: {}",
                String::from_utf8_lossy(error)
            )))),
            None if line.is_empty() => unexpected("it closed the connection"),
            _ => unexpected("it does not answer as Redis does"),
        });
        answer.map_err(io_error("reading to target instance"))
    }
}

impl Migration {
    fn parse(mut args: Args, config: Arc<Config>) -> Result<Self, CommandError> {
        let mut text = || args.bytes().map(|word| String::from_utf8_lossy(word).into_owned());
        let (host, port) = (text()?, text()?);
        let (key, db, timeout) = (args.bytes()?, args.bytes()?, args.bytes()?);
        let (mut keys, mut login, mut copies, mut replaces) = (&[key][..], &[][..], false, false);
        while !args.is_empty() {
            if args.eat("copy") {
                copies = true;
            } else if args.eat("replace") {
                replaces = true;
            } else if let Some(words) = args.choice(&[("auth", 1), ("auth2", 2)]) {
                login = args.take(words).or(Err(CommandError::Syntax))?;
            } else if !args.eat("keys") {
                return Err(CommandError::Syntax);
            } else if key.is_empty() {
                keys = args.take(args.len())?;
            } else {
                return Err(CommandError::err(
                    "When using MIGRATE KEYS option, the key argument must be set to the empty string",
                ));
            }
        }
        let millis = u64::try_from(args::int(timeout)?).ok().filter(|millis| *millis > 0);
        args::int(db)?;
        let owned = |words: &[&[u8]]| words.iter().map(|word| word.to_vec()).collect::<Vec<_>>();
        let login = (!login.is_empty()).then(|| owned(&[&[&b"AUTH"[..]], login].concat()));
        Ok(Self {
            host,
            port,
            timeout: Duration::from_millis(millis.unwrap_or(1000)),
            preamble: login.into_iter().chain([owned(&[b"SELECT", db])]).collect(),
            keys: owned(keys),
            copies,
            replaces,
            config,
        })
    }

    /// `tx` is exclusive and nested.
    fn run(&self, tx: &mut Tx) -> Result<&'static str, CommandError> {
        // The role may have changed since the command was admitted.
        dispatch::check_state(tx, Flags::WRITE)?;
        let (mut target, mut refusal) = (None, Ok(()));
        let (mut requests, mut batch) = (Reply::default(), Vec::new());
        for (at, key) in self.keys.iter().enumerate() {
            if self.add_request(tx, key, &mut requests)? {
                batch.push(key);
            }
            if batch.is_empty() || (requests.len() < BATCH_BYTES && at + 1 < self.keys.len()) {
                continue;
            }
            let target = match &mut target {
                Some(target) => target,
                none => none.insert(self.open(tx)?),
            };
            target.send(&mut requests)?;
            for key in batch.drain(..) {
                let answer = target.answer()?;
                if answer.is_ok() && !self.copies {
                    tx.begin(Intent::Write, &[key])?;
                    tx.delete(key, Event::DEL)?;
                    tx.finish();
                }
                refusal = refusal.and(answer);
            }
        }
        refusal.map(|()| if target.is_some() { "OK" } else { "NOKEY" })
    }

    /// Says whether the key exists.
    fn add_request(&self, tx: &mut Tx, key: &[u8], out: &mut Reply) -> Result<bool, TxError> {
        // As a write, so that a store which could not delete the key refuses before it is sent.
        tx.begin(Intent::Write, &[key])?;
        let now = tx.now();
        let found = tx.get(key)?.map(|entry| {
            let ttl = entry.deadline().map_or(0, |at| at.saturating_sub(now).max(1)).to_string();
            let words =
                [b"RESTORE", key, ttl.as_bytes(), &rdb::dump(entry, Dialect::Redis), b"REPLACE"];
            out.bulks(&words[..4 + usize::from(self.replaces)]);
        });
        tx.finish();
        Ok(found.is_some())
    }

    /// No key is sent before the target has agreed to the login and the database.
    fn open(&self, tx: &Tx) -> Result<Target, CommandError> {
        // The target is shown nothing that the death of this process could take back.
        tx.engine().write_journal().map_err(TxError::from)?;
        let stream = self.connect().map_err(io_error("connecting to the client"))?;
        let (mut target, mut requests) = (Target(BufReader::new(stream)), Reply::default());
        self.preamble.iter().for_each(|words| requests.bulks(words));
        target.send(&mut requests)?;
        self.preamble.iter().try_for_each(|_| target.answer()?)?;
        Ok(target)
    }

    fn connect(&self) -> io::Result<Box<dyn Duplex>> {
        let port: u16 = self.port.parse().map_err(|_| io::Error::other("the port is invalid"))?;
        let mut socket = Err(io::Error::other("its name has no address"));
        for address in (&*self.host, port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, self.timeout));
        }
        let socket = socket?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        // Closing by a reset frees the port at once, so that a key a call does not use them all up.
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        if !self.config.tls_cluster {
            return Ok(Box::new(socket));
        }
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        let tls = ClientConnection::new(self.config.tls_client().map_err(io::Error::other)?, name);
        Ok(Box::new(StreamOwned::new(tls.map_err(io::Error::other)?, socket)))
    }
}
