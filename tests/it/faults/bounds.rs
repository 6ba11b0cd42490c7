//! `maxdisk`, the eviction policies, and giving disk space back.

use super::{
    MIB, STORE, assert_kept, compact, disk_use, files_in, fill, key, on_each, open_files, set_each,
    stored,
};
use crate::support::{Client, Server, seeded_rng, setting, wait_until};

const MAX_DISK: u64 = 8 * MIB;
const VALUE_BYTES: usize = 2000;
/// About as many keys as fit.
const FITTING: usize = MAX_DISK as usize / VALUE_BYTES;

fn bounded(policy: &str) -> Server {
    Server::seawall(&["--maxmemory", "24mb", "--maxdisk", "8mb", "--maxmemory-policy", policy])
}

fn existing(client: &mut Client, keys: std::ops::Range<usize>) -> usize {
    on_each(client, "EXISTS", keys).iter().filter(|reply| **reply == 1).count()
}

#[track_caller]
fn assert_settles_near_the_bound(client: &mut Client) {
    wait_until("it is within the bound", || {
        let keys = client.run("DBSIZE").int() as usize;
        assert!(keys > FITTING * 3 / 4, "only {keys} keys are left");
        keys <= FITTING && stored(client, "store_live_bytes") <= MAX_DISK
    });
}

#[test]
fn without_leave_to_drop_a_key_growth_is_refused_at_the_bound() {
    for policy in ["noeviction", "volatile-lru"] {
        let server = bounded(policy);
        let mut client = server.client();
        let replies = set_each(&mut client, 0..2 * FITTING, VALUE_BYTES, &[]);
        let taken = replies.iter().take_while(|reply| !reply.is_error("")).count();
        assert!((FITTING * 9 / 10..FITTING * 11 / 10).contains(&taken), "{policy} took {taken}");
        assert!(replies[taken..].iter().all(|reply| reply.is_error("OOM")));
        assert!(client.run("EVAL \"redis.call('SET', 'k', 'v')\" 0").is_error("OOM"));
        assert_kept(&mut client, 0..taken, VALUE_BYTES);

        on_each(&mut client, "DEL", 0..FITTING / 2);
        wait_until("there is room", || !client.run("SET k v").is_error(""));
        set_each(&mut client, 0..FITTING, VALUE_BYTES, &[]);
        client.ok("FLUSHALL");
        client.ok("SET k v");
    }
}

#[test]
fn allkeys_policies_drop_keys_that_are_not_in_use() {
    ["allkeys-lru", "allkeys-lfu"].into_iter().for_each(drops_keys_not_in_use);
}

fn drops_keys_not_in_use(policy: &str) {
    let mut server = bounded(policy);
    let mut client = server.client();
    for first in (0..3 * FITTING).step_by(100) {
        fill(&mut client, first..first + 100, VALUE_BYTES, &[]);
        on_each(&mut client, "GET", 0..20);
    }
    assert_settles_near_the_bound(&mut client);
    let [old, recent] = [20, 3 * FITTING - 500].map(|at| existing(&mut client, at..at + 500));
    assert!(old < 50 && recent > 450, "{policy} kept {old} old keys and {recent} recent ones");
    assert!(existing(&mut client, 0..20) >= 15, "{policy} dropped the keys in use");
    server.restart();
    assert_eq!(server.client().run("DBSIZE"), server.client().scan().len() as i64);
}

#[test]
fn volatile_policies_drop_only_keys_with_a_ttl() {
    for policy in ["volatile-lru", "volatile-random", "volatile-ttl"] {
        let server = bounded(policy);
        let mut client = server.client();
        fill(&mut client, 0..1000, VALUE_BYTES, &[]);
        fill(&mut client, 1000..2000, VALUE_BYTES, &["EX", "900000"]);
        fill(&mut client, 2000..2 * FITTING, VALUE_BYTES, &["EX", "9000"]);
        assert_settles_near_the_bound(&mut client);
        assert_kept(
            &mut client,
            0..if policy == "volatile-ttl" { 2000 } else { 1000 },
            VALUE_BYTES,
        );
    }
}

#[test]
fn maxdisk_defaults_to_ten_times_maxmemory_under_a_policy_and_can_be_lowered() {
    let server = Server::seawall(&["--maxmemory", "4mb"]);
    let mut client = server.client();
    assert_eq!(stored(&mut client, "maxdisk"), 0);
    // Under a policy, a fill that outruns the disk would lose keys already.
    fill(&mut client, 0..2 * FITTING, VALUE_BYTES, &[]);
    client.ok("CONFIG SET maxmemory-policy allkeys-lru");
    assert_eq!(stored(&mut client, "maxdisk"), 40 * MIB);
    client.ok("CONFIG SET maxdisk 8mb");
    assert_settles_near_the_bound(&mut client);
}

/// `SEAWALL_CHURN_MB` sets the live data, `SEAWALL_CHURN_VALUE_BYTES` the size of a value, and
/// `SEAWALL_CHURN_ROUNDS` how often all are replaced.
#[test]
fn disk_use_levels_off_under_churn_and_falls_when_keys_go() {
    const RESERVE_BYTES: u64 = 24 * MIB;
    /// With what the store adds to it.
    const KEY_BYTES: usize = 40;
    const PARTITIONS: u64 = 32;
    /// A smaller store waits minutes for its next checkpoint.
    const UNHURRIED_BYTES: u64 = 16 * MIB;
    const SLED_SLACK_BYTES: u64 = 16 * MIB;
    let (mut rng, live) = (seeded_rng(), setting("SEAWALL_CHURN_MB", 48) * MIB);
    let value_bytes = setting("SEAWALL_CHURN_VALUE_BYTES", 8000) as usize;
    let server = Server::seawall(&["--maxmemory", "32mb"]);
    let (mut client, keys) = (server.client(), live as usize / (value_bytes + KEY_BYTES));
    fill(&mut client, 0..keys, value_bytes, &[]);
    let mut peaks = [0; 3];
    for _ in 0..setting("SEAWALL_CHURN_ROUNDS", 4) * keys as u64 / 100 {
        let first = rng.usize(..keys - 100);
        on_each(&mut client, "DEL", first..first + 30);
        fill(&mut client, first..first + 100, value_bytes, &[]);
        let files = files_in(server.dir());
        for (peak, part) in peaks.iter_mut().zip(["/values/", "/sled-", "/journal-"]) {
            let named = files.iter().filter(|it| it.0.to_string_lossy().contains(part));
            *peak = named.map(|(_, bytes)| bytes).sum::<u64>().max(*peak);
        }
    }
    // The table in docs/durability.md.
    let bounds = [
        live + (live * 3 / 2).max(2 * PARTITIONS * (64 << 10)),
        3 * (keys * KEY_BYTES) as u64 + SLED_SLACK_BYTES,
        2 * (8 * live).clamp(64 * MIB, 1024 * MIB),
    ];
    for ((part, peak), bound) in ["values", "sled", "journal"].iter().zip(peaks).zip(bounds) {
        println!(
            "{part}: at most {} KB of {} KB, with {} KB live",
            peak >> 10,
            bound >> 10,
            live >> 10
        );
    }
    assert!(peaks.iter().zip(bounds).all(|(peak, bound)| *peak <= bound));
    assert_kept(&mut client, 0..keys, value_bytes);

    on_each(&mut client, "DEL", 10..keys / 2);
    client.pipeline((keys / 2..keys).map(|at| ["PEXPIRE".to_owned(), key(at), "300".into()]));
    wait_until("the space is given back", || {
        stored(&mut client, "store_live_bytes") < UNHURRIED_BYTES
            && stored(&mut client, "store_file_bytes") < SLED_SLACK_BYTES + MIB
            && disk_use(server.dir()) < RESERVE_BYTES + SLED_SLACK_BYTES + MIB
    });
    wait_until("all have expired", || client.run("DBSIZE") == 10);
    compact(&mut client);
    wait_until("nothing else is stored", || stored(&mut client, "store_live_bytes") < MIB);
    assert_kept(&mut client, 0..10, value_bytes);
}

#[test]
fn a_flush_gives_back_the_files_of_long_values() {
    let server = Server::seawall(&["--maxmemory", "8mb"]);
    let mut client = server.client();
    fill(&mut client, 0..3000, 10_000, &[]);
    assert_kept(&mut client, 0..3000, 10_000);
    assert!(open_files(&server).0 > 0);
    client.ok("FLUSHALL");
    wait_until("they are deleted and closed", || {
        disk_use(&server.dir().join(STORE).join("values")) == 0 && open_files(&server).0 == 0
    });
}

#[test]
fn many_small_databases_share_a_few_files() {
    const DATABASES: usize = 200;
    let mut server = Server::seawall(&["--databases", "200"]);
    let mut client = server.client();
    for number in 0..DATABASES {
        client.ok(&format!("SELECT {number}"));
        fill(&mut client, number..number + 20, 2000, &[]);
    }
    server.stop();
    let files = files_in(server.dir()).len();
    assert!(files < 80, "{files} files");
    server.restart();
    let mut client = server.client();
    for number in 0..DATABASES {
        client.ok(&format!("SELECT {number}"));
        assert_kept(&mut client, number..number + 20, 2000);
        assert_eq!(client.scan().len(), 20);
    }
}

#[test]
fn databases_that_nobody_uses_take_no_memory() {
    // A small budget turns huge pages off, which would blur the comparison.
    let start = |count| Server::seawall(&["--databases", count, "--maxmemory", "64mb"]);
    let [few, many] = ["16", "10000"].map(start);
    let [few_bytes, many_bytes] = [(&few, 15), (&many, 9999)].map(|(server, last)| {
        let mut client = server.client();
        for line in ["SET k first", &format!("SWAPDB 0 {last}"), &format!("SELECT {last}")] {
            client.ok(line);
        }
        compact(&mut client);
        client.check("GET k", r#""first""#);
        assert!(client.info("keyspace").text(&format!("db{last}")).starts_with("keys=1,"));
        client.ok("FLUSHALL");
        server.memory("VmHWM")
    });
    assert!(many_bytes < few_bytes + 8 * MIB, "{many_bytes} bytes against {few_bytes}");
}
