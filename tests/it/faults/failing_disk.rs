//! Disks that fill up, and syncs that fail.

use std::{
    fs::{self, File},
    io::Write,
    process::Command,
};

use rustix::process::Signal;

use super::{
    MIB, STORE, assert_kept, compact, disk::Disk, files_in, fill, on_each, set_each, stored,
};
use crate::support::{Builder, Client, Process, Server, Value, system_program, wait_until};

const VALUE_BYTES: usize = 20_000;

#[track_caller]
fn wait_until_writable(client: &mut Client) {
    wait_until("writes are taken again", || !client.run("SET probe 1").is_error(""));
}

#[test]
fn a_disk_filled_by_another_program_serves_reads_and_deletes_and_heals() {
    let Some(disk) = Disk::new(160 * MIB) else { return };
    let mut server = Builder::seawall().in_dir(disk.path()).args(&["--maxmemory", "4mb"]).start();
    let mut client = server.client();
    fill(&mut client, 0..500, VALUE_BYTES, &[]);

    let hog = disk.path().join("hog");
    let mut file = File::create(&hog).unwrap();
    while file.write_all(&vec![1; MIB as usize]).is_ok() {}
    wait_until("writes are refused", || client.run("SET probe 1").is_error("OOM the disk"));
    assert!(client.info("persistence").text("store_refusal").contains("is full"));
    assert!(on_each(&mut client, "DEL", 400..500).iter().all(|reply| *reply == 1));
    assert_kept(&mut client, 0..400, VALUE_BYTES);

    server.restart();
    client = server.client();
    assert!(client.run("APPEND key:0 more").is_error("OOM the disk"));
    assert!(on_each(&mut client, "DEL", 300..400).iter().all(|reply| *reply == 1));
    assert_kept(&mut client, 0..300, VALUE_BYTES);

    drop(file);
    fs::remove_file(hog).unwrap();
    wait_until_writable(&mut client);
    fill(&mut client, 300..350, VALUE_BYTES, &[]);
    compact(&mut client);
    server.restart();
    assert_kept(&mut server.client(), 0..350, VALUE_BYTES);
    assert_eq!(server.client().run("DBSIZE"), 351);
}

#[test]
fn a_disk_filled_by_the_store_itself_heals_when_keys_are_deleted() {
    let Some(disk) = Disk::new(200 * MIB) else { return };
    let mut server = Builder::seawall().in_dir(disk.path()).start();
    let mut client = server.client();
    let mut taken = 0;
    let refusal = loop {
        let reply = set_each(&mut client, taken..taken + 1, VALUE_BYTES, &[]).remove(0);
        if reply.is_error("") {
            break reply;
        }
        taken += 1;
    };
    println!("{} MB were taken", taken * VALUE_BYTES / 1_000_000);
    assert!(refusal.is_error("OOM the disk") && taken > 1000, "{refusal} after {taken} keys");
    assert_kept(&mut client, 0..taken, VALUE_BYTES);

    assert!(on_each(&mut client, "DEL", 400..taken).iter().all(|reply| *reply == 1));
    wait_until_writable(&mut client);
    server.restart();
    assert_kept(&mut server.client(), 0..400, VALUE_BYTES);
}

#[test]
fn a_write_larger_than_the_free_space_is_refused_alone() {
    let Some(disk) = Disk::new(128 * MIB) else { return };
    let mut server = Builder::seawall().in_dir(disk.path()).start();
    let (mut client, mut bystander) = (server.client(), server.client());
    let (huge, large) = ("h".repeat(130 * MIB as usize), "l".repeat(18 * MIB as usize));
    let is_refused = |reply: Value| reply.to_string().contains("no room for a write");
    assert!(is_refused(client.call(&["SET", "huge", &huge])));
    assert!(is_refused(client.call(&["MSET", "small", "1", "huge", &huge])));
    assert!(is_refused(client.call(&["RPUSH", "huge", &huge])));
    assert!(is_refused(client.run("SETRANGE huge 130000000 x")));
    client.ok("MULTI");
    (0..7).for_each(|_| _ = client.call(&["SET", "queued", &large]));
    assert!(is_refused(client.run("EXEC")));
    bystander.check("DBSIZE", "0");

    // What a command makes of stored values is not among its arguments.
    assert_eq!(client.call(&["SET", "large", &large]), "OK");
    let copies = "for copy = 1, 9 do redis.call('COPY', 'large', copy) end";
    assert!(is_refused(client.call(&["EVAL", copies, "0"])));
    let hog = disk.path().join("hog");
    let mut file = File::create(&hog).unwrap();
    while file.write_all(&vec![1; MIB as usize]).is_ok() {}
    assert!(client.run("RENAME large renamed").is_error("OOM the disk"));
    drop(file);
    fs::remove_file(hog).unwrap();
    assert!(!bystander.run("DEL 1 2 3").is_error(""));
    wait_until_writable(&mut bystander);
    server.restart();
    assert_eq!(server.client().run("STRLEN large"), large.len() as i64);
}

#[test]
fn under_an_eviction_policy_a_filling_disk_drops_keys() {
    let Some(disk) = Disk::new(200 * MIB) else { return };
    let builder = Builder::seawall().in_dir(disk.path());
    let server = builder.args(&["--maxmemory-policy", "allkeys-lru"]).start();
    let mut client = server.client();
    fill(&mut client, 0..10_000, VALUE_BYTES, &[]);
    assert!(client.info("stats").int("evicted_keys") > 0);
}

/// Has the kernel fail some of a server's system calls, until it is dropped.
struct Fault(Process);

impl Fault {
    fn inject(server: &Server, calls: &str, error: &str, options: &[&str]) -> Option<Self> {
        let mut strace = Command::new(system_program("strace")?);
        strace.args(["-f", "-o", "/dev/null", "-p", &server.pid().to_string()]).args(options);
        strace.arg(format!("--trace={calls}")).arg(format!("--inject={calls}:error={error}"));
        let log = server.dir().join("strace.log");
        let process = Process::spawn(strace, &log);
        wait_until("strace is attached", || process.log().contains("attached"));
        Some(Self(process))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.0.signal(Signal::TERM);
        self.0.wait();
    }
}

#[test]
fn a_failed_sync_is_reported_and_never_retried_into_a_success() {
    for appendfsync in ["everysec", "always"] {
        let mut server = Server::seawall(&["--appendfsync", appendfsync]);
        let mut client = server.client();
        client.ok("SET before 1");
        wait_until("it has synced", || stored(&mut client, "store_unsynced_bytes") == 0);
        let Some(fault) = Fault::inject(&server, "fdatasync", "EIO", &[]) else { return };
        let reply = client.run("SET unsynced 1");
        assert_eq!(reply.is_error("IOERR"), appendfsync == "always", "{reply}");
        wait_until("the failure is logged", || server.log().contains("refusing writes"));
        drop(fault);

        // The disk would say yes now, and the syncer comes round each second.
        std::thread::sleep(std::time::Duration::from_millis(1500));
        for write in ["SET after 1", "DEL before"] {
            assert!(server.client().run(write).is_error("IOERR"), "{appendfsync}: {write}");
        }
        if appendfsync == "everysec" {
            assert_eq!(client.run("GET before"), "1");
            assert_eq!(client.info("persistence").text("aof_last_write_status"), "err");
        }
        server.restart();
        server.client().check("MGET before after", r#"["1", nil]"#);
        server.client().ok("SET after 1");
    }
}

#[test]
fn read_through_goes_on_from_memory_after_a_failed_sync() {
    let source = crate::support::http_mock::HttpMock::new(|path| (200, path.into()));
    let namespaces = format!(
        "[sources.site]\nurl = '{}'\ntimeout = '30s'\n[[namespaces]]\nprefix = 'page:'\nsource = 'site'\npath = '/{{id}}'",
        source.url()
    );
    let server =
        Builder::seawall().file("n.toml", namespaces).args(&["--namespaces", "n.toml"]).start();
    let mut client = server.client();
    let Some(_fault) = Fault::inject(&server, "fdatasync", "EIO", &[]) else { return };
    client.run("SET unsynced 1");
    wait_until("the failure is logged", || server.log().contains("refusing writes"));
    (0..3).for_each(|_| client.check("GET page:1", r#""/1""#));
    assert_eq!(source.count("/1"), 1);
}

#[test]
fn sled_is_opened_again_after_a_write_that_found_no_space() {
    recovers_from_no_space("/db", "pwrite64");
}

#[test]
fn a_long_value_that_found_no_space_is_saved_later() {
    recovers_from_no_space("/values/", "pwrite64");
}

/// As under a quota, no free space shows that it is coming.
fn recovers_from_no_space(files: &str, call: &str) {
    let mut server = Server::seawall(&["--maxmemory", "2mb"]);
    let mut client = server.client();
    fill(&mut client, 0..2000, 1000, &[]);
    compact(&mut client);
    let all = files_in(&server.dir().join(STORE));
    let paths = all.iter().map(|(path, _)| path.to_str().unwrap()).filter(|it| it.contains(files));
    let only_those: Vec<_> = paths.flat_map(|path| ["-P", path]).collect();
    let Some(fault) = Fault::inject(&server, call, "ENOSPC", &only_those) else { return };
    let mut taken = 2000;
    while !set_each(&mut client, taken..taken + 1, 1000, &[])[0].is_error("OOM") {
        taken += 1;
    }
    drop(fault);

    wait_until_writable(&mut client);
    assert_kept(&mut client, 0..taken, 1000);
    compact(&mut client);
    assert_eq!(stored(&mut client, "aof_current_size"), 0);
    server.restart();
    assert_kept(&mut server.client(), 0..taken, 1000);
}
