//! The part of the replication stream that replicas may still need. Its end is in memory, and the
//! rest in files.
//!
//! A file has a header and then a stretch of the stream as it is. The header has the owner's note,
//! the stretch's length and a checksum of all that. It is written last and lies within one page, so
//! a kill cannot tear it. Nothing is synced: a file that a power cut has spoilt is passed over, which
//! at worst costs a full synchronisation.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::base::FileExt;

const BLOCK_BYTES: usize = 64 << 10;
/// How much stays in memory. A server without a store writes no file for less.
const LASTING_MEMORY_BYTES: u64 = 1 << 20;
const TEMPORARY_MEMORY_BYTES: u64 = 11 << 20;
/// A file is ended at this size, or at this share of the backlog, which bounds their number.
const MIN_FILE_BYTES: u64 = 4 << 20;
const FILE_SHARE: u64 = 16;
const HEADER_BYTES: u64 = size_of::<Note>() as u64 + 16;

/// A position in the stream: how many bytes came before it.
pub(crate) type Offset = u64;
pub(super) type Note = [u8; 184];

/// Where the files are.
pub(super) enum Home {
    /// A folder of their own, in which they outlive the process.
    Lasting(PathBuf),
    /// They have no names, and are written only for a replica that is far behind.
    Temporary(PathBuf),
}

pub(super) struct Backlog {
    home: Home,
    /// Each with its start. They hold the stream up to `saved`, with no gap before the blocks.
    files: VecDeque<(Offset, Arc<File>)>,
    saved: Offset,
    /// Of the last file's stretch, while that can be added to.
    checksum: Option<Box<Xxh3>>,
    /// The latest write failed, so the blocks hold more than they should.
    is_stuck: bool,
    /// All but the last are full.
    blocks: VecDeque<Vec<u8>>,
    blocks_start: Offset,
    end: Offset,
}

/// A stretch of the stream that is no longer in memory.
pub(super) struct Stretch {
    file: Arc<File>,
    position: u64,
    pub(super) bytes: usize,
}

impl Stretch {
    /// This blocks.
    pub(super) fn read(self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes];
        self.file.read_exact_at(&mut bytes, self.position).map(|()| bytes)
    }
}

fn path_of(folder: &Path, start: Offset) -> PathBuf {
    folder.join(format!("{start:016x}"))
}

fn header(note: &Note, start: Offset, length: u64, checksum: &Xxh3) -> Vec<u8> {
    let checksum = xxh3_64_with_seed(note, checksum.digest() ^ start);
    [&note[..], &length.to_le_bytes(), &checksum.to_le_bytes()].concat()
}

/// The length of a sound file's stretch, and its note.
fn verify(file: &File, start: Offset) -> Option<(u64, Note)> {
    let mut found = [0_u8; HEADER_BYTES as usize];
    file.read_exact_at(&mut found, 0).ok()?;
    let note: Note = *found.first_chunk()?;
    let length = u64::from_le_bytes(*found[note.len()..].first_chunk()?);
    let (mut checksum, mut buffer) = (Xxh3::new(), vec![0; BLOCK_BYTES]);
    for position in (0..length).step_by(BLOCK_BYTES) {
        let part = &mut buffer[..(length - position).min(BLOCK_BYTES as u64) as usize];
        file.read_exact_at(part, HEADER_BYTES + position).ok()?;
        checksum.update(part);
    }
    (header(&note, start, length, &checksum) == found).then_some((length, note))
}

impl Backlog {
    pub(super) fn new(home: Home) -> Self {
        let (files, blocks) = Default::default();
        Self {
            home,
            files,
            saved: 0,
            checksum: None,
            is_stuck: false,
            blocks,
            blocks_start: 0,
            end: 0,
        }
    }

    /// Takes up the files of an earlier process, and returns the latest note in them.
    pub(super) fn recover(&mut self) -> Option<Note> {
        let Home::Lasting(folder) = &self.home else { return None };
        let names = fs::read_dir(folder).ok()?.flatten().map(|file| file.file_name());
        let mut starts: Vec<_> =
            names.filter_map(|name| Offset::from_str_radix(name.to_str()?, 16).ok()).collect();
        starts.sort_unstable();
        let mut latest = None;
        for &start in &starts {
            let Ok(file) = File::open(path_of(folder, start)) else { continue };
            let Some((length, note)) = verify(&file, start) else { continue };
            if start != self.saved {
                self.files.clear();
            }
            self.files.push_back((start, Arc::new(file)));
            (self.saved, latest) = (start + length, Some(note));
        }
        starts.retain(|start| self.files.iter().all(|(kept, _)| kept != start));
        starts.into_iter().for_each(|start| self.delete(start));
        (self.blocks_start, self.end) = (self.saved, self.saved);
        latest
    }

    pub(super) fn start(&self) -> Offset {
        self.files.front().map_or(self.blocks_start, |(start, _)| self.blocks_start.min(*start))
    }

    pub(super) fn end(&self) -> Offset {
        self.end
    }

    pub(super) fn is_lasting(&self) -> bool {
        matches!(self.home, Home::Lasting(_))
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// Goes on from `offset` after [`recover`](Self::recover), with what it has up to there.
    pub(super) fn resume_at(&mut self, offset: Offset) {
        if !(self.start()..=self.end).contains(&offset) {
            return self.restart(offset);
        }
        let kept = self.files.partition_point(|(start, _)| *start <= offset);
        self.files.split_off(kept).into_iter().for_each(|(start, _)| self.delete(start));
        (self.saved, self.blocks_start, self.end) = (offset, offset, offset);
    }

    /// Forgets everything, and goes on from `offset`.
    pub(super) fn restart(&mut self, offset: Offset) {
        self.delete_files();
        self.blocks.clear();
        (self.saved, self.blocks_start, self.end, self.is_stuck) = (offset, offset, offset, false);
    }

    fn delete_files(&mut self) {
        self.checksum = None;
        std::mem::take(&mut self.files).into_iter().for_each(|(start, _)| self.delete(start));
    }

    fn delete(&self, start: Offset) {
        if let Home::Lasting(folder) = &self.home {
            let _tried_again_at_the_next_start = fs::remove_file(path_of(folder, start));
        }
    }

    pub(super) fn append(&mut self, mut bytes: &[u8]) {
        self.end += bytes.len() as u64;
        while !bytes.is_empty() {
            match self.blocks.back_mut().filter(|block| block.len() < BLOCK_BYTES) {
                Some(block) => {
                    let (fitting, rest) =
                        bytes.split_at(bytes.len().min(BLOCK_BYTES - block.len()));
                    block.extend_from_slice(fitting);
                    bytes = rest;
                }
                None => self.blocks.push_back(Vec::with_capacity(BLOCK_BYTES)),
            }
        }
    }

    /// Writes what the files lack, and `note` with it. After a failure that stays in memory.
    pub(super) fn save(&mut self, note: &Note) {
        let outcome = self.write(note);
        if let (Err(error), false) = (&outcome, self.is_stuck) {
            tracing::warn!("The replication backlog stays in memory: {error}");
        }
        self.is_stuck = outcome.is_err();
    }

    fn write(&mut self, note: &Note) -> io::Result<()> {
        let full = MIN_FILE_BYTES.max((self.end - self.start()) / FILE_SHARE);
        if self.checksum.is_none()
            || self.files.back().is_none_or(|(start, _)| self.saved - start >= full)
        {
            self.start_file()?;
        }
        let (Some((start, file)), Some(mut checksum)) = (self.files.back(), self.checksum.clone())
        else {
            unreachable!("a file has been started")
        };
        let mut position = HEADER_BYTES + (self.saved - start);
        for piece in self.in_memory(self.saved) {
            checksum.update(piece);
            file.write_all_at(piece, position)?;
            position += piece.len() as u64;
        }
        file.write_all_at(&header(note, *start, self.end - start, &checksum), 0)?;
        (self.saved, self.checksum) = (self.end, Some(checksum));
        Ok(())
    }

    fn start_file(&mut self) -> io::Result<()> {
        let file = match &self.home {
            Home::Temporary(folder) => tempfile::tempfile_in(folder)?,
            Home::Lasting(folder) => {
                fs::create_dir_all(folder)?;
                let path = path_of(folder, self.saved);
                File::options().read(true).write(true).create(true).truncate(true).open(path)?
            }
        };
        self.files.retain(|(start, _)| *start < self.saved);
        self.files.push_back((self.saved, Arc::new(file)));
        self.checksum = Some(Box::default());
        Ok(())
    }

    /// Frees what is before `needed`, and the memory of what is old enough to be read from a file.
    pub(super) fn discard_before(&mut self, needed: Offset) {
        let kept = if self.is_lasting() { LASTING_MEMORY_BYTES } else { TEMPORARY_MEMORY_BYTES };
        let old = self.end.saturating_sub(kept);
        if !self.is_lasting() && needed.max(self.saved) < old {
            self.save(&[0; _]);
        }
        while self.blocks_start + BLOCK_BYTES as u64 <= needed.max(old.min(self.saved)) {
            self.blocks.pop_front();
            self.blocks_start += BLOCK_BYTES as u64;
        }
        if self.saved < self.blocks_start {
            self.delete_files();
            self.saved = self.blocks_start;
        }
        while self.files.get(1).is_some_and(|(next, _)| *next <= needed) {
            self.files.pop_front().inspect(|(start, _)| self.delete(*start));
        }
    }

    fn in_memory(&self, offset: Offset) -> impl Iterator<Item = &[u8]> {
        let skipped = (offset - self.blocks_start) as usize;
        let mut within = skipped % BLOCK_BYTES;
        self.blocks
            .range(skipped / BLOCK_BYTES..)
            .map(move |block| &block[std::mem::take(&mut within)..])
    }

    /// Adds up to about `most` bytes from `offset` on to `out`, or says where they are to be read.
    /// The offset lies between the start and the end.
    pub(super) fn read(&self, offset: Offset, most: usize, out: &mut Vec<u8>) -> Option<Stretch> {
        if offset >= self.blocks_start {
            let pieces = self.in_memory(offset).take(most.div_ceil(BLOCK_BYTES));
            pieces.for_each(|piece| out.extend_from_slice(piece));
            return None;
        }
        let next = self.files.partition_point(|(start, _)| *start <= offset);
        let (start, file) = &self.files[next - 1];
        let end = self.files.get(next).map_or(self.saved, |(start, _)| *start);
        let bytes = (end - offset).min(most as u64) as usize;
        Some(Stretch { file: file.clone(), position: HEADER_BYTES + (offset - start), bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn since(backlog: &Backlog, offset: Offset) -> Vec<u8> {
        let mut all = Vec::new();
        while offset + (all.len() as u64) < backlog.end() {
            let stretch = backlog.read(offset + all.len() as u64, 300_000, &mut all);
            all.extend(stretch.map(|stretch| stretch.read().unwrap()).unwrap_or_default());
        }
        all
    }

    fn noise(random: &mut fastrand::Rng, length: usize) -> Vec<u8> {
        let pattern: Vec<_> = (0..251).map(|_| random.u8(..)).collect();
        pattern.repeat(length / pattern.len() + 1)[..length].to_vec()
    }

    #[test]
    fn gives_back_any_suffix_that_it_was_asked_to_keep() {
        let dir = tempfile::tempdir().unwrap();
        let (path, unwritable) = (dir.path().to_owned(), dir.path().join("missing"));
        for home in
            [Home::Lasting(path.clone()), Home::Temporary(path), Home::Temporary(unwritable)]
        {
            let (mut backlog, mut model) = (Backlog::new(home), vec![0; 7]);
            backlog.restart(7);
            let (mut random, mut needed) = (fastrand::Rng::with_seed(1), 7);
            for round in 0..48 {
                let length =
                    [BLOCK_BYTES - model[7..].len() % BLOCK_BYTES, random.usize(..6_000_000)];
                let bytes = noise(&mut random, length[round % 2]);
                backlog.append(&bytes);
                model.extend(bytes);
                if backlog.is_lasting() {
                    backlog.save(&[0; _]);
                }
                if round % 20 > 15 {
                    needed = random.u64(needed..=backlog.end());
                }
                backlog.discard_before(needed);
                assert!(backlog.is_stuck() || backlog.end - backlog.blocks_start < 12 << 20);
                assert!(needed - backlog.start() < 32 << 20);
                if round % 4 == 3 {
                    assert!(since(&backlog, needed) == model[needed as usize..]);
                }
            }
        }
    }

    #[test]
    fn a_spoilt_file_is_passed_over_at_the_next_start() {
        let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
        let open = || Backlog::new(Home::Lasting(dir.path().to_owned()));
        let (mut backlog, stream) = (open(), noise(&mut random, 4 * MIN_FILE_BYTES as usize));
        for (number, part) in stream.chunks(MIN_FILE_BYTES as usize).enumerate() {
            backlog.append(part);
            backlog.save(&[number as u8; _]);
        }
        // The file to spoil, and then the first and the last of those that are used.
        for (spoilt, first, last) in [(None, 0, 3), (Some(3), 0, 2), (Some(1), 2, 2)] {
            if let Some(number) = spoilt {
                let path = path_of(dir.path(), number * MIN_FILE_BYTES);
                File::options()
                    .write(true)
                    .open(path)
                    .unwrap()
                    .write_all_at(b"spoilt", 999)
                    .unwrap();
            }
            let mut backlog = open();
            assert_eq!(backlog.recover(), Some([last as u8; _]));
            let [start, end] = [first, last + 1].map(|number| number * MIN_FILE_BYTES);
            assert_eq!(backlog.start(), start);
            assert!(since(&backlog, start) == stream[start as usize..end as usize]);
        }
        // A kill in the middle of a frame leaves more than its anchor covers.
        let (mut backlog, start) = (open(), 2 * MIN_FILE_BYTES);
        let added = noise(&mut random, 3 << 20);
        backlog.recover();
        backlog.resume_at(start + 5);
        backlog.append(&added);
        backlog.save(&[0; _]);
        backlog.discard_before(start);
        assert!(since(&backlog, start) == [&stream[start as usize..][..5], &added[..]].concat());
    }
}
