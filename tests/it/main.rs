//! Tests that drive Seawall from outside, beside real peers. See `docs/testing.md`.

pub mod support;

mod acl;
mod admin;
mod atomic;
mod blocking;
mod budgets;
mod cases;
mod clients;
mod cluster;
mod coverage;
mod crashes;
#[cfg(feature = "http-source")]
mod dashboard;
mod differential;
mod disk_tier;
mod eviction;
mod faults;
mod filters;
mod folders;
mod json;
mod library;
mod limits;
#[cfg(all(feature = "postgres", feature = "mysql", feature = "http-source"))]
mod manual;
mod migration;
mod program;
mod protocol;
mod pushes;
mod reference;
mod replication;
#[cfg(all(feature = "postgres", feature = "mysql", feature = "http-source"))]
mod shield;
mod streams;
