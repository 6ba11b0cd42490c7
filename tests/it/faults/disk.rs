//! A small ext4 file system of a test's own, on a loop device.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::support::{skip, system_program, wait_until};

/// Declare it before the server that uses it, so that it is unmounted after.
pub struct Disk {
    image: PathBuf,
    mounted: PathBuf,
    _root: TempDir,
}

fn succeeds(program: impl AsRef<OsStr>, options: &[&str], paths: &[&Path]) -> bool {
    Command::new(program).args(options).args(paths).output().is_ok_and(|it| it.status.success())
}

impl Disk {
    /// `None`, after a loud skip, where this user cannot mount one.
    pub fn new(bytes: u64) -> Option<Self> {
        let root = TempDir::with_prefix("seawall-disk-").unwrap();
        let (image, mounted) = (root.path().join("image"), root.path().join("mounted"));
        fs::create_dir(&mounted).unwrap();
        fs::File::create(&image).unwrap().set_len(bytes).unwrap();
        // No blocks are kept for root, so that full means full.
        let options = ["-q", "-m0", "-b4096", "-Elazy_itable_init=0", "-N8192"];
        assert!(succeeds(system_program("mkfs.ext4")?, &options, &[&image]));
        let disk = Self { image, mounted, _root: root };
        if !disk.mount() {
            skip("a loop device that this user may mount");
            return None;
        }
        Some(disk)
    }

    /// ext4's own commit every five seconds would make up for syncs that are missing.
    fn mount(&self) -> bool {
        succeeds("mount", &["-o", "loop,commit=600"], &[&self.image, &self.mounted])
    }

    pub fn path(&self) -> &Path {
        &self.mounted
    }

    /// Takes the file system back to what its device holds: all that is only in the kernel's
    /// cache is lost. Nothing may have a file open.
    pub fn cut_power(&self) {
        let copy = self.image.with_extension("copy");
        let modified = || fs::metadata(&self.image).unwrap().modified().unwrap();
        wait_until("the image holds still", || {
            let before = modified();
            assert!(succeeds("cp", &["--sparse=always"], &[&self.image, &copy]));
            modified() == before
        });
        wait_until("the image is unmounted", || succeeds("umount", &[], &[&self.mounted]));
        fs::rename(copy, &self.image).unwrap();
        assert!(self.mount(), "ext4 did not recover");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        succeeds("umount", &["--lazy"], &[&self.mounted]);
    }
}
