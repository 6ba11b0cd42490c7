//! Failover by three stock Sentinels, seen through redis-py.

use std::{path::Path, process::Command, time::Instant};

use super::{assert_converges, shield::shielding};
use crate::support::{
    Process, Server, Value, http_mock::HttpMock, peer_program, wait_for, wait_until,
};

const DOWN_AFTER_MILLIS: u64 = 2000;
const HOT_KEYS: usize = 50;

/// The client's writes: each one's number, how many replicas confirmed it, and the port that took it.
fn writes(client: &Process) -> Vec<[u64; 3]> {
    let parse =
        |line: &str| line.split(' ').flat_map(str::parse).collect::<Vec<_>>().try_into().ok();
    client.log().split_inclusive('\n').filter_map(|line| parse(line.strip_suffix('\n')?)).collect()
}

/// Sentinel closes the clients of a server whose role it changes, so this reconnects as they do.
fn ask(server: &Server, words: &[String]) -> Value {
    wait_for("it answers", || server.client().try_call(words).ok())
}

fn read_hot_keys(server: &Server) {
    let keys = (0..HOT_KEYS).map(|id| format!("page:{id}"));
    let values = ask(server, &["MGET".into()].into_iter().chain(keys).collect::<Vec<_>>());
    let expected = (0..HOT_KEYS).map(|id| Value::bulk(format!("/{id}")));
    assert_eq!(values, Value::Array(expected.collect()));
}

#[test]
fn sentinels_fail_over_and_the_source_notices_nothing() {
    let Some(python) = peer_program("python", "python") else { return };
    let source = HttpMock::new(|path| (200, path.into()));
    let start = || shielding(&source, "").start();
    let (mut old, replicas) = (start(), [start(), start()]);
    for replica in &replicas {
        super::follow(replica, old.port());
        super::catch_up(&old, replica);
    }
    read_hot_keys(&old);

    let config = format!(
        "sentinel monitor cache 127.0.0.1 {} 2\nsentinel down-after-milliseconds cache 60000\n\
         sentinel failover-timeout cache 10000\n",
        old.port()
    );
    let Some(sentinels) = (0..3).map(|_| Server::sentinel(&config)).collect::<Option<Vec<_>>>()
    else {
        return;
    };
    for sentinel in &sentinels {
        wait_until("a Sentinel knows everyone", || {
            let known = sentinel.client().ok("SENTINEL MASTER cache");
            known.field("num-slaves").int() == 2 && known.field("num-other-sentinels").int() == 2
        });
    }
    let mut command = Command::new(python);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/replication/failover.py"));
    command.args(sentinels.iter().map(|sentinel| sentinel.port().to_string()));
    let client = Process::spawn(command, &sentinels[0].dir().join("client.log"));
    wait_until("writes are confirmed", || {
        writes(&client).iter().filter(|[_, replicas, _]| *replicas == 2).count() > 20
    });

    // Only now, so that a busy machine causes no failover of its own.
    for sentinel in &sentinels {
        sentinel
            .client()
            .ok(&format!("SENTINEL SET cache down-after-milliseconds {DOWN_AFTER_MILLIS}"));
    }
    old.kill();
    let killed = Instant::now();
    let heir = wait_for("writes are taken again", || {
        replicas.iter().for_each(read_hot_keys);
        let [.., port] = *writes(&client).last()?;
        replicas.iter().find(|replica| u64::from(replica.port()) == port)
    });
    println!(
        "writes were back after {:?}, with down-after-milliseconds {DOWN_AFTER_MILLIS}",
        killed.elapsed()
    );

    old.restart();
    let others = || replicas.iter().chain([&old]).filter(|other| other.port() != heir.port());
    for other in others() {
        wait_until("it has rejoined, and recorded that", || {
            let config = std::fs::read_to_string(other.dir().join("server.conf")).unwrap();
            config.contains(&format!("replicaof 127.0.0.1 {}", heir.port()))
        });
        // This waits for the end of Sentinel's transaction.
        ask(other, &["DBSIZE".into()]);
    }
    let confirmed = writes(&client).into_iter().filter(|[_, replicas, _]| *replicas == 2);
    let confirmed: Vec<_> =
        confirmed.map(|[number, ..]| ["EXISTS".into(), format!("write:{number}")]).collect();
    drop(client);
    assert!(heir.client().pipeline(confirmed).iter().all(|exists| *exists == 1));
    others().for_each(|other| assert_converges(heir, other));
    read_hot_keys(heir);
    assert_eq!(source.paths().len(), HOT_KEYS);
}
