//! Crashes, power cuts, failing disks and overload. `docs/testing.md` lists the settings that
//! make each of these run long.

mod bounds;
mod damage;
mod disk;
mod failing_disk;
mod fixture;
mod history;
mod kills;
mod linearizability;
mod long_transactions;
mod overload;
mod paged;
mod power_cuts;
mod soak;
mod summaries;

use std::{fs, ops::Range, path::Path};

use crate::support::{Client, Server, Value, wait_until};

const MIB: u64 = 1 << 20;
const SHARDS: usize = 256;
const STORE: &str = "seawall-data";

fn key(number: usize) -> String {
    format!("key:{number}")
}

/// A value that says whose it is.
fn value(number: usize, bytes: usize) -> String {
    let word = format!("<{number:08}>");
    word.repeat(bytes.div_ceil(word.len()))
}

/// Sets each key, with `options` after the value, and returns the replies.
fn set_each(client: &mut Client, keys: Range<usize>, bytes: usize, options: &[&str]) -> Vec<Value> {
    client.pipeline(keys.map(|number| {
        let words = ["SET".to_owned(), key(number), value(number, bytes)].into_iter();
        words.chain(options.iter().map(|&word| word.to_owned())).collect::<Vec<_>>()
    }))
}

#[track_caller]
fn fill(client: &mut Client, keys: Range<usize>, bytes: usize, options: &[&str]) {
    let replies = set_each(client, keys, bytes, options);
    assert_eq!(replies.iter().find(|reply| reply.is_error("")), None);
}

fn on_each(client: &mut Client, command: &str, keys: Range<usize>) -> Vec<Value> {
    client.pipeline(keys.map(|number| [command.to_owned(), key(number)]))
}

#[track_caller]
fn assert_kept(client: &mut Client, keys: Range<usize>, bytes: usize) {
    for (number, reply) in keys.clone().zip(on_each(client, "GET", keys)) {
        assert!(reply == Value::bulk(value(number, bytes)), "{} is {reply:.80}", key(number));
    }
}

fn stored(client: &mut Client, name: &str) -> u64 {
    client.info("persistence").int(name) as u64
}

/// Waits until all changes so far are in a fresh generation of sled.
fn compact(client: &mut Client) {
    let before = stored(client, "store_compactions");
    client.ok("BGREWRITEAOF");
    wait_until("the store is compacted", || stored(client, "store_compactions") > before);
}

/// Every file under `dir`, with its length.
fn files_in(dir: &Path) -> Vec<(std::path::PathBuf, u64)> {
    let mut files = Vec::new();
    // The server may delete any of them meanwhile.
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(found) if found.is_dir() => files.extend(files_in(&entry.path())),
            Ok(found) => files.push((entry.path(), found.len())),
            Err(_) => {}
        }
    }
    files.sort();
    files
}

/// How many descriptors the server has for files of long values, and how many others.
fn open_files(server: &Server) -> (usize, usize) {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().flatten();
    let paths: Vec<_> = descriptors.flat_map(|it| fs::read_link(it.path())).collect();
    let values = paths.iter().filter(|path| path.to_string_lossy().contains("/values/")).count();
    (values, paths.len() - values)
}

fn disk_use(dir: &Path) -> u64 {
    files_in(dir).iter().map(|(_, bytes)| bytes).sum()
}
