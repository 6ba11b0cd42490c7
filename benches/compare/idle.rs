//! A server that does nothing but one read and one write for each request. No server that is woken
//! by epoll can answer unpipelined requests for less.

use std::{
    io::{self, Read, Write},
    net::Ipv4Addr,
};

use mio::{Events, Interest, Poll, Token, net::TcpListener};

const LISTENER: Token = Token(usize::MAX);

/// Answers a request of two words with a value, as for `GET`, and any other with `OK`.
pub fn serve(port: u16) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
    let mut listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port).into())?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    let value = format!("$64\r\n{:64}\r\n", "");
    let (mut streams, mut request) = (Vec::new(), [0; 4096]);
    loop {
        match poll.poll(&mut events, None) {
            // As after the benchmark has paused it.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            polled => polled?,
        }
        for token in events.iter().map(|event| event.token()) {
            if token == LISTENER {
                while let Ok((mut stream, _)) = listener.accept() {
                    stream.set_nodelay(true)?;
                    let token = Token(streams.len());
                    poll.registry().register(&mut stream, token, Interest::READABLE)?;
                    streams.push(stream);
                }
            } else if let Ok(1..) = streams[token.0].read(&mut request) {
                let reply = if request.starts_with(b"*2") { &value } else { "+OK\r\n" };
                streams[token.0].write_all(reply.as_bytes())?;
            }
        }
    }
}
