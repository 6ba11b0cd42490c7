//! Replicas that cannot load all that we can hold.

use super::*;

#[test]
fn a_replica_that_cannot_load_a_key_keeps_its_data_and_is_told_why() {
    for (kind, write, named) in [
        (Kind::Redis7, "HSETEX new EX 1000 FIELDS 1 f v", "hash fields that expire"),
        (Kind::Redis7, "HEXPIRE hash 1000 FIELDS 1 f", "hash fields that expire"),
        (Kind::Redis7, "JSON.SET new $ 1", "JSON"),
        (Kind::Valkey, "XADD new IDMP producer token * f v", "IDMP"),
    ] {
        let primary = Server::seawall(&[]);
        let client = &mut primary.client();
        client.ok("HSET hash f v");
        let Some(replica) = start_replica(kind, primary.port(), &[]) else { continue };
        catch_up(&primary, &replica);
        client.ok(write);
        let key = write.split(' ').nth(1).unwrap();
        let reason = format!("the key \"{key}\" has");
        wait_until("its log has the reason", || replica.log().contains(&reason));
        assert!(replica.log().contains(named) && primary.log().contains(&reason));
        replica.client().check("KEYS *", r#"["hash"]"#);
        let info = replica.client().info("all");
        assert_eq!(
            (info.text("master_link_status"), info.int("unexpected_error_replies")),
            ("down", 0)
        );
    }
}

#[test]
fn redis_7_loads_a_backup() {
    let (seawall, Some(redis)) = (Server::seawall(&[]), Builder::new(Kind::Redis7)) else { return };
    seawall.client().call(&["FUNCTION", "LOAD", crate::migration::LIBRARY]);
    for line in
        ["XADD s 1-1 f v", "XGROUP CREATE s g 0", "XREADGROUP GROUP g ann STREAMS s >", "SAVE"]
    {
        seawall.client().ok(line);
    }
    let redis =
        redis.file("dump.rdb", std::fs::read(seawall.dir().join("dump.rdb")).unwrap()).start();
    Contents::of(redis.client()).assert_equals(&Contents::of(seawall.client()));
}
