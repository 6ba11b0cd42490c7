//! Random commands of all types, also in scripts and transactions, while links are cut and
//! processes killed.

use fastrand::Rng;

use super::{assert_converges, catch_up, start, start_replica, syncs};
use crate::{
    cases::family_files,
    differential::grammar::{self, Template, Words},
    migration::{LIBRARY, fill_with_every_type},
    support::{Builder, Contents, Kind, Relay, Server, seeded_rng, setting, wait_until},
};

const STEPS_PER_ROUND: usize = 400;
/// Templates with these do not suit: they wait, or make what only one of the servers can hold.
const LEFT_OUT: [&str; 4] = ["sleep", "BF.", "CF.", "FLUSHALL"];

fn templates(kinds: [Kind; 2]) -> Vec<Vec<Template>> {
    let mut unsuitable = LEFT_OUT.to_vec();
    if kinds[1] == Kind::Redis7 {
        // It would be refused for these.
        unsuitable.extend(["HEXPIRE", "HPEXPIRE", "HSETEX", "HGETEX"]);
    }
    if kinds.contains(&Kind::Valkey) || kinds[1] == Kind::Redis7 {
        // Valkey lacks the first five, and passes on a malformed HGETDEL that Redis refuses.
        unsuitable.extend(["XNACK", "IDMP", "XCFGSET", "<refs>", "CLAIM (", "HGETDEL"]);
    }
    if kinds[0] == Kind::Valkey {
        // The templates are only known not to block for good on Redis.
        unsuitable.extend(["BLPOP", "BRPOP", "BLM", "BZ", "BLOCK"]);
    }
    if kinds[0] != Kind::Seawall {
        // A BITFIELD that fails still grows the string, and they tell no replica of that.
        unsuitable.push("OVERFLOW");
    }
    let suits = |template: &Template| !unsuitable.iter().any(|word| template.line.contains(word));
    let families = family_files("differential").into_iter().map(|path| grammar::load(&path));
    families
        .map(|family| family.into_iter().filter(suits).collect::<Vec<_>>())
        .filter(|family| !family.is_empty())
        .collect()
}

/// Keeps a command away from the faults of a peer as a primary, or says that it must not be sent.
/// Peers replicate a command as it was sent, and only if it succeeded.
fn steer_clear(primary: Kind, command: &mut Words) -> bool {
    let has = |wanted: &[u8]| command.iter().any(|word| word == wanted);
    match (primary, &command[0][..]) {
        (Kind::Seawall, _) => true,
        // On a sketch that a string command has damaged, PFADD fails after changing it.
        (_, name @ [b'P', b'F', ..]) => {
            let keys = if name == b"PFADD" { 1 } else { usize::MAX };
            command.iter_mut().skip(1).take(keys).for_each(|key| key.extend(b":sketch"));
            true
        }
        // Valkey counts a negative offset into a large set from its end, where Redis finds nothing.
        (Kind::Valkey, b"ZRANGESTORE") => {
            !command.array_windows().any(|[word, next]| word == b"LIMIT" && next.starts_with(b"-"))
        }
        // Valkey takes any word in place of FIELDS.
        (Kind::Valkey, b"HPERSIST" | b"HEXPIRE" | b"HPEXPIRE" | b"HEXPIREAT" | b"HPEXPIREAT") => {
            has(b"FIELDS")
        }
        _ => true,
    }
}

fn work(primary: &Server, families: &[Vec<Template>], rng: &mut Rng) {
    let words = |line: &[&str]| line.iter().map(|&word| word.into()).collect::<Words>();
    let mut commands = vec![words(&["SELECT", &rng.usize(..3).to_string()])];
    let favoured = rng.choice(families).unwrap();
    for _ in 0..STEPS_PER_ROUND {
        let family = if rng.bool() { favoured } else { rng.choice(families).unwrap() };
        let mut step = rng.choice(family).unwrap().generate(rng);
        step.retain_mut(|command| steer_clear(primary.kind(), command));
        let script =
            words(&["EVAL", "redis.call('INCR', 'scripts') return redis.pcall(unpack(ARGV))", "0"]);
        match rng.u8(..8) {
            0 => {
                commands.extend(step.into_iter().map(|command| [script.clone(), command].concat()))
            }
            1 if !step.iter().any(|command| command[0] == b"MULTI") => commands.extend(
                [
                    vec![words(&["MULTI"])],
                    step,
                    vec![words(&["INCR", "batches"]), words(&["EXEC"])],
                ]
                .concat(),
            ),
            _ => commands.extend(step),
        }
    }
    commands.push(if rng.bool() {
        words(&["FUNCTION", "LOAD", "REPLACE", LIBRARY])
    } else {
        words(&["FUNCTION", "FLUSH"])
    });
    primary.client().pipeline(commands);
}

fn pairing(kinds: [Kind; 2], seawall_args: &[&str]) {
    let args = |kind| if kind == Kind::Seawall { seawall_args } else { &["--appendonly", "yes"] };
    let Some(mut primary) = start(kinds[0], args(kinds[0])) else { return };
    fill_with_every_type(&primary);
    if kinds[1] == Kind::Redis7 {
        let expiring = primary.client().run("KEYS expiring:*");
        primary.client().pipeline(expiring.items().iter().map(|key| [b"DEL", key.bytes()]));
    }
    let relay = Relay::to(primary.addr());
    let Some(mut replica) = start_replica(kinds[1], relay.port, args(kinds[1])) else { return };
    let (families, mut rng) = (templates(kinds), seeded_rng());
    work(&primary, &families, &mut rng);
    assert_converges(&primary, &replica);
    primary.client().ok("FLUSHALL");

    for round in 0..setting("SEAWALL_ROUNDS", 5) {
        work(&primary, &families, &mut rng);
        let before = syncs(&primary);
        match round % 5 {
            1 => relay.cut(),
            2 => replica.restart(),
            3 => primary.restart(),
            _ => {}
        }
        work(&primary, &families, &mut rng);
        assert_converges(&primary, &replica);
        if round % 5 == 1 {
            wait_until("the link is made again", || syncs(&primary) != before);
            assert_eq!(syncs(&primary), (before.0, before.1 + 1), "a cut link is continued");
            catch_up(&primary, &replica);
        }
        let is_durable = |kind| kind == Kind::Seawall && !seawall_args.contains(&"--save");
        match round % 5 {
            2 if is_durable(kinds[1]) => assert_eq!(syncs(&primary).0, before.0, "it continues"),
            3 if is_durable(kinds[0]) => assert_eq!(syncs(&primary).0, 0, "it continues"),
            _ => {}
        }
        let failures = replica.client().info("stats").int("unexpected_error_replies");
        assert_eq!(failures, 0, "the replica could not run a command");
    }
}

#[test]
fn seawall_follows_seawall_in_memory() {
    pairing([Kind::Seawall; 2], &["--save", ""]);
}

#[test]
fn seawall_follows_seawall_with_keys_on_disk() {
    pairing([Kind::Seawall; 2], &["--maxmemory", "1"]);
}

#[test]
fn seawall_follows_redis() {
    pairing([Kind::Redis, Kind::Seawall], &[]);
}

#[test]
fn redis_follows_seawall() {
    pairing([Kind::Seawall, Kind::Redis], &[]);
}

#[test]
fn redis_7_follows_seawall() {
    pairing([Kind::Seawall, Kind::Redis7], &[]);
}

#[test]
fn seawall_follows_valkey() {
    pairing([Kind::Valkey, Kind::Seawall], &[]);
}

#[test]
fn valkey_follows_seawall() {
    pairing([Kind::Seawall, Kind::Valkey], &[]);
}

/// Backups leave copies out, and a replica may drop those at any time.
fn owned_keys(server: &Server) -> Contents {
    server.client().ok("SAVE");
    let backup = std::fs::read(server.dir().join("dump.rdb")).unwrap();
    Contents::of(Builder::seawall().args(&["--save", ""]).file("dump.rdb", backup).start().client())
}

/// Fills copies under leases, and does to them what makes owned keys or edits them in place.
fn work_on_copies(primary: &Server, rng: &mut Rng) {
    let mut client = primary.client();
    for _ in 0..STEPS_PER_ROUND {
        let [key, other] = [(); 2].map(|()| format!("copy:{}", rng.u8(..60)));
        let edits = [
            format!("PERSIST {key}"),
            format!("GETEX {key} PERSIST"),
            format!("APPEND {key} more"),
            format!("SETRANGE {key} 200 x"),
            format!("SETBIT {key} 9 1"),
            format!("SET {key} set KEEPTTL"),
            format!("EXPIRE {key} 100000"),
            format!("RENAME {key} {other}"),
            format!("COPY {key} {other} REPLACE"),
            format!("DEL {key} {other}"),
        ];
        if rng.bool() {
            client.run(rng.choice(&edits).unwrap());
        } else if let [_, _, token] = client.ok(&format!("SW.GET {key}")).items()
            && !token.is_nil()
        {
            let value = rng.alphabetic().to_string().repeat(rng.usize(1..20_000));
            client.ok(&format!("SW.FILL {key} {} VALUE {value} FRESH 100000000", token.text()));
        }
    }
}

#[test]
fn a_replica_that_drops_copies_keeps_every_owned_key() {
    let small: [&[&str]; 2] = [&["--save", "", "--maxmemory", "1"], &["--maxmemory", "1"]];
    let (primary, mut rng) = (Server::seawall(small[1]), seeded_rng());
    let replicas = small.map(|args| super::replica_of(&primary, args));
    let families = templates([Kind::Seawall; 2]);
    for _ in 0..setting("SEAWALL_ROUNDS", 2) {
        work_on_copies(&primary, &mut rng);
        work(&primary, &families, &mut rng);
        // Nothing expires between the backups.
        primary.client().ok("CLIENT PAUSE 600000 WRITE");
        for replica in &replicas {
            catch_up(&primary, replica);
            // Loading a backup drops what has expired by then.
            let differences = (0..3).map(|_| owned_keys(&primary).difference(&owned_keys(replica)));
            let differences: Option<Vec<_>> = differences.collect();
            assert!(differences.is_none(), "{}", differences.unwrap_or_default().concat());
            assert_eq!(replica.client().info("stats").int("unexpected_error_replies"), 0);
        }
        primary.client().ok("CLIENT UNPAUSE");
    }
    let keys = |server: &Server| server.client().run("KEYS copy:*").items().len();
    wait_until("the replica has dropped copies", || keys(&replicas[0]) < keys(&primary));
}
