//! Folders depend one way, in the order of the table in `DESIGN.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

use crate::support::project_file;

/// Each folder's row in the table.
fn ranks() -> BTreeMap<String, usize> {
    let design = fs::read_to_string(project_file("DESIGN.md")).unwrap();
    let (_, section) = design.split_once("\n## Folders").unwrap();
    let lines = section.lines().take_while(|line| !line.starts_with('#'));
    let cells = lines.filter_map(|line| line.strip_prefix("| `")?.split_once("` |"));
    let rows = cells.enumerate().map(|(rank, (cell, _))| (rank, cell.split("`, `")));
    rows.flat_map(|(rank, names)| names.map(move |name| (name.to_owned(), rank))).collect()
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The first name of each path that starts at the crate's root, those in `crate::{..}` too.
fn roots_used(code: &str) -> BTreeSet<&str> {
    let tokens = Regex::new(r"//.*|crate::\{?|\w+|[{},]").unwrap();
    let (mut roots, mut depth, mut expects_root) = (BTreeSet::new(), 0, false);
    for token in tokens.find_iter(code).map(|found| found.as_str()) {
        match token {
            "crate::" => expects_root = true,
            "crate::{" => (depth, expects_root) = (1, true),
            "{" if depth > 0 => depth += 1,
            "}" if depth > 0 => (depth, expects_root) = (depth - 1, false),
            "," => expects_root = depth == 1,
            _ if token.starts_with("//") => {}
            name => roots.extend(std::mem::take(&mut expects_root).then_some(name)),
        }
    }
    roots
}

#[test]
fn a_folder_uses_only_those_above_it_in_the_design() {
    let sample = "use crate::{a::{x, y}, b}; // crate::c\nfn f() { crate::d::g(h, i) }";
    assert_eq!(roots_used(sample), ["a", "b", "d"].into());

    let (ranks, source) = (ranks(), project_file("src"));
    let mut wrong = Vec::new();
    for file in files_under(&source) {
        let within = file.strip_prefix(&source).unwrap().to_str().unwrap();
        let Some((folder, _)) = within.split_once('/') else { continue };
        let rank = ranks.get(folder).unwrap_or_else(|| panic!("DESIGN.md lacks `{folder}`"));
        let code = fs::read_to_string(&file).unwrap();
        // A name that is no folder is one that the root exports, which would hide its origin.
        let is_wrong =
            |used: &&str| *used != folder && ranks.get(*used).is_none_or(|it| it >= rank);
        let used = roots_used(&code).into_iter().filter(is_wrong);
        wrong.extend(used.map(|used| format!("{within} uses {used}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
