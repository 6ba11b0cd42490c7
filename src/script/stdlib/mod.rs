//! The libraries that scripts have beside Lua's own, and the parts of Lua's that are replaced.

pub(super) mod bit;
pub(super) mod json;
mod json_decode;
mod json_encode;
pub(super) mod msgpack;
mod pattern;
pub(super) mod random;
pub(super) mod strings;
pub(super) mod structs;

/// How deeply decoders, encoders and replies may nest. Each level is a frame of the thread's stack.
pub(super) const MAX_DEPTH: usize = 1000;
