//! An HTTP source whose answers a test decides, and which remembers what it was asked.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use parking_lot::{Mutex, RwLock};
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::{Certificates, free_port};

/// From a request's path and header lines to a status, header lines and a body.
type Answer = Arc<dyn Fn(&str, &str) -> (u16, String, Vec<u8>) + Send + Sync>;

fn plain(answer: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) -> Answer {
    Arc::new(move |path, _| {
        let (status, body) = answer(path);
        (status, "location: /elsewhere".into(), body.into())
    })
}

pub struct HttpMock {
    pub port: u16,
    shared: Arc<Shared>,
}

struct Shared {
    answer: RwLock<Answer>,
    /// Each request's path, and its header lines.
    requests: Mutex<Vec<(String, String)>>,
    /// Requests wait for their answers while this is set.
    held: AtomicBool,
    running: AtomicUsize,
    most_running: AtomicUsize,
    closed: AtomicBool,
}

impl HttpMock {
    pub fn new(answer: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::start(plain(answer), None)
    }

    /// `answer` takes the path and the header lines, and gives a status, header lines and a body.
    pub fn with_headers(
        answer: impl Fn(&str, &str) -> (u16, String, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        Self::start(Arc::new(answer), None)
    }

    /// Answers every path with the path itself, over TLS.
    pub fn with_tls(certificates: &Certificates) -> Self {
        let chain = vec![CertificateDer::from_pem_file(&certificates.server_cert).expect("PEM")];
        let key = PrivateKeyDer::from_pem_file(&certificates.server_key).expect("PEM");
        let config = ServerConfig::builder_with_provider(super::tls_provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        Self::start(plain(|path| (200, path.into())), Some(config.expect("a certificate").into()))
    }

    fn start(answer: Answer, tls: Option<Arc<ServerConfig>>) -> Self {
        let port = free_port();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).expect("the port is free");
        let (requests, held, running, most_running, closed) = Default::default();
        let answer = RwLock::new(answer);
        let shared = Arc::new(Shared { answer, requests, held, running, most_running, closed });
        let mock = Self { port, shared: shared.clone() };
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !shared.closed.load(SeqCst))
            {
                let (shared, tls) = (shared.clone(), tls.clone());
                thread::spawn(move || match tls.map(ServerConnection::new) {
                    Some(session) => shared.serve(StreamOwned::new(session.expect("TLS"), socket)),
                    None => shared.serve(socket),
                });
            }
        });
        mock
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn answer_with(&self, answer: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) {
        *self.shared.answer.write() = plain(answer);
    }

    /// While held, answers are decided as requests arrive but not sent.
    pub fn hold(&self, held: bool) {
        self.shared.held.store(held, SeqCst);
    }

    /// The path of each request so far.
    pub fn paths(&self) -> Vec<String> {
        self.shared.requests.lock().iter().map(|(path, _)| path.clone()).collect()
    }

    pub fn count(&self, path: &str) -> usize {
        self.shared.requests.lock().iter().filter(|(asked, _)| asked == path).count()
    }

    pub fn last_headers(&self) -> String {
        self.shared.requests.lock().last().expect("a request").1.clone()
    }

    /// The most requests that it has been answering at once.
    pub fn most_at_once(&self) -> usize {
        self.shared.most_running.load(SeqCst)
    }
}

impl Drop for HttpMock {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.hold(false);
        // Wakes the accepting thread.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn serve(&self, socket: impl Read + Write) -> io::Result<()> {
        let mut socket = BufReader::new(socket);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if socket.read_line(&mut head)? == 0 {
                    return Ok(());
                }
            }
            let path = head.split(' ').nth(1).expect("a request line").to_owned();
            self.most_running.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
            let answer = self.answer.read().clone();
            let (status, headers, body) = answer(&path, &head);
            self.requests.lock().push((path, head));
            while self.held.load(SeqCst) {
                thread::sleep(std::time::Duration::from_millis(1));
            }
            self.running.fetch_sub(1, SeqCst);
            let headers: String = headers.lines().map(|line| format!("{line}\r\n")).collect();
            let head =
                format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\n\r\n", body.len());
            socket.get_mut().write_all(&[head.into_bytes(), body].concat())?;
        }
    }
}
