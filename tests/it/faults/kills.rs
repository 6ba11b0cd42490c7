//! `kill -9` at random moments. `SEAWALL_KILLS` sets how many times.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use super::{STORE, assert_kept, files_in, fill, history::History, paged::page_files, stored};
use crate::support::{Builder, Server, seeded_rng, setting, wait_until};

fn generations(server: &Server) -> usize {
    let names = fs::read_dir(server.dir().join(STORE)).unwrap().flatten();
    names.filter(|it| it.file_name().to_string_lossy().starts_with("sled")).count()
}

fn newest_value_file(server: &Server) -> Option<PathBuf> {
    files_in(&server.dir().join(STORE).join("values")).pop().map(|(path, _)| path)
}

#[test]
fn kills_leave_a_prefix_of_history_with_every_acknowledged_write() {
    let mut rng = seeded_rng();
    let Some(mut history) = History::new(rng.fork()) else { return };
    let mut server = Server::seawall(&[]);
    let (mut kills, mut acknowledged, mut start_time) = (0, 0, Duration::ZERO);
    let (mut in_checkpoint, mut in_compaction, mut in_recovery, mut in_move) = (0, 0, 0, 0);
    let mut saw_pages = false;
    while kills < setting("SEAWALL_KILLS", 20) {
        let (writer, mut admin) = (server.client(), server.client());
        // From keys that all stay in memory to keys that all leave it at once. In the smaller
        // budgets, collections are paged.
        admin.ok(&format!("CONFIG SET maxmemory {}", ["1", "1mb", "1gb"][rng.usize(..3)]));
        thread::scope(|scope| {
            scope.spawn(|| history.write(writer));
            thread::sleep(Duration::from_millis(rng.u64(..150)));
            if rng.bool() {
                admin.ok("BGREWRITEAOF");
                // It begins with a checkpoint, which on a busy machine outlasts any fixed pause.
                let waits_for_compaction = rng.bool();
                if waits_for_compaction {
                    wait_until("it is compacting", || {
                        generations(&server) > 1
                            || stored(&mut admin, "aof_rewrite_in_progress") == 0
                    });
                }
                // Values move to a new file, so the kill comes as soon as there is one.
                let (newest, aims_at_move) = (newest_value_file(&server), rng.bool());
                let longest_ms = if waits_for_compaction && !aims_at_move { 10 } else { 200 };
                let end = Instant::now() + Duration::from_millis(rng.u64(..longest_ms));
                while Instant::now() < end {
                    if aims_at_move && newest_value_file(&server) != newest {
                        in_move += 1;
                        return server.kill();
                    }
                    thread::sleep(Duration::from_micros(200));
                }
            }
            in_checkpoint += admin.info("persistence").int("store_checkpoint_in_progress");
            server.kill();
        });
        in_compaction += generations(&server) - 1;
        saw_pages |= !page_files(&server).is_empty();
        kills += 1;
        while rng.u8(..4) == 0 {
            server.respawn();
            thread::sleep(start_time.mul_f64(rng.f64()));
            (kills, in_recovery) = (kills + 1, in_recovery + 1);
        }
        let started = Instant::now();
        server.restart();
        start_time = started.elapsed();

        let recovered = history.reconcile(&mut server.client(), started);
        assert_eq!(recovered.lost, None, "kill {kills} lost an acknowledged write");
        acknowledged += recovered.acknowledged;
    }
    println!(
        "{kills} kills ({in_checkpoint} in a checkpoint, {in_compaction} in a compaction, \
         {in_move} at a new file of values, {in_recovery} in a start), {acknowledged} acknowledged steps"
    );
    assert!(acknowledged > 0 && saw_pages);
}

#[test]
fn a_kill_while_sled_writes_its_snapshot_does_no_harm() {
    let mut server = Server::seawall(&[]);
    server.client().ok("SET k v");
    server.stop();
    let draft = "sled-0000000000000000/snap.00000000FFFFFFFF.generating";
    fs::write(server.dir().join(STORE).join(draft), "").unwrap();
    server.restart();
    assert_eq!(server.client().run("GET k"), "v");
}

#[test]
fn an_import_that_is_killed_is_done_again_and_only_once() {
    const KEYS: usize = 3000;
    let mut rng = seeded_rng();
    let Some(redis) = Server::redis(&["--save", ""]) else { return };
    fill(&mut redis.client(), 0..KEYS, 500, &[]);
    redis.client().ok("SAVE");
    let dump = fs::read(redis.dir().join("dump.rdb")).unwrap();
    let (mut kills, mut unfinished, mut import_time) = (0, 0, Duration::ZERO);
    while kills < setting("SEAWALL_KILLS", 20) / 4 {
        let builder = Builder::seawall().file("dump.rdb", &dump);
        let mut server = builder.args(&["--maxmemory", "2mb"]).spawn();
        let mut started = Instant::now();
        // The first goes undisturbed, and shows how long one takes.
        while !import_time.is_zero() && server.dir().join("dump.rdb").exists() && rng.u8(..5) > 0 {
            thread::sleep(import_time.mul_f64(rng.f64()));
            server.kill();
            kills += 1;
            unfinished += u64::from(server.dir().join(STORE).join("importing").exists());
            server.respawn();
            started = Instant::now();
        }
        server.wait_until_ready();
        import_time = if import_time.is_zero() { started.elapsed() } else { import_time };
        server.client().check("DEL key:0", "1");
        server.restart();
        assert_kept(&mut server.client(), 1..KEYS, 500);
        assert_eq!(server.client().run("DBSIZE"), KEYS as i64 - 1);
    }
    println!("{kills} kills, {unfinished} of them in an unfinished import");
}
