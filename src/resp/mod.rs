//! The Redis protocol: requests in, replies out. Nothing here knows a socket.

mod reply;
mod request;

pub(crate) use reply::{Mark, Protocol, Reply, TooLarge};
pub(crate) use request::{Limits, Parser, ProtocolError, Request};
