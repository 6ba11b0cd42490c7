//! Makes a partition's successor: with a new layer of changes, or with layers merged.

use std::{collections::BTreeMap, ops::ControlFlow, sync::Arc};

use super::{
    Batch, Records,
    chain::Chain,
    cursor::{Cursor, EVERYTHING, Source, merge},
    data_file::{Appender, DataFile},
    index::{Index, Size},
    layer::LayerWriter,
    partition::{Partition, Usage},
    record::{MAX_INLINE_BYTES, Payload, Record},
};
use crate::base::{Error, ErrorKind, Millis, Throttle, codec::Corrupt};

/// What a batch changed in the store.
#[derive(Default)]
pub(crate) struct Applied {
    pub(crate) added: Vec<u64>,
    pub(crate) removed: Vec<u64>,
    /// The earliest moment after which a written record is due.
    pub(crate) next_expiry: Option<Millis>,
}

/// How much of a partition is written again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Merge {
    /// The layers from this one on, which is not the oldest, to the end of their file.
    Newest(usize),
    /// All layers, to a new file.
    Layers,
    /// Those, and the long values to a new file too.
    LayersAndChains,
}

impl Records {
    fn appender(&self, of: &Partition, file: Option<Arc<DataFile>>) -> Appender<'_> {
        Appender::new(&self.folder, file, self.new_id(of.number))
    }

    /// For a layer of up to `size`, which takes the place of the layers from `first` on.
    fn layer_writer<'a>(&'a self, old: &'a Partition, first: usize, size: Size) -> LayerWriter<'a> {
        let sizes = [&old.sizes()[..first], &[size]].concat();
        let index = Index::new(self.allowance().divide(&sizes)[first], size.records);
        let blocks = self.appender(old, old.blocks.clone().filter(|_| first > 0));
        LayerWriter::new(&old.tree, &old.hasher, blocks, index)
    }

    /// Adds one layer with all of `batches`, which are sorted and in order.
    pub(super) fn with_changes(
        &self,
        old: &Partition,
        batches: &[Batch],
        outcomes: &mut Vec<Applied>,
    ) -> Result<Partition, Error> {
        let size = Size {
            records: batches.iter().map(|batch| batch.len() as u64).sum(),
            bytes: batches.iter().map(Batch::record_bytes).sum(),
        };
        let mut layer = self.layer_writer(old, old.layers.len(), size);
        let (mut next, mut chains) = (old.clone(), self.appender(old, old.chains.clone()));
        let mut cursors: Vec<_> =
            old.layers.iter().map(|layer| Cursor::new(old, layer, Source::Blocks)).collect();
        let mut throttle = Throttle::new();
        for batch in batches {
            let (usage, mut applied) =
                (next.usage.entry(batch.id.db_id).or_default(), Applied::default());
            for (change, is_new) in batch.changes() {
                let before = if is_new { None } else { find(old, &mut cursors, &change)? };
                let mut folded = Vec::new();
                let payload = resolve(old, (before.as_ref(), &change), &mut chains, &mut folded)?;
                let after = Record { payload, ..change };
                before.inspect(|before| usage.remove(before));
                match (before.is_some(), after.is_deletion()) {
                    (false, true) => continue,
                    (false, false) => applied.added.push(after.hash),
                    (true, true) => applied.removed.push(after.hash),
                    (true, false) => {}
                }
                if !after.is_deletion() {
                    usage.add(&after);
                }
                applied.next_expiry =
                    applied.next_expiry.into_iter().chain(after.next_expiry).min();
                layer.push(&after)?;
                if after.chain_bytes() > 0 || !is_new {
                    throttle.yield_now();
                }
            }
            outcomes.push(applied);
        }
        finish(next, layer, chains)
    }

    pub(super) fn with_merge(&self, old: &Partition, extent: Merge) -> Result<Partition, Error> {
        let first = if let Merge::Newest(first) = extent { first } else { 0 };
        let (merged, moves_chains) = (&old.layers[first..], extent == Merge::LayersAndChains);
        let size = Size {
            records: merged.iter().map(|layer| layer.records).sum(),
            bytes: merged.iter().map(|layer| layer.blocks.bytes).sum(),
        };
        let mut layer = self.layer_writer(old, first, size);
        let mut chains = self.appender(old, old.chains.clone().filter(|_| !moves_chains));
        let (mut usage, mut throttle) = (BTreeMap::<_, Usage>::new(), Throttle::new());
        let sources = if old.usage.is_empty() { &[] } else { merged };
        merge(old, sources, Source::Blocks, EVERYTHING, |record| {
            // A deletion has done its work once there is no older layer.
            if old.usage.contains_key(&record.db_id) && !(first == 0 && record.is_deletion()) {
                let payload = match record.payload {
                    Payload::Unread(_) => Payload::Chain(Chain::LOST),
                    Payload::Chain(chain) if moves_chains => {
                        throttle.yield_now();
                        Payload::Chain(copy_chain(old, chain, &mut chains)?)
                    }
                    payload => payload,
                };
                let record = Record { payload, ..*record };
                usage.entry(record.db_id).or_default().add(&record);
                layer.push(&record)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let mut next = old.clone();
        next.layers.truncate(first);
        if first == 0 {
            next.usage = usage;
        }
        finish(next, layer, chains)
    }
}

fn finish(
    mut next: Partition,
    layer: LayerWriter<'_>,
    chains: Appender<'_>,
) -> Result<Partition, Error> {
    let (layer, blocks) = layer.finish()?;
    next.layers.extend(layer);
    (next.chains, next.blocks) = (chains.finish()?, blocks.finish()?);
    next.revision += 1;
    Ok(next)
}

/// The record that `change` replaces. `cursors` are those of the partition's layers.
fn find<'c>(
    partition: &Partition,
    cursors: &'c mut [Cursor<'_>],
    change: &Record<'_>,
) -> Result<Option<Record<'c>>, Error> {
    for (layer, cursor) in partition.layers.iter().zip(cursors).rev() {
        if layer.may_hold(change.position()) && cursor.find(change.position(), change.key)? {
            return Ok(Some(cursor.record()).filter(|record| !record.is_deletion()));
        }
    }
    Ok(None)
}

/// The payload with which `change` is stored. A value that had to be rebuilt is left in `folded`.
fn resolve<'a>(
    partition: &Partition,
    (before, change): (Option<&Record<'a>>, &Record<'a>),
    chains: &mut Appender<'_>,
    folded: &'a mut Vec<u8>,
) -> Result<Payload<'a>, Error> {
    let value = match (change.payload, before) {
        (Payload::Inline(value), _) => value,
        (Payload::Patches(patches), Some(before)) => match before.payload {
            Payload::Unread(_) if patches.is_empty() => return Ok(Payload::Chain(Chain::LOST)),
            unchanged if patches.is_empty() => return Ok(unchanged),
            Payload::Chain(chain) if !chain.needs_fold(patches) => {
                return chain.extend(chains, patches).map(Payload::Chain);
            }
            _ => {
                partition.load(before, patches)?.entry.encode_value(folded);
                folded
            }
        },
        (Payload::Patches(_), None) => return Err(Corrupt("a patched value is missing").into()),
        (payload, _) => return Ok(payload),
    };
    match value.len() {
        ..=MAX_INLINE_BYTES => Ok(Payload::Inline(value)),
        _ => Chain::start(chains, value).map(Payload::Chain),
    }
}

/// A damaged chain becomes a lost one, since no later try would do better.
fn copy_chain(from: &Partition, chain: Chain, to: &mut Appender<'_>) -> Result<Chain, Error> {
    match chain.read(from.chains.as_deref(), DataFile::read) {
        Ok((value, patches)) => {
            let start = Chain::start(to, value.bytes())?;
            patches.iter().try_fold(start, |chain, link| chain.extend(to, link.bytes()))
        }
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            tracing::error!("{error}");
            Ok(Chain::LOST)
        }
        Err(error) => Err(error),
    }
}
