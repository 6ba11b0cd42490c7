//! Blocking commands, between several clients.

use std::{collections::BTreeSet, thread};

use crate::support::{Client, Server, Value, wait_until};

fn wait_for_blocked(observer: &mut Client, count: i64) {
    wait_until("the clients block", || observer.info("clients").int("blocked_clients") == count);
}

/// Clients that have blocked, in this order, on one request each.
fn blocked_on(server: &Server, requests: &[&str]) -> Vec<Client> {
    let mut observer = server.client();
    let block = |(request, count): (&&str, i64)| {
        let mut client = server.client();
        client.send(request);
        wait_for_blocked(&mut observer, count);
        client
    };
    requests.iter().zip(1..).map(block).collect()
}

fn replies(clients: &mut [Client]) -> Vec<String> {
    clients.iter_mut().map(|client| client.read().to_string()).collect()
}

#[test]
fn waiters_are_served_in_order_before_the_writer_goes_on() {
    let server = Server::seawall(&[]);
    let mut waiters = blocked_on(&server, &["BLPOP other q 0", "BRPOP q 0", "BLMPOP 0 1 q LEFT"]);
    let mut writer = server.client();
    writer.send("RPUSH q a b c d");
    writer.send("LRANGE q 0 -1");
    assert_eq!([writer.read().to_string(), writer.read().to_string()], ["4", r#"["c"]"#]);
    assert_eq!(replies(&mut waiters), [r#"["q", "a"]"#, r#"["q", "d"]"#, r#"["q", ["b"]]"#]);
    assert_eq!(writer.info("clients").int("total_blocking_keys"), 0);
}

#[test]
fn a_chain_of_moves_ends_before_the_writer_is_answered_and_survives_a_kill() {
    let mut server = Server::seawall(&[]);
    let mut waiters = blocked_on(&server, &["BRPOPLPUSH b c 0", "BLMOVE a b LEFT LEFT 0"]);
    server.client().check("LPUSH a job", "1");
    server.client().check("LRANGE c 0 -1", r#"["job"]"#);
    assert_eq!(replies(&mut waiters), [r#""job""#; 2]);
    server.restart();
    server.client().check("KEYS *", r#"["c"]"#);
}

#[test]
fn waiters_see_only_the_outcome_of_a_transaction_or_script() {
    let server = Server::seawall(&[]);
    let (mut waiters, mut writer) = (blocked_on(&server, &["BLPOP q 0"]), server.client());
    for request in ["MULTI", "LPUSH q gone", "DEL q", "SET q text"] {
        writer.run(request);
    }
    writer.check("BLPOP absent 0", "+QUEUED");
    writer.check("EXEC", "[1, 1, +OK, nil-array]");
    wait_for_blocked(&mut writer, 1);
    let script =
        "redis.call('DEL', 'q') redis.call('LPUSH', 'q', 'a') return redis.call('LPUSH', 'q', 'b')";
    assert_eq!(writer.call(&["EVAL", script, "0"]).to_string(), "2");
    assert_eq!(replies(&mut waiters), [r#"["q", "b"]"#]);
}

#[test]
fn a_waiter_that_left_timed_out_or_was_unblocked_takes_nothing() {
    let server = Server::seawall(&[]);
    let mut writer = server.client();
    drop(blocked_on(&server, &["BLPOP q 0"]));
    wait_for_blocked(&mut writer, 0);
    writer.check("BLPOP q 0.01", "nil-array");

    let mut waiter = server.client();
    let id = waiter.run("CLIENT ID");
    waiter.send("BLPOP q 0");
    wait_for_blocked(&mut writer, 1);
    writer.check(&format!("CLIENT UNBLOCK {id} ERROR"), "1");
    assert_eq!(waiter.read().to_string(), "-UNBLOCKED client unblocked via CLIENT UNBLOCK");

    writer.check("LPUSH q kept", "1");
    writer.check("LLEN q", "1");
}

#[test]
fn a_waiter_that_does_not_read_holds_up_nobody() {
    let server = Server::seawall(&[]);
    let (mut writer, mut deaf) = (server.client(), server.client());
    writer.check("SETRANGE large 200000 x", "200001");
    // In the end a reply no longer fits the socket, with the BLPOP after it already waiting.
    for _ in 0..200 {
        deaf.send("GET large");
        deaf.send("BLPOP q 0");
    }
    let mut pushed = 0;
    while pushed < 200 && writer.run("LLEN q") == 0 {
        wait_for_blocked(&mut writer, 1);
        writer.run("RPUSH q job");
        pushed += 1;
    }
    assert!(pushed < 200, "the socket took all the replies");

    writer.run(&format!("RPUSH q{}", " job".repeat(200 - pushed)));
    (0..400).for_each(|_| drop(deaf.read()));
    writer.check("LLEN q", "0");
}

#[test]
fn every_job_reaches_one_consumer_through_spills() {
    const JOBS: usize = 600;
    let server = Server::seawall(&["--maxmemory", "1"]);
    let consume = |mut client: Client| {
        let jobs = std::iter::repeat_with(|| client.run("BRPOP one two 0"));
        jobs.map(|job: Value| job.to_string())
            .take_while(|job| !job.contains("stop"))
            .collect::<Vec<_>>()
    };
    let taken: Vec<String> = thread::scope(|scope| {
        let consumers =
            [(); 4].map(|()| server.client()).map(|client| scope.spawn(move || consume(client)));
        let producers = ["one", "two"].map(|key| {
            let mut client = server.client();
            scope.spawn(move || {
                (0..JOBS / 2).for_each(|job| drop(client.run(&format!("LPUSH {key} {job}"))))
            })
        });
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        server.client().run("LPUSH two stop stop stop stop");
        consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
    });
    assert_eq!((taken.len(), taken.iter().collect::<BTreeSet<_>>().len()), (JOBS, JOBS));
}
