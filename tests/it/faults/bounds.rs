//! `maxdisk`, the eviction policies, and disk use.

use super::{MIB, assert_kept, disk_use, fill, on_each, set_each, stored};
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
        assert!((FITTING * 9 / 10..FITTING * 13 / 10).contains(&taken), "{policy} took {taken}");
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
    let mut server = bounded("allkeys-lru");
    let mut client = server.client();
    // Only memory knows which keys are in use, so there must be room for them beside the writes.
    client.ok("CONFIG SET maxmemory 256mb");
    for first in (0..3 * FITTING).step_by(100) {
        fill(&mut client, first..first + 100, VALUE_BYTES, &[]);
        on_each(&mut client, "GET", 0..20);
    }
    assert_settles_near_the_bound(&mut client);
    let [old, recent] = [20, 3 * FITTING - 500].map(|at| existing(&mut client, at..at + 500));
    assert!(old < 150 && recent > 450, "it kept {old} old keys and {recent} recent ones");
    assert!(existing(&mut client, 0..20) >= 15, "it dropped the keys in use");
    server.restart();
    assert_eq!(server.client().run("DBSIZE"), server.client().scan().len() as i64);
}

#[test]
fn volatile_policies_drop_only_keys_with_a_ttl() {
    for policy in ["volatile-lru", "volatile-ttl"] {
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
    client.ok("CONFIG SET maxmemory-policy allkeys-lru");
    assert_eq!(stored(&mut client, "maxdisk"), 40 * MIB);
    fill(&mut client, 0..2 * FITTING, VALUE_BYTES, &[]);
    client.ok("CONFIG SET maxdisk 8mb");
    assert_settles_near_the_bound(&mut client);
}

/// `SEAWALL_CHURN_MB` sets the live data, and `SEAWALL_CHURN_ROUNDS` how often it is replaced.
#[test]
fn disk_use_levels_off_under_churn() {
    /// The journal's least bound, the slack in sled's file, and the reserve.
    const FIXED_BYTES: u64 = (128 + 64 + 24) * MIB;
    let (mut rng, live) = (seeded_rng(), setting("SEAWALL_CHURN_MB", 24) * MIB);
    let server = Server::seawall(&["--maxmemory", "32mb"]);
    let (mut client, keys) = (server.client(), live as usize / 8000);
    fill(&mut client, 0..keys, 8000, &[]);
    let (mut peak, mut peak_sled) = (0, 0);
    for _ in 0..setting("SEAWALL_CHURN_ROUNDS", 2) * keys as u64 / 100 {
        let first = rng.usize(..keys - 100);
        on_each(&mut client, "DEL", first..first + 30);
        fill(&mut client, first..first + 100, 8000, &[]);
        peak = peak.max(disk_use(server.dir()));
        peak_sled = peak_sled.max(stored(&mut client, "store_file_bytes"));
    }
    let compactions = stored(&mut client, "store_compactions");
    println!(
        "{} MB live: at most {} MB on disk, {} MB of it sled; {compactions} compactions",
        live / MIB,
        peak / MIB,
        peak_sled / MIB
    );
    // A compaction needs room for another copy.
    assert!(peak < 4 * live + FIXED_BYTES + compactions.min(1) * 3 * live);
    assert_kept(&mut client, 0..keys, 8000);
}
