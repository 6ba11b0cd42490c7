//! Finds the way through Redis's append-only files: a folder with a manifest, or the single file of Redis 6.

use std::{
    io::BufRead,
    path::{Path, PathBuf},
};

use super::error::Result;
use crate::base::{codec::Corrupt, words};

/// The files that `manifest` lists, in the order in which they are replayed.
pub(super) fn listed_files(manifest: &Path) -> Result<Vec<PathBuf>> {
    const MALFORMED: Corrupt = Corrupt("a line of the manifest is malformed");
    let mut files = Vec::new();
    for line in std::fs::read(manifest)?.split(|&byte| byte == b'\n') {
        if line.starts_with(b"#") || line.trim_ascii().is_empty() {
            continue;
        }
        let words = words::split(line).map_err(|_| MALFORMED)?;
        let field = |name: &str| {
            let pair = words.as_chunks().0.iter().find(|[key, _]| key == name.as_bytes());
            pair.and_then(|[_, value]| str::from_utf8(value).ok()).ok_or(MALFORMED)
        };
        let name = field("file")?;
        if name.contains(std::path::is_separator) {
            return Err(MALFORMED.into());
        }
        match field("type")? {
            "b" => files.insert(0, manifest.with_file_name(name)),
            "i" => files.push(manifest.with_file_name(name)),
            // History: superseded by the base file, and waiting to be deleted.
            "h" => {}
            _ => return Err(MALFORMED.into()),
        }
    }
    Ok(files)
}

/// Whether an append-only file starts with an RDB image.
pub(super) fn has_preamble(input: &mut impl BufRead) -> Result<bool> {
    Ok(matches!(input.fill_buf()?, [b'R' | b'V', ..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_base_comes_first_and_history_is_left_out() {
        let folder = tempfile::tempdir().unwrap();
        let manifest = folder.path().join("a.manifest");
        let text = "# note\nfile a.2.incr seq 2 type i startoffset 0\r\n\
                    file old seq 1 type h\nfile \"a b.base\" seq 2 type b\n";
        std::fs::write(&manifest, text).unwrap();
        let expected = ["a b.base", "a.2.incr"].map(|name| folder.path().join(name));
        assert_eq!(listed_files(&manifest).unwrap(), expected);
        std::fs::write(&manifest, "file ../a seq 1 type i\n").unwrap();
        assert!(listed_files(&manifest).is_err());
    }
}
