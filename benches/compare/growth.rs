//! What a large request costs the server, and what one of ten times the size does.

use std::fs;

use crate::{
    options::Options,
    report::figure,
    support::{Builder, Client, Kind, Server, split_words},
};

const USUAL_SIZE: u64 = 30_000;

/// A name, what prepares the server, and what is measured. `;` divides commands. For size `<n>`,
/// `<...>` is repeated that many times with `#` counting up, and `<dump>` is the last reply.
#[rustfmt::skip]
const CASES: &[(&str, &str, &str)] = &[
    ("RESP: arguments", "", "EXISTS <k# >"),
    ("RESP: a transaction", "", "MULTI; <INCR k#;> EXEC"),
    ("Configuration", "", "CONFIG SET save '<1# 1 >'"),
    ("ACL rules", "", "ACL SETUSER u <~k# &c# >"),
    ("RESTORE: sorted set", "ZADD k <# m# >; DUMP k", "RESTORE copy 0 <dump>"),
    ("RESTORE: stream", "<XADD k * f #;> XGROUP CREATE k g 0; XREADGROUP GROUP g c STREAMS k >; DUMP k", "RESTORE copy 0 <dump>"),
    ("Journal: recovery", "<HSET k f# v;>", "kill; HLEN k"),
    ("Pages: cold reads", "MSET <k# v >", "stop; MGET <k# >"),
    ("Glob: a long name", "SET <aaaaaaaaaa> v", "KEYS *a?aaaaaaab"),
    ("cjson", "", r#"EVAL 'return #cjson.encode(cjson.decode(ARGV[1]))' 0 '[<{"k#":[#]},>0]'"#),
    ("cmsgpack", "", "EVAL 'return #cmsgpack.unpack(cmsgpack.pack(ARGV))' 0 <a# >"),
    ("Lua patterns", "", "EVAL 'return #ARGV[1]:gsub(\"%a+\", \"%0%0\")' 0 '<word# >'"),
    ("SORT BY and GET", "RPUSH k <# >; MSET <w# # >", "SORT k BY w* GET w*"),
    ("LREM", "RPUSH k <x e# >", "LREM k 0 x"),
    ("SDIFF of many keys", "SADD k <# >; <SADD s# #;>", "SDIFF k <s# >"),
    ("ZDIFF of many keys", "ZADD k <# # >; <ZADD z# 1 #;>", "ZDIFF <n> <z# >"),
    ("ZUNIONSTORE of many keys", "<ZADD z# 1 #;>", "ZUNIONSTORE k <n> <z# >"),
    ("BITOP of one key, repeated", "SET k <0123456789>", "BITOP XOR out <k >"),
    ("BITFIELD", "", "BITFIELD k <SET u8 #0 1 >"),
    ("Expiring fields", "HSET k <f# v >", "HEXPIRE k 99 FIELDS <n> <f# >; HPERSIST k FIELDS <n> <f# >"),
    ("XCLAIM and XACKDEL", "<XADD k 1-# f v;> XGROUP CREATE k g 0; XREADGROUP GROUP g c STREAMS k >", "XCLAIM k g d 0 <1-# >; XACKDEL k g IDS <n> <1-# >"),
    ("BLPOP of many keys", "", "BLPOP <k# > 0.001"),
    ("WATCH", "", "WATCH <k# >; UNWATCH"),
    ("GEOSEARCH", "GEOADD k <1.# 2.# m# >", "GEOSEARCH k FROMLONLAT 1 2 BYRADIUS 900 km ASC"),
    ("Filters", "", "BF.MADD b <# >; CF.INSERT c ITEMS <# >"),
];

pub fn measure(options: &Options) {
    println!(
        "\n| Input | CPU ms | at 10x | Growth | Peak MB | at 10x |\n|---|--:|--:|--:|--:|--:|"
    );
    for (name, preparation, work) in CASES {
        let usual = options.scaled(USUAL_SIZE);
        let [(time, memory), (more_time, more_memory)] =
            [usual, 10 * usual].map(|size| cost(preparation, work, size, options));
        let cells = [time, more_time, more_time / time, memory, more_memory].map(figure);
        println!("| {name} | {} |", cells.join(" | "));
    }
}

/// The milliseconds of CPU time that `work` takes, and the megabytes that it adds to the peak.
fn cost(preparation: &str, work: &str, size: u64, options: &Options) -> (f64, f64) {
    let program = options.server.clone().or_else(|| Kind::Seawall.program()).expect("it is built");
    let mut server = Builder::with_program(Kind::Seawall, program).start();
    let (restart, work) = match work.split_once("; ") {
        Some((how @ ("kill" | "stop"), rest)) => (Some(how), rest),
        _ => (None, work),
    };
    let dump = run(&mut server.client(), preparation, size, &[]);
    let mut before = (cpu_millis(&server), server.memory("VmHWM"));
    if let Some(how) = restart {
        if how == "stop" {
            server.stop();
        }
        server.restart();
        before = (0.0, 0);
    }
    run(&mut server.client(), work, size, &dump);
    (cpu_millis(&server) - before.0, (server.memory("VmHWM") - before.1) as f64 / 1e6)
}

/// Gives the last reply, if the last command is `DUMP`.
fn run(client: &mut Client, template: &str, size: u64, dump: &[u8]) -> Vec<u8> {
    let repeated = regex::Regex::new("<([^<>]+)>").expect("a valid pattern");
    let text = repeated.replace_all(template, |found: &regex::Captures| match &found[1] {
        "n" => size.to_string(),
        "dump" => found[0].to_owned(),
        part => (1..=size).map(|index| part.replace('#', &index.to_string())).collect(),
    });
    let mut commands: Vec<_> = text.split(';').map(split_words).collect();
    commands.retain(|words| !words.is_empty());
    commands
        .iter_mut()
        .flatten()
        .filter(|word| *word == b"<dump>")
        .for_each(|it| *it = dump.into());
    let replies = client.pipeline(&commands);
    assert!(!replies.iter().any(|reply| reply.is_error("")), "{template} failed");
    let dumped = replies.last().filter(|_| template.ends_with("DUMP k"));
    dumped.map(|reply| reply.bytes().to_vec()).unwrap_or_default()
}

/// The scheduler's count is far finer than the ticks in `stat`.
fn cpu_millis(server: &Server) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid())).expect("it is running");
    let nanos = threads.flatten().filter_map(|thread| {
        let figures = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        figures.split(' ').next()?.parse::<f64>().ok()
    });
    nanos.sum::<f64>() / 1e6
}
