//! Copies, null entries and leases on replicas.

use super::*;
use crate::support::{Client, http_mock::HttpMock};

/// A server that serves `page:ID` from the source's `/ID`, and can rewrite its configuration.
pub fn shielding(source: &HttpMock, fields: &str) -> Builder {
    let namespaces = format!(
        "[sources.site]\nurl = '{}'\ntimeout = '30s'\n[[namespaces]]\nprefix = 'page:'\nsource = 'site'\n\
         path = '/{{id}}'\nfresh_for = '1h'\nnull_for = '1h'\n{fields}\n",
        source.url()
    );
    Builder::seawall().file("namespaces.toml", namespaces).config("namespaces namespaces.toml\n")
}

fn pair(source: &HttpMock, fields: &str) -> (Server, Server) {
    let (primary, replica) = (shielding(source, fields).start(), shielding(source, fields).start());
    follow(&replica, primary.port());
    catch_up(&primary, &replica);
    (primary, replica)
}

#[test]
fn copies_travel_as_copies_and_redis_sees_their_real_ttl() {
    let source = HttpMock::new(|path| (200, path.into()));
    let primary = shielding(&source, "").start();
    primary.client().ok("GET page:in-snapshot");
    let Some(redis) = start_replica(Kind::Redis, primary.port(), &[]) else { return };
    let replica = shielding(&source, "").start();
    follow(&replica, primary.port());
    [&redis, &replica].iter().for_each(|replica| catch_up(&primary, replica));
    primary.client().ok("GET page:in-stream");
    primary.client().ok("SET owned v");
    [&redis, &replica].iter().for_each(|replica| assert_converges(&primary, replica));
    assert!(redis.client().run("TTL page:in-stream").int() > 2000);
    assert_eq!(source.paths().len(), 2);

    // Backups omit copies, so this shows what the replica takes them for.
    replica.client().ok("SAVE");
    let restored =
        Builder::seawall().file("dump.rdb", std::fs::read(replica.dir().join("dump.rdb")).unwrap());
    restored.start().client().check("KEYS *", r#"["owned"]"#);

    // The same keys, as Redis saves them, are owned, and a source would hide them.
    redis.client().ok("SAVE");
    let hiding = shielding(&source, "")
        .file("dump.rdb", std::fs::read(redis.dir().join("dump.rdb")).unwrap());
    assert!(hiding.refused().contains("would hide keys"));
}

#[test]
fn a_replica_loads_for_itself_and_hears_every_invalidation() {
    let source = HttpMock::new(|path| (if path == "/old" { 200 } else { 404 }, "first".into()));
    let (primary, replica) = pair(&source, "");
    let (writer, reader) = (&mut primary.client(), &mut replica.client());
    reader.check("MGET page:old page:new", r#"["first", nil]"#);
    writer.check("DBSIZE", "0");
    catch_up(&primary, &replica);

    source.answer_with(|_| (200, "second".into()));
    writer.check("DEL page:old page:new", "0");
    writer.check("WAIT 1 0", "1");
    reader.check("MGET page:old page:new", r#"["second", "second"]"#);

    source.answer_with(|_| (200, "third".into()));
    writer.ok("SW.INVALIDATE page:");
    writer.ok("GET page:warm");
    writer.check("WAIT 1 0", "1");
    reader.check("MGET page:old page:warm", r#"["third", "third"]"#);
    assert_eq!(source.count("/warm"), 1);

    source.answer_with(|_| (500, String::new()));
    assert!(reader.run("GET page:other").is_error("UNAVAILABLE"));
}

#[test]
fn an_id_that_is_announced_to_the_primary_gets_past_the_replicas_filter() {
    let source = HttpMock::new(|path| (200, if path == "/ids" { "[]" } else { "row" }.into()));
    let (primary, replica) = pair(&source, "keys = '/ids'\nfilter_sync = 'announced'");
    let (reader, mut probes) = (&mut replica.client(), 0..);
    wait_until("the filter answers", || {
        reader.run(&format!("GET page:{}", probes.next().unwrap())).is_nil()
    });
    reader.check("GET page:new", "nil");
    primary.client().ok("DEL page:new");
    catch_up(&primary, &replica);
    reader.check("GET page:new", r#""row""#);
}

#[test]
fn a_replica_grants_no_leases_until_it_is_promoted() {
    let primary = Server::seawall(&[]);
    let replica = replica_of(&primary, &[]);
    let (writer, reader) = (&mut primary.client(), &mut replica.client());
    for _ in 0..2 {
        reader.check("SW.GET k", r#"["miss", nil, nil]"#);
    }
    let token = writer.run("SW.GET k").items()[2].text().to_owned();
    writer.check(&format!("SW.FILL k {token} VALUE v FRESH 1 STALE 600000"), "1");
    wait_until("the replica has it, stale", || {
        format!("{}", reader.run("SW.GET k")) == r#"["stale", "v", nil]"#
    });
    reader.ok("REPLICAOF NO ONE");
    assert!(!reader.run("SW.GET k").items()[2].is_nil());
}

#[test]
fn what_a_replica_loads_stays_out_of_its_store() {
    let source = HttpMock::new(|path| (200, format!("{path:1000}")));
    let (primary, mut replica) = pair(&source, "max_memory = '100kb'");
    let (writer, reader) = (&mut primary.client(), &mut replica.client());
    let journal_bytes = |reader: &mut Client| reader.info("persistence").int("aof_current_size");
    let before = journal_bytes(reader);
    let replies = reader.pipeline((0..300).map(|id| ["GET".into(), format!("page:{id}")]));
    assert!(replies.iter().all(|reply| reply.bytes().len() == 1000));
    wait_until("copies are dropped", || reader.run("DBSIZE").int() < 100);
    writer.ok("SW.INVALIDATE page:");
    wait_until("void copies are gone", || reader.run("DBSIZE").int() == 0);
    assert!(journal_bytes(reader) < before + 1000);

    // Any other change makes such a copy an ordinary one, before a checkpoint and after it.
    reader.ok("MGET page:set page:deleted page:expiring page:untouched");
    writer.ok("SET page:set v");
    writer.ok("DEL page:deleted");
    catch_up(&primary, &replica);
    reader.ok("REPLICAOF NO ONE");
    reader.ok("BGREWRITEAOF");
    wait_until("it is saved", || reader.info("persistence").int("store_compactions") > 0);
    reader.check("EXPIRE page:expiring 100", "1");
    reader.check("DBSIZE", "3");
    replica.restart();
    let reader = &mut replica.client();
    assert_eq!(reader.run("KEYS *").sorted().to_string(), r#"["page:expiring", "page:set"]"#);
    reader.check("DBSIZE", "2");
}

#[test]
fn a_replica_keeps_its_primarys_keys_beyond_its_own_max_memory() {
    let (source, primary) = (HttpMock::new(|_| (200, "row".into())), Server::seawall(&[]));
    let bounded = "[[namespaces]]\nprefix = 'own:'\nmax_memory = 1";
    let evicting = ["--save", "", "--maxmemory-policy", "allkeys-lru"];
    let replica = shielding(&source, bounded).args(&evicting).start();
    follow(&replica, primary.port());
    primary.client().ok("MSET own:1 a own:2 b");
    catch_up(&primary, &replica);
    // Bounds are enforced after each load, and ten times a second.
    replica.client().ok("GET page:1");
    std::thread::sleep(std::time::Duration::from_millis(250));
    replica.client().check("MGET own:1 own:2", r#"["a", "b"]"#);
}
