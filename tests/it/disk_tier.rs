//! Keys that live on disk only: what reaches the store, and what `SCAN` promises.

use std::{collections::BTreeSet, ops::Range};

use rustix::process::Signal;

use crate::support::{Client, Server, Value, raise_open_file_limit, seeded_rng, wait_until};

const SMALL_BUDGET: &[&str] = &["--maxmemory", "2mb"];

fn keys(prefix: &str, numbers: Range<usize>) -> impl Iterator<Item = String> {
    numbers.map(move |number| format!("{prefix}:{number}"))
}

fn value_of(key: &str) -> String {
    format!("{key:.<200}")
}

fn set_all(client: &mut Client, keys: impl Iterator<Item = String>) {
    let replies = client.pipeline(keys.map(|key| ["SET".to_owned(), key.clone(), value_of(&key)]));
    assert!(replies.iter().all(|reply| *reply == "OK"));
}

fn on_each(client: &mut Client, command: &str, keys: impl Iterator<Item = String>) -> Vec<Value> {
    client.pipeline(keys.map(|key| [command.to_owned(), key]))
}

fn store_reads(client: &mut Client) -> i64 {
    client.info("shield").int("store_reads")
}

/// Reads absent keys, and returns how many of the reads reached the store.
fn flood(client: &mut Client, keys: impl Iterator<Item = String>) -> i64 {
    let before = store_reads(client);
    assert!(on_each(client, "GET", keys).iter().all(Value::is_nil));
    store_reads(client) - before
}

/// Restarts it with nothing in memory, and waits for the filter to warm.
fn restart_cold(server: &mut Server) -> Client {
    server.stop();
    server.restart();
    let mut client = server.client();
    let mut first = 0;
    wait_until("the filter is warm", || {
        first += 1000;
        flood(&mut client, keys("probe", first..first + 1000)) == 0
    });
    client
}

#[test]
fn floods_of_absent_or_deleted_keys_hardly_reach_the_store() {
    let mut server = Server::seawall(SMALL_BUDGET);
    let mut client = server.client();
    set_all(&mut client, keys("key", 0..60_000));
    let reads = flood(&mut client, keys("absent", 0..100_000));
    println!("{reads} of 100,000 absent keys reached the store");
    assert!(reads <= 100);

    let mut client = restart_cold(&mut server);
    let reads = flood(&mut client, keys("absent", 0..100_000));
    println!("{reads} of 100,000 did after a restart");
    assert!(reads <= 100);

    assert!(on_each(&mut client, "DEL", keys("key", 0..40_000)).iter().all(|reply| *reply == 1));
    // These push the tombstones out of memory, which leaves the answer to the filter.
    set_all(&mut client, keys("key", 60_000..80_000));
    let reads = flood(&mut client, keys("key", 0..40_000));
    println!("{reads} of 40,000 deleted keys did");
    assert!(reads <= 40);

    let before = store_reads(&mut client);
    let replies = on_each(&mut client, "GET", keys("key", 40_000..80_000));
    for (key, reply) in keys("key", 40_000..80_000).zip(replies) {
        assert_eq!(reply, value_of(&key).as_str());
    }
    assert!(store_reads(&mut client) > before + 10_000, "the keys were not on disk");
}

#[test]
fn a_thousand_readers_of_one_cold_key_cause_one_read() {
    raise_open_file_limit();
    let mut server = Server::seawall(&[]);
    set_all(&mut server.client(), keys("key", 0..100));
    let mut client = restart_cold(&mut server);
    let mut readers: Vec<_> = (0..1000).map(|_| server.client()).collect();
    readers.iter_mut().for_each(|reader| reader.check("PING", "+PONG"));
    let before = store_reads(&mut client);

    // Frozen, it finds all the requests waiting at once.
    server.signal(Signal::STOP);
    readers.iter_mut().for_each(|reader| reader.send("GET key:7"));
    server.signal(Signal::CONT);
    for reader in &mut readers {
        assert_eq!(reader.read(), value_of("key:7").as_str());
    }
    assert_eq!(store_reads(&mut client) - before, 1);
}

#[test]
fn keys_on_disk_expire_unread() {
    let mut server = Server::seawall(SMALL_BUDGET);
    let mut client = server.client();
    set_all(&mut client, keys("lasting", 0..1000));
    client.pipeline(
        keys("brief", 0..5000).map(|key| ["PSETEX".into(), key, "2000".into(), "v".into()]),
    );
    server.stop();
    server.restart();
    let mut client = server.client();
    wait_until("only the lasting keys are counted", || client.run("DBSIZE") == 1000);
}

#[test]
fn scan_keeps_its_promises_in_memory() {
    scan_through_churn(&Server::seawall(&["--save", ""]));
}

#[test]
fn scan_keeps_its_promises_through_spills() {
    scan_through_churn(&Server::seawall(SMALL_BUDGET));
}

/// A key that is there throughout is returned, and one that never is, is not, while the
/// keyspace grows several times over and shrinks again.
fn scan_through_churn(server: &Server) {
    const CHURN_PER_CALL: usize = 1000;
    const GROWING_CALLS: usize = 30;
    let mut rng = seeded_rng();
    let mut client = server.client();
    set_all(&mut client, keys("stable", 0..6000).chain(keys("gone", 0..2000)));
    on_each(&mut client, "DEL", keys("gone", 0..2000));

    let (mut seen, mut cursor) = (BTreeSet::new(), 0u64);
    for call in 0.. {
        let reply = client.ok(&format!("SCAN {cursor} COUNT {}", rng.usize(1..400)));
        seen.extend(reply.items()[1].items().iter().map(|key| key.text().to_owned()));
        cursor = reply.items()[0].text().parse().expect("a numeric cursor");
        if cursor == 0 {
            assert!(call > GROWING_CALLS, "COUNT was not heeded: {call} calls");
            break;
        }
        let first = call % GROWING_CALLS * CHURN_PER_CALL;
        let churn = keys("churn", first..first + CHURN_PER_CALL);
        match call / GROWING_CALLS {
            0 => set_all(&mut client, churn),
            1 => drop(on_each(&mut client, "DEL", churn)),
            _ => {}
        }
        // Moves some stable keys back into memory, and makes some dirty again.
        let first = rng.usize(..5900);
        on_each(&mut client, "GET", keys("stable", first..first + 50));
        set_all(&mut client, keys("stable", first + 50..first + 100));
    }
    seen.retain(|key| !key.starts_with("churn"));
    let stable = keys("stable", 0..6000).collect();
    let wrong: Vec<_> = seen.symmetric_difference(&stable).collect();
    assert!(wrong.is_empty(), "{} keys missed or invented, such as {}", wrong.len(), wrong[0]);
}
