//! `redis-cli`'s modes, `redis-benchmark` and the Prometheus exporter.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use super::{output_of, subject};
use crate::support::{
    Builder, Kind, Process, Server, encode, free_port, peer_program, system_program, wait_for,
    wait_until,
};

fn tool(name: &str, server: &Server, args: &[&str]) -> Option<Command> {
    let mut command = Command::new(peer_program("redis", name)?);
    command.arg("-p").arg(server.port().to_string()).args(args).current_dir(server.dir());
    Some(command)
}

/// Seven keys, with one of each type.
fn subject_with_data() -> Server {
    let server = subject();
    for line in [
        "SET short v EX 1000",
        "SET long 0123456789",
        "RPUSH list a b c",
        "HSET hash a 1 b 2",
        "SADD set a b c d",
        "ZADD zset 1 a",
        "XADD stream 1-1 a 1",
    ] {
        server.client().ok(line);
    }
    server
}

#[track_caller]
fn assert_mentions(output: &str, expected: &[&str]) {
    for text in expected {
        assert!(output.contains(text), "no {text:?} in:\n{output}");
    }
}

#[test]
fn cli_pipe_then_scan() {
    let server = subject();
    let Some(pipe) = tool("redis-cli", &server, &["--pipe"]) else { return };
    let keys: Vec<_> = (0..5000).map(|number| format!("key:{number}")).collect();
    let mut input = b"SET inline command\r\n".to_vec();
    keys.iter().for_each(|key| encode(&mut input, &["SET", key, "v"]));
    assert_mentions(&output_of(pipe, &input), &["errors: 0, replies: 5001"]);

    let scan = tool("redis-cli", &server, &["--scan", "--pattern", "key:*"]).unwrap();
    let listed = output_of(scan, b"");
    assert_eq!(listed.lines().collect::<BTreeSet<_>>(), keys.iter().map(String::as_str).collect());
}

#[test]
fn cli_bigkeys_and_memkeys() {
    let server = subject_with_data();
    let Some(bigkeys) = tool("redis-cli", &server, &["--bigkeys"]) else { return };
    let expected = [
        "Sampled 7 keys",
        "\"long\" has 10 bytes",
        "\"list\" has 3 items",
        "\"hash\" has 2 fields",
        "\"set\" has 4 members",
        "\"zset\" has 1 members",
        "\"stream\" has 1 entries",
    ];
    assert_mentions(&output_of(bigkeys, b""), &expected);
    let memkeys = tool("redis-cli", &server, &["--memkeys"]).unwrap();
    assert_mentions(&output_of(memkeys, b""), &["Sampled 7 keys", "1 hashs with"]);
}

#[test]
fn cli_eval() {
    let server = subject();
    let script = "return redis.call('INCRBY', KEYS[1], ARGV[1])";
    fs::write(server.dir().join("add.lua"), script).unwrap();
    let Some(eval) = tool("redis-cli", &server, &["--eval", "add.lua", "n", ",", "5"]) else {
        return;
    };
    assert_eq!(output_of(eval, b""), "5\n");
}

#[test]
fn cli_rdb_gives_a_file_that_redis_loads() {
    let server = subject_with_data();
    let Some(redis) = Builder::new(Kind::Redis) else { return };
    let file = redis.dir().join("dump.rdb");
    output_of(tool("redis-cli", &server, &["--rdb", file.to_str().unwrap()]).unwrap(), b"");
    let redis = redis.start();
    redis.client().check("DBSIZE", "7");
    redis.client().check("LRANGE list 0 -1", r#"["a", "b", "c"]"#);
}

#[test]
fn cli_stat() {
    let server = subject_with_data();
    // Into a file, it would print only when its buffer fills.
    let Some(stat) = tool("redis-cli", &server, &["--stat", "-i", "0.01"]) else { return };
    let stat = Process::spawn(stat, &server.dir().join("stat.log"));
    let row = regex::Regex::new(r"(?m)^7 +[\d.]+[KMG] +\d+ +0 +\d+ \(\+\d+\) +\d+").unwrap();
    wait_until("--stat shows seven keys", || row.is_match(&stat.log()));
}

#[test]
fn benchmark_runs_its_default_tests() {
    let server = subject();
    let Some(benchmark) = tool("redis-benchmark", &server, &["-n", "300", "--csv"]) else { return };
    let output = output_of(benchmark, b"");
    assert!(output.lines().all(|line| line.starts_with('"')), "it complained:\n{output}");
    assert_mentions(&output, &["PING_INLINE", "ZPOPMIN", "LRANGE_600", "MSET", "XADD"]);
    server.client().check("GET counter:__rand_int__", "\"300\"");
}

#[test]
fn prometheus_exporter() {
    let Some(exporter) = system_program("prometheus-redis-exporter") else { return };
    let server = subject_with_data();
    let address = format!("127.0.0.1:{}", free_port());
    let mut command = Command::new(exporter);
    command.args(["-web.listen-address", &address, "-redis.addr", &server.addr().to_string()]);
    command.args(["-check-keys", "l*", "-check-streams", "stream", "-export-client-list"]);
    let exporter = Process::spawn(command, &server.dir().join("exporter.log"));

    let mut http = wait_for("the exporter listens", || TcpStream::connect(&address).ok());
    http.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut metrics = String::new();
    http.read_to_string(&mut metrics).unwrap();
    let expected = [
        "\nredis_up 1\n",
        "\nredis_exporter_last_scrape_error{err=\"\"} 0\n",
        "\nredis_db_keys{db=\"db0\"} 7\n",
        "\nredis_db_keys_expiring{db=\"db0\"} 1\n",
        "\nredis_commands_total{cmd=\"set\"} 2\n",
        "\nredis_key_size{db=\"db0\",key=\"list\"} 3\n",
        "\nredis_stream_length{db=\"db0\",stream=\"stream\"} 1\n",
        "\nredis_config_maxclients ",
        "\nredis_connected_clients ",
        "\nredis_connected_clients_details{",
        "\nredis_cpu_user_seconds_total ",
        "\nredis_evicted_keys_total 0\n",
        "\nredis_expired_keys_total 0\n",
        "\nredis_keyspace_hits_total ",
        "\nredis_memory_max_bytes ",
        "\nredis_memory_used_bytes ",
        "\nredis_net_input_bytes_total ",
        "\nredis_slowlog_length ",
        "\nredis_uptime_in_seconds ",
    ];
    let missing: Vec<_> = expected.iter().filter(|line| !metrics.contains(*line)).collect();
    assert!(missing.is_empty(), "missing: {missing:?}");
    assert!(!exporter.log().contains("level=error"), "the exporter complained");
}
