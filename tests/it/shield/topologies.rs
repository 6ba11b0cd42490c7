//! Sources as production runs them: behind poolers, with replicas, and with several hosts.

use super::*;
use crate::support::database::{Engine, Pooler};

on_all_engines!(a_replica_serves_rows);

fn a_replica_serves_rows(engine: Engine) {
    let Some(primary) = Database::with_feed(engine) else { return };
    create_users(&primary, 1);
    let replica = primary.replica();
    let server = shield(&replica.url(), &[("u:", NAMES)]);
    server.client().check("GET u:1", "\"user 1\"");
}

#[test]
fn a_pooler_serves_rows() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    let Some(pooler) = Pooler::in_front_of(&database, "ignore_startup_parameters = options") else {
        return;
    };
    create_users(&database, 1);
    shield(&pooler.url(), &[("u:", NAMES)]).client().check("GET u:1", "\"user 1\"");
}
