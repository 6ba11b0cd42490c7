//! Brings a store of format 1, 2 or 3 to the current format.
//!
//! Every record is copied to a new generation of sled and new files, and then the manifest is
//! replaced. Until that moment the old store is whole, so after a kill the migration starts again,
//! and the release that wrote the store can still open it. The journal stays as it is.

mod format_3;

use std::{fs, sync::Arc};

use self::format_3::OldStore;
use super::{
    Batch, DbShardId, Folder, Manifest, Records,
    folder::at,
    manifest::{FORMAT_VERSION, read_verified},
    tree::Tree,
};
use crate::base::Error;

const BATCH_BYTES: usize = 8 << 20;

pub(crate) fn needs_migration(folder: &Folder) -> Result<bool, Error> {
    Ok(read_verified(folder)?.is_some_and(|(version, _)| version < FORMAT_VERSION))
}

/// Writes the records and the manifest of the old store in `source` to `target`, which may be the
/// same folder. The old files go when the store is next opened there.
pub(crate) fn migrate(source: &Folder, target: &Arc<Folder>) -> Result<(), Error> {
    tracing::info!("migrating {} to format {FORMAT_VERSION}", source.path().display());
    let (old, mut manifest) = OldStore::open(source)?;
    // A store that was never opened has no records.
    if manifest.openings > 0 {
        // Past the generation that a compaction may have been moving to.
        manifest.generation += 2;
        discard_attempt(target, &manifest)?;
        copy_records(&old, target, &mut manifest).map_err(|cause| {
            let _tried_again_at_the_next_start = discard_attempt(target, &manifest);
            let context = "the store could not be migrated to the new format, which takes free \
                space for a copy of its data; the release that wrote it can still open it";
            Error::caused(cause.kind(), context, cause)
        })?;
        manifest.openings += 1;
    }
    manifest.write(target)
}

/// Deletes what an unfinished migration has written.
fn discard_attempt(folder: &Folder, manifest: &Manifest) -> Result<(), Error> {
    let generation = folder.generation(manifest.generation);
    if generation.exists() {
        let files = if folder.values().exists() { folder.value_files()? } else { Vec::new() };
        let ours = files.into_iter().filter(|&id| id >= Records::first_id(manifest));
        ours.map(|id| folder.value_file(id))
            .try_for_each(|path| fs::remove_file(&path).map_err(at("delete", &path)))?;
        fs::remove_dir_all(&generation).map_err(at("delete", &generation))?;
    }
    Ok(())
}

fn copy_records(
    old: &OldStore<'_>,
    target: &Arc<Folder>,
    manifest: &mut Manifest,
) -> Result<(), Error> {
    Tree::new(target.clone(), manifest.generation).open()?;
    let records = Records::open(target.clone(), manifest)?;
    let (mut batches, mut bytes) = (Vec::new(), 0);
    let write = |batches: &mut Vec<Batch>| {
        records.write(&mut std::mem::take(batches))?;
        records.merge_all()
    };
    for id @ DbShardId { shard, .. } in old.db_shards() {
        if batches.last().is_some_and(|last: &Batch| {
            records.partition_of(last.id.shard) != records.partition_of(shard)
        }) {
            write(&mut batches)?;
            bytes = 0;
        }
        let mut batch = Batch::new(id, 0);
        old.read(id, |record| {
            batch.push_record(record, true, |_| ());
            if bytes + batch.bytes() > BATCH_BYTES {
                batches.push(std::mem::replace(&mut batch, Batch::new(id, 0)));
                write(&mut batches)?;
                bytes = 0;
            }
            Ok(())
        })?;
        bytes += batch.bytes();
        batches.push(batch);
    }
    write(&mut batches)?;
    manifest.revisions = records.revisions();
    Ok(())
}
