//! Stores that are damaged, or newer. `SEAWALL_DAMAGES` sets how many are damaged at random.

use std::{
    fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use super::{STORE, assert_kept, compact, files_in, fill, on_each, stored, value};
use crate::support::{
    Builder, Client, Kind, Server, Value, seeded_rng, setting, wait_for, wait_until,
};

const KEYS: usize = 3000;
/// How the name of one begins.
const VALUE_FILE: &str = "0000";

/// Runs `seawall check`, and returns its exit code and all that it printed.
pub(super) fn check(dir: &Path, salvage: Option<&Path>) -> (i32, String) {
    let mut command = Command::new(Kind::Seawall.program().unwrap());
    command.arg("check").arg(dir);
    salvage.map(|new_dir| command.arg("--salvage").arg(new_dir));
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.code().unwrap_or_else(|| panic!("it crashed: {printed}")), printed)
}

fn file_named(dir: &Path, prefix: &str) -> (PathBuf, u64) {
    let named = |path: &Path| path.file_name().unwrap().to_string_lossy().starts_with(prefix);
    files_in(dir).into_iter().filter(|(path, _)| named(path)).max_by_key(|it| it.1).unwrap()
}

pub(super) fn flip_a_bit(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

fn contents(dir: &Path) -> Vec<(Vec<u8>, PathBuf)> {
    files_in(dir).into_iter().map(|(path, _)| (fs::read(&path).unwrap(), path)).collect()
}

#[test]
fn check_passes_a_sound_store_and_salvage_copies_all_of_it() {
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    fill(&mut client, 0..KEYS, 100, &[]);
    client.ok("RPUSH list a");
    compact(&mut client);
    for line in ["DEL key:0", "RPUSH list b", "SELECT 3", "SET k v PXAT 4102444800000"] {
        client.ok(line);
    }
    let (code, printed) = check(server.dir(), None);
    assert!(code == 1 && printed.contains("in use"), "{printed}");
    server.kill();

    let new_dir = TempDir::new().unwrap();
    let (code, printed) = check(server.dir(), Some(new_dir.path()));
    assert!(code == 0 && printed.contains(&format!("{0} of {0} keys", KEYS + 1)), "{printed}");
    assert!(check(server.dir(), Some(new_dir.path())).1.contains("holds a store already"));
    let copy = Builder::seawall().in_dir(new_dir.path()).start();
    let mut client = copy.client();
    assert_kept(&mut client, 1..KEYS, 100);
    client.check("LRANGE list 0 -1", r#"["a", "b"]"#);
    assert_eq!(client.run("DBSIZE"), KEYS as i64);
    client.ok("SELECT 3");
    client.check("PEXPIRETIME k", "4102444800000");
}

#[test]
fn a_damaged_journal_stops_the_start_and_what_comes_before_can_be_salvaged() {
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    fill(&mut client, 0..KEYS, 100, &[]);
    wait_until("it has synced", || stored(&mut client, "store_unsynced_bytes") == 0);
    client.ok("SET last 1");
    server.kill();
    let (journal, bytes) = file_named(server.dir(), "journal");
    flip_a_bit(&journal, bytes / 2);
    let damaged = fs::read(&journal).unwrap();

    let complaint = Builder::seawall().in_dir(server.dir()).refused();
    assert!(complaint.contains("journal is damaged") && complaint.contains("seawall check"));
    let new_dir = TempDir::new().unwrap();
    assert_eq!(check(server.dir(), Some(new_dir.path())).0, 2);
    assert!(fs::read(&journal).unwrap() == damaged);
    let salvaged = Builder::seawall().in_dir(new_dir.path()).start();
    let kept = salvaged.client().run("DBSIZE").int() as usize;
    assert!((1..KEYS).contains(&kept));
    assert_kept(&mut salvaged.client(), 0..kept, 100);
}

#[test]
fn damage_to_sled_is_reported_and_never_served() {
    [250, 1500].into_iter().for_each(|bytes| damage_at_random("db", bytes));
}

#[test]
fn damage_to_values_is_reported_and_never_served() {
    [900, 1500].into_iter().for_each(|bytes| damage_at_random(VALUE_FILE, bytes));
}

/// Each key is saved thrice, so that what is dropped leaves an older value to be served.
fn damage_at_random(file: &str, value_bytes: usize) {
    let (mut rng, harms_sled) = (seeded_rng(), file == "db");
    let mut original = Server::seawall(&["--maxmemory", "1"]);
    let mut client = original.client();
    for bytes in [value_bytes - 100, value_bytes - 50, value_bytes] {
        fill(&mut client, 0..KEYS, bytes, &[]);
        wait_until("all is saved", || client.info("memory").int("used_memory_dirty") == 0);
    }
    original.stop();
    fs::remove_file(original.dir().join(STORE).join("reserve")).unwrap();

    let (mut refused, mut failed_reads, mut harmless, mut salvaged) = (0, 0, 0, 0);
    for _ in 0..setting("SEAWALL_DAMAGES", 2) {
        let (builder, new_dir) = (Builder::seawall(), TempDir::new().unwrap());
        let mut copy = Command::new("cp");
        copy.arg("-r").arg(original.dir().join(STORE)).arg(builder.dir());
        assert!(copy.status().unwrap().success());
        // Once opened, sled finds its pages by a snapshot instead of by reading its log.
        if rng.bool() {
            assert_eq!(check(builder.dir(), None).0, 0);
        }
        let (file, bytes) = file_named(builder.dir(), file);
        (0..rng.u8(1..20)).for_each(|_| flip_a_bit(&file, rng.u64(..bytes)));

        let (code, printed) = check(builder.dir(), Some(new_dir.path()));
        let mut server = builder.spawn();
        let started = wait_for("it starts or gives up", || match server.log() {
            log if log.contains("seawall: ") => Some(None),
            _ => Client::connect(server.addr())
                .and_then(|mut it| it.try_call(&["PING"]))
                .ok()
                .map(Some),
        });
        let errors = started.map(|_| {
            let replies = on_each(&mut server.client(), "GET", 0..KEYS).into_iter().enumerate();
            let wrong = replies
                .filter(|(number, reply)| *reply != Value::bulk(value(*number, value_bytes)));
            wrong.inspect(|(_, reply)| assert!(reply.is_error("IOERR"), "{reply:.80}")).count()
        });
        server.kill();
        assert_eq!(code, if errors == Some(0) { 0 } else { 2 }, "{errors:?}: {printed}");
        *match errors {
            None => &mut refused,
            Some(0) => &mut harmless,
            Some(_) => &mut failed_reads,
        } += 1;

        let rescued = Builder::seawall().in_dir(new_dir.path()).start();
        let keys = rescued.client().run("DBSIZE").int() as usize;
        assert!(!printed.contains("panicked at"), "{printed}");
        assert!(errors.is_none_or(|errors| keys >= KEYS - errors), "{keys} keys: {printed}");
        // The files of values repeat every key, so sled alone can lose none for good.
        if harms_sled {
            assert_eq!(keys, KEYS, "{printed}");
            assert_kept(&mut rescued.client(), 0..KEYS, value_bytes);
        }
        salvaged += keys;
    }
    println!(
        "{refused} starts refused, {failed_reads} with failing reads, {harmless} unharmed; \
         {salvaged} keys salvaged"
    );
}

#[test]
fn a_store_that_is_newer_or_lacks_a_part_is_refused_untouched() {
    type Harm = fn(&Path);
    let harms: [(Harm, &str); 5] = [
        (|store| flip_a_bit(&store.join("manifest"), 9), "a newer Seawall"),
        (|store| flip_a_bit(&store.join("manifest"), 100), "checksum is wrong"),
        (|store| fs::remove_file(store.join("manifest")).unwrap(), "it is missing"),
        (|store| fs::remove_file(file_named(store, "db").0).unwrap(), "is missing from the store"),
        (
            |store| fs::remove_file(file_named(store, VALUE_FILE).0).unwrap(),
            "is missing from the store",
        ),
    ];
    for (harm, expected) in harms {
        let mut server = Server::seawall(&[]);
        fill(&mut server.client(), 0..1, 1000, &[]);
        server.stop();
        harm(&server.dir().join(STORE));
        let lacks_values = files_in(&server.dir().join(STORE).join("values")).is_empty();
        // To miss a file of values takes opening sled, which writes to its own.
        let is_kept =
            |(_, path): &(_, PathBuf)| !(lacks_values && path.to_string_lossy().contains("/sled-"));
        let contents = || contents(server.dir()).into_iter().filter(is_kept).collect::<Vec<_>>();
        let before = contents();
        let complaint = Builder::seawall().in_dir(server.dir()).refused();
        assert!(complaint.contains(expected), "{complaint}");
        assert_ne!(check(&server.dir().join(STORE), None).0, 0);
        assert!(contents() == before, "{expected}: files were changed");
    }
}
