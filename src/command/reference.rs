//! Writes the tables of `docs/commands.md` from the rows, and checks that they are up to date.

use std::{collections::BTreeMap, fmt::Write, fs};

use super::FAMILIES;
use crate::session::{SPECS, table::Spec};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
const MARKER: &str = "<!-- The rest of this page is generated from the command table. -->\n";
const REGENERATE: &str = "SEAWALL_RECORD=1 cargo test --lib command::reference";

fn tables() -> Result<String, std::fmt::Error> {
    let mut groups = BTreeMap::<_, Vec<&Spec>>::new();
    for spec in SPECS
        .register(FAMILIES)
        .iter()
        .filter(|spec| spec.row.subcommands.is_empty() || spec.row.arity.allows(1))
    {
        groups.entry(spec.group).or_default().push(spec);
    }
    let mut page = String::new();
    for (group, mut specs) in groups {
        writeln!(page, "\n## Group `{group}`\n\n| Command | What it does | Cost |\n|---|---|---|")?;
        specs.sort_by_key(|spec| &spec.name);
        for Spec { name, row, .. } in specs {
            let usage = format!("{} {}", name.to_uppercase().replace('|', " "), row.docs.syntax);
            let [usage, summary, cost] = [usage.trim_end(), row.docs.summary, row.docs.complexity]
                .map(|cell| cell.replace('|', "\\|"));
            writeln!(page, "| `{usage}` | {summary} | {} |", cost.replace('*', "×"))?;
        }
    }
    Ok(page)
}

#[test]
fn the_page_is_up_to_date() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, _) = page.split_once(MARKER).expect("the page has lost its marker");
    let expected = [prose, MARKER, &tables().unwrap()].concat();
    if std::env::var_os("SEAWALL_RECORD").is_some() {
        return fs::write(PAGE, expected).unwrap();
    }
    assert!(page == expected, "docs/commands.md is out of date. Regenerate it with: {REGENERATE}");
}
