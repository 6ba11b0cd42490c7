//! More than the server can keep up with. Its memory stays within `maxmemory`, and a client that
//! asks little is still served. `SEAWALL_OVERLOAD` multiplies the amounts.

use std::{io::Write, net::TcpStream, thread, time::Duration};

use super::{MIB, assert_kept, fill, on_each};
use crate::support::{Server, encode, raise_open_file_limit, setting, wait_until};

const MAX_MEMORY: u64 = 256 * MIB;

fn start() -> Server {
    raise_open_file_limit();
    Server::seawall(&["--maxmemory", "256mb", "--maxclients", "11000"])
}

fn times(amount: usize) -> usize {
    amount * setting("SEAWALL_OVERLOAD", 1) as usize
}

#[track_caller]
fn assert_within_budget(server: &Server, load: &str) {
    server.client().check("SET bystander served", "+OK");
    let peak = server.memory("VmHWM");
    println!("{load}: at most {} MB resident", peak / MIB);
    assert!(peak <= MAX_MEMORY, "{load} took {} MB", peak / MIB);
}

#[test]
fn writers_faster_than_the_disk_are_slowed_and_not_failed() {
    write_fast(times(10_000), 10_000);
}

/// Values this short lie in blocks, beside their keys.
#[test]
fn so_are_writers_of_short_values() {
    write_fast(times(150_000), 250);
}

fn write_fast(each: usize, value_bytes: usize) {
    let server = start();
    thread::scope(|scope| {
        for first in (0..4).map(|writer| writer * each) {
            let mut client = server.client();
            scope.spawn(move || fill(&mut client, first..first + each, value_bytes, &[]));
        }
    });
    for first in (0..4 * each).step_by(1000) {
        assert_kept(&mut server.client(), first..first + 100, value_bytes);
    }
    assert_within_budget(&server, &format!("fast writers of {value_bytes} bytes"));
}

#[test]
fn ten_thousand_connections_are_all_served() {
    let server = start();
    fill(&mut server.client(), 0..10_000, 1000, &[]);
    let mut clients: Vec<_> = (0..10_000).map(|_| server.client()).collect();
    for _ in 0..times(1) {
        for (number, client) in clients.iter_mut().enumerate() {
            client.send(&format!("GET key:{number}"));
        }
        for (number, client) in clients.iter_mut().enumerate() {
            assert_eq!(client.read().text(), super::value(number, 1000));
        }
    }
    assert_within_budget(&server, "10,000 connections");
}

/// Sends requests with long replies on each of `clients` connections, for as long as they are taken.
fn send_without_reading(server: &Server, clients: usize, megabytes: usize) -> Vec<TcpStream> {
    fill(&mut server.client(), 0..1, 3000, &[]);
    let mut requests = Vec::new();
    (0..42_000).for_each(|_| encode(&mut requests, &["GET", "key:0"]));
    let connect = |_| TcpStream::connect(server.addr()).unwrap();
    let mut streams: Vec<_> = (0..clients).map(connect).collect();
    for _ in 0..megabytes {
        streams.retain_mut(|stream| {
            stream.set_write_timeout(Some(Duration::from_secs(30))).unwrap();
            stream.write_all(&requests).is_ok()
        });
    }
    wait_until("some are cut off", || server.log().contains("maxmemory-clients"));
    streams
}

#[test]
fn clients_that_never_read_cannot_take_the_memory() {
    let server = start();
    let _still_open = send_without_reading(&server, 40, times(50));
    assert_within_budget(&server, "clients that never read");
}

#[test]
fn one_client_that_never_reads_cannot_take_the_memory_either() {
    let server = start();
    assert!(send_without_reading(&server, 1, 300).is_empty());
    assert_within_budget(&server, "a client that never reads");
}

#[test]
fn subscribers_that_lag_are_cut_off() {
    let server = start();
    let mut subscribers: Vec<_> = (0..12).map(|_| server.client()).collect();
    let channels: Vec<_> = (0..subscribers.len()).map(|it| format!("news:{it}")).collect();
    for (subscriber, channel) in subscribers.iter_mut().zip(&channels) {
        subscriber.call(&["SUBSCRIBE", channel]);
    }
    // Each stays under its own limit, but together they would pass `maxmemory`.
    let (mut publisher, message) = (server.client(), "m".repeat(250_000));
    let rounds = channels.iter().cycle().take(120 * channels.len());
    let heard = publisher.pipeline(rounds.map(|channel| ["PUBLISH", channel, &message]));
    assert!(heard.iter().any(|count| *count == 0));
    assert_within_budget(&server, "subscribers that lag");
}

#[test]
fn a_flood_of_null_entries_pushes_out_no_key() {
    let server = Server::seawall(&["--maxmemory", "128mb"]);
    let mut client = server.client();
    fill(&mut client, 0..1000, 10_000, &[]);
    let padding = "n".repeat(2000);
    for round in 0..times(10) {
        let keys: Vec<_> = (0..500).map(|it| format!("{round}:{it}:{padding}")).collect();
        let leases = client.pipeline(keys.iter().map(|key| ["SW.GET", key]));
        let fills = keys.iter().zip(&leases).map(|(key, lease)| {
            let token = lease.items()[2].to_string().trim_matches('"').to_owned();
            ["SW.FILL".to_owned(), key.clone(), token, "ABSENT".to_owned()]
        });
        assert!(client.pipeline(fills).iter().all(|reply| *reply == 1));
    }
    assert!(on_each(&mut client, "EXISTS", 0..1000).iter().all(|reply| *reply == 1));
    let shield = client.info("shield");
    let nulls = shield.int("null_entries");
    println!("{nulls} null entries are held, in {} MB", server.memory("VmHWM") / MIB);
    assert!(nulls > 0 && nulls * 2000 <= 128 * MIB as i64 / 20, "{nulls} null entries");
    assert_eq!(shield.int("store_reads"), 0);
    assert!(server.memory("VmHWM") <= 128 * MIB);
}
