//! Makes each of sled's writes durable before it returns.
//!
//! sled reuses a segment once it has written the survivors elsewhere, and on Linux it takes
//! `sync_file_range` to have made that durable. It has not, and a power cut would cost keys saved
//! long ago. `O_DSYNC` does so on every file system, but sled has no way to ask for it, and it
//! cannot be added to an open file. So sled's descriptor is pointed at one that has it.

#![allow(unsafe_code)]

use std::{
    fs, io,
    mem::ManuallyDrop,
    os::fd::{FromRawFd, OwnedFd, RawFd},
    path::Path,
};

use rustix::{
    fs::{FlockOperation, Mode, OFlags, flock, open},
    io::{DupFlags, dup3},
};

fn descriptor_of(path: &Path) -> io::Result<RawFd> {
    let (path, mut numbers) = (path.canonicalize()?, Vec::new());
    for descriptor in fs::read_dir("/proc/self/fd")?.flatten() {
        if fs::read_link(descriptor.path()).is_ok_and(|target| target == path) {
            numbers.extend(descriptor.file_name().to_str().and_then(|it| it.parse::<RawFd>().ok()));
        }
    }
    match numbers[..] {
        [number] => Ok(number),
        _ => Err(io::Error::other("something else in this process has it open")),
    }
}

/// `file` is the one that `_db` has open and locked.
pub(super) fn sync_every_write(_db: &sled::Db, file: &Path) -> io::Result<()> {
    let number = descriptor_of(file)?;
    let synchronous = open(file, OFlags::RDWR | OFlags::DSYNC | OFlags::CLOEXEC, Mode::empty())?;
    // SAFETY: sled keeps the file open while `_db` lives, so the file's only descriptor is sled's
    // and stays valid. It is not closed here, and goes on naming the same file. sled gives an
    // offset with each read and write, so the file's position does not matter.
    let mut theirs = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
    flock(&*theirs, FlockOperation::Unlock)?;
    flock(&synchronous, FlockOperation::NonBlockingLockExclusive)?;
    Ok(dup3(&synchronous, &mut theirs, DupFlags::CLOEXEC)?)
}

#[test]
fn sled_writes_through_a_synchronous_descriptor_and_keeps_its_lock() {
    let dir = tempfile::TempDir::new().unwrap();
    let (db, file) = (sled::open(dir.path()).unwrap(), dir.path().join("db"));
    let is_synchronous = || {
        let info = format!("/proc/self/fdinfo/{}", descriptor_of(&file).unwrap());
        let info = fs::read_to_string(info).unwrap();
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:\t")).unwrap();
        OFlags::from_bits_retain(u32::from_str_radix(flags, 8).unwrap()).contains(OFlags::DSYNC)
    };
    assert!(!is_synchronous());
    sync_every_write(&db, &file).unwrap();
    db.insert("key", "value").and_then(|_| db.flush()).unwrap();
    assert!(is_synchronous() && sled::open(dir.path()).is_err());
}
