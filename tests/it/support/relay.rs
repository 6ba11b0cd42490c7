//! A TCP relay on loopback, whose links a test can cut.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
};

use parking_lot::Mutex;

use super::free_port;

pub struct Relay {
    pub port: u16,
    shared: Arc<Shared>,
}

struct Shared {
    sockets: Mutex<Vec<TcpStream>>,
    /// How much the target may send on one link before it is cut.
    allowance: AtomicU64,
    cut_short: AtomicU64,
    closed: AtomicBool,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let port = free_port();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).expect("the port is free");
        let (sockets, cut_short, closed) = Default::default();
        let shared = Arc::new(Shared { sockets, allowance: u64::MAX.into(), cut_short, closed });
        let relay = Self { port, shared: shared.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.closed.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(target) else { continue };
                let copy = |socket: &TcpStream| socket.try_clone().expect("a free descriptor");
                shared.sockets.lock().extend([copy(&near), copy(&far)]);
                for (from, to, is_limited) in [(copy(&far), copy(&near), true), (near, far, false)]
                {
                    let shared = shared.clone();
                    thread::spawn(move || shared.forward(from, to, is_limited));
                }
            }
        });
        relay
    }

    /// Cuts the links that there are. New ones can be made.
    pub fn cut(&self) {
        self.shared.sockets.lock().drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Has each new link cut once the target has sent this much on it.
    pub fn allow(&self, bytes: u64) {
        self.shared.allowance.store(bytes, SeqCst);
    }

    pub fn links_cut_short(&self) -> u64 {
        self.shared.cut_short.load(SeqCst)
    }
}

impl Shared {
    fn forward(&self, from: TcpStream, mut to: TcpStream, is_limited: bool) {
        let mut input =
            (&from).take(if is_limited { self.allowance.load(SeqCst) } else { u64::MAX });
        let mut buffer = vec![0; 64 << 10];
        to.set_nodelay(true).ok();
        while let Ok(length @ 1..) = input.read(&mut buffer)
            && to.write_all(&buffer[..length]).is_ok()
        {}
        self.cut_short.fetch_add((input.limit() == 0).into(), SeqCst);
        [from, to].iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.cut();
        let _wakes_the_listener = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}
