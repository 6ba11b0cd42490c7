//! Changing a file so that a crash leaves the old one or the new.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

/// Has `write` fill a draft, which takes the place of `path` once it is synced. The new name is
/// durable after a sync of the folder.
pub(crate) fn replace_by_draft(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    let replaced = File::create(&draft)
        .and_then(|mut file| write(&mut file).and_then(|()| file.sync_all()))
        .and_then(|()| fs::rename(&draft, path));
    replaced.inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Makes the creation, renaming or deletion of `path` durable.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    sync_handle(&open_to_sync(path.parent().unwrap_or(path))?)
}

/// Syncs a file or a folder. Some file systems have no sync for folders, and nothing more can be done there.
pub(crate) fn sync_handle(handle: &File) -> io::Result<()> {
    match handle.sync_all() {
        Err(cause)
            if cause.kind() == io::ErrorKind::InvalidInput && handle.metadata()?.is_dir() =>
        {
            Ok(())
        }
        synced => synced,
    }
}

/// Whether the kernel had all the bytes at hand, if it can tell.
#[cfg(target_os = "linux")]
pub(crate) fn read_if_cached(file: &File, bytes: &mut [u8], offset: u64) -> Option<bool> {
    use rustix::io::{Errno, ReadWriteFlags, preadv2};
    let length = bytes.len();
    match preadv2(file, &mut [io::IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT) {
        Ok(read) => Some(read == length),
        Err(Errno::AGAIN) => Some(false),
        Err(_) => None,
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn read_if_cached(_: &File, _: &mut [u8], _: u64) -> Option<bool> {
    None
}

#[cfg(unix)]
pub(crate) use std::os::unix::fs::FileExt;
#[cfg(windows)]
pub(crate) use windows::{FileExt, open_to_sync};

/// Opens a file or a folder.
#[cfg(unix)]
pub(crate) fn open_to_sync(path: &Path) -> io::Result<File> {
    File::open(path)
}

#[cfg(windows)]
mod windows {
    use std::{
        fs::File,
        io,
        os::windows::fs::{FileExt as _, OpenOptionsExt},
        path::Path,
    };

    /// Windows syncs only what is open for writing, and opens a folder only with this flag.
    pub(crate) fn open_to_sync(path: &Path) -> io::Result<File> {
        const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
        File::options().write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
    }

    /// Unix's calls of these names, except that they move the file's cursor.
    pub(crate) trait FileExt {
        fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
        fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    }

    impl FileExt for File {
        fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
            match self.seek_read(bytes, offset)? {
                read if read == bytes.len() => Ok(()),
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                read => self.read_exact_at(&mut bytes[read..], offset + read as u64),
            }
        }

        fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
            match self.seek_write(bytes, offset)? {
                written if written == bytes.len() => Ok(()),
                0 => Err(io::ErrorKind::WriteZero.into()),
                written => self.write_all_at(&bytes[written..], offset + written as u64),
            }
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_may_lack_a_sync() {
        assert!(File::open("/proc").unwrap().sync_all().is_err());
        sync_parent(Path::new("/proc/version")).unwrap();
        assert!(sync_handle(&File::open("/proc/version").unwrap()).is_err());
    }
}
