//! What `maxmemory` promises: room for keys, a bound on the process, and no refusal while keys may go.

use std::{ops::Range, thread};

use crate::support::{Client, Server, Value};

const MIB: u64 = 1 << 20;

fn set_all(client: &mut Client, prefix: &str, numbers: Range<usize>, bytes: usize) {
    let value = "v".repeat(bytes);
    for step in numbers.collect::<Vec<_>>().chunks(2000) {
        let sets = step
            .iter()
            .map(|number| ["SET".to_owned(), format!("{prefix}{number}"), value.clone()]);
        assert_eq!(client.pipeline(sets).into_iter().find(|reply| *reply != "OK"), None);
    }
}

#[test]
fn writers_are_never_refused_while_there_is_a_key_to_drop() {
    let server = Server::seawall(&[
        "--save",
        "",
        "--maxmemory",
        "1mb",
        "--maxmemory-policy",
        "allkeys-lru",
        "--worker-threads",
        "3",
    ]);
    thread::scope(|threads| {
        for prefix in ["a", "b", "c"] {
            let mut client = server.client();
            threads.spawn(move || set_all(&mut client, prefix, 0..30_000, 100));
        }
    });
    assert!(server.client().info("stats").int("evicted_keys") > 70_000);
}

#[test]
fn what_redis_would_hold_stays_in_memory() {
    let server = Server::seawall(&["--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru"]);
    let mut client = server.client();
    // Three quarters of the budget.
    set_all(&mut client, "key:", 0..11_500, 1000);
    client.ok("SAVE");
    let replies =
        client.pipeline((0..11_500).map(|number| ["STRLEN".to_owned(), format!("key:{number}")]));
    assert!(replies.iter().all(|reply| *reply == 1000));
    assert_eq!(client.info("shield").int("store_reads"), 0);
}

#[test]
fn the_process_stays_within_its_bound_when_sizes_shift() {
    let server = Server::seawall(&[
        "--save",
        "",
        "--maxmemory",
        "48mb",
        "--maxmemory-policy",
        "allkeys-lru",
    ]);
    let mut client = server.client();
    for (round, bytes) in [400, 900, 2000, 4000].into_iter().enumerate() {
        let keys = (44 << 20) / bytes;
        set_all(&mut client, &format!("{round}:"), 0..keys, bytes);
        // Keys in use stay, and lie scattered over all the memory of their size.
        for _ in 0..3 {
            client.pipeline(
                (0..keys)
                    .step_by(12)
                    .map(|number| ["TOUCH".to_owned(), format!("{round}:{number}")]),
            );
        }
    }
    // A debug build's code is several times that of a release, which is under 12 MB.
    let peak = server.memory("VmHWM") - server.memory("RssFile").saturating_sub(12 * MIB);
    assert!(peak <= (48 + 32) * MIB, "{} MB", peak / MIB);
    assert!(client.info("memory").int("used_memory") as u64 >= 35 * MIB);
}

#[test]
fn a_script_that_reads_cold_keys_does_not_keep_them_all() {
    let mut server = Server::seawall(&["--maxmemory", "4mb"]);
    set_all(&mut server.client(), "k", 0..1000, 40_000);
    server.stop();
    server.restart();
    let script = "for n = 0, 999 do redis.call('getrange', 'k' .. n, 0, 0) end \
                  return string.match(redis.call('info', 'memory'), 'used_memory:(%d+)')";
    let used: u64 = server.client().call(&["EVAL", script, "0"]).text().parse().unwrap();
    assert!(used < 8 * MIB, "{used}");
}

#[test]
fn a_writer_that_outruns_the_store_loses_only_what_the_policy_may_drop() {
    let mut server = Server::seawall(&["--maxmemory", "4mb", "--maxmemory-policy", "volatile-lru"]);
    let (mut client, value) = (server.client(), "v".repeat(20_000));
    let sets = (0..3000).map(|number| {
        let mut words = vec!["SET".to_owned(), format!("k{number}"), value.clone()];
        if number % 10 > 0 {
            words.extend(["EX".to_owned(), "9000".to_owned()]);
        }
        words
    });
    assert!(client.pipeline(sets).iter().all(|reply| *reply == "OK"));
    let kept = client.run("DBSIZE").int();
    assert_eq!(kept + client.info("stats").int("evicted_keys"), 3000);
    server.kill();
    server.restart();
    let mut client = server.client();
    assert_eq!((client.run("DBSIZE").int(), client.scan().len() as i64), (kept, kept));
    let lasting = client
        .pipeline((0..3000).step_by(10).map(|number| ["GET".to_owned(), format!("k{number}")]));
    assert!(lasting.iter().all(|reply| *reply == Value::bulk(value.clone())));
}
