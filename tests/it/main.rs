//! Tests that drive Seawall from outside, beside real peers. See `docs/testing.md`.

pub mod support;

mod cases;
mod differential;
