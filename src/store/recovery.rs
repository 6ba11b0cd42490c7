//! Reads the journal back at start, and decides where it ends.
//!
//! It ends at the first frame that is incomplete, wrong or out of sequence. That is a torn tail,
//! and is cut off, unless a later frame shows that the journal had been synced beyond it: then it
//! is damage, and nothing is touched.

use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::Arc,
};

use super::{
    Effect, Folder, Journal, Lsn, Manifest, effects,
    folder::at,
    journal::{HEADER_BYTES, checksum_seed},
    segment::{READ_BUFFER_BYTES, Segment},
};
use crate::base::{Error, ErrorKind, FileExt};

/// As many as a replay can prefetch for.
const EFFECTS_PER_STEP: usize = 32;

/// Where a journal ends, and what must be done before it goes on from there.
pub(crate) struct Ending {
    end: Lsn,
    /// In order.
    segments: Vec<SegmentEnding>,
}

struct SegmentEnding {
    start: Lsn,
    /// No frame says that the bytes from here on were synced.
    unproven: u64,
    sound_bytes: u64,
    torn: bool,
}

impl Ending {
    pub(crate) fn is_torn(&self) -> bool {
        self.segments.iter().any(|segment| segment.torn)
    }
}

impl Journal {
    /// Gives `replay` every effect since the manifest's checkpoint, a few at a time, and continues
    /// from there.
    pub(crate) fn recover(
        folder: Arc<Folder>,
        manifest: &Manifest,
        replay: impl FnMut(&[(Lsn, Effect<'_>)]) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let Ending { end, segments } = Self::read(&folder, manifest, replay)?;
        for (number, segment) in segments.iter().enumerate().rev() {
            let path = folder.segment(segment.start);
            if segment.torn {
                let (offset, path) = (segment.sound_bytes, path.display());
                tracing::warn!("cutting off an unfinished write at byte {offset} of {path}");
            }
            if number > 0 && segment.sound_bytes == 0 {
                fs::remove_file(&path).map_err(at("delete", &path))?;
            } else {
                folder
                    .write_with_reserve(0, || segment.repair(&path).map_err(at("repair", &path)))?;
                folder.sync_path(&path)?;
            }
        }
        Self::resume(folder, checksum_seed(&manifest.hasher), manifest.openings + 1, end)
    }

    /// Like [`recover`](Self::recover), but changes nothing.
    pub(crate) fn read(
        folder: &Folder,
        manifest: &Manifest,
        mut replay: impl FnMut(&[(Lsn, Effect<'_>)]) -> Result<(), Error>,
    ) -> Result<Ending, Error> {
        let (seed, checkpoint) = (checksum_seed(&manifest.hasher), manifest.checkpoint);
        let starts = folder.segments()?;
        let first = starts.iter().rposition(|&start| start <= checkpoint);
        let damaged = |place: String| {
            let advice = "nothing was changed; restore a backup, or see `seawall check`";
            Error::new(ErrorKind::Corrupt, format!("the journal is damaged {place}: {advice}"))
        };
        let folder_name = folder.path().display();
        // A store gets its first segment before it counts as opened.
        if first.is_none() && (manifest.openings > 0 || !starts.is_empty()) {
            return Err(damaged(format!("in {folder_name}, where its start is missing")));
        }
        let starts = &starts[first.unwrap_or(0)..];
        let mut end = starts.first().copied().unwrap_or(checkpoint);
        let (mut segments, mut ended) = (Vec::new(), false);
        for (number, &start) in starts.iter().enumerate() {
            let mut segment = Segment::open(folder.segment(start), seed)?;
            let (mut offset, mut proven, mut marks) = (0, checkpoint, vec![(start, 0)]);
            while !ended
                && let Some(frame) = segment.next_frame()?
                && frame.start == end
            {
                segment.effects(&frame, |first, part| {
                    let mut step = Vec::with_capacity(EFFECTS_PER_STEP);
                    for effect in effects(part) {
                        let (within, effect) = effect?;
                        let lsn = first + within as u64;
                        step.extend((lsn >= checkpoint).then_some((lsn, effect)));
                        if step.len() == EFFECTS_PER_STEP {
                            replay(&step)?;
                            step.clear();
                        }
                    }
                    replay(&step)
                })?;
                end += frame.length;
                offset += HEADER_BYTES as u64 + frame.length;
                proven = proven.max(frame.synced);
                if offset >= (marks.len() * READ_BUFFER_BYTES) as u64 {
                    marks.push((end, offset));
                }
            }
            let torn = offset < segment.bytes()? || start > end;
            // If the next segment goes on from here, all that was torn is an empty frame.
            if torn && (ended || starts.get(number + 1) != Some(&end)) {
                if segment.proves_synced_beyond(offset, end)? {
                    return Err(damaged(format!(
                        "at or before byte {offset} of {}",
                        segment.path().display()
                    )));
                }
                ended = true;
            }
            let unproven = marks.iter().rfind(|(lsn, _)| *lsn <= proven).map_or(0, |mark| mark.1);
            segments.push(SegmentEnding { start, unproven, sound_bytes: offset, torn });
        }
        if end < checkpoint {
            return Err(damaged(format!("in {folder_name}, where it ends early")));
        }
        Ok(Ending { end, segments })
    }
}

impl SegmentEnding {
    /// Cuts off what is torn, and writes again what may not be synced: if the last process saw a
    /// sync fail, the kernel can hold those bytes as clean although the disk lacks them.
    fn repair(&self, path: &Path) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(path)?;
        file.set_len(self.sound_bytes)?;
        for offset in (self.unproven..self.sound_bytes).step_by(READ_BUFFER_BYTES) {
            let mut bytes = vec![0; READ_BUFFER_BYTES.min((self.sound_bytes - offset) as usize)];
            file.read_exact_at(&mut bytes, offset)?;
            file.write_all_at(&bytes, offset)?;
        }
        Ok(())
    }
}
