//! A steady mixed load, under which memory, descriptors and disk must stay flat.
//! `SEAWALL_SOAK_SECONDS` sets its length and `SEAWALL_SOAK_RATE` the commands a second.

use std::{
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{MIB, SHARDS, disk_use, open_files, stored};
use crate::support::{Server, seeded_rng, setting};

const BATCH: u64 = 100;
const PARTS: usize = 6;
const SCRIPT: &str = "return redis.call('HINCRBY', KEYS[1], 'calls', 1)";

/// Every collection is bounded, by its members' range or by trimming.
fn random_command(rng: &mut Rng) -> Vec<String> {
    let (key, few, member) = (rng.u32(..8000), rng.u32(..50), rng.u32(..40));
    let text = "v".repeat(if rng.u8(..100) == 0 { 100_000 } else { rng.usize(1..6000) });
    let short = &text[..text.len().min(300)];
    let line = match rng.u8(..24) {
        0..5 => format!("SET s{key} {text}"),
        5..7 => format!("SET t{} {text} PX {}", rng.u64(..), rng.u32(1..20_000)),
        7..11 => format!("GET s{key}"),
        11 => format!("GET absent{}", rng.u64(..)),
        12 => format!("DEL s{key}"),
        13 => format!("HSET h{few} {member} {short}"),
        14 => format!("LPUSH l{few} {short}"),
        15 => format!("LTRIM l{few} 0 40"),
        16 => format!("SADD e{few} {member}"),
        17 => format!("ZADD z{few} {key} {member}"),
        18 => format!("XADD x{few} MAXLEN 40 * f {short}"),
        19 => format!("PUBLISH news {short}"),
        20 => format!("SCAN {} COUNT 5", rng.u64(..1 << 40)),
        21 => format!("SW.GET lease{}", rng.u64(..)),
        22 => format!("WATCH s{key}"),
        _ => return ["EVAL", SCRIPT, "1", &format!("h{few}")].map(str::to_owned).into(),
    };
    line.split(' ').map(str::to_owned).collect()
}

#[test]
fn memory_descriptors_and_disk_stay_flat() {
    let mut rng = seeded_rng();
    let length = Duration::from_secs(setting("SEAWALL_SOAK_SECONDS", 9));
    let pause = Duration::from_secs(BATCH) / setting("SEAWALL_SOAK_RATE", 2000) as u32;
    let server = Server::seawall(&["--maxmemory", "48mb"]);
    let (mut peaks, mut commands) = ([[0; 3]; PARTS], 0);
    for peak in &mut peaks {
        let started = Instant::now();
        while started.elapsed() < length / PARTS as u32 {
            // New connections each time, which leave in every state.
            let (mut client, mut subscriber, mut blocked) =
                (server.client(), server.client(), server.client());
            subscriber.ok("SUBSCRIBE news");
            blocked.send("BLPOP never 0");
            let replies = client.pipeline((0..BATCH).map(|_| random_command(&mut rng)));
            assert_eq!(replies.iter().find(|reply| reply.is_error("")), None);
            commands += BATCH;
            // A shard keeps the file of its long values open once it has read one.
            let (values, others) = open_files(&server);
            assert!(values <= SHARDS + 1, "{values} files of values are open");
            let now = [server.memory("VmRSS") / MIB, others as u64, disk_use(server.dir()) / MIB];
            *peak = [0, 1, 2].map(|at| peak[at].max(now[at]));
            thread::sleep(pause);
        }
        println!(
            "at most {} MB resident, {} descriptors, {} MB on disk",
            peak[0], peak[1], peak[2]
        );
    }
    let [checkpoints, compactions] =
        ["store_checkpoints", "store_compactions"].map(|name| stored(&mut server.client(), name));
    println!("{commands} commands, {checkpoints} checkpoints, {compactions} compactions");
    // The slack is what filling the budget and sled's first segments may take in a short run.
    for (at, (name, slack)) in
        [("memory", 48), ("descriptors", 10), ("disk", 96)].iter().enumerate()
    {
        let (earlier, later) = peaks.split_at(PARTS / 2);
        let [earlier, later] =
            [earlier, later].map(|half| half.iter().map(|it| it[at]).max().unwrap());
        assert!(later <= earlier + slack, "{name} grew from {earlier} to {later}");
    }
}
