//! A small blocking client that shares no code with the server.

use std::{
    collections::BTreeMap,
    io::{self, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
};

use super::{PATIENCE, Value, quote, split_words};

/// Appends `args` to `out` as one RESP request.
pub fn encode(out: &mut Vec<u8>, args: &[impl AsRef<[u8]>]) {
    let header = |out: &mut Vec<u8>, kind: u8, length: usize| {
        out.push(kind);
        out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
        out.extend_from_slice(b"\r\n");
    };
    header(out, b'*', args.len());
    for arg in args {
        header(out, b'$', arg.as_ref().len());
        out.extend_from_slice(arg.as_ref());
        out.extend_from_slice(b"\r\n");
    }
}

/// One connection, over TCP or any other stream. Methods without `try_` panic if it fails.
pub struct Client<S = TcpStream> {
    stream: BufReader<S>,
}

impl Client {
    pub fn connect(addr: SocketAddr) -> io::Result<Self> {
        Self::connect_within(addr, PATIENCE)
    }

    /// `patience` also bounds each read and write.
    pub fn connect_within(addr: SocketAddr, patience: std::time::Duration) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&addr, patience)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience))?;
        stream.set_write_timeout(Some(patience))?;
        Ok(Self::over(stream))
    }
}

impl<S: Read + Write> Client<S> {
    pub fn over(stream: S) -> Self {
        Self { stream: BufReader::new(stream) }
    }

    /// The stream, with whatever has been read ahead.
    pub fn stream(&mut self) -> &mut BufReader<S> {
        &mut self.stream
    }

    /// Sends a line such as `SET k "a b"` and returns the reply.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Value {
        self.call(&split_words(line))
    }

    /// [`run`](Self::run), asserting that the reply is no error.
    #[track_caller]
    pub fn ok(&mut self, line: &str) -> Value {
        let reply = self.run(line);
        assert!(!reply.is_error(""), "{line} => {reply}");
        reply
    }

    /// [`run`](Self::run), asserting the reply in the notation of [`Value`].
    #[track_caller]
    pub fn check(&mut self, line: &str, expected: &str) {
        let reply = self.run(line).to_string();
        assert!(reply == expected, "{line}\n     got {reply}\nexpected {expected}");
    }

    #[track_caller]
    pub fn call(&mut self, args: &[impl AsRef<[u8]>]) -> Value {
        match self.try_call(args) {
            Ok(reply) => reply,
            Err(error) => panic!("no reply to {:.200}: {error}", quote(args)),
        }
    }

    pub fn try_call(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<Value> {
        let mut request = Vec::new();
        encode(&mut request, args);
        self.try_send_raw(&request)?;
        self.try_read()
    }

    /// Pipelines any number of commands, in batches that the socket buffers can hold.
    #[track_caller]
    pub fn pipeline<C: AsRef<[A]>, A: AsRef<[u8]>>(
        &mut self,
        commands: impl IntoIterator<Item = C>,
    ) -> Vec<Value> {
        const BATCH_BYTES: usize = 32 * 1024;
        let mut commands = commands.into_iter().peekable();
        let (mut replies, mut batch, mut sent) = (Vec::new(), Vec::new(), 0);
        while let Some(command) = commands.next() {
            encode(&mut batch, command.as_ref());
            sent += 1;
            if batch.len() >= BATCH_BYTES || commands.peek().is_none() {
                self.send_raw(&batch);
                batch.clear();
                while replies.len() < sent {
                    replies.push(self.read());
                }
            }
        }
        replies
    }

    /// Sends a line without waiting for its reply.
    #[track_caller]
    pub fn send(&mut self, line: &str) {
        let mut request = Vec::new();
        encode(&mut request, &split_words(line));
        self.send_raw(&request);
    }

    #[track_caller]
    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.try_send_raw(bytes).expect("the server takes the request");
    }

    pub fn try_send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes)?;
        self.stream.get_mut().flush()
    }

    /// The next reply or push.
    #[track_caller]
    pub fn read(&mut self) -> Value {
        self.try_read().expect("a reply")
    }

    pub fn try_read(&mut self) -> io::Result<Value> {
        Value::read(&mut self.stream)
    }

    /// Whether the next thing to arrive is the end of the connection.
    pub fn is_closed(&mut self) -> bool {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        self.try_read().is_err_and(|error| matches!(error.kind(), UnexpectedEof | ConnectionReset))
    }

    #[track_caller]
    pub fn info(&mut self, section: &str) -> Info {
        let reply = self.call(&["INFO", section]);
        let fields = reply.text().lines().filter_map(|line| line.split_once(':'));
        Info(fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    /// What a whole `SCAN` of the selected database returns, repeats included.
    #[track_caller]
    pub fn scan(&mut self) -> Vec<Vec<u8>> {
        let (mut keys, mut cursor) = (Vec::new(), "0".to_owned());
        loop {
            let reply = self.call(&["SCAN", &cursor, "COUNT", "1000"]);
            keys.extend(reply.items()[1].items().iter().map(|key| key.bytes().to_vec()));
            cursor = reply.items()[0].text().to_owned();
            if cursor == "0" {
                return keys;
            }
        }
    }
}

/// The fields of an `INFO` reply.
#[derive(Debug)]
pub struct Info(pub BTreeMap<String, String>);

impl Info {
    #[track_caller]
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }

    #[track_caller]
    pub fn int(&self, name: &str) -> i64 {
        self.text(name).parse().unwrap_or_else(|_| panic!("{name} is no integer in {self:?}"))
    }
}
