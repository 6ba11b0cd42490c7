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
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
