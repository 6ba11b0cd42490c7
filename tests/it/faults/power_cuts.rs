//! Power cuts on a real file system. `SEAWALL_CUTS` sets how many for each `appendfsync`.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{MIB, assert_kept, compact, disk::Disk, fill, history::History, stored};
use crate::support::{Builder, seeded_rng, setting, wait_until};

/// Keys that are saved once and never written again, which sled moves about by itself.
const BYSTANDERS: usize = 1500;

/// Returns the age of the oldest acknowledged write that any cut lost.
fn cut_power(appendfsync: &str, longest_ms: u64) -> Option<Duration> {
    let mut rng = seeded_rng();
    let (mut history, disk) = (History::new(rng.fork())?, Disk::new(320 * MIB)?);
    (history.large_one_in, history.flush_all_one_in) = (3, 30_000);
    let builder = Builder::seawall().in_dir(disk.path());
    let mut server = builder.args(&["--appendfsync", appendfsync]).start();
    let (cuts, mut acknowledged, mut worst) = (setting("SEAWALL_CUTS", 4), 0, None);
    let mut bystanders_are_new = true;
    for _ in 0..cuts {
        let (writer, mut admin) = (server.client(), server.client());
        admin.ok("SELECT 3");
        if std::mem::take(&mut bystanders_are_new) {
            fill(&mut admin, 0..BYSTANDERS, 1000, &[]);
            compact(&mut admin);
        }
        admin.ok(&format!("CONFIG SET maxmemory {}", ["1mb", "1gb"][rng.usize(..2)]));
        let end = thread::scope(|scope| {
            scope.spawn(|| history.write(writer));
            thread::sleep(Duration::from_millis(rng.u64(..longest_ms)));
            if rng.u8(..4) == 0 {
                admin.ok("BGREWRITEAOF");
                thread::sleep(Duration::from_millis(rng.u64(..300)));
            }
            let end = Instant::now();
            server.kill();
            end
        });
        disk.cut_power();
        if rng.u8(..5) == 0 {
            server.respawn();
            thread::sleep(Duration::from_millis(rng.u64(..200)));
            server.kill();
            disk.cut_power();
        }
        server.restart();

        let mut client = server.client();
        let recovered = history.reconcile(&mut client, end);
        (acknowledged, worst) = (acknowledged + recovered.acknowledged, worst.max(recovered.lost));
        client.ok("SELECT 3");
        bystanders_are_new = recovered.flushed_all;
        assert_kept(&mut client, 0..if bystanders_are_new { 0 } else { BYSTANDERS }, 1000);
    }
    println!("{appendfsync}: {cuts} cuts, {acknowledged} acknowledged steps, worst loss {worst:?}");
    worst
}

#[test]
fn always_loses_nothing_acknowledged() {
    assert_eq!(cut_power("always", 1200), None);
}

#[test]
fn everysec_keeps_a_prefix_of_history() {
    cut_power("everysec", 2500);
}

#[test]
fn everysec_syncs_without_being_asked_and_a_cut_loses_what_is_not_synced() {
    for (appendfsync, expected) in [("everysec", 1), ("no", 0)] {
        let Some(disk) = Disk::new(128 * MIB) else { return };
        let builder = Builder::seawall().in_dir(disk.path());
        let mut server = builder.args(&["--appendfsync", appendfsync]).start();
        let mut client = server.client();
        // Filling the reserve and the like are over once it has measured itself.
        wait_until("it is idle", || stored(&mut client, "store_file_bytes") > 0);
        client.ok("SET k v");
        if expected == 1 {
            wait_until("it has synced", || stored(&mut client, "store_unsynced_bytes") == 0);
        }
        server.kill();
        disk.cut_power();
        server.restart();
        assert_eq!(server.client().run("EXISTS k"), expected, "{appendfsync}");
    }
}
