//! Tests of sessions that need the real rows.

use super::FAMILIES;
use crate::{
    config::Config,
    engine::{Engine, Options},
    session::{PROTECTED_MODE, Peer, Refusal, SPECS, Session, Shared, Visitor},
};

#[test]
fn protected_mode_serves_other_machines_only_with_a_password() {
    let engine = Engine::open(Options::default()).unwrap();
    for (directive, ip, is_served) in [
        ("timeout 0", "192.0.2.1", false),
        ("timeout 0", "::ffff:192.0.2.1", false),
        ("timeout 0", "127.0.0.1", true),
        ("timeout 0", "::1", true),
        ("requirepass p", "192.0.2.1", true),
        ("protected-mode no", "192.0.2.1", true),
    ] {
        let config = Config::from_args(&[format!("--{directive}")]).unwrap();
        let shared = Shared::new(FAMILIES, engine.clone(), config, Default::default()).unwrap();
        let refusal =
            Session::accept(shared, Peer { ip: ip.parse().ok(), ..Peer::default() }).err();
        assert_eq!(refusal, (!is_served).then_some(PROTECTED_MODE), "{directive}, {ip}");
    }
    engine.close().unwrap();
}

#[test]
fn protected_mode_bars_visitors_from_other_machines() {
    let engine = Engine::open(Options::default()).unwrap();
    let config = Config::from_args(&[]).unwrap();
    let shared = Shared::new(FAMILIES, engine.clone(), config, Default::default()).unwrap();
    let refusal = |ip: &str| {
        let peer = Peer { ip: ip.parse().ok(), ..Peer::default() };
        Visitor::admit(shared.clone(), peer, Some((b"default", b""))).err()
    };
    assert_eq!(refusal("192.0.2.1"), Some(Refusal::Barred(PROTECTED_MODE)));
    assert_eq!(refusal("127.0.0.1"), None);
    engine.close().unwrap();
}

#[test]
fn every_row_is_documented_and_has_a_name_of_its_own() {
    let mut names = std::collections::HashSet::new();
    for spec in SPECS.register(FAMILIES) {
        assert!(names.insert(&spec.name), "{} has two rows", spec.name);
        assert_eq!(spec.name, spec.name.to_lowercase());
        let docs = spec.row.docs;
        assert!(!docs.summary.is_empty() && !docs.since.is_empty(), "{} lacks docs", spec.name);
    }
}
